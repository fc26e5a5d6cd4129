#include "tessera/data/sample_data.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "sample_files.hpp"
#include "sample_statistics.hpp"
#include "tessera/core/error.hpp"
#include "tessera/kernels/step_values.hpp"
#include "tessera/storage/file_patterns.hpp"
#include "tessera/storage/spread_windows.hpp"

namespace tessera {
namespace {

// Checkpoints store the fingerprint, so these and the hashing below can never change.
constexpr int64_t fingerprint_windows = 16;
constexpr int64_t fingerprint_window_values = int64_t{1} << 18;
constexpr int64_t file_windows = 4;
constexpr int64_t file_window_values = int64_t{1} << 14;

std::unique_ptr<SampleFiles> open_files(const SampleRequest& request, bool only_first, bool vector_output,
                                        FileSurvey files = {}) {
  if (request.patterns.empty()) refuse("{} is missing; name HDF5 files or glob patterns", request.key);
  if (request.inputs.empty()) refuse("data.inputs is empty; name one or more HDF5 datasets");
  try {
    if (files.files.empty()) files.files = expand_patterns(request.patterns);
    if (only_first) files.files.resize(1);
    return std::make_unique<SampleFiles>(files, request, vector_output);
  } catch (const Error& error) {
    throw Error(error.status(), fmt::format("{}: {}", request.key, error.what()));
  }
}

void write_class_numbers(const FieldValues& found, int64_t classes, std::span<int32_t> numbers) {
  for (int64_t index = 0; index < std::ssize(numbers); ++index) {
    const double value = found.values[index];
    if (value < 0 || value >= static_cast<double>(classes) || value != std::floor(value)) {
      refuse("{} is {}, but the network has {} outputs, so a class number is a whole number from 0 to {}",
             found.place(index), value, classes, classes - 1);
    }
    numbers[index] = static_cast<int32_t>(value);
  }
}

// `sample` is all the inputs or all the targets, of which the field is some channels.
void write_normalized(const FieldValues& found, std::span<const ChannelScale> scales, std::span<float> sample) {
  const Field& field = found.field;
  for (int64_t channel = 0; channel < field.channels; ++channel) {
    const ChannelScale scale = scales.empty() ? ChannelScale{} : scales[field.first_channel + channel];
    if (scale.deviation == 0) continue;
    const std::span<const double> from = found.channel(channel);
    const std::span<float> to = sample.subspan((field.first_channel + channel) * field.pixels, field.pixels);
    for (int64_t pixel = 0; pixel < field.pixels; ++pixel) {
      const double value = (from[pixel] - scale.mean) / scale.deviation;
      if (std::abs(value) > std::numeric_limits<float>::max()) {
        refuse("{} is {}, which overflows fp32{}", found.place(channel * field.pixels + pixel), from[pixel],
               scales.empty() ? "; set data.normalize, or store it in larger units"
                              : " even when normalised as the training data is");
      }
      to[pixel] = static_cast<float>(value);
    }
  }
}

template <class Value>
std::span<Value> row_of(std::vector<Value>& rows, int64_t row, int64_t size) {
  return std::span(rows).subspan(row * size, size);
}

}  // namespace

struct SampleData::State {
  std::unique_ptr<SampleFiles> files;
  int64_t classes = 0;
  int64_t input_size = 0, target_size = 0;  // Values in one sample.
  bool class_targets = false, value_targets = false;
  Normalization normalization;

  // How many samples fit `bytes`, with what it takes to keep track of them.
  int64_t samples_in(int64_t bytes) const {
    constexpr int64_t bookkeeping = 128;
    return std::max<int64_t>(bytes / ((input_size + target_size) * int64_t{sizeof(float)} + bookkeeping), 1);
  }

  // Large blocks save decompressing chunks and opening files again, which one contiguous file does not need.
  int64_t block() const {
    const int64_t memory = files->request().memory_bytes;
    return samples_in(files->chunked() || files->file_count() > 1 ? memory / 2 : memory / 32);
  }

  uint64_t hash(Range samples, int64_t windows, int64_t window_values) const {
    std::vector<int64_t> chosen;
    const int64_t length = std::max<int64_t>(window_values / (input_size + target_size), 1);
    for (const Range window : spread_windows(samples, windows, length)) {
      for (int64_t sample = window.begin; sample < window.end; ++sample) chosen.push_back(sample);
    }
    // A sum, as the order in which channels come depends on how the files are cut.
    uint64_t sum = 0;
    files->read(chosen, [&](const FieldValues& found) {
      for (int64_t channel = 0; channel < found.field.channels; ++channel) {
        const std::array<int64_t, 3> place = {chosen[found.index], found.field.target ? 1 : 0,
                                              found.field.first_channel + channel};
        const std::span<const double> values = found.channel(channel);
        sum += XXH64(values.data(), values.size_bytes(), XXH64(place.data(), sizeof place, 0));
      }
    });
    return sum;
  }
};

ChannelSources sources_of(std::span<const FieldSummary> fields, std::string channel_axis) {
  ChannelSources sources{.channel_axis = std::move(channel_axis)};
  for (const FieldSummary& field : fields) {
    (field.target ? sources.targets : sources.inputs).push_back({field.name, field.channels});
  }
  return sources;
}

SampleShapes read_sample_shapes(const SampleRequest& request) {
  return open_files(request, true, false)->layout().shapes;
}

FileSurveyor SampleData::surveyor(const SampleRequest& request) {
  return {[&request] { return expand_patterns(request.patterns); },
          [&request](const std::filesystem::path& file) { return SampleFiles::survey(file, request); }};
}

SampleData::SampleData(const SampleRequest& request, const SampleShapes& shapes, int64_t classes,
                       const FileSurvey& survey)
    : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.files = open_files(request, false, shapes.target.size() == 1, survey);
  const SampleShapes& found = state.files->layout().shapes;
  const auto require = [&](const char* side, const Shape& in_file, const Shape& in_network) {
    if (in_file == in_network) return;
    refuse(
        "{0}: {1}: a sample's {2}s have shape {3}, channels first, but the network is built for {4}; check data.{2}s, "
        "data.channel_axis and data.{2}_shape",
        request.key, state.files->first_path(), side, describe(in_file), describe(in_network));
  };
  require("input", found.input, shapes.input);
  state.input_size = element_count(found.input);
  if (request.targets.empty()) return;
  // One number is one number, whether its shape is written [] or [1].
  if (element_count(found.target) > 1 || element_count(shapes.target) > 1) {
    require("target", found.target, shapes.target);
  }
  state.target_size = element_count(found.target);
  state.classes = classes;
  state.value_targets = request.loss == LossKind::mse;
  state.class_targets = !state.value_targets;
}

SampleData::~SampleData() = default;

std::vector<FieldSummary> SampleData::fields() const { return state_->files->summaries(); }

Normalization SampleData::measure(Normalize which, const Job& job) const {
  const State& state = *state_;
  const bool inputs = which == Normalize::inputs || which == Normalize::both;
  const bool targets = state.value_targets && (which == Normalize::targets || which == Normalize::both);
  Normalization result = measure_channels(*state.files, inputs, targets, state.block(), job);
  result.scalar_targets =
      state.value_targets && state.target_size == 1 && state.files->layout().fields.back().stored.empty();
  return result;
}

void SampleData::normalize_with(Normalization normalization) {
  const SampleFiles& files = *state_->files;
  const auto require = [&](const char* side, const std::vector<ChannelScale>& scales, const Shape& shape) {
    if (scales.empty() || std::ssize(scales) == shape.front()) return;
    refuse("{}: {}: its {} have {} channels, but the checkpoint normalises {}", files.request().key, files.first_path(),
           side, shape.front(), scales.size());
  };
  require("inputs", normalization.inputs, files.layout().shapes.input);
  if (state_->value_targets) require("targets", normalization.targets, files.layout().shapes.target);
  state_->normalization = std::move(normalization);
}

int64_t SampleData::samples() const { return state_->files->samples(); }

std::string SampleData::fingerprint() const {
  return fmt::format("{}-{:016x}", samples(),
                     state_->hash({0, samples()}, fingerprint_windows, fingerprint_window_values));
}

std::vector<DataFile> SampleData::files() const { return state_->files->files(); }

uint64_t SampleData::hash(Range items) const {
  const State& state = *state_;
  if (state.input_size + state.target_size <= file_window_values) {
    return state.hash(items, file_windows, file_window_values);
  }
  // Hash only the middle of large samples: with one sample a file, whole ones would mean reading all the data.
  uint64_t hash = 0;
  for (const Range window : spread_windows(items, file_windows, 1)) {
    const std::vector<double> values = state.files->read_middle(window.begin, file_window_values);
    hash = XXH64(values.data(), values.size() * sizeof(double), hash);
  }
  return hash;
}

std::string SampleData::summary() const {
  const SampleFiles& files = *state_->files;
  return fmt::format("{} samples of shape {} in {} file{}", samples(), describe(files.layout().shapes.input),
                     files.file_count(), files.file_count() > 1 ? "s" : "");
}

Batch SampleData::padding(int64_t rows) const {
  const State& state = *state_;
  Batch batch{.lacks_targets = !state.class_targets && !state.value_targets};
  batch.feeds["inputs"] = std::vector<float>(rows * state.input_size);
  if (batch.lacks_targets) return batch;
  batch.feeds["targets"] = std::vector<int32_t>(state.class_targets ? rows * state.target_size : rows, unscored);
  if (state.value_targets) batch.feeds["target_values"] = std::vector<float>(rows * state.target_size);
  return batch;
}

void SampleData::fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const {
  const State& state = *state_;
  std::vector<int64_t> samples;
  for (const auto& [sample, batch, row] : slots) {
    samples.push_back(sample);
    batch->scored += state.target_size;
    if (state.value_targets) batch->feed<int32_t>("targets")[row] = 0;
  }
  const auto write = [&](const FieldValues& found) {
    Batch& batch = *slots[found.index].batch;
    const int64_t row = slots[found.index].row;
    if (!found.field.target) {
      write_normalized(found, state.normalization.inputs, row_of(batch.feed<float>("inputs"), row, state.input_size));
    } else if (state.value_targets) {
      write_normalized(found, state.normalization.targets,
                       row_of(batch.feed<float>("target_values"), row, state.target_size));
    } else {
      write_class_numbers(found, state.classes, row_of(batch.feed<int32_t>("targets"), row, state.target_size));
    }
  };
  state.files->read(samples, write, stop);
}

int64_t SampleData::samples_read_together() const { return state_->files->kept_in_memory() ? 1 : state_->block(); }

}  // namespace tessera
