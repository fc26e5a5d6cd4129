#include <algorithm>
#include <cmath>

#include "network_data.hpp"
#include "tasks.hpp"
#include "tessera/comm/number_bytes.hpp"
#include "tessera/data/normalization_file.hpp"
#include "tessera/hub/pretrained.hpp"
#include "tessera/setup/dataset_order.hpp"

namespace tessera {
namespace {

// Root mean squares, in the targets' own units and in the order of data.targets.
class ChannelErrors : public OutputMetric {
 public:
  ChannelErrors(const SampleData& data, Normalization normalization, std::vector<std::string> datasets)
      : data_(data), normalization_(std::move(normalization)), datasets_(std::move(datasets)) {}

  void add(const Batch& batch, const Outputs& outputs) override {
    const int64_t elements = element_count(outputs.shape), channels = outputs.shape.at(0),
                  start = outputs.first_row * elements;
    sums_.resize(2 * channels);
    const float* targets = batch.feed<float>("target_values").data() + start;
    const float* weights =
        batch.feeds.contains("target_weights") ? batch.feed<float>("target_weights").data() + start : nullptr;
    for (int64_t index = 0; index < std::ssize(outputs.values); ++index) {
      if (std::isnan(targets[index])) continue;
      const double error = double{outputs.values[index]} - targets[index],
                   weight = weights != nullptr ? weights[index] : 1;
      const int64_t channel = index % elements / (elements / channels);
      sums_[2 * channel] += weight * error * error;
      sums_[2 * channel + 1] += weight;
    }
  }

  std::vector<double> finish(const Job& job) const override {
    std::vector<double> sums(sums_.size()), errors;
    for (const std::string& text : job.gather_all(string_of<double>(sums_))) {
      std::ranges::transform(sums, numbers_from<double>(text), sums.begin(), std::plus());
    }
    for (size_t index = 0; index < sums.size(); index += 2)
      errors.push_back(sums[index + 1] > 0 ? std::sqrt(sums[index] / sums[index + 1]) : 0);
    to_own_units(errors, job);
    std::vector<double> ordered = errors;
    std::ranges::transform(channels_in_order_of(normalization_.sources.targets, datasets_), ordered.begin(),
                           [&](int64_t channel) { return errors.at(channel); });
    return ordered;
  }

 private:
  // A channel that was constant in training is predicted as that constant, whatever the network says. The network sees
  // its targets as 0, so its error comes from the validation data's own statistics.
  void to_own_units(std::vector<double>& errors, const Job& job) const {
    const std::vector<ChannelScale>& scales = normalization_.targets;
    std::vector<ChannelScale> found;
    if (std::ranges::count(scales, 0.0, &ChannelScale::deviation) > 0)
      found = data_.measure(Normalize::targets, job).targets;
    for (size_t channel = 0; channel < scales.size(); ++channel) {
      const auto [mean, deviation] = scales[channel];
      errors[channel] = deviation > 0 ? errors[channel] * deviation
                                      : std::hypot(found[channel].deviation, found[channel].mean - mean);
    }
  }

  const SampleData& data_;
  Normalization normalization_;
  std::vector<std::string> datasets_;
  std::vector<double>
      sums_;  // For each channel: its weighted squares, in the units that the network sees, and its weights.
};

// Classification or regression, by the network's loss.
class NetworkTask : public Task {
  std::string_view items() const override { return "samples"; }
  std::string_view changed_data() const override {
    return "data.train holds as many samples as before, but other ones";
  }
  bool counts_tokens() const override { return false; }

  // Weights from model.init_from expect the normalisation of their training, so data.normalize defaults to that.
  void inherit_settings(RunSetup& setup) const override {
    const std::string key = "data.normalize";
    const std::optional<std::filesystem::path>& source = setup.settings.model.init_from;
    if (!source || setup.deck.origin(key) != setup.deck.origin("")) return;
    if (setup.checkpoint) {
      setup.deck.supply(key, setup.header.deck.at(key), setup.checkpoint->string());
    } else if (const auto scales = read_pretrained_normalization(*source)) {
      const bool inputs = !scales->inputs.empty(), targets = !scales->targets.empty();
      if (inputs || targets)
        setup.deck.supply(key, !targets ? "inputs" : (inputs ? "both" : "targets"), source->string());
    }
  }

  void complete_header(RunSetup& setup, const Job& job) const override { complete_network_header(setup, job); }
  void record(const RunData& data, CheckpointHeader& header) const override {
    header.normalization = to_text(data.normalization);
  }

  RunData open_data(const RunSetup& setup, const HeldOut& files, const Job& job,
                    std::optional<Packing> /*train_packing*/) const override {
    const DataSettings& settings = setup.settings.data;
    NetworkSets sets = open_network_data(setup, std::nullopt, job);
    const SampleData* validated = settings.validation_fraction > 0 ? sets.train.get() : sets.validation.get();
    RunData data{.normalization = sets.normalization};
    if (settings.validation_fraction > 0) {
      job.agree([&] { split(std::move(sets.train), files, setup, data); });
    } else {
      data.train = std::move(sets.train);
      data.validation = std::move(sets.validation);
    }
    if (data.validation && is_regression(setup.architecture.network.loss))
      data.rmse = std::make_unique<ChannelErrors>(*validated, data.normalization, settings.targets);
    find_entries(data, settings, files, job);
    return data;
  }
  RunData open_inputs(const RunSetup& setup, const std::filesystem::path& file, bool marks_missing,
                      const Job& job) const override {
    NetworkSets sets = open_network_data(setup, file, job, marks_missing);
    RunData data{.normalization = sets.normalization, .input_channels = sets.validation->input_channels()};
    data.validation = std::move(sets.validation);
    return data;
  }
  int64_t count_samples(const RunSetup& setup, const HeldOut& files, const Job& job) const override {
    RunData data{.train = open_network_samples(setup, job)};
    if (setup.settings.data.validation_fraction > 0)
      job.agree([&] { split(std::move(data.train), files, setup, data); });
    return data.train->samples();
  }

  static void split(const std::shared_ptr<const DataSource>& whole, const HeldOut& files, const RunSetup& setup,
                    RunData& data) {
    const double fraction = setup.settings.data.validation_fraction;
    const std::vector<DataEntry> entries = entries_of(*whole, files, setup.settings.data.format);
    data.train = split_samples(whole, entries, {fraction, false});
    data.validation = split_samples(whole, entries, {fraction, true});
    if (data.train->samples() > 0 && data.validation->samples() > 0) return;
    refuse("{}: data.validation_fraction is {}, which leaves none of the {} samples for {}",
           setup.deck.origin("data.validation_fraction"), fraction, whole->samples(),
           data.train->samples() > 0 ? "validation" : "training");
  }
};

}  // namespace

const Task& network_task() {
  static const NetworkTask task;
  return task;
}

}  // namespace tessera
