#include "distinct_communication.hpp"

#include <set>
#include <tuple>

namespace tessera {

std::vector<Instruction> distinct_communication(const Program& program) {
  std::set<std::tuple<int, CollectiveKind, DType, int64_t>> collectives;
  std::set<std::tuple<int, int, bool, int64_t>> messages;
  std::vector<Instruction> distinct;
  for (const Instruction& instruction : program.instructions) {
    if (const auto* c = std::get_if<Collective>(&instruction.operation)) {
      if (collectives.emplace(c->communicator, c->kind, c->type, c->count).second) distinct.push_back(instruction);
    } else if (const auto* exchange = std::get_if<Exchange>(&instruction.operation)) {
      Exchange fresh{exchange->communicator};
      for (const Message& m : exchange->messages) {
        if (messages.emplace(fresh.communicator, m.peer, m.send, m.bytes).second) fresh.messages.push_back(m);
      }
      if (!fresh.messages.empty()) distinct.push_back({instruction.stream, std::move(fresh)});
    }
  }
  return distinct;
}

}  // namespace tessera
