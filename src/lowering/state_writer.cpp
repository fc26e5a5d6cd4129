#include "state_writer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>

#include "tessera/sharding/shard.hpp"

namespace tessera::lowering {

StateWriter::StateWriter(const Context& context, const StateLayout& state, int pipeline_rank)
    : context_(context), state_(state), pipeline_rank_(pipeline_rank), sums_(state.chunks.size()) {
  unplaced.program.buffers = state.buffers;
}

Ref StateWriter::add_weights(int chunk, const char* part, int64_t bytes, Holding::Part holds, Pool pool) {
  return unplaced.add_buffer(fmt::format("chunk.{}.{}", chunk, part), bytes, BufferUse::weights, pool, {holds, chunk});
}

Ref StateWriter::add_gradient(int chunk, const char* suffix, int64_t bytes, Holding::Part holds, Pool pool) {
  return unplaced.add_buffer(fmt::format("chunk.{}.gradient{}", chunk, suffix), bytes, BufferUse::gradients, pool,
                             {holds, chunk});
}

Ref StateWriter::port_of(TensorId tensor) const {
  const Port& place = context_.model.ports.places.at(tensor);
  return port(place.buffer).advanced(place.offset);
}

void StateWriter::copy(Ref from, Ref to, int64_t bytes) {
  const bool to_host = unplaced.program.buffers[to.slot].pool == Pool::host;
  unplaced.program.instructions.push_back({to_host ? to_host_stream : to_device_stream, Copy{from, to, bytes}});
}

void StateWriter::communicate(const Collective& collective) {
  unplaced.program.instructions.push_back({communicator_stream(collective.communicator), collective});
}

// Zeroes all but the first replica along these axes, so that the sum that follows counts the data once.
void StateWriter::keep_first(Axes axes, Ref data, int64_t bytes) {
  if (axes == 0) return;
  const Ref position = position_along(axes, context_.model.graph);
  const Ref part = port_of(position.slot).advanced(position.offset);
  launch(compute_stream, kernels::KeepFirst{.bytes = bytes, .part = part, .data = data});
}

Ref StateWriter::fetch_weights(int chunk) {
  const Chunk& own = chunk_at(chunk);
  const int64_t shard_bytes = own.shard_elements() * size_of(own.compute);
  const Ref whole = add_weights(chunk, "whole", shard_bytes * own.ranks, Holding::whole);
  Ref shard = state_.chunks[chunk].shard;
  if (state_.placements[chunk].weights == WeightPlacement::host_shard) {
    const Ref arrived = own.ranks == 1 ? whole : add_weights(chunk, "arriving", shard_bytes, Holding::arriving);
    copy(shard, arrived, shard_bytes);
    shard = arrived;
  }
  if (own.ranks > 1) {
    const int gatherer = context_.communicators.along(own.replicas, {}, "weights");
    communicate({CollectiveKind::all_gather, gatherer, own.compute, own.shard_elements(), shard, whole});
  }
  return whole;
}

Ref StateWriter::open_gradient(int chunk) {
  const int64_t bytes = chunk_at(chunk).elements * size_of(DType::f32);
  const Ref whole = add_gradient(chunk, "", bytes, Holding::gradient);
  if (chunk_at(chunk).ranks == 1 && sums_[chunk]) {
    copy(sums_[chunk], whole, bytes);
  } else {
    launch(compute_stream, kernels::Zero{.bytes = bytes, .out = whole});
  }
  return whole;
}

void StateWriter::close_gradient(int chunk, Ref whole, bool last) {
  const Chunk& own = chunk_at(chunk);
  const int64_t bytes = gradient_shard_bytes(chunk);
  Ref& sum = sums_[chunk];
  Ref shard = whole;
  draining_ = {whole};
  if (own.ranks > 1) {
    keep_first(own.copied_gradient, whole, bytes * own.ranks);
    const bool becomes_sum = !sum && !on_host(chunk);
    shard = add_gradient(chunk, ".shard", bytes, becomes_sum ? Holding::other : Holding::gradient_shard);
    draining_.push_back(shard);
    const int reducer = context_.communicators.along(own.replicas);
    communicate({CollectiveKind::reduce_scatter, reducer, DType::f32, own.shard_elements(), whole, shard});
    if (sum) {
      const Ref earlier =
          on_host(chunk) ? draining_.emplace_back(add_gradient(chunk, ".earlier", bytes, Holding::earlier_sum)) : sum;
      if (on_host(chunk)) copy(sum, earlier, bytes);
      launch(on_host(chunk) ? to_host_stream : communicator_stream(reducer), kernels::Add{.count = own.shard_elements(),
                                                                                          .type = DType::f32,
                                                                                          .b_type = DType::f32,
                                                                                          .a = earlier,
                                                                                          .b = shard,
                                                                                          .out = earlier});
      shard = earlier;
    }
  }
  if (!on_host(chunk)) {
    sum = shard;
    return;
  }
  if (last && !is_shared(chunk)) add_squares(to_host_stream, chunk, shard);
  if (!sum) sum = add_gradient(chunk, ".sum", bytes, Holding::other, Pool::host);
  copy(shard, sum, bytes);
}

void StateWriter::add_squares(Stream stream, int chunk, Ref shard) {
  add_squares(stream, shard, chunk_at(chunk).shard_elements());
}

void StateWriter::add_squares(Stream stream, Ref values, int64_t count) {
  kernels::Sum sum{.count = count, .squares = true, .in = values, .total = squares_};
  if (const int64_t bytes = workspace_grant(sum, context_.sharded.plan.target); bytes > 0) {
    sum.workspace = {draining_.emplace_back(unplaced.add_buffer("workspace", bytes, BufferUse::scratch)), bytes};
  }
  launch(stream, sum);
}

// Zero times an overflow's infinite mark is a NaN, which reaches every rank's gradient norm and so stops the update.
void StateWriter::report_ranges() {
  const Range bytes = context_.model.ports.ranges;
  if (bytes.empty()) return;
  const Ref ranges = port(PortLayout::feeds).advanced(bytes.begin);
  const int64_t count = bytes.size() / size_of(DType::f32);
  copy(ranges, port(PortLayout::host_feeds).advanced(bytes.begin), bytes.size());
  launch(compute_stream, kernels::Scale{.count = count, .type = DType::f32, .factor = 0, .data = ranges});
  add_squares(compute_stream, ranges, count);
}

// The gradient's sum of squares has its own buffer, so that streams adding to it and to the loss need not wait.
void StateWriter::begin_step(bool training) {
  copy(port(PortLayout::host_feeds), port(PortLayout::feeds), port_bytes(PortLayout::feeds));
  launch(compute_stream, kernels::Zero{.bytes = port_bytes(PortLayout::totals), .out = port(PortLayout::totals)});
  if (!training) return;
  // Here rather than after the update, so that the all-gathers overlap the forward pass.
  gather_lasting_weights(false);
  squares_ = unplaced.add_buffer("gradient squares", sizeof(double), BufferUse::scratch);
  launch(compute_stream, kernels::Zero{.bytes = sizeof(double), .out = squares_});
}

// Every holder gets the same bits, and so makes the same update. Only the first adds them to the gradient norm.
void StateWriter::sum_across_pipeline(int chunk) {
  const std::vector<int>& pipeline_ranks = context_.model.chunk_pipeline_ranks[chunk];
  const int64_t bytes = gradient_shard_bytes(chunk);
  const Ref shard = on_host(chunk) ? add_gradient(chunk, ".shared", bytes, Holding::other) : sums_[chunk];
  if (on_host(chunk)) copy(sums_[chunk], shard, bytes);
  communicate({CollectiveKind::all_reduce, context_.communicators.along(0, pipeline_ranks), DType::f32,
               chunk_at(chunk).shard_elements(), shard, shard});
  if (pipeline_rank_ == pipeline_ranks.front()) add_squares(compute_stream, chunk, shard);
  if (on_host(chunk)) copy(shard, sums_[chunk], bytes);
}

// Ranks that do the same work have the same sums, which must count once. Neighbouring sums share a kernel.
void StateWriter::drop_repeated_sums() {
  const ShardedGraph& sharded = context_.sharded;
  std::map<int64_t, Axes> repeated;  // By offset.
  for (const Result& result : sharded.graph.results) {
    if (result.kind != Result::Kind::sum) continue;
    repeated[port_of(result.tensor).offset] =
        axes_with(sharded.shardings[result.tensor], Layout::Kind::replicated, sharded.plan.mesh);
  }
  for (auto first = repeated.begin(), end = first; first != repeated.end(); first = end) {
    end = std::find_if(first, repeated.end(), [&](const auto& sum) { return sum.second != first->second; });
    keep_first(first->second, port(PortLayout::totals).advanced(first->first),
               (end == repeated.end() ? port_bytes(PortLayout::totals) : end->first) - first->first);
  }
}

void StateWriter::sum_totals(bool training) {
  const ShardedGraph& sharded = context_.sharded;
  for (int chunk = static_cast<int>(sums_.size()); chunk-- > 0;) {
    if (!sums_[chunk]) continue;
    if (is_shared(chunk)) {
      sum_across_pipeline(chunk);
    } else if (!on_host(chunk)) {
      add_squares(compute_stream, chunk, sums_[chunk]);
    }
  }
  drop_repeated_sums();
  if (training) {
    report_ranges();
    const Ref total = port(PortLayout::totals).advanced(offsetof(StepTotals, gradient_squares));
    unplaced.program.instructions.push_back({compute_stream, Copy{squares_, total, sizeof(double)}});
  }
  if (sharded.plan.mesh.ranks() > 1) {
    communicate({CollectiveKind::all_reduce, context_.communicators.across_pipeline(all_axes), DType::f64,
                 port_bytes(PortLayout::totals) / size_of(DType::f64), port(PortLayout::totals),
                 port(PortLayout::totals)});
  }
  copy(port(PortLayout::totals), port(PortLayout::host_totals), port_bytes(PortLayout::totals));
}

Ref StateWriter::rounded_weights(int chunk) {
  const Chunk& own = chunk_at(chunk);
  if (own.compute == DType::f32) return {};
  if (!on_host(chunk) || state_.placements[chunk].weights == WeightPlacement::host_shard)
    return state_.chunks[chunk].shard;
  // Triple buffering, so that the host updates one chunk while others are copied to the device.
  staged_.push_back(
      add_weights(chunk, "leaving", own.shard_elements() * size_of(own.compute), Holding::other, Pool::host));
  if (staged_.size() > 3) staged_.pop_front();
  for (const Ref& staged : staged_) unplaced.held_until[staged.slot] = unplaced.size();
  return staged_.back();
}

void StateWriter::deliver_weights(int chunk, Ref rounded) {
  const Chunk& own = chunk_at(chunk);
  const ChunkBuffers& buffers = state_.chunks[chunk];
  if (const Ref& fresh = rounded ? rounded : buffers.master; fresh != buffers.shard) {
    copy(fresh, buffers.shard, own.shard_elements() * size_of(own.compute));
  }
}

void StateWriter::gather_lasting_weights(bool frozen_too) {
  for (int chunk = 0; chunk < std::ssize(state_.chunks); ++chunk) {
    const Chunk& own = chunk_at(chunk);
    const ChunkBuffers& buffers = state_.chunks[chunk];
    if (!buffers.gathered || own.ranks == 1 || (own.frozen() && !frozen_too)) continue;
    communicate({CollectiveKind::all_gather, context_.communicators.along(own.replicas), own.compute,
                 own.shard_elements(), buffers.shard, buffers.gathered});
  }
}

Update StateWriter::update_of(int chunk) const {
  return {.group = chunk_at(chunk).group,
          .count = chunk_at(chunk).shard_elements(),
          .step = port(on_host(chunk) ? PortLayout::host_feeds : PortLayout::feeds),
          .totals = port(on_host(chunk) ? PortLayout::host_totals : PortLayout::totals),
          .gradient = sums_[chunk],
          .weights = state_.chunks[chunk].master,
          .slots = state_.chunks[chunk].slots,
          .direction_type = chunk_at(chunk).compute};
}

void StateWriter::update(int chunk, Ref direction) {
  Update update = update_of(chunk);
  update.direction = direction;
  update.rounded = rounded_weights(chunk);
  for (const Kernel& kernel : context_.optimizer->kernels(update)) launch(stream_of(chunk), kernel);
  deliver_weights(chunk, update.rounded);
}

void StateWriter::update_all() {
  std::vector<int> of_matrices;
  for (int chunk = 0; chunk < std::ssize(state_.chunks); ++chunk) {
    if (!state_.chunks[chunk].master || chunk_at(chunk).frozen()) continue;
    if (context_.optimizer->matrix_rule(chunk_at(chunk).group) != nullptr) {
      of_matrices.push_back(chunk);
    } else {
      update(chunk);
    }
  }
  if (!of_matrices.empty()) update_matrices(of_matrices);
}

void StateWriter::sync_weights(int chunk) {
  const Chunk& own = chunk_at(chunk);
  const Ref rounded = rounded_weights(chunk);
  if (rounded) {
    launch(stream_of(chunk), kernels::Convert{.count = own.shard_elements(),
                                              .in_type = DType::f32,
                                              .out_type = own.compute,
                                              .in = state_.chunks[chunk].master,
                                              .out = rounded});
  }
  deliver_weights(chunk, rounded);
}

}  // namespace tessera::lowering
