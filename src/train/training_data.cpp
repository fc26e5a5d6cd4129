#include "training_data.hpp"

#include <algorithm>
#include <exception>
#include <numeric>
#include <set>

#include "tessera/comm/ask_first_rank.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/data/held_out.hpp"

namespace tessera {
namespace {

// One interpretation of data.train: its files and its packing.
struct TrainingChoice {
  HeldOut files;
  bool truncates_text = false;
};

// First a new run's interpretation, then those with which the checkpoint's run may have begun.
std::vector<TrainingChoice> choices_for(const RunSetup& setup) {
  const DataSettings& data = setup.settings.data;
  std::vector<TrainingChoice> choices = {{hold_out(data.train, data.validation, data.format)}};
  if (!setup.checkpoint) return choices;
  for (const std::vector<std::string>& others : {setup.header.data.held_out, std::vector<std::string>{}}) {
    HeldOut files = hold_out(data.train, others, data.format);
    const auto is_same = [&](const TrainingChoice& choice) { return choice.files.left_out == files.left_out; };
    if (std::ranges::none_of(choices, is_same)) choices.push_back({std::move(files)});
  }
  return choices;
}

// Older runs truncated long texts under automatic packing. That only matters if the data has documents.
bool may_truncate_text(const RunSetup& setup, const RunData& data) {
  return setup.header.data.truncates_text && setup.settings.data.packing == Packing::automatic && data.has_documents &&
         std::ranges::count(setup.settings.run.allow_change, "data.packing") == 0;
}

RunData open_choice(RunSetup setup, const TrainingChoice& choice, const Job& job) {
  job.agree([&] {
    if (!choice.files.kept.empty()) return;
    refuse(
        "{}: every file that data.train matches is in data.validation too, so nothing is left to train on. Narrow {}",
        setup.deck.origin("data.train"), "data.validation, or name the files outright to use them for both");
  });
  setup.settings.data.train = choice.files.kept;
  return task_of(setup.architecture)
      .open_data(setup, choice.files, job, choice.truncates_text ? std::optional(Packing::documents) : std::nullopt);
}

// The ranks share the reading.
std::vector<HashedItems> rehashed(const DataSource& data, std::vector<HashedItems> files, const Job& job) {
  heartbeat("fingerprinting the data");
  std::vector<int64_t> hashes(files.size());
  job.agree([&] {
    const Range own = share(std::ssize(files), job.size(), job.rank());
    for (int64_t file = own.begin; file < own.end; ++file) {
      hashes[file] = static_cast<int64_t>(data.hash(files[file].items));
    }
  });
  job.sum(hashes);
  for (size_t file = 0; file < files.size(); ++file) files[file].hash = static_cast<uint64_t>(hashes[file]);
  return files;
}

std::vector<HashedItems> hash_files(const DataSource& data, const Job& job) {
  std::vector<HashedItems> files;
  for (const DataFile& file : data.files()) {
    files.push_back({file.items});
    for (const int64_t seam : file.seams) {
      files.back().items.end = file.items.begin + seam;
      files.push_back({{file.items.begin + seam, file.items.end}});
    }
  }
  return rehashed(data, std::move(files), job);
}

// The first item of each range whose hash has changed.
std::vector<int64_t> differences(const std::vector<HashedItems>& before, const std::vector<HashedItems>& now) {
  std::vector<int64_t> starts;
  for (size_t file = 0; file < before.size(); ++file) {
    if (before[file].hash != now[file].hash) starts.push_back(before[file].items.begin);
  }
  return starts;
}

std::string list_of_files(const std::vector<std::string>& files) {
  return files.size() == 1 ? files.front() : fmt::format("{} and {} more", files.front(), files.size() - 1);
}

}  // namespace

TrainingData::TrainingData(const RunSetup& setup, const Job& job) : job_(job) {
  open(setup);
  record_.files = hash_files(train(), job);
  record_.samples = train().samples();
  record_.entry_starts = data_.entry_starts;
  if (setup.checkpoint) find_change(setup);
  find_position(setup);
}

void TrainingData::open(const RunSetup& setup) {
  std::vector<TrainingChoice> choices;
  job_.agree([&] { choices = choices_for(setup); });
  std::vector<std::string> in_both = choices.front().files.left_out;
  std::exception_ptr first_error;
  // A run goes on with the samples that it began with. Data that is none of those is read as for a new run.
  for (size_t index = 0; index < choices.size(); ++index) {
    const TrainingChoice choice = choices[index];
    try {
      RunData opened = open_choice(setup, choice, job_);
      const std::string found = ask_first_rank(job_, [&] { return opened.train->fingerprint(); });
      const bool older = !choice.truncates_text && may_truncate_text(setup, opened);
      if (older) choices.insert(choices.begin() + static_cast<int64_t>(index) + 1, {choice.files, true});
      const bool same = found == setup.header.data_fingerprint;
      if (index > 0 && !same) continue;
      // If both packings give the same samples, the run no longer needs the `truncates_text` flag.
      const bool differs = !data_.train || found != fingerprint_ || opened.train->samples() != train().samples();
      record_ = {.held_out = choice.files.left_out, .truncates_text = choice.truncates_text && differs};
      data_ = std::move(opened);
      fingerprint_ = found;
      if (same && !older) break;
    } catch (const SharedError& error) {
      if (error.status() != ExitStatus::bad_input) throw;
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (!data_.train) std::rethrow_exception(first_error);
  if (!record_.held_out.empty()) {
    note("data    held out for validation, though data.train matches: " + list_of_files(record_.held_out));
  }
  const std::set held_out(record_.held_out.begin(), record_.held_out.end());
  std::erase_if(in_both, [&](const std::string& file) { return held_out.contains(file); });
  if (!in_both.empty()) {
    warn(fmt::format("this run has trained on {} of data.validation from its start, and goes on doing so",
                     list_of_files(in_both)));
  }
  if (record_.truncates_text) {
    warn(
        "this run began with one sample a document, and keeps those samples. To train on the ends of long texts too, "
        "add run.allow_change=data.packing,data.train");
  }
}

void TrainingData::find_change(const RunSetup& setup) {
  const std::string_view items = task_of(setup.architecture).items();
  const std::string& stored = setup.header.data_fingerprint;
  const auto length = [](const std::string& text) { return text.substr(0, text.find('-')); };
  if (length(fingerprint_) != length(stored)) {
    change_ = fmt::format("data.train holds {} {}, and held {} before", length(fingerprint_), items, length(stored));
    return;
  }
  // By their place in the whole, so that files may be renamed, split and converted.
  const std::vector<HashedItems>& before = setup.header.data.files;
  const bool cut_alike = std::ranges::equal(before, record_.files, {}, &HashedItems::items, &HashedItems::items);
  const std::vector<int64_t> starts = differences(before, cut_alike ? record_.files : rehashed(train(), before, job_));
  if (fingerprint_ == stored && starts.empty()) {
    const std::vector<int64_t>& entries = setup.header.data.entry_starts;
    if (!entries.empty() && !record_.entry_starts.empty() && entries != record_.entry_starts)
      change_ = "data.train groups its files into other entries than before, which are weighted or split one by one";
    return;
  }
  change_ = task_of(setup.architecture).changed_data();
  if (starts.empty() || !cut_alike) return;
  const std::vector<DataFile> files = train().files();
  const auto first = std::ranges::find_if(files, [&](const DataFile& file) { return file.items.end > starts.front(); });
  *change_ += fmt::format(" (in {}{})", first->path.string(),
                          starts.size() > 1 ? fmt::format(" and {} more places", starts.size() - 1) : "");
}

void TrainingData::find_position(const RunSetup& setup) {
  const CheckpointHeader& header = setup.header;
  int64_t position = 0;
  if (setup.checkpoint) {
    position = header.data.position.value_or(header.step * std::stoll(header.deck.at("train.batch_size")));
    // Another data.sequence_length cuts the same tokens into other samples, and the share that is done stays.
    if (const int64_t before = header.data.samples; !change_ && before > 0) {
      position = static_cast<int64_t>(__int128_t{position} * record_.samples / before);
    }
  }
  record_.position = position;
  // A run keeps its order, however its files come to be stored.
  const ShuffleRuns kept{header.data.run_length, header.data.runs_in_window};
  const ShuffleRuns runs = setup.checkpoint && !change_ ? kept : train().shuffle_runs();
  record_.run_length = runs.length;
  record_.runs_in_window = runs.in_window;
  offset_ = position - header.step * setup.settings.train.batch_size;
}

void TrainingData::describe(const Settings& settings, int64_t last_step) const {
  note("data    " + train().summary());
  if (const std::string padding = train().describe_padding(); !padding.empty()) note("data    " + padding);
  if (settings.data.shuffle && record_.run_length > 1) {
    note(fmt::format(
        "data    its chunks are compressed, so the shuffle mixes {} runs of {} consecutive samples at a time",
        record_.runs_in_window, record_.run_length));
  }
  const std::vector<double>& weights = settings.data.weights;
  const auto drawn = static_cast<double>(offset_ + last_step * settings.train.batch_size);
  for (size_t entry = 0; entry < data_.train_entries.size(); ++entry) {
    const auto& [name, samples] = data_.train_entries[entry];
    const double part = weights[entry] / std::reduce(weights.begin(), weights.end());
    note(fmt::format("data    {:.3g}% from {}, which is {:.3g} passes over its {} samples", 100 * part, name,
                     part * drawn / static_cast<double>(std::max<int64_t>(samples.size(), 1)), samples.size()));
  }
}

void TrainingData::start(const Settings& settings, const BatchLayout& layout) {
  SampleOrder order{.repeat = true,
                    .shuffle = settings.data.shuffle,
                    .seed = settings.run.seed,
                    .skip_steps = settings.data.skip_steps,
                    .offset = offset_};
  if (order.shuffle) order.runs = {record_.run_length, record_.runs_in_window};
  for (size_t entry = 0; entry < data_.train_entries.size(); ++entry)
    order.mixture.push_back({data_.train_entries[entry].samples, settings.data.weights[entry]});
  reader_ = std::make_unique<BatchReader>(train(), layout, order);
}

Batch TrainingData::batch_of(int64_t step) {
  Batch batch;
  job_.agree([&] { batch = reader_->read(step - 1); });
  return batch;
}

}  // namespace tessera
