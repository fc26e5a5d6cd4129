#include "tessera/models/model_source.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "tessera/models/model.hpp"

namespace tessera {
namespace {

// A size that the tensor axis splits, and which other values of it the rest of the model allows.
struct SplitSize {
  const char* key;
  int64_t size;
  std::function<bool(int64_t)> allows = [](int64_t) { return true; };
};

std::vector<SplitSize> split_sizes(const Architecture& sizes, const Settings& settings) {
  std::vector<SplitSize> split;
  if (sizes.family == Family::network) return split;  // A layer that does not divide stays whole.
  // Key heads are repeated as need be. RoPE turns pairs.
  const int64_t pair = sizes.family == Family::gpt2 ? 1 : 2;
  split.push_back({"model.heads", sizes.heads, [&, pair](int64_t count) {
                     return sizes.width % (pair * count) == 0 &&
                            (sizes.kv_heads == sizes.heads || count % sizes.kv_heads == 0);
                   }});
  if (std::ranges::count(sizes.layer_types, LayerType::linear) > 0) {
    split.push_back({"model.linear_key_heads", sizes.linear_key_heads,
                     [&](int64_t count) { return sizes.linear_value_heads % count == 0; }});
  }
  // Experts that do not divide stay whole, or are dealt out.
  if (sizes.experts == 0 || sizes.expert_layers.size() > 1) split.push_back({"model.ffn_width", sizes.ffn_width});
  if (sizes.shared_expert_width > 0) split.push_back({"model.shared_expert_width", sizes.shared_expert_width});
  if (settings.parallel.sequence_parallel.value_or(false))
    split.push_back({"data.sequence_length", settings.data.sequence_length});
  return split;
}

std::string sizes_that_split(const SplitSize& split, int64_t tensor, int64_t most) {
  std::vector<int64_t> nearest;
  int64_t below = split.size / tensor * tensor, above = below + tensor;
  while (below > 0 && !split.allows(below)) below -= tensor;
  while (above <= most && !split.allows(above)) above += tensor;
  if (below > 0) nearest.push_back(below);
  if (split.allows(above)) nearest.push_back(above);
  if (!nearest.empty()) return fmt::format("{} may be {}", split.key, fmt::join(nearest, " or "));
  return fmt::format("model.heads and model.kv_heads must be multiples of {}, with a model.width to match", tensor);
}

std::optional<std::string> tensor_objection(const Architecture& architecture, const Settings& settings, int tensor) {
  const std::vector<SplitSize> sizes = split_sizes(architecture, settings);
  const auto split = std::ranges::find_if(sizes, [&](const SplitSize& own) { return own.size % tensor != 0; });
  if (split == sizes.end()) return std::nullopt;
  std::vector<int64_t> ranks;
  for (int64_t count = 1; count <= sizes.front().size; ++count) {
    if (std::ranges::all_of(sizes, [&](const SplitSize& any) { return any.size % count == 0; })) ranks.push_back(count);
  }
  return fmt::format(
      "{} = {} cannot be split over parallel.tensor = {}. With this model, parallel.tensor may be {}, on a multiple of "
      "that many ranks; with parallel.tensor = {}, {}{}",
      split->key, split->size, tensor, fmt::join(ranks, ", "), tensor,
      sizes_that_split(*split, tensor, architecture.width),
      std::string_view(split->key).starts_with("data.") ? ", or parallel.sequence_parallel may be false" : "");
}

Shape sample_sizes(const ModelRequest& model) {
  const Shape& input = model.architecture.network.input_shape;
  if (model.architecture.family != Family::network) return {model.sequence};
  return input.empty() ? input : Shape(input.begin() + 1, input.end());
}

GraphSource::Build builder_of(const ModelRequest& model) {
  return [model](const GraphShape& shape) {
    ModelRequest request = model;
    request.samples = shape.samples;
    request.compute = shape.compute;
    request.logit_bytes = shape.logit_bytes;
    request.vocabulary_parts = shape.vocabulary_parts;
    request.context_parts = shape.context_parts;
    request.head_parts = shape.head_parts;
    request.skips_unscored = model.packed && shape.sizes_from_data;
    return build_model(request);
  };
}

}  // namespace

GraphSource model_source(const Deck& deck, const Settings& settings, const Architecture& architecture) {
  const int64_t batch = settings.train.batch_size;
  const ModelRequest model{.architecture = architecture,
                           .sequence = settings.row_length(),
                           .init_std = settings.model.init_std,
                           .dropout = settings.model.dropout,
                           .seed = settings.run.seed,
                           .freeze = settings.model.freeze,
                           .reinitialize = settings.model.reinitialize,
                           .packed = settings.has_positions(),
                           .lora = settings.lora,
                           .objective = settings.train.objective,
                           .dpo_beta = settings.train.dpo_beta,
                           .z_loss = settings.train.z_loss,
                           .balance_weight = settings.model.balance_weight,
                           .padding_token = settings.model.padding_token,
                           .fp8 = settings.run.fp8,
                           .hidden_group = settings.optimizer.kind == OptimizerKind::muon,
                           .weighs_targets = !settings.data.axes.loss_weights.empty(),
                           .norm_group = std::min(settings.model.norm_group.value_or(batch), batch)};
  if (architecture.family != Family::network && model.padding_token >= architecture.vocab_size)
    refuse("{}: model.padding_token is {}, but must be below model.vocab_size ({})", deck.origin("model.padding_token"),
           model.padding_token, architecture.vocab_size);
  if (architecture.family == Family::network && model.fp8)
    refuse("{}: run.precision = fp8 is for language models; a network can use bf16", deck.origin("run.precision"));
  if (architecture.family == Family::network && model.hidden_group)
    refuse("{}: optimizer.type = muon is for language models; a network can use adamw or sgd",
           deck.origin("optimizer.type"));
  const auto miniatures = [model](int64_t parts) {
    std::vector<GraphSource::Build> builders;
    std::ranges::transform(miniatures_of(model, parts), std::back_inserter(builders), builder_of);
    return builders;
  };
  return {builder_of(model),
          [&settings, architecture](int ranks) { return tensor_objection(architecture, settings, ranks); },
          architecture.family != Family::network,
          deck.resolved(architecture),
          miniatures,
          has_batch_statistics(architecture.network) ? model.norm_group : 0,
          architecture.experts,
          sample_sizes(model)};
}

}  // namespace tessera
