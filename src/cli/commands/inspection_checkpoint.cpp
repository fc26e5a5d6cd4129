#include <fmt/ranges.h>

#include "inspection.hpp"
#include "tessera/checkpoint/checkpoint_reader.hpp"
#include "tessera/core/json.hpp"
#include "tessera/data/normalization.hpp"
#include "tessera/models/layers.hpp"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

// A trainer stores objects, but the format allows these texts to be empty.
Json stored_json(const std::string& text, const std::string& where) {
  return text.empty() ? Json::object() : Json(parse_json_object(text, where));
}

std::string describe_model(const std::string& family, const Architecture& model) {
  if (model.family == Family::network) {
    return fmt::format("network, {} layers from inputs {} to targets {}", model.network.layers.size(),
                       describe(model.network.input_shape), describe(model.network.target_shape));
  }
  return fmt::format("{}, {} layers of width {}, {} heads, vocabulary {}, context {}", family, model.layers,
                     model.width, model.heads, model.vocab_size, model.context_length);
}

void add_normalization(Inspection& report, const char* side, const std::vector<ChannelScale>& scales) {
  constexpr size_t most_shown = 8;
  for (size_t channel = 0; channel < scales.size(); ++channel) {
    const auto [mean, deviation] = scales[channel];
    report.document["normalization"][side].push_back({{"mean", mean}, {"deviation", deviation}});
    if (channel >= most_shown) continue;
    report.text +=
        row(fmt::format("{} {}", side, channel), fmt::format("mean {:.9g}, deviation {:.9g}", mean, deviation));
  }
  if (scales.size() > most_shown) report.text += row(side, fmt::format("{} more channels", scales.size() - most_shown));
}

}  // namespace

Inspection describe_checkpoint(const fs::path& file) {
  const CheckpointReader reader(file);
  const CheckpointHeader header = reader.header();
  reader.verify();
  if (const std::optional<fs::path> base = reader.base_file()) CheckpointReader(*base).verify();
  const CheckpointIndex& index = reader.index();

  Json tensors = Json::object();
  int64_t parameters = 0;
  for (const StoredTensor& tensor : index.members(group_of(weights_slot))) {
    tensors[tensor.name] = tensor.shape;
    parameters += element_count(tensor.shape);
  }
  std::vector<std::string> moments, model_files;
  for (const std::string& slot : index.slots()) {
    if (slot != weights_slot) moments.push_back(slot);
  }
  for (const auto& [name, contents] : header.model_files) model_files.push_back(name);
  const Json provenance = stored_json(header.provenance, file.string() + ": the provenance");

  const auto list = [](const auto& names) {
    return names.empty() ? "none" : fmt::format("{}", fmt::join(names, ", "));
  };
  std::string text = fmt::format("{}: a checkpoint of step {}; every checksum holds\n", file.string(), header.step);
  text += row("model", describe_model(header.deck.at("model.family"), architecture_of(header.deck, layer_kinds())));
  text += row("parameters", fmt::format("{} in {} tensors", parameters, tensors.size()));
  text += row("optimizer state", list(moments)) + row("model files", list(model_files));
  if (!header.base.empty()) text += row("frozen base", header.base + ", in the same folder");
  text += row("data fingerprint", header.data_fingerprint);
  if (!header.branched_from.empty()) text += row("branched from", header.branched_from);
  if (header.best)
    text += row("best so far", fmt::format("step {}, validation loss {:.6g}", header.best->step, header.best->loss));
  text += row("file", fmt::format("{}, format version {}", format_bytes(static_cast<int64_t>(fs::file_size(file))),
                                  index.format_version));
  for (const auto& [key, value] : provenance.items()) {
    text += row(key, value.is_string() ? value.get<std::string>() : value.dump());
  }
  Inspection report{{{"kind", "checkpoint"},
                     {"format_version", index.format_version},
                     {"step", header.step},
                     {"parameters", parameters},
                     {"tensors", tensors},
                     {"base", header.base},
                     {"optimizer_state", moments},
                     {"model_files", model_files},
                     {"data_fingerprint", header.data_fingerprint},
                     {"deck", header.deck},
                     {"provenance", provenance},
                     {"plan", stored_json(header.plan, file.string() + ": the plan")}},
                    text};
  const Normalization normalization = parse_normalization(header.normalization, file.string());
  add_normalization(report, "inputs", normalization.inputs);
  add_normalization(report, "targets", normalization.targets);
  return report;
}

}  // namespace tessera::cli
