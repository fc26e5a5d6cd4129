#include "stored_weights.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "tessera/checkpoint/checkpoint_reader.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

// One read takes in the gaps between the runs too, which is faster than a read for each.
std::span<const float> read_runs(const StoredWeight& weight, std::span<const Range> runs, std::span<float> staging) {
  const int64_t first = runs.front().begin;
  const auto values = staging.first(runs.back().end - first);
  weight.read(first, values);
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad != values.end()) {
    refuse("{}: element {} of tensor {} is {}; weights must be finite", weight.file, first + (bad - values.begin()),
           weight.name, *bad);
  }
  int64_t packed = 0;
  for (const Range& run : runs) {
    std::memmove(&values[packed], &values[run.begin - first], run.size() * sizeof(float));
    packed += run.size();
  }
  return values.first(packed);
}

void add_checkpoint_weights(StoredWeights& weights, const std::shared_ptr<const CheckpointReader>& reader,
                            const std::filesystem::path& file) {
  const std::string group = group_of(weights_slot);
  for (const auto& [name, shape] : reader->index().members(group)) {
    const auto read = [reader, path = group + name](int64_t first, std::span<float> values) {
      reader->read(path, first, values);
    };
    weights[name] = {shape, read, file, name};
  }
}

std::vector<float> mean_row(const StoredWeight& table) {
  const int64_t width = table.shape[1];
  std::vector<double> sums(width);
  std::vector<float> rows;
  for (const Range block : blocks_of({table.name, table.shape}, round_up(MiB, width))) {
    heartbeat("loading model.init_from");
    rows.resize(block.size());
    table.read(block.begin, rows);
    for (int64_t index = 0; index < block.size(); ++index) sums[index % width] += rows[index];
  }
  for (double& sum : sums) sum /= static_cast<double>(table.shape[0]);
  return {sums.begin(), sums.end()};
}

}  // namespace

bool is_embedding(const std::string& name) {
  return name == "transformer.wte.weight" || name == "wte.weight" || name == "model.embed_tokens.weight" ||
         name == "embed_tokens.weight";
}

StoredWeight::Bytes in_memory(std::string bytes) {
  const int64_t size = std::ssize(bytes);
  return {size, [all = std::move(bytes)](int64_t first, std::span<std::byte> part) {
            std::memcpy(part.data(), &all[first], part.size());
          }};
}

bool hold_the_same(const StoredWeight& one, const StoredWeight& other) {
  if (one.shape != other.shape) return false;
  std::vector<float> first, second;
  for (const Range block : blocks_of({one.name, one.shape}, MiB)) {
    heartbeat("loading model.init_from");
    first.resize(block.size());
    second.resize(block.size());
    one.read(block.begin, first);
    other.read(block.begin, second);
    if (first != second) return false;
  }
  return true;
}

StoredWeights checkpoint_weights(const std::filesystem::path& file) {
  StoredWeights weights;
  const auto reader = std::make_shared<const CheckpointReader>(file);
  if (const auto base = reader->base_file())
    add_checkpoint_weights(weights, std::make_shared<const CheckpointReader>(*base), *base);
  add_checkpoint_weights(weights, reader, file);
  return weights;
}

StoredWeight with_more_tokens(const StoredWeight& table, int64_t rows) {
  StoredWeight longer = table;
  longer.shape[0] = rows;
  // Only the ranks that hold a new row need the mean.
  longer.read = [table, mean = std::vector<float>()](int64_t first, std::span<float> values) mutable {
    const int64_t old = std::clamp<int64_t>(element_count(table.shape) - first, 0, std::ssize(values));
    if (old > 0) table.read(first, values.first(old));
    if (old < std::ssize(values) && mean.empty()) mean = mean_row(table);
    for (int64_t index = old; index < std::ssize(values); ++index)
      values[index] = mean[(first + index) % table.shape[1]];
  };
  return longer;
}

StoredWeight with_positions(const StoredWeight& table, int64_t rows) {
  StoredWeight resized = table;
  resized.shape[0] = rows;
  resized.read = [table](int64_t first, std::span<float> values) {
    const int64_t period = element_count(table.shape);
    for (int64_t start = first % period; !values.empty(); start = 0) {
      const int64_t count = std::min(std::ssize(values), period - start);
      table.read(start, values.first(count));
      values = values.subspan(count);
    }
  };
  return resized;
}

void load_stored_weights(const StoredWeights& weights, StateShards& state, int rank) {
  std::vector<float> staging(checkpoint_staging_bytes / 2 / sizeof(float));
  for (size_t tensor = 0; tensor < state.tensors().size(); ++tensor) {
    const auto weight = weights.find(state.tensors()[tensor].name);
    if (weight == weights.end()) continue;
    for (const Range block : blocks_of(state.tensors()[tensor], std::ssize(staging))) {
      heartbeat("loading model.init_from");
      const std::vector<Range> runs = state.held(tensor, block, rank);
      if (!runs.empty()) state.write(tensor, weights_slot, block, read_runs(weight->second, runs, staging));
    }
  }
}

}  // namespace tessera
