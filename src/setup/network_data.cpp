#include "network_data.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "shared_survey.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/hub/pretrained.hpp"
#include "tessera/hub/trained_values.hpp"
#include "tessera/models/layers.hpp"
#include "tessera/models/model.hpp"
#include "tessera/setup/dataset_order.hpp"

namespace tessera {
namespace {

enum class DataSet : uint8_t { train, validation };

SampleRequest request_for(const DataSettings& data, DataSet which, LossKind loss) {
  const bool training = which == DataSet::train;
  return {.key = training ? "data.train" : "data.validation",
          .patterns = training ? data.train : data.validation,
          .inputs = data.inputs,
          .targets = data.targets,
          .channel_axis = data.channel_axis,
          .loss = loss,
          .axes = data.axes};
}

SampleRequest without_targets(SampleRequest request, const std::filesystem::path& inputs) {
  request.key = "--input";
  request.patterns = {inputs.string()};
  request.targets.clear();
  return request;
}

// Rank 0 alone looks for the training files.
void complete_together(CheckpointHeader& header, const std::filesystem::path& file, bool continues,
                       const RunSetup& setup, const Job& job) {
  const DataSettings& data = setup.settings.data;
  job.on_first_rank([&] {
    if (architecture_of(header.deck, layer_kinds()).family != Family::network) return;
    complete_network_header(header, file, {data.train, setup.training ? data.normalize : Normalize::both, continues});
  });
  job.broadcast(header.normalization);
  job.broadcast(header.data_fingerprint);
}

class NetworkData {
 public:
  NetworkData(const RunSetup& setup, const Job& job)
      : setup_(setup),
        network_(setup.architecture.network),
        job_(job),
        weights_(setup.checkpoint.value_or(setup.settings.model.init_from.value_or("")).string()),
        data_(setup.settings.data) {
    read_stored_normalization();
    job.agree([&] {
      samples_ = samples_of(setup.architecture);
      channel_axis_ = setup.deck.resolved(setup.architecture).at("data.channel_axis");
      if (!stored_) return;
      // The weights list their inputs as the channels have them.
      const auto is_timed = [&](const std::string& name) {
        const auto found = data_.axes.letters.find(full_dataset_name(name));
        return found != data_.axes.letters.end() && found->second.find('t') != std::string::npos;
      };
      if (std::ranges::stable_partition(data_.inputs, is_timed).begin() != data_.inputs.begin())
        require_trained_frames(stored_->sources.frames);
      data_.inputs = ordered("data.inputs", stored_->sources.inputs, data_.inputs);
      data_.targets = ordered("data.targets", stored_->sources.targets, data_.targets);
      require_known_axis(stored_->sources);
    });
  }

  SampleRequest request(DataSet which) const { return request_for(data_, which, network_.loss); }

  std::unique_ptr<SampleData> open_samples(const SampleRequest& request) const {
    heartbeat("opening the data");
    std::unique_ptr<SampleData> opened;
    const FileSurvey survey = share_survey(SampleData::surveyor(request), job_);
    job_.agree([&] {
      opened = std::make_unique<SampleData>(request, samples_.shapes, samples_.classes, survey);
      require_known_units(*opened);
      if (!stored_) return;
      const ChannelSources found = sources_of(opened->fields(), channel_axis_, data_.axes);
      require_trained_channels(stored_->sources.inputs, found.inputs, "data.inputs", weights_);
      require_trained_channels(stored_->sources.targets, found.targets, "data.targets", weights_);
    });
    return opened;
  }

  // Both sets' headers are checked before the long pass over the training data.
  NetworkSets open(const SampleRequest& validation_request) const {
    const bool split = data_.validation_fraction > 0 && validation_request.patterns.empty();
    std::unique_ptr<SampleData> train = setup_.training || split ? open_samples(request(DataSet::train)) : nullptr;
    std::unique_ptr<SampleData> validation =
        validation_request.patterns.empty() ? nullptr : open_samples(validation_request);
    Normalization normalization =
        setup_.training ? for_training(*train, validation && validation->inputs_can_miss()) : for_evaluation();
    if (!setup_.training && (validation || split) && !validation_request.targets.empty()) {
      normalization.sources = sources_of((split ? train : validation)->fields(), channel_axis_, data_.axes);
    }
    job_.agree([&] {
      if (train) train->normalize_with(normalization);
      if (validation) validation->normalize_with(normalization);
    });
    return {std::move(train), std::move(validation), normalization};
  }

 private:
  void read_stored_normalization() {
    if (weights_.empty()) return;
    std::optional<CheckpointHeader> source;
    job_.agree([&] {
      if (!setup_.checkpoint && !std::filesystem::is_directory(weights_)) source = read_checkpoint_header(weights_);
    });
    if (source) complete_together(*source, weights_, false, setup_, job_);
    job_.agree([&] {
      exported_ = !setup_.checkpoint && !source;
      stored_ = exported_ ? read_pretrained_normalization(weights_)
                          : parse_normalization((source ? *source : setup_.header).normalization, weights_);
      units_known_ = (stored_ && stored_->decoded) || (exported_ && !is_tessera_export(weights_));
      if (stored_ && !setup_.checkpoint) forget_replaced_ends(*stored_);
    });
  }

  // A first or last layer that starts fresh owes nothing to the data that its forerunner saw.
  void forget_replaced_ends(Normalization& stored) const {
    const std::vector<std::string>& fresh = setup_.settings.model.reinitialize;
    if (fresh.empty()) return;
    Graph graph =
        build_model({.architecture = setup_.architecture, .samples = 1, .sequence = 1, .reinitialize = fresh});
    std::erase_if(graph.parameters, [](const Parameter& own) { return own.pieces.front().is_buffer; });
    if (graph.parameters.empty()) return;
    if (matches_any(fresh, graph.parameters.front().pieces.front().name)) {
      stored.inputs = {};
      stored.input_means = {};
      stored.sources.inputs = {};
      stored.sources.frames = {};
    }
    if (matches_any(fresh, graph.parameters.back().pieces.front().name)) {
      stored.targets = {};
      stored.sources.targets = {};
    }
  }

  std::vector<std::string> ordered(const std::string& key, std::span<const ChannelSource> trained,
                                   const std::vector<std::string>& names) const {
    const std::string where = fmt::format("{}: {}", setup_.deck.origin(key), key);
    std::vector<std::string> result = in_trained_order(trained, names, where, weights_);
    if (!trained.empty() && places_by_name(trained, names).empty()) {
      note(fmt::format("data    {} is {}, in the place of {}", key, fmt::join(names, ", "), list_datasets(trained)));
      const bool targets = key == "data.targets";
      if (stored_ && !(targets ? stored_->targets : stored_->inputs).empty()) {
        warn(
            fmt::format("{} keeps the mean and deviation of {}. For another quantity, name the {} layer's tensors in "
                        "model.reinitialize of a new run, which measures them again",
                        key, list_datasets(trained), targets ? "last" : "first"));
      }
    }
    return result;
  }

  // Further training may aim at another lead.
  void require_trained_frames(const ChannelSources::Frames& trained) const {
    const auto require = [&](const char* key, int64_t given, int64_t wanted) {
      if (trained.inputs > 0 && given != wanted)
        refuse("{}: {} is {}, but {} was trained with {}", setup_.deck.origin(key), key, given, weights_, wanted);
    };
    require("data.history", data_.axes.history, trained.history);
    if (!setup_.training) require("data.lead", data_.axes.lead, trained.lead);
  }

  // A wrong axis shows in the files' shapes, unless a dataset has as many channels as each side of its grid.
  void require_known_axis(const ChannelSources& trained) const {
    const Shape& shape = samples_.shapes.input;
    const bool stated = setup_.deck.origin("data.channel_axis") != setup_.deck.origin("");
    if (stated || trained.channel_axis != "last" || shape.size() < 2 || shape[1] == 1 ||
        std::count(shape.begin() + 1, shape.end(), shape[1]) + 1 != std::ssize(shape) ||
        std::ranges::count(trained.inputs, shape[1], &ChannelSource::channels) == 0) {
      return;
    }
    refuse("{}: {} was trained with data.channel_axis = last, and the shapes fit either way; set it to last or first",
           setup_.deck.origin(""), weights_);
  }

  void require_known_units(const SampleData& data) const {
    for (const FieldSummary& field : data.fields()) {
      if (units_known_ || field.packed_in.empty()) continue;
      refuse(
          "{}: {} is packed, and {} is from a version that read packed data as its stored integers, so its weights may "
          "expect those. {}",
          field.packed_in, field.name, weights_,
          exported_ ? "Export its checkpoint again where the training files are; if those were not packed, you may put "
                      "\"decoded\": true in its normalization.json instead"
                    : "Name the files on which it was trained in data.train, so that its statistics can be checked "
                      "and converted");
    }
  }

  // Stored statistics are reused where the deck asks for them; those that are missing are measured.
  Normalization for_training(const SampleData& train, bool others_can_miss = false) const {
    const Normalize wanted = setup_.settings.data.normalize;
    const bool inputs = wanted == Normalize::inputs || wanted == Normalize::both;
    const bool targets = (wanted == Normalize::targets || wanted == Normalize::both) && is_regression(network_.loss);
    const Normalization stored = stored_.value_or(Normalization{});
    const bool lacking = (inputs && stored.inputs.empty()) || (targets && stored.targets.empty());
    heartbeat("measuring the training data");
    Normalization result = train.measure(lacking ? wanted : Normalize::none, job_);
    if (inputs && !stored.inputs.empty()) result.inputs = stored.inputs;
    if (targets && !stored.targets.empty()) result.targets = stored.targets;
    if (!inputs) result.input_means = stored.input_means;
    if (!inputs && result.input_means.empty() && (others_can_miss || train.inputs_can_miss())) {
      for (const ChannelScale& scale : train.measure(Normalize::inputs, job_).inputs)
        result.input_means.push_back(scale.mean);
    }
    result.sources = sources_of(train.fields(), channel_axis_, data_.axes);
    result.decoded = true;
    return result;
  }

  Normalization for_evaluation() const {
    if (stored_) return *stored_;
    if (setup_.settings.data.normalize == Normalize::none) return {};
    job_.agree([&] {
      if (!setup_.settings.data.train.empty()) return;
      refuse("{}: data.normalize needs data.train, since there is no checkpoint to take the statistics from",
             setup_.deck.origin("data.normalize"));
    });
    return for_training(*open_samples(request(DataSet::train)));
  }

  const RunSetup& setup_;
  const Network& network_;
  const Job& job_;
  std::string weights_;  // The checkpoint or model.init_from, if there is one.
  DataSettings data_;    // With the datasets in the order of the network's channels.
  NetworkSamples samples_;
  std::string channel_axis_;
  std::optional<Normalization> stored_;
  bool exported_ = false, units_known_ = true;
};

}  // namespace

NetworkSets open_network_data(const RunSetup& setup, const std::optional<std::filesystem::path>& inputs, const Job& job,
                              bool marks_missing) {
  const NetworkData network(setup, job);
  SampleRequest request = network.request(DataSet::validation);
  if (inputs) {
    if (marks_missing && is_regression(request.loss)) request.fed_back = request.targets;
    request = without_targets(request, *inputs);
    request.marks_missing = marks_missing;
  }
  return network.open(request);
}

std::unique_ptr<SampleData> open_network_samples(const RunSetup& setup, const Job& job) {
  const NetworkData network(setup, job);
  return network.open_samples(network.request(DataSet::train));
}

std::optional<SampleShapes> shapes_in_files(const RunSetup& setup, LossKind loss) {
  const DataSettings& data = setup.settings.data;
  if (data.train.empty() && data.validation.empty()) return std::nullopt;
  const bool validation = data.train.empty() || (!setup.training && !data.validation.empty());
  return read_sample_shapes(request_for(data, validation ? DataSet::validation : DataSet::train, loss));
}

void move_to_grid_of_files(RunSetup& setup, const std::optional<std::filesystem::path>& inputs) {
  Network& network = setup.architecture.network;
  SampleRequest request = request_for(setup.settings.data, DataSet::validation, network.loss);
  if (inputs) request = without_targets(request, *inputs);
  if (request.patterns.empty()) return;
  Shape found;
  try {
    found = read_sample_shapes(request).input;
  } catch (const Error&) {
    return;  // The files are opened again, in the order of the network's channels, and any fault is reported then.
  }
  const Shape& trained = network.input_shape;
  if (found == trained || found.size() != trained.size() || found.front() != trained.front()) return;
  try {
    Architecture moved = on_another_grid(setup.architecture, found);
    note(fmt::format("data    inputs of shape {}, in the place of {}", describe(found), describe(trained)));
    setup.architecture = std::move(moved);
    setup.header.plan.clear();
  } catch (const Error& error) {
    refuse(
        "{}: {}: a sample's inputs have shape {}, channels first, but the network is built for {}, and cannot take "
        "that grid: {}",
        request.key, fmt::join(request.patterns, ", "), describe(found), describe(trained), error.what());
  }
}

void complete_network_header(RunSetup& setup, const Job& job) {
  complete_together(setup.header, setup.checkpoint.value_or(""), setup.training, setup, job);
}

}  // namespace tessera
