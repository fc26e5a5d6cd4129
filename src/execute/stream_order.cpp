#include "stream_order.hpp"

#include <deque>
#include <map>
#include <random>

namespace tessera {
namespace {

// For each instruction, the one on another stream that must run before it, or -1.
std::vector<int> prerequisites(const Program& program) {
  std::vector<int> after;
  std::vector<int> latest_record(program.events, -1);
  int latest_communication = -1;
  for (const Instruction& instruction : program.instructions) {
    const auto index = static_cast<int>(after.size());
    after.push_back(-1);
    const auto& operation = instruction.operation;
    if (const auto* record = std::get_if<Record>(&operation)) latest_record[record->event] = index;
    if (const auto* wait = std::get_if<Wait>(&operation)) after.back() = latest_record[wait->event];
    if (std::holds_alternative<Collective>(operation) || std::holds_alternative<Exchange>(operation)) {
      after.back() = latest_communication;
      latest_communication = index;
    }
  }
  return after;
}

}  // namespace

std::vector<int> random_legal_order(const Program& program, uint64_t seed) {
  const std::vector<int> after = prerequisites(program);
  std::map<Stream, std::deque<int>> by_stream;
  for (int index = 0; index < std::ssize(after); ++index)
    by_stream[program.instructions[index].stream].push_back(index);
  std::vector<std::deque<int>> queues;
  queues.reserve(by_stream.size());
  for (auto& [stream, queue] : by_stream) queues.push_back(std::move(queue));

  std::mt19937_64 random(seed);
  std::vector<bool> done(after.size());
  std::vector<int> order;
  while (order.size() < after.size()) {
    // Bursts of very different lengths, so that one stream can run far ahead of another.
    std::deque<int>& queue = queues[random() % queues.size()];
    for (int burst = 1 << random() % 10; burst > 0 && !queue.empty(); --burst) {
      const int index = queue.front();
      if (after[index] >= 0 && !done[after[index]]) break;
      done[index] = true;
      order.push_back(index);
      queue.pop_front();
    }
  }
  return order;
}

}  // namespace tessera
