// Models with the same ops as a given one, at sizes that the reference kernels can train in a moment.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tessera/models/model.hpp"

namespace tessera {
namespace {

// At least `least`, and a multiple of every divisor that `size` shares with `unit`.
int64_t shrunk(int64_t size, int64_t least, int64_t unit) {
  return std::min(size, round_up(least, std::gcd(size, unit)));
}

// What follows from the widths of the heads and the length of a row, once those have shrunk.
void fit_positions(ModelRequest& model, const ModelRequest& real) {
  Architecture& sizes = model.architecture;
  const int64_t pairs =
      std::max<int64_t>(real.architecture.rope_width() * sizes.head_width / real.architecture.head_width / 2, 1);
  if (sizes.rope_fraction < 1)
    sizes.rope_fraction = (static_cast<double>(2 * pairs) + 0.5) / static_cast<double>(sizes.head_width);
  for (std::vector<double>* factors : {&sizes.rope_scaling.short_factors, &sizes.rope_scaling.long_factors})
    factors->resize(factors->empty() ? 0 : sizes.rope_width() / 2, 1);
  if (RopeScaling& scaling = sizes.rope_scaling;
      scaling.kind == RopeScaling::Kind::longrope && scaling.original_context < real.sequence)
    scaling.original_context = std::max<int64_t>(model.sequence / 3, 2);
  if (sizes.window > 0 && real.architecture.window < real.sequence)
    sizes.window = std::max<int64_t>(model.sequence / 3, 1);
}

ModelRequest small_transformer(const ModelRequest& real, int64_t parts) {
  ModelRequest model = real;
  Architecture& sizes = model.architecture;
  const int64_t group = shrunk(sizes.heads / sizes.kv_heads, 2, parts / std::gcd(sizes.kv_heads, parts)),
                halves = model.objective == Objective::dpo ? 2 : 1;
  sizes.kv_heads = shrunk(sizes.kv_heads, 2, parts);
  sizes.heads = group * sizes.kv_heads;
  // Fast paths ask for multiples of 8, and RoPE for pairs.
  sizes.head_width = std::min<int64_t>(sizes.head_width, sizes.head_width % 8 == 0 ? 16 : 10);
  sizes.width = sizes.family == Family::gpt2 ? sizes.heads * sizes.head_width : shrunk(sizes.width, 48, 8 * parts);
  sizes.ffn_width = shrunk(sizes.ffn_width, 80, 8 * parts);
  // With every expert active, no rounding can change a token's choice. The self-test covers the choosing.
  sizes.active_experts = sizes.experts = shrunk(sizes.experts, 2, parts);
  sizes.expert_width = shrunk(sizes.expert_width, 16, 8 * parts);
  sizes.shared_expert_width = shrunk(sizes.shared_expert_width, 16, 8 * parts);
  sizes.vocab_size = std::min<int64_t>(sizes.vocab_size, 251);
  const bool chunked = std::ranges::count(sizes.layer_types, LayerType::linear) > 0;
  if (chunked) {
    const int64_t shared = shrunk(sizes.linear_value_heads / sizes.linear_key_heads, 2, 1);
    sizes.linear_key_heads = shrunk(sizes.linear_key_heads, 1, parts);
    sizes.linear_value_heads = shared * sizes.linear_key_heads;
    sizes.linear_key_width = sizes.linear_value_width = 8;
  }
  // A state must pass from one chunk to the next.
  model.sequence = halves * shrunk(model.sequence / halves, chunked ? kernels::DeltaShape::chunk + 8 : 24, 2 * parts);
  sizes.context_length = model.sequence / halves;
  model.lora.rank = model.lora.rank > 0 ? shrunk(model.lora.rank, 8, parts) : 0;
  model.dpo_beta = std::min(model.dpo_beta, 0.1);  // A large one saturates the loss, which then shows nothing.
  // So that attention is far from uniform.
  model.init_std = 1 / std::sqrt(static_cast<double>(sizes.width));
  fit_positions(model, real);
  return model;
}

// Its sizes are whole blocks of scales for each rank, so with several it may be too large.
ModelRequest small_fp8_transformer(const ModelRequest& real, int64_t parts) {
  ModelRequest model = small_transformer(real, parts);
  Architecture& sizes = model.architecture;
  const auto whole_blocks = [&](int64_t size) { return shrunk(size, 1, fp8_block * parts); };
  sizes.head_width = fp8_block * std::gcd(sizes.kv_heads, parts) / std::gcd(sizes.kv_heads, 2 * parts);
  sizes.width = sizes.family == Family::gpt2 ? sizes.heads * sizes.head_width : whole_blocks(real.architecture.width);
  if (sizes.linear_key_heads > 0) sizes.linear_key_width = sizes.linear_value_width = fp8_block;
  sizes.ffn_width = whole_blocks(real.architecture.ffn_width);
  sizes.shared_expert_width = whole_blocks(real.architecture.shared_expert_width);
  sizes.context_length = model.sequence = whole_blocks(real.sequence);
  model.init_std = 1 / std::sqrt(static_cast<double>(sizes.width));
  fit_positions(model, real);
  return model;
}

// An axis keeps its remainder by `side`, so that windows and joins meet as they do at its full size.
ModelRequest small_network(ModelRequest model, int64_t parts, int64_t side, std::optional<int64_t> narrow) {
  Network& network = model.architecture.network;
  const auto narrowed = [&](int64_t width) { return narrow ? shrunk(width, *narrow, 2 * parts) : width; };
  for (size_t axis = 0; axis < network.input_shape.size(); ++axis) {
    int64_t& size = network.input_shape[axis];
    size = axis == 0 ? narrowed(size) : std::min(size, side + size % side);
  }
  for (Layer& layer : network.layers) {
    for (auto& [key, value] : layer.attributes) {
      if (key == "features" || key == "channels") value = narrowed(std::get<int64_t>(value));
      if ((key == "groups" || key == "heads") && narrow) value = std::gcd(std::get<int64_t>(value), 2 * parts);
    }
  }
  model.any_targets = true;
  return model;
}

// The reference has one small microbatch, so batch norm must not depend on their size or number.
ModelRequest with_one_group(ModelRequest model) {
  model.norm_group = 0;
  for (Layer& layer : model.architecture.network.layers) {
    if (layer.attributes.contains("momentum")) layer.attributes["momentum"] = 0.0;
  }
  return model;
}

}  // namespace

std::vector<ModelRequest> miniatures_of(const ModelRequest& model, int64_t parts) {
  std::vector<ModelRequest> list;
  if (model.architecture.family == Family::network) {
    for (const std::optional<int64_t> narrow : {std::optional<int64_t>(8), {4}, {}}) {
      for (int64_t side = 8; side <= 512; side *= 2) list.push_back(small_network(model, parts, side, narrow));
    }
  } else {
    if (model.fp8) list.push_back(small_fp8_transformer(model, parts));
    list.emplace_back(small_transformer(model, parts)).fp8.reset();
  }
  list.push_back(model);
  std::ranges::transform(list, list.begin(), with_one_group);
  return list;
}

}  // namespace tessera
