#include "tessera/data/sample_data.hpp"

#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>

#include "sample_batch.hpp"
#include "sample_statistics.hpp"
#include "tessera/core/error.hpp"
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

// For a network that gives a vector: the entries of data.axes that would make its targets one.
std::string advise_vector(const SampleFiles& files) {
  std::vector<std::string> entries;
  for (const std::string& name : files.request().targets) {
    const ColumnForm& column = files.columns()[column_named(files.columns(), name)];
    if (!column.has('s')) continue;
    entries.push_back(name + ":" + boost::replace_all_copy(column.letters.value_or(""), "s", "c"));
  }
  if (entries.empty()) return "";
  return fmt::format(". The last layer gives a vector, whose axis has the letter c, so write {} in data.axes",
                     fmt::join(entries, ", "));
}

}  // namespace

struct SampleData::State : BatchForm {
  std::unique_ptr<SampleFiles> files;

  // How many samples fit `bytes`, with what it takes to keep track of them.
  int64_t samples_in(int64_t bytes) const {
    constexpr int64_t bookkeeping = 128;
    return std::max<int64_t>(
        bytes / ((input_size + target_size * (weighted ? 2 : 1)) * int64_t{sizeof(float)} + bookkeeping), 1);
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
        const std::array<int64_t, 3> place = {chosen[found.index], static_cast<int64_t>(found.field.side),
                                              found.field.first_channel + channel};
        const std::span<const double> values = found.channel(channel);
        sum += XXH64(values.data(), values.size_bytes(), XXH64(place.data(), sizeof place, 0));
      }
    });
    return sum;
  }
};

ChannelSources sources_of(std::span<const FieldSummary> fields, std::string channel_axis, const SampleAxes& axes) {
  ChannelSources sources{.channel_axis = std::move(channel_axis)};
  for (const FieldSummary& field : fields) {
    (field.target ? sources.targets : sources.inputs).push_back({field.name, field.channels});
    if (field.timed && !field.target) sources.frames = {sources.frames.inputs + 1, axes.history, axes.lead};
  }
  return sources;
}

SampleShapes read_sample_shapes(const SampleRequest& request) {
  return open_files(request, true, false)->layout().shapes;
}

FileSurveyor SampleData::surveyor(const SampleRequest& request) {
  return {[&request] { return expand_patterns(request.patterns); },
          [&request](const std::filesystem::path& file) { return survey_samples(file, request); }};
}

SampleData::SampleData(const SampleRequest& request, const SampleShapes& shapes, int64_t classes,
                       const FileSurvey& survey)
    : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.files = open_files(request, false, shapes.target.size() == 1, survey);
  const SampleShapes& found = state.files->layout().shapes;
  const auto require = [&](const char* side, const Shape& in_file, const Shape& in_network, const std::string& advice) {
    if (in_file == in_network) return;
    refuse(
        "{0}: {1}: a sample's {2}s have shape {3}, channels first, but the network is built for {4}; check data.{2}s, "
        "data.channel_axis, data.axes and data.{2}_shape{5}",
        request.key, state.files->first_path(), side, describe(in_file), describe(in_network), advice);
  };
  require("input", found.input, shapes.input, "");
  state.input_size = element_count(found.input);
  state.marks_missing = request.marks_missing;
  if (request.targets.empty()) {
    const Field& last = state.files->layout().fields.back();
    if (last.side == Side::weight) state.mask_size = last.channels * last.pixels;
    return;
  }
  // One number is one number, whether its shape is written [] or [1].
  if (element_count(found.target) > 1 || element_count(shapes.target) > 1) {
    require("target", found.target, shapes.target, shapes.target.size() == 1 ? advise_vector(*state.files) : "");
  }
  state.target_size = element_count(found.target);
  state.classes = classes;
  state.loss = request.loss;
  state.weighted = !request.axes.loss_weights.empty();
  state.value_targets = is_regression(request.loss);
  state.class_targets = !state.value_targets;
}

SampleData::~SampleData() = default;

std::vector<FieldSummary> SampleData::fields() const { return state_->files->summaries(); }

bool SampleData::inputs_can_miss() const { return state_->files->inputs_can_miss(); }

std::vector<SampleData::InputChannel> SampleData::input_channels() const {
  std::vector<InputChannel> all;
  for (const Field& field : state_->files->layout().fields) {
    const bool moves = state_->files->columns()[field.column].has('t');
    for (int64_t channel = 0; field.side == Side::input && channel < field.channels; ++channel)
      all.push_back({field.name, channel, moves ? field.frame : -1});
  }
  return all;
}

Normalization SampleData::measure(Normalize which, const Job& job) const {
  const State& state = *state_;
  const bool inputs = which == Normalize::inputs || which == Normalize::both;
  const bool targets = state.value_targets && (which == Normalize::targets || which == Normalize::both);
  Normalization result = measure_channels(*state.files, inputs, targets, state.block(), job);
  const std::vector<ColumnForm>& columns = state.files->columns();
  result.scalar_targets = state.value_targets && state.target_size == 1 &&
                          columns[column_named(columns, state.files->request().targets.back())].stored.empty();
  return result;
}

void SampleData::normalize_with(Normalization normalization) {
  const SampleFiles& files = *state_->files;
  const auto require = [&](const char* side, const std::vector<ChannelScale>& scales, const Shape& shape) {
    if (scales.empty() || std::ssize(scales) == shape.front()) return;
    refuse(
        "{}: {}: its {} have {} channels, but the checkpoint normalises {}. To train on other channels, name the {} "
        "layer's tensors in model.reinitialize",
        files.request().key, files.first_path(), side, shape.front(), scales.size(),
        &scales == &normalization.inputs ? "first" : "last");
  };
  if (std::ssize(normalization.input_means) != files.layout().shapes.input.front()) normalization.input_means.clear();
  require("inputs", normalization.inputs, files.layout().shapes.input);
  if (state_->value_targets) require("targets", normalization.targets, files.layout().shapes.target);
  state_->normalization = std::move(normalization);
  if (state_->weighted && state_->value_targets) state_->weight_scale = WeightScale(files);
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

Trajectories SampleData::trajectories() const {
  return {state_->files->trajectory_starts(), state_->files->layout().frames - 1};
}

Batch SampleData::padding(int64_t rows) const { return state_->padding(rows); }

// A relative error is counted by whole samples.
std::optional<Batch> SampleData::padding_of_part(int64_t rows, const SamplePart& part) const {
  if ((part.of_targets && state_->loss == LossKind::relative_l2) || !state_->files->reads_in_parts(part))
    return std::nullopt;
  Batch batch = state_->for_part(part).padding(rows);
  batch.part = part;
  return batch;
}

void SampleData::fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const {
  if (slots.empty()) return;
  state_->for_part(slots.front().batch->part.value_or(SamplePart{})).fill(*state_->files, slots, stop);
}

// A reader holds a whole window, so that it decompresses each chunk once or twice an epoch.
ShuffleRuns SampleData::shuffle_runs() const {
  constexpr int64_t fewest_runs = 4;
  const State& state = *state_;
  if (state.files->kept_in_memory() || state.files->compressed_run() == 1) return {};
  const int64_t largest_window = state.samples_in(4 * state.files->request().memory_bytes);
  const int64_t length = std::clamp<int64_t>(largest_window / fewest_runs, 1, state.files->compressed_run());
  const int64_t in_window = std::max(state.block() / length, fewest_runs);
  return length == 1 || length * in_window >= samples() ? ShuffleRuns{} : ShuffleRuns{length, in_window};
}

int64_t SampleData::samples_read_together() const { return state_->files->kept_in_memory() ? 1 : state_->block(); }

}  // namespace tessera
