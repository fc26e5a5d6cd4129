#include <algorithm>
#include <map>
#include <tuple>

#include "parts.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/selftest/communication_check.hpp"

namespace tessera::checking {
namespace {

// Over a group's members. It is enough for a library to take the protocol of large messages.
constexpr int64_t most_elements = 1 << 21;

// By communicator, kind, type and whether it is in place: the smallest count and the largest.
using Counts = std::map<std::tuple<int, std::optional<CollectiveKind>, DType, bool>, std::pair<int64_t, int64_t>>;

// Of all ranks, so that the members of a group have the same list.
Counts counts_in(const JobProgram& step) {
  Counts counts;
  const auto add = [&](const Counts::key_type& key, int64_t count) {
    auto& [least, most] = counts.try_emplace(key, count, count).first->second;
    least = std::min(least, count);
    most = std::max(most, count);
  };
  for (const Program& program : step.programs) {
    for (const Instruction& instruction : program.instructions) {
      if (const auto* own = std::get_if<Collective>(&instruction.operation)) {
        add({own->communicator, own->kind, own->type, !own->in || !own->out || own->in == own->out}, own->count);
      } else if (const auto* exchange = std::get_if<Exchange>(&instruction.operation)) {
        for (const Message& message : exchange->messages)
          add({exchange->communicator, std::nullopt, DType::f32, false}, ceil_divide(message.bytes, 4));
      }
    }
  }
  return counts;
}

}  // namespace

void check_communicators(Context& context, const JobProgram& step) {
  std::string finding;
  for (const auto& [key, counts] : counts_in(step)) {
    const auto& [index, kind, type, in_place] = key;
    const Executor::Connection& connection = context.executor.connection(index);
    if (!connection.communicator) continue;
    const int64_t most = std::max<int64_t>(most_elements / (kind ? connection.group.size() : 8), 1);
    for (const int64_t count : std::set{std::min(counts.first, most), std::min(counts.second, most)}) {
      heartbeat("checking the collectives");
      const CommunicationCase test{kind, MessagePattern::both_ways, type, count, in_place};
      const CheckResult result = check_communication(context.device, *connection.communicator, connection.group,
                                                     communicator_stream(index), test);
      ++context.report.collectives;
      if (result.verdict == Verdict::failed && finding.empty()) {
        finding = fmt::format("the collective {} on the communicator '{}' is wrong: {}", test.name(),
                              step.communicators[index].name, result.message);
      }
    }
  }
  context.record_failure(context.first_finding(finding));
}

}  // namespace tessera::checking
