#include <algorithm>

#include "block_exchange.hpp"
#include "checkpoint_file.hpp"
#include "tessera/checkpoint/checkpoint_reader.hpp"
#include "tessera/checkpoint/state_subset.hpp"
#include "tessera/comm/ask_first_rank.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

void require_same_tensors(const fs::path& file, const CheckpointIndex& index, const std::string& slot,
                          const StateShards& state) {
  const std::string group = group_of(slot);
  std::map<std::string, Shape> stored;
  for (const StoredTensor& tensor : index.members(group)) stored[tensor.name] = tensor.shape;
  for (const StoredTensor& tensor : tensors_with(slot, state)) {
    const auto found = stored.find(tensor.name);
    if (found == stored.end()) refuse("{}: lacks {}{}, which this model needs", file.string(), group, tensor.name);
    if (found->second != tensor.shape) {
      refuse("{}: {}{} has shape {}, and this model needs {}", file.string(), group, tensor.name,
             describe(found->second), describe(tensor.shape));
    }
    stored.erase(found);
  }
  if (slot == weights_slot && !stored.empty())
    refuse("{}: holds {}{}, which this model lacks", file.string(), group, stored.begin()->first);
}

// Why the file's moments cannot be used, if they cannot. It is all of them or none: SGD's momentum is not AdamW's first
// moment, and all tensors share one correction of the moments' bias.
std::optional<std::string> obstacle_to_moments(const CheckpointIndex& index, const StateShards& state) {
  if (!std::ranges::is_permutation(index.slots(), state.slots())) return "holds the state of another optimizer";
  for (const std::string& slot : state.slots()) {
    if (slot == weights_slot) continue;
    std::set<std::string> trained;
    for (const StoredTensor& tensor : index.members(group_of(slot))) trained.insert(tensor.name);
    for (const StoredTensor& tensor : tensors_with(slot, state)) {
      if (!trained.contains(tensor.name))
        return fmt::format("has no optimizer state for {}, which was frozen", tensor.name);
    }
  }
  return std::nullopt;
}

void zero_moments(StateShards& state, int rank) {
  const std::vector<float> zeros(checkpoint_staging_bytes / sizeof(float));
  for (const std::string& slot : state.slots()) {
    for (size_t tensor = 0; slot != weights_slot && tensor < state.tensors().size(); ++tensor) {
      if (!state.has(tensor, slot)) continue;
      for (const Range block : blocks_of(state.tensors()[tensor], std::ssize(zeros))) {
        const int64_t count = total_size(state.held(tensor, block, rank));
        if (count > 0) state.write(tensor, slot, block, std::span(zeros).first(count));
      }
    }
  }
}

Restore load_file(const fs::path& file, const CheckpointReader& reader, Restore what, StateShards& state,
                  const Job& job) {
  const CheckpointIndex& index = reader.index();
  const std::optional<std::string> obstacle = obstacle_to_moments(index, state);
  const auto slots = what == Restore::everything && !obstacle ? state.slots() : std::vector{weights_slot};
  job.agree([&] {
    for (const std::string& slot : slots) require_same_tensors(file, index, slot, state);
    if (what == Restore::everything && obstacle) {
      warn(fmt::format("{}: {}; this optimizer's moments start at zero", file.string(), *obstacle));
      zero_moments(state, job.rank());
    }
  });
  const ArrayFinder position_of(index, state);
  scatter_blocks(state, slots, index.block_bytes / 4, job, [&](const StateBlock& block, std::span<float> values) {
    reader.read_block(index.arrays[position_of(block)], block.number, std::as_writable_bytes(values));
  });
  return obstacle ? Restore::weights : what;
}

}  // namespace

std::unique_ptr<CheckpointReader> open_on_all_ranks(const fs::path& file, const Job& job) {
  const std::string index = ask_first_rank(job, [&] { return pack(read_checkpoint_index(file)); });
  std::unique_ptr<CheckpointReader> reader;
  job.agree([&] {
    await(file);
    try {
      reader = std::make_unique<CheckpointReader>(file, unpack_checkpoint_index(index));
    } catch (const Error& error) {  // Rank 0 has opened it, so this is not damage.
      fail("{}", error.what());
    }
  });
  return reader;
}

void verify_share(const CheckpointReader& reader, const Job& job) {
  if (job.rank() == 0) reader.header();
  reader.verify(job.rank(), job.size());
}

void verify_checkpoint(const fs::path& file, const Job& job) {
  heartbeat("checking a checkpoint");
  const auto reader = open_on_all_ranks(file, job);
  job.agree([&] { verify_share(*reader, job); });
}

Restore load_checkpoint(const fs::path& file, Restore what, StateShards& state, const Job& job) {
  heartbeat("loading a checkpoint");
  const auto reader = open_on_all_ranks(file, job);
  const fs::path base_file = ask_first_rank(job, [&] { return reader->base_file().value_or("").string(); });
  if (base_file.empty()) return load_file(file, *reader, what, state, job);
  const auto base = open_on_all_ranks(base_file, job);
  std::set<std::string> names;
  for (const StoredTensor& tensor : base->index().members(group_of(weights_slot))) names.insert(tensor.name);
  const auto is_in_base = [&](size_t tensor) { return names.contains(state.tensors()[tensor].name); };
  StateSubset frozen(state, is_in_base), rest(state, std::not_fn(is_in_base));
  job.agree([&] {
    for (size_t tensor = 0; what == Restore::everything && tensor < state.tensors().size(); ++tensor) {
      if (is_in_base(tensor) == state.in_base(tensor)) continue;
      refuse(
          "{}: {} is {} in this run, which lora.rank and lora.also_train cannot change; use model.init_from for a new "
          "run",
          file.string(), state.tensors()[tensor].name, is_in_base(tensor) ? "frozen" : "not in the frozen base");
    }
  });
  const Restore restored = load_file(file, *reader, what, rest, job);
  try {
    load_file(base_file, *base, Restore::weights, frozen, job);
  } catch (const SharedError& error) {
    throw SharedError(error.status(), fmt::format("{}. This is the frozen base. {}", error.what(), lost_base_advice));
  }
  return restored;
}

}  // namespace tessera
