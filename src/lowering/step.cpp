#include <algorithm>

#include "state_writer.hpp"
#include "tessera/program/loop.hpp"

namespace tessera::lowering {
namespace {

class StepBuilder {
 public:
  StepBuilder(const Context& context, const SymbolicProgram& symbolic, int pipeline_rank, const StateLayout& state)
      : symbolic_(symbolic), state_(state), writer_(context, state, pipeline_rank), unplaced_(writer_.unplaced) {
    const Placeholders slots(context.model);
    real_.resize(slots.count());
    for (int chunk = 0; chunk < slots.chunks; ++chunk)
      real_[Placeholders::weights(chunk)] = state.chunks[chunk].gathered;
    for (int port = 0; port < slots.ports; ++port) real_[slots.port(port)] = state.ports[port];
    for (size_t index = slots.count(); index < symbolic.program.buffers.size(); ++index) {
      const Buffer& buffer = symbolic.program.buffers[index];
      real_.push_back(
          unplaced_.add_buffer(buffer.name, buffer.bytes, buffer.use, buffer.pool, symbolic.holdings[index]));
    }
    unplaced_.is_even = period_of(context.sharded.plan.schedule_request()) == 1;
    Loop& loop = unplaced_.program.loop = symbolic.program.loop;
    for (Loop::Rows& rows : loop.rows) rows.buffer = real_[rows.buffer].slot;
    std::erase_if(loop.rows, [](const Loop::Rows& rows) { return rows.buffer == Ref::absent; });
    for (const auto& [buffer, point] : symbolic.held_until) holds_.emplace_back(real_[buffer], point);
    unplaced_.program.routines = symbolic.program.routines;
    unplaced_.program.work = symbolic.program.work;
  }

  UnplacedProgram build(const std::vector<Residency>& residencies, bool training) {
    std::vector<std::vector<const Residency*>> arriving(symbolic_.size()), leaving(symbolic_.size());
    std::vector<const Residency*> last_gradient(state_.chunks.size());
    for (const Residency& residency : residencies) {
      arriving[residency.from].push_back(&residency);
      if (!residency.gradient) continue;  // Weights are unmodified, so they need no write-back.
      leaving[residency.last_use].push_back(&residency);
      last_gradient[residency.chunk] = &residency;
    }
    unplaced_.program.instructions.reserve(symbolic_.size() + 3 * residencies.size() + 4 * state_.chunks.size());
    writer_.begin_step(training);
    std::vector<int> ends;  // By point: the last instruction that belongs to it.
    for (int point = 0; point < symbolic_.size(); ++point) {
      if (point == symbolic_.program.loop.begin) unplaced_.program.loop.begin = unplaced_.size();
      if (point == symbolic_.program.loop.end) unplaced_.program.loop.end = unplaced_.size();
      for (const Residency* residency : arriving[point]) {
        const int chunk = residency->chunk;
        if (residency->gradient) real_[Placeholders::gradient(chunk)] = writer_.open_gradient(chunk);
        if (!residency->gradient) real_[Placeholders::weights(chunk)] = writer_.fetch_weights(chunk);
      }
      rewrite_operands(unplaced_.program.instructions.emplace_back(symbolic_.program.instructions[point]),
                       [&](const Ref& ref) { return real_[ref.slot].advanced(ref.offset); });
      for (const Residency* residency : leaving[point]) {
        writer_.close_gradient(residency->chunk, real_[Placeholders::gradient(residency->chunk)],
                               residency == last_gradient[residency->chunk]);
        for (const Ref& buffer : writer_.draining()) holds_.emplace_back(buffer, residency->until);
      }
      ends.push_back(unplaced_.size() - 1);
    }
    for (const auto& [buffer, point] : holds_) unplaced_.held_until[buffer.slot] = ends[point];
    writer_.sum_totals(training);
    if (training) writer_.update_all();
    return std::move(unplaced_);
  }

 private:
  const SymbolicProgram& symbolic_;
  const StateLayout& state_;
  StateWriter writer_;
  UnplacedProgram& unplaced_;
  std::vector<Ref> real_;                   // For each of the symbolic program's buffers, what it is at this point.
  std::vector<std::pair<Ref, int>> holds_;  // A buffer, and the point through which it stays live.
};

}  // namespace

UnplacedProgram build_step(const Context& context, const SymbolicProgram& symbolic, int pipeline_rank,
                           const StateLayout& state, const std::vector<Residency>& residencies, bool training) {
  return StepBuilder(context, symbolic, pipeline_rank, state).build(residencies, training);
}

UnplacedProgram build_weight_sync(const Context& context, int pipeline_rank, const StateLayout& state) {
  StateWriter writer(context, state, pipeline_rank);
  for (int chunk = 0; chunk < std::ssize(state.chunks); ++chunk) {
    if (state.chunks[chunk].master) writer.sync_weights(chunk);
  }
  writer.gather_lasting_weights(true);
  return std::move(writer.unplaced);
}

}  // namespace tessera::lowering
