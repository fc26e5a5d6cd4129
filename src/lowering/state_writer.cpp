#include "state_writer.hpp"

#include <fmt/core.h>

#include <cstddef>

#include "tessera/sharding/shard.hpp"

namespace tessera::lowering {

StateWriter::StateWriter(const Context& context, const StateLayout& state, int device)
    : context_(context), state_(state), device_(device), sums_(state.chunks.size()) {
  draft.program.buffers = state.buffers;
}

Ref StateWriter::add_buffer(int chunk, const char* part, int64_t bytes, Pool pool) {
  return draft.add_buffer(fmt::format("chunk.{}.{}", chunk, part), bytes, pool);
}

void StateWriter::copy(Ref from, Ref to, int64_t bytes) {
  const bool to_host = draft.program.buffers[to.slot].pool == Pool::host;
  draft.program.instructions.push_back({to_host ? to_host_stream : to_device_stream, Copy{from, to, bytes}});
}

void StateWriter::communicate(const Collective& collective) {
  draft.program.instructions.push_back({communicator_stream(collective.communicator), collective});
}

// Copies along these axes are about to be summed.
void StateWriter::keep_first(Axes axes, Ref data, int64_t bytes) {
  if (axes == 0) return;
  const int64_t offset = context_.model.feed_layout.coordinates + position_along(axes, context_.model.graph).offset;
  launch(compute_stream, kernels::KeepFirst{.bytes = bytes, .part = state_.feeds.advanced(offset), .data = data});
}

Ref StateWriter::fetch_weights(int chunk) {
  const Chunk& own = chunk_at(chunk);
  const int64_t shard_bytes = own.shard_elements() * size_of(own.compute);
  const Ref whole = add_buffer(chunk, "whole", shard_bytes * own.ranks);
  Ref shard = state_.chunks[chunk].shard;
  if (state_.homes[chunk].weights == WeightHome::host_shard) {
    const Ref arrived = own.ranks == 1 ? whole : add_buffer(chunk, "arriving", shard_bytes);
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
  const Ref whole = add_buffer(chunk, "gradient", bytes);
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
    shard = draining_.emplace_back(add_buffer(chunk, "gradient.shard", bytes));
    const int reducer = context_.communicators.along(own.replicas);
    communicate({CollectiveKind::reduce_scatter, reducer, DType::f32, own.shard_elements(), whole, shard});
    if (sum) {
      const Ref earlier = on_host(chunk) ? draining_.emplace_back(add_buffer(chunk, "gradient.earlier", bytes)) : sum;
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
  if (!sum) sum = add_buffer(chunk, "gradient.sum", bytes, Pool::host);
  copy(shard, sum, bytes);
}

void StateWriter::add_squares(Stream stream, int chunk, Ref shard) {
  kernels::Sum sum{.count = chunk_at(chunk).shard_elements(), .squares = true, .in = shard, .total = squares_};
  if (const int64_t bytes = workspace_grant(sum, context_.sharded.plan.target); bytes > 0) {
    sum.workspace = {draining_.emplace_back(draft.add_buffer("workspace", bytes)), bytes};
  }
  launch(stream, sum);
}

// The squares are apart from the loss, so that the streams that add to them need not wait for each other.
void StateWriter::begin_step(bool training) {
  copy(state_.host_feeds, state_.feeds, context_.model.feed_layout.bytes);
  launch(compute_stream, kernels::Zero{.bytes = sizeof(StepTotals), .out = state_.totals});
  if (!training) return;
  // Here rather than after the update, so that the forward pass hides it.
  gather_lasting_weights(false);
  squares_ = draft.add_buffer("gradient squares", sizeof(double));
  launch(compute_stream, kernels::Zero{.bytes = sizeof(double), .out = squares_});
}

// Each device gets the same bits, and so takes the same step. The first counts them in the norm.
void StateWriter::sum_across_devices(int chunk) {
  const std::vector<int>& devices = context_.model.chunk_devices[chunk];
  const int64_t bytes = gradient_shard_bytes(chunk);
  const Ref shard = on_host(chunk) ? add_buffer(chunk, "gradient.shared", bytes) : sums_[chunk];
  if (on_host(chunk)) copy(sums_[chunk], shard, bytes);
  communicate({CollectiveKind::all_reduce, context_.communicators.along(0, devices), DType::f32,
               chunk_at(chunk).shard_elements(), shard, shard});
  if (device_ == devices.front()) add_squares(compute_stream, chunk, shard);
  if (on_host(chunk)) copy(shard, sums_[chunk], bytes);
}

void StateWriter::sum_totals(bool training) {
  const ShardedGraph& sharded = context_.sharded;
  for (int chunk = static_cast<int>(sums_.size()); chunk-- > 0;) {
    if (!sums_[chunk]) continue;
    if (is_shared(chunk)) {
      sum_across_devices(chunk);
    } else if (!on_host(chunk)) {
      add_squares(compute_stream, chunk, sums_[chunk]);
    }
  }
  const Sharding& loss = sharded.homes[sharded.graph.nodes.back().outputs.front()];
  keep_first(axes_with(loss, Layout::Kind::replicated, sharded.plan.mesh), state_.totals, sizeof(StepTotals));
  if (training) {
    const Ref total = state_.totals.advanced(offsetof(StepTotals, gradient_squares));
    draft.program.instructions.push_back({compute_stream, Copy{squares_, total, sizeof(double)}});
  }
  if (sharded.plan.mesh.ranks() > 1) {
    communicate({CollectiveKind::all_reduce, context_.communicators.across_pipeline(both_axes), DType::f64,
                 sizeof(StepTotals) / sizeof(double), state_.totals, state_.totals});
  }
  copy(state_.totals, state_.host_totals, sizeof(StepTotals));
}

Ref StateWriter::rounded_weights(int chunk) {
  const Chunk& own = chunk_at(chunk);
  if (own.compute == DType::f32) return {};
  if (!on_host(chunk) || state_.homes[chunk].weights == WeightHome::host_shard) return state_.chunks[chunk].shard;
  // Three take turns, so that the host steps one chunk while others travel.
  staged_.push_back(add_buffer(chunk, "leaving", own.shard_elements() * size_of(own.compute), Pool::host));
  if (staged_.size() > 3) staged_.pop_front();
  for (const Ref& staged : staged_) draft.held_until[staged.slot] = draft.size();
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
    if (!buffers.gathered || own.ranks == 1 || (own.frozen && !frozen_too)) continue;
    communicate({CollectiveKind::all_gather, context_.communicators.along(own.replicas), own.compute,
                 own.shard_elements(), buffers.shard, buffers.gathered});
  }
}

void StateWriter::update(int chunk) {
  const OptimizerSettings& optimizer = *context_.optimizer;
  const ChunkBuffers& own = state_.chunks[chunk];
  const bool adam = optimizer.kind == OptimizerKind::adamw;
  const Ref rounded = rounded_weights(chunk);
  launch(on_host(chunk) ? host_stream : compute_stream,
         kernels::OptimizerStep{.count = chunk_at(chunk).shard_elements(),
                                .adam = adam,
                                .beta1 = adam ? optimizer.beta1 : optimizer.momentum,
                                .beta2 = optimizer.beta2,
                                .epsilon = static_cast<float>(optimizer.epsilon),
                                .weight_decay = chunk_at(chunk).decays ? static_cast<float>(optimizer.weight_decay) : 0,
                                .clip_norm = static_cast<float>(optimizer.clip_norm),
                                .step = on_host(chunk) ? state_.host_feeds : state_.feeds,
                                .totals = on_host(chunk) ? state_.host_totals : state_.totals,
                                .gradient = sums_[chunk],
                                .weights = own.master,
                                .first_moment = own.first_moment,
                                .second_moment = own.second_moment,
                                .rounded = rounded});
  deliver_weights(chunk, rounded);
}

void StateWriter::publish(int chunk) {
  const Chunk& own = chunk_at(chunk);
  const Ref rounded = rounded_weights(chunk);
  if (rounded) {
    launch(on_host(chunk) ? host_stream : compute_stream, kernels::Convert{.count = own.shard_elements(),
                                                                           .in_type = DType::f32,
                                                                           .out_type = own.compute,
                                                                           .in = state_.chunks[chunk].master,
                                                                           .out = rounded});
  }
  deliver_weights(chunk, rounded);
}

}  // namespace tessera::lowering
