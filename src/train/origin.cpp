#include "origin.hpp"

#include "tessera/hub/pretrained.hpp"
#include "tessera/hub/weights_fingerprint.hpp"

namespace tessera {
namespace {

Origin origin_in_files(const ModelSettings& model) {
  const auto [base, adapter] = locate_pretrained(model);
  const std::string weights = weights_fingerprint(model);
  Origin origin{.base = weakly_canonical(absolute(base)),
                .base_fingerprint = adapter.empty() ? weights : weights_fingerprint({.init_from = base})};
  if (!is_directory(base)) {
    // The adapters of a LoRA run's checkpoint are trained further, on that run's base.
    const CheckpointHeader source = read_checkpoint_header(base);
    if (!source.base.empty()) origin = source.origin;
  }
  if (!model.extend.empty() || !model.reinitialize.empty()) origin = {};
  origin.weights = weights;
  return origin;
}

}  // namespace

Origin find_origin(const RunSetup& setup, const Job& job) {
  const Settings& settings = setup.settings;
  if (!settings.model.is_pretrained())
    return {.weights = fmt::format("seed {}, init_std {}", settings.run.seed, settings.model.init_std)};
  Origin origin;
  job.on_first_rank([&] { origin = origin_in_files(settings.model); });
  for (std::string* text : {&origin.weights, &origin.base, &origin.base_fingerprint}) job.broadcast(*text);
  return origin;
}

}  // namespace tessera
