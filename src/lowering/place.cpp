#include <algorithm>

#include "program_passes.hpp"
#include "tessera/memory/arena.hpp"
#include "tessera/program/touches.hpp"

namespace tessera::lowering {
namespace {

int64_t place_pool(Program& program, Pool pool, const std::vector<Lifetime>& lifetimes) {
  int64_t persistent_end = 0;
  std::vector<Buffer*> transient;
  std::vector<Lifetime> theirs;
  for (size_t index = 0; index < program.buffers.size(); ++index) {
    Buffer& buffer = program.buffers[index];
    if (buffer.pool != pool) continue;
    if (buffer.persistent) {
      persistent_end = std::max(persistent_end, round_up(buffer.offset + buffer.bytes, buffer_alignment));
    } else {
      transient.push_back(&buffer);
      theirs.push_back(lifetimes[index]);
    }
  }
  const Arrangement packing = pack(theirs);
  const int64_t bytes = checked_add(persistent_end, packing.bytes);
  for (size_t index = 0; index < transient.size(); ++index) {
    transient[index]->offset = persistent_end + packing.offsets[index];
  }
  return bytes;
}

}  // namespace

// An instruction on a side stream keeps its buffers live until the compute stream needs its result, unless `held_until`
// says otherwise. Reusing them sooner would be safe, but would stall the compute stream.
std::vector<Lifetime> lifetimes_of(const UnplacedProgram& unplaced) {
  const Program& program = unplaced.program;
  const std::vector<std::vector<Touch>> touches = touches_of(program);
  const int never = unplaced.size();
  std::vector<Lifetime> lifetimes;
  lifetimes.reserve(program.buffers.size());
  for (const Buffer& buffer : program.buffers) lifetimes.push_back({buffer.bytes});
  std::vector<bool> held(program.buffers.size());
  for (const auto& [buffer, until] : unplaced.held_until) {
    held[buffer] = true;
    lifetimes[buffer].last = until;
  }

  std::vector<int> next_computation(program.buffers.size(), never);
  for (int index = unplaced.size(); index-- > 0;) {
    const bool computes = program.instructions[index].stream == compute_stream;
    int needed = never;
    for (const Touch& touch : touches[index]) {
      if (touch.writes) needed = std::min(needed, next_computation[touch.buffer]);
    }
    for (const Touch& touch : touches[index]) {
      Lifetime& life = lifetimes[touch.buffer];
      life.first = index;
      life.last = std::max(life.last, computes || needed == never || held[touch.buffer] ? index : needed);
      if (computes) next_computation[touch.buffer] = index;
    }
  }
  return lifetimes;
}

void place_buffers(UnplacedProgram& unplaced) {
  Program& program = unplaced.program;
  const std::vector<Lifetime> lifetimes = lifetimes_of(unplaced);
  program.device_bytes = place_pool(program, Pool::device, lifetimes);
  program.host_bytes = place_pool(program, Pool::host, lifetimes);
}

}  // namespace tessera::lowering
