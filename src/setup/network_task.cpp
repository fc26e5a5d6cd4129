#include "channel_errors.hpp"
#include "network_data.hpp"
#include "tasks.hpp"
#include "tessera/data/normalization_file.hpp"
#include "tessera/hub/pretrained.hpp"

namespace tessera {
namespace {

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
    header.model_files = data.model_files;
  }

  RunData open_data(const RunSetup& setup, const HeldOut& files, const Job& job,
                    std::optional<Packing> /*train_packing*/) const override {
    const DataSettings& settings = setup.settings.data;
    NetworkSets sets = open_network_data(setup, std::nullopt, job);
    RunData data{.normalization = sets.normalization};
    job.agree([&] {
      data.model_files =
          setup.checkpoint ? setup.header.model_files : read_model_files({.init_from = setup.settings.model.init_from});
    });
    if (settings.validation_fraction > 0) {
      job.agree([&] { split(std::move(sets.train), files, setup, data); });
    } else {
      data.train = std::move(sets.train);
      data.validation = std::move(sets.validation);
    }
    if (data.validation && is_regression(setup.architecture.network.loss))
      data.errors = channel_errors(data.normalization, settings.targets, data.validation->samples());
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
