#pragma once

#include "tessera/checkpoint/state_shards.hpp"
#include "tessera/execute/executor.hpp"
#include "tessera/lowering/lower.hpp"
#include "tessera/sharding/shard.hpp"

namespace tessera {

// Maps the tensors that files name onto this rank's shards of the chunks and of the state tensors.
class ModelState : public StateShards {
 public:
  ModelState(const CompiledModel& model, const Mesh& mesh, int rank, Device& device, const Executor& executor);

  const StateLayout& layout() const { return layout_; }

  // Zeroes the shards, padding and optimizer slots included, and writes the graph's constants.
  void reset();
  // Each value is a function of the seed, the tensor's name and the element's place in it. By default all tensors
  // are wanted.
  void initialise(uint64_t seed, const std::function<bool(const std::string&)>& is_wanted = {});
  // Collective: fails unless all ranks that hold the same part of the state hold the same bits.
  void check_replicas(const Job& job) const;

  const std::vector<StoredTensor>& tensors() const override { return tensors_; }
  std::vector<std::string> slots() const override;
  bool has(size_t tensor, const std::string& slot) const override;
  bool in_base(size_t tensor) const override;
  std::vector<Range> held(size_t tensor, Range within, int rank) const override;
  bool repeats(size_t tensor, int rank) const override;
  void read(size_t tensor, const std::string& slot, Range within, std::span<float> values) const override;
  void write(size_t tensor, const std::string& slot, Range within, std::span<const float> values) override;

 private:
  struct Location {
    const Piece* piece;
    TensorId whole;                    // The parameter or state tensor.
    int64_t first = 0;                 // The piece's place in that.
    std::optional<ChunkOffset> place;  // A parameter's.
  };

  ShardMap map_of(size_t tensor, int rank) const;
  Ref port_of(TensorId tensor, int rank) const;
  Ref buffer_of(size_t tensor, const std::string& slot) const;
  DType stored_type(size_t tensor) const;
  // Both are ranges of the tensor's shard, as the rank computes with it. `stored_range` is what the rank's buffer
  // spans, and `kept` is the part of `within` that the rank stores.
  Range stored_range(size_t tensor, int rank) const;
  Range kept(size_t tensor, Range within, int rank) const;
  std::byte* address(size_t tensor, const std::string& slot, Range within, int64_t count) const;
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
