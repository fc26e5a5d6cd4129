#pragma once

#include <deque>

#include "program_passes.hpp"

namespace tessera::lowering {

// Appends the instructions that move, sum and update one pipeline rank's chunks.
class StateWriter {
 public:
  StateWriter(const Context& context, const StateLayout& state, int pipeline_rank);

  UnplacedProgram unplaced;

  // These return the whole copy.
  Ref fetch_weights(int chunk);
  Ref open_gradient(int chunk);
  // Adds a whole gradient to the chunk's sum. `last` says that the step has no more for it.
  void close_gradient(int chunk, Ref whole, bool last);
  // The buffers that the last close_gradient left to other streams.
  const std::vector<Ref>& draining() const { return draining_; }

  void begin_step(bool training);
  // All-reduces the gradients of chunks that pipeline ranks share, then the results and the gradient norm.
  void sum_totals(bool training);
  void update_all();
  // From the master weights to this rank's shard.
  void sync_weights(int chunk);
  // All-gathers the chunks that are always kept whole.
  void gather_lasting_weights(bool frozen_too);

 private:
  const Chunk& chunk_at(int chunk) const { return context_.model.chunk_layout.chunks[chunk]; }
  bool on_host(int chunk) const { return state_.placements[chunk].optimizer == Pool::host; }
  Stream stream_of(int chunk) const { return on_host(chunk) ? host_stream : compute_stream; }
  bool is_shared(int chunk) const { return context_.model.chunk_pipeline_ranks[chunk].size() > 1; }
  int64_t gradient_shard_bytes(int chunk) const { return chunk_at(chunk).shard_elements() * size_of(DType::f32); }
  Ref port(int buffer) const { return state_.ports[buffer]; }
  int64_t port_bytes(int buffer) const { return context_.model.ports.buffers[buffer].bytes; }
  Ref port_of(TensorId tensor) const;
  Ref add_weights(int chunk, const char* part, int64_t bytes, Holding::Part holds, Pool pool = Pool::device);
  Ref add_gradient(int chunk, const char* suffix, int64_t bytes, Holding::Part holds, Pool pool = Pool::device);

  void launch(Stream stream, const Kernel& kernel) {
    unplaced.program.instructions.push_back({stream, Launch{kernel}});
  }
  void copy(Ref from, Ref to, int64_t bytes);
  void communicate(const Collective& collective);
  void keep_first(Axes axes, Ref data, int64_t bytes);
  void add_squares(Stream stream, int chunk, Ref shard);
  void add_squares(Stream stream, Ref values, int64_t count);
  void report_ranges();
  void sum_across_pipeline(int chunk);
  void drop_repeated_sums();
  Update update_of(int chunk) const;
  void update(int chunk, Ref direction = {});

  // These are in matrix_updates.cpp.
  void update_matrices(const std::vector<int>& chunks);
  void update_round(const std::vector<int>& chunks, const std::vector<size_t>& parameters);
  Ref exchange_directions(const Chunk& chunk, Ref directions);
  void transform_parameter(const Parameter& parameter, Ref shard);
  void transform_matrix(ParameterGroup group, const Shape& shape, DType type, Ref matrix);
  Ref convert(TensorId tensor, Ref value, const Sharding& from, const Sharding& to);

  // Where the optimizer puts the weights in their compute type; absent in fp32.
  Ref rounded_weights(int chunk);
  void deliver_weights(int chunk, Ref rounded);

  const Context& context_;
  const StateLayout& state_;
  int pipeline_rank_;
  std::vector<Ref> sums_;  // By chunk: this rank's shard of the gradient so far, where the optimizer is.
  Ref squares_;
  std::vector<Ref> draining_;
  std::map<Shape, int> matrix_routines_;
  std::deque<Ref> staged_;  // The latest host buffers of weights on their way to the device.
};

}  // namespace tessera::lowering
