#include "tessera/hub/trained_values.hpp"

#include <algorithm>
#include <memory>

#include "safetensors.hpp"
#include "tessera/core/error.hpp"
#include "tessera/models/layers.hpp"
#include "tessera/models/model.hpp"

namespace tessera {
namespace {

DataSettings data_settings_of(const DeckValues& stored, const std::string& origin) {
  std::vector<std::string> keys;
  for (const char* key :
       {"run.directory", "model.family", "data.train", "data.inputs", "data.targets", "data.channel_axis"}) {
    keys.push_back(fmt::format("{}={}", key, stored.at(key)));
  }
  return Deck::parse("", origin, keys, layer_kinds()).settings(false).data;
}

// The channels of each dataset are known if there is only one dataset, or one for each channel.
std::vector<ChannelSource> sources_named(const std::vector<std::string>& names, const Shape& shape) {
  const int64_t channels = shape.empty() ? 1 : shape.front();
  std::vector<ChannelSource> sources;
  sources.reserve(names.size());
  for (const std::string& name : names) {
    sources.push_back({name, names.size() == 1 ? channels : (std::ssize(names) == channels ? 1 : 0)});
  }
  return sources;
}

[[noreturn]] void refuse_packed(const std::string& file, const FieldSummary& field, const std::string& cause) {
  refuse("{} is from a version that read {}: {} as its stored integers, without unpacking them. {}", file,
         field.packed_in, field.name, cause);
}

// The network saw (stored - mean) / deviation, which is the same function of the unpacked value with other constants.
void convert_statistics(Normalization& normalization, std::span<const FieldSummary> fields, bool targets,
                        const std::string& file, Normalize kept) {
  std::vector<ChannelScale>& scales = targets ? normalization.targets : normalization.inputs;
  std::vector<ChannelScale> converted;
  bool packed = false;
  for (const FieldSummary& field : fields) {
    if (field.target != targets) continue;
    packed = packed || !field.packed_in.empty();
    if (!field.unpacking) {
      refuse_packed(
          file, field,
          "No statistics can mend its weights, since the files are packed differently, with _Unsigned or with "
          "a scale_factor that is not positive. Train again, in another run.directory");
    }
    if (!field.packed_in.empty() && kept != Normalize::both &&
        kept != (targets ? Normalize::targets : Normalize::inputs)) {
      const bool other_side_packed = std::ranges::any_of(
          fields, [&](const FieldSummary& other) { return other.target != targets && !other.packed_in.empty(); });
      const char* needed = kept != Normalize::none || other_side_packed ? "both" : (targets ? "targets" : "inputs");
      refuse_packed(file, field,
                    fmt::format("To keep its weights' meaning, set data.normalize = {}, and in the same run add "
                                "run.allow_change=data.normalize",
                                needed));
    }
    for (int64_t channel = 0; channel < field.channels; ++channel) {
      const ChannelScale stored = converted.size() < scales.size() ? scales[converted.size()] : ChannelScale{};
      const auto [offset, factor] = *field.unpacking;
      converted.push_back({stored.mean * factor + offset, stored.deviation * factor});
    }
  }
  if (packed) scales = std::move(converted);
}

class TrainingFiles {
 public:
  TrainingFiles(const CheckpointHeader& saved, const std::string& file)
      : architecture_(architecture_of(saved.deck, layer_kinds())),
        samples_(samples_of(architecture_)),
        data_(data_settings_of(saved.deck, file)) {}

  const DataSettings& data() const { return data_; }
  const SampleShapes& shapes() const { return samples_.shapes; }
  bool has_classes() const { return architecture_.network.loss == LossKind::cross_entropy; }

  SampleData open(std::span<const std::string> patterns, bool decode) const {
    return {{.key = "data.train",
             .patterns = {patterns.begin(), patterns.end()},
             .inputs = data_.inputs,
             .targets = data_.targets,
             .channel_axis = data_.channel_axis,
             .loss = architecture_.network.loss,
             .decode = decode},
            samples_.shapes,
            samples_.classes};
  }

  // Empty unless the files can be read and, if a fingerprint is given, have it.
  std::vector<FieldSummary> fields_of(std::span<const std::string> patterns, const std::string& fingerprint) const {
    try {
      if (fingerprint.empty() || open(patterns, false).fingerprint() == fingerprint)
        return open(patterns, true).fields();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): weights outlive their training files.
    }
    return {};
  }

 private:
  Architecture architecture_;
  NetworkSamples samples_;
  DataSettings data_;
};

}  // namespace

NetworkSamples samples_of(const Architecture& architecture) {
  const Network& network = architecture.network;
  const Graph graph = build_model({.architecture = architecture, .samples = 1, .sequence = 1});
  const Shape output = graph.type(graph.result(outputs_result).tensor).shape;
  if (is_regression(network.loss)) return {{network.input_shape, Shape(output.begin() + 1, output.end())}};
  return {{network.input_shape, network.target_shape}, output.at(1)};
}

void complete_network_header(CheckpointHeader& saved, const std::filesystem::path& file, const HeaderUse& use) {
  Normalization normalization = parse_normalization(saved.normalization, file.string());
  if (normalization.decoded) return;
  const TrainingFiles files(saved, file.string());
  normalization.sources = {sources_named(files.data().inputs, files.shapes().input),
                           sources_named(files.data().targets, files.has_classes() ? Shape() : files.shapes().target),
                           saved.deck.at("data.channel_axis")};
  for (const auto patterns : {std::span(files.data().train), use.elsewhere}) {
    const std::vector<FieldSummary> fields = files.fields_of(patterns, saved.data_fingerprint);
    if (fields.empty()) continue;
    if (files.has_classes() && !fields.back().packed_in.empty()) {
      refuse_packed(file.string(), fields.back(), "Its classes are other ones. Train again, in another run.directory");
    }
    for (const bool targets : {false, true})
      convert_statistics(normalization, fields, targets, file.string(), use.kept);
    normalization.sources = sources_of(fields, normalization.sources.channel_axis);
    normalization.decoded = true;
    const bool packed = std::ranges::any_of(fields, [](const FieldSummary& field) { return !field.packed_in.empty(); });
    if (packed && use.continues) saved.data_fingerprint = files.open(patterns, true).fingerprint();
    break;
  }
  if (!normalization.decoded) {
    for (const FieldSummary& field : files.fields_of(files.data().train, "")) {
      if (field.packed_in.empty()) continue;
      refuse_packed(file.string(), field,
                    "Its training files have changed since, so its statistics cannot be converted. Name the original "
                    "ones in data.train, or train again in another run.directory");
    }
  }
  saved.normalization = to_text(normalization);
}

Normalization normalization_to_export(CheckpointHeader saved, const std::filesystem::path& file) {
  try {
    complete_network_header(saved, file, {});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the header is as it was.
  }
  return parse_normalization(saved.normalization, file.string());
}

bool is_tessera_export(const std::filesystem::path& folder) {
  const std::filesystem::path weights = folder / single_weights_file;
  return exists(weights) && SafetensorsFile(weights).metadata().contains("tessera_version");
}

}  // namespace tessera
