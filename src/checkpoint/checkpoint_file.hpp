#pragma once

#include <functional>
#include <memory>

#include "block_exchange.hpp"
#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/checkpoint/checkpoint_reader.hpp"
#include "tessera/checkpoint/state_subset.hpp"

// What saving, loading and the checkpoints' folder share.
namespace tessera {

inline constexpr int64_t usual_block_bytes = checkpoint_staging_bytes / 2;

// Collective. On return the file is complete and on the disk, but not yet verified.
void write_checkpoint_file(const std::filesystem::path& file, const CheckpointHeader& header, const StateShards& state,
                           const Job& job, int64_t block_bytes = usual_block_bytes);

// Collective.
std::unique_ptr<CheckpointReader> open_on_all_ranks(const std::filesystem::path& file, const Job& job);
// One rank's share of verify_checkpoint, on any thread.
void verify_share(const CheckpointReader& reader, const Job& job);

// What a step's checkpoint holds.
inline StateSubset without_base(const StateShards& state) {
  return {state, [&](size_t tensor) { return !state.in_base(tensor); }};
}

// For a file that rank 0 has seen: another node's view of a network file system can lag behind.
void await(const std::filesystem::path& file);

std::vector<StoredTensor> tensors_with(const std::string& slot, const StateShards& state);

// Finds the array that a block of the state belongs to.
class ArrayFinder {
 public:
  ArrayFinder(const CheckpointIndex& index, const StateShards& state) : state_(state) {
    for (size_t position = 0; position < index.arrays.size(); ++position) {
      positions_[index.arrays[position].path] = position;
    }
  }
  size_t operator()(const StateBlock& block) const {
    return positions_.at(group_of(block.slot) + state_.tensors()[block.tensor].name);
  }

 private:
  const StateShards& state_;
  std::map<std::string, size_t> positions_;
};

// The stages of write_checkpoint_file.
class CheckpointWriter {
 public:
  // Collective. Lays the file out, and writes all but the tensors. Only the names in `state` are used later.
  CheckpointWriter(const std::filesystem::path& file, const CheckpointHeader& header, const StateShards& state,
                   const Job& job, int64_t block_bytes = usual_block_bytes);

  // These two may run on another thread. Each block is written by one rank, which then syncs.
  void write(const StateBlock& block, std::span<const float> values);
  void sync() { output_->sync(); }
  // Collective. Writes the checksums.
  void complete();

 private:
  const Job& job_;
  CheckpointIndex index_;
  ArrayFinder position_of_;
  std::unique_ptr<File> output_;
};

// One step's save into a run's checkpoints/, all or nothing. Every call is collective.
class StepSave {
 public:
  StepSave(std::filesystem::path run_directory, CheckpointHeader header, Retention keep, const Job& job,
           std::function<void()> require_claim);

  // The file to write, and what it is to hold.
  std::filesystem::path partial_file() const;
  const CheckpointHeader& header() const { return header_; }
  // If `work` throws a SharedError, this removes the partial file and says that the step was not saved.
  void attempt(const std::function<void()>& work) const;
  // Gives the verified file its name, which it returns, and removes the checkpoints that are not to be kept.
  std::filesystem::path commit() const;

 private:
  std::filesystem::path run_directory_;
  CheckpointHeader header_;
  Retention keep_;
  const Job& job_;
  std::function<void()> require_claim_;
};

}  // namespace tessera
