#include "network_data.hpp"

#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/io/pretrained.hpp"
#include "tessera/models/model.hpp"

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
          .loss = loss};
}

class NetworkData {
 public:
  NetworkData(const RunSetup& setup, const Job& job) : setup_(setup), network_(setup.architecture.network), job_(job) {
    job.agree([&] {
      const Graph graph = build_model({.architecture = setup.architecture, .samples = 1, .sequence = 1});
      const Shape output = graph.type(graph.output).shape;
      if (network_.loss == LossKind::cross_entropy) classes_ = output.at(1);
      shapes_ = {network_.input_shape, network_.target_shape};
      if (network_.loss == LossKind::mse) shapes_.target.assign(output.begin() + 1, output.end());
      read_stored_normalization();
    });
  }

  SampleRequest request(DataSet which) const { return request_for(setup_.settings.data, which, network_.loss); }

  std::unique_ptr<SampleData> open_samples(const SampleRequest& request) const {
    heartbeat("opening the data");
    std::unique_ptr<SampleData> opened;
    job_.agree([&] { opened = std::make_unique<SampleData>(request, shapes_, classes_); });
    return opened;
  }

  // Both sets' headers are checked before the long pass over the training data.
  RunData open(const SampleRequest& validation_request) const {
    std::unique_ptr<SampleData> train = setup_.training ? open_samples(request(DataSet::train)) : nullptr;
    std::unique_ptr<SampleData> validation =
        validation_request.patterns.empty() ? nullptr : open_samples(validation_request);
    const Normalization normalization = train ? for_training(*train) : for_evaluation();
    job_.agree([&] {
      if (train) train->normalize_with(normalization);
      if (validation) validation->normalize_with(normalization);
    });
    return {std::move(train), std::move(validation), normalization};
  }

 private:
  void read_stored_normalization() {
    if (setup_.checkpoint) {
      stored_ = parse_normalization(setup_.header.normalization, setup_.checkpoint->string());
    } else if (const auto& source = setup_.settings.model.init_from) {
      stored_ = read_pretrained_normalization(*source);
    }
  }

  // The deck may ask for more or less than the weights came with.
  Normalization for_training(const SampleData& train) const {
    const Normalize wanted = setup_.settings.data.normalize;
    const bool inputs = wanted == Normalize::inputs || wanted == Normalize::both;
    const bool targets = (wanted == Normalize::targets || wanted == Normalize::both) && network_.loss == LossKind::mse;
    const Normalization stored = stored_.value_or(Normalization{});
    const bool lacking = (inputs && stored.inputs.empty()) || (targets && stored.targets.empty());
    heartbeat("measuring the training data");
    Normalization result = train.measure(lacking ? wanted : Normalize::none, job_);
    if (inputs && !stored.inputs.empty()) result.inputs = stored.inputs;
    if (targets && !stored.targets.empty()) result.targets = stored.targets;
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
  SampleShapes shapes_;
  int64_t classes_ = 0;
  std::optional<Normalization> stored_;
};

// Other names may be meant, as for a file from elsewhere, but another order or axis only gives wrong numbers.
void warn_of_other_fields(const RunSetup& setup) {
  const std::optional<std::filesystem::path> source =
      setup.checkpoint ? setup.checkpoint : setup.settings.model.init_from;
  if (!source || is_directory(*source)) return;
  const DeckValues stored = setup.checkpoint ? setup.header.deck : read_checkpoint_header(*source).deck;
  const DeckValues current = setup.deck.resolved(setup.architecture);
  const auto bare = [](std::string names) {  // The datasets /u and u are the same.
    std::erase(names, '/');
    return names;
  };
  for (const char* key : {"data.inputs", "data.targets", "data.channel_axis"}) {
    if (bare(current.at(key)) == bare(stored.at(key))) continue;
    warn(fmt::format("{}: {} is {}, but {} was trained with {}", setup.deck.origin(key), key, current.at(key),
                     source->string(), stored.at(key)));
  }
}

}  // namespace

RunData open_network_data(const RunSetup& setup, const Job& job) {
  const NetworkData network(setup, job);
  return network.open(network.request(DataSet::validation));
}

RunData open_inputs(const RunSetup& setup, const std::filesystem::path& file, const Job& job) {
  const NetworkData network(setup, job);
  SampleRequest request = network.request(DataSet::validation);
  request.key = "--input";
  request.patterns = {file.string()};
  request.targets.clear();
  return network.open(request);
}

int64_t count_network_samples(const RunSetup& setup, const Job& job) {
  const NetworkData network(setup, job);
  return network.open_samples(network.request(DataSet::train))->samples();
}

std::optional<SampleShapes> shapes_in_files(const RunSetup& setup, LossKind loss) {
  const DataSettings& data = setup.settings.data;
  if (data.train.empty() && data.validation.empty()) return std::nullopt;
  const bool validation = data.train.empty() || (!setup.training && !data.validation.empty());
  return read_sample_shapes(request_for(data, validation ? DataSet::validation : DataSet::train, loss));
}

void settle_fields(RunSetup& setup, const Job& job) {
  job.on_first_rank([&] { warn_of_other_fields(setup); });
}

}  // namespace tessera
