#pragma once

#include "tessera/checkpoint/state_shards.hpp"
#include "tessera/execute/executor.hpp"
#include "tessera/lowering/lower.hpp"
#include "tessera/sharding/shard.hpp"

namespace tessera {

// Maps the tensors that files name onto this rank's shards of the chunks.
class ModelState : public StateShards {
 public:
  ModelState(const CompiledModel& model, const Mesh& mesh, int rank, Device& device, const Executor& executor);

  const StateLayout& layout() const { return layout_; }

  // Zeroes the shards, padding and moments included, and writes the graph's constants.
  void reset();
  // Each value is a function of the seed, the tensor's name and the element's place in it.
  void initialise(uint64_t seed);
  // Collective: fails unless all ranks that hold the same part of a chunk hold the same bits.
  void check_replicas(const Job& job) const;

  const std::vector<StoredTensor>& tensors() const override { return tensors_; }
  std::vector<StateKind> kinds() const override;
  bool frozen(size_t tensor) const override;
  std::vector<Range> held(size_t tensor, Range within, int rank) const override;
  bool repeats(size_t tensor, int rank) const override;
  void read(size_t tensor, StateKind kind, Range within, std::span<float> values) const override;
  void write(size_t tensor, StateKind kind, Range within, std::span<const float> values) override;

 private:
  struct Location {
    const Piece* piece;
    size_t parameter;
    int64_t first;  // The piece's place in the whole parameter.
  };

  ShardMap map_of(size_t tensor, int rank) const;
  Range shard_range(int chunk, int rank) const;
  // What a rank keeps of these elements, counted from the start of the parameter as it computes with it.
  Range kept(size_t tensor, Range within, int rank) const;
  std::byte* address(size_t tensor, StateKind kind, Range within, int64_t count) const;
  uint64_t checksum(const Ref& buffer) const;

  const CompiledModel& model_;
  const Mesh& mesh_;
  int rank_;
  const StateLayout& layout_;
  Device& device_;
  const Executor& executor_;
  std::vector<StoredTensor> tensors_;
  std::vector<Location> locations_;
};

}  // namespace tessera
