// The one builder of language models. It follows the family's description.
#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "families.hpp"
#include "freeze.hpp"
#include "mixture.hpp"
#include "projections.hpp"
#include "rotary.hpp"
#include "tessera/families/family.hpp"
#include "tessera/ops/arrays.hpp"

namespace tessera {
namespace {

using ops::ActivationFunction;

ActivationFunction function_of(Activation activation) {
  switch (activation) {
    case Activation::silu: break;
    case Activation::gelu_tanh: return ActivationFunction::gelu_tanh;
    case Activation::gelu: return ActivationFunction::gelu;
    case Activation::relu: return ActivationFunction::relu;
  }
  return ActivationFunction::silu;
}

class TransformerBuilder {
 public:
  explicit TransformerBuilder(const ModelRequest& request) : request_(request) {
    graph_.context.parts = request.context_parts;
  }

  Graph build() {
    const TensorId table = embedding_table();
    TensorId x = embed(table);
    for (layer_ = 0; layer_ < model_.layers; ++layer_) {
      graph_.begin_section(fmt::format("block.{}", layer_));
      const bool linear = model_.layer_type(layer_) == LayerType::linear;
      x = add_branch("attention", x, names_.attention_norm, names_.attention_result_norm,
                     linear ? &TransformerBuilder::delta_net : &TransformerBuilder::attention);
      x = add_branch("ffn", x, names_.mlp_norm, names_.mlp_result_norm,
                     model_.is_sparse(layer_) ? &TransformerBuilder::mixture : &TransformerBuilder::mlp);
    }
    graph_.begin_section("head");
    add_head(scaled("divided", norm("norm", names_.final_norm, x), 1 / model_.logit_divisor), table);
    return std::move(graph_);
  }

 private:
  // Padded to whole tiles, which also keeps each row of logits aligned.
  TensorId vocabulary_table(const std::string& name, const std::string& stored, DType type) {
    const int64_t tile = std::lcm(128, 8 * request_.vocabulary_parts);
    return add_parameter(graph_, request_, name, {{round_up(model_.vocab_size, tile), model_.width}, type},
                         {{stored, {model_.vocab_size, model_.width}, 0, request_.init_std}});
  }

  // In fp32, like the residual stream that it starts, unless the head multiplies by it or it is LoRA's frozen base.
  TensorId embedding_table() {
    const std::string stored = fmt::format("{}.weight", names_.embedding);
    const bool is_base = request_.lora.rank > 0 && is_frozen(request_, stored);
    return vocabulary_table("table", stored, model_.tie_embeddings || is_base ? request_.compute : DType::f32);
  }

  TensorId embed(TensorId table) {
    if (names_.positions == nullptr) add_rope_tables();
    TensorId x = ops::embedding(graph_, "lookup", tokens_, table, request_.padding_token);
    x = scaled("scaled", x,
               family_.scales_embedding ? std::sqrt(static_cast<double>(model_.width)) : model_.embedding_multiplier);
    if (names_.positions != nullptr) {
      const Piece stored{
          fmt::format("{}.weight", names_.positions), {model_.context_length, model_.width}, 0, request_.init_std};
      const TensorId places = projections_.parameter("position_table", DType::f32, {stored});
      const TensorId rows = request_.packed ? ops::embedding(graph_, "position_lookup", positions_, places)
                            : graph_.context_dimension(tokens_)
                                ? ops::position_lookup(graph_, "position_lookup", tokens_, places)
                                : no_tensor;
      x = rows != no_tensor ? ops::add(graph_, "placed", x, rows) : ops::add_positions(graph_, "placed", x, places);
    }
    return dropout("input", x);
  }

  // Only those that a layer uses.
  void add_rope_tables() {
    const int64_t longest = request_.sequence / (request_.objective == Objective::dpo ? 2 : 1);
    for (layer_ = 0; layer_ < model_.layers; ++layer_) {
      if (model_.layer_type(layer_) == LayerType::linear || !model_.has_rope(layer_) || rope_table().table != no_tensor)
        continue;
      const Rotary own = has_window_rope()
                             ? rotary(model_.rope_width(), model_.window_rope_theta, {}, longest)
                             : rotary(model_.rope_width(), model_.rope_theta, model_.rope_scaling, longest);
      const RopeScaling& scaling = model_.rope_scaling;
      if (!has_window_rope() && scaling.kind == RopeScaling::Kind::longrope && longest > scaling.original_context) {
        const Rotary brief = rotary(model_.rope_width(), model_.rope_theta, scaling, 1);
        angles_ = ops::rope_by_length(graph_, "rope_table", request_.sequence, {brief.frequencies, own.frequencies},
                                      own.amplitude, scaling.original_context, positions_);
        continue;
      }
      rope_table().table = ops::rope_table(graph_, has_window_rope() ? "window_rope_table" : "rope_table",
                                           request_.sequence, own.frequencies, own.amplitude);
    }
  }
  bool slides() const { return model_.layer_type(layer_) == LayerType::sliding; }
  bool has_window_rope() const { return slides() && model_.window_rope_theta > 0; }
  ops::RopeRows& rope_table() { return has_window_rope() ? window_angles_ : angles_; }

  TensorId add_branch(const std::string& name, TensorId x, const char* norm_before, const char* norm_after,
                      TensorId (TransformerBuilder::*compute)(TensorId)) {
    TensorId branch = norm_before != nullptr           ? norm(name + ".norm", stored(norm_before), x)
                      : request_.compute == DType::f32 ? x
                                                       : ops::cast(graph_, name + ".input", x, request_.compute);
    branch = (this->*compute)(branch);
    if (norm_after != nullptr) branch = norm(name + ".result_norm", stored(norm_after), branch);
    branch = scaled(name + ".scaled", branch, model_.residual_multiplier);
    return ops::add(graph_, name + ".residual", x, dropout(name, branch));
  }

  TensorId attention(TensorId x) {
    ops::Heads heads{model_.heads / model_.kv_heads, model_.head_width};
    const int64_t queries = model_.heads * heads.width, keys = model_.kv_heads * heads.width;
    const ProjectionOptions options{.biased = model_.qkv_bias || attention_bias_};
    const std::vector<Module> qkv = modules(names_.qkv, {family_.gates_attention ? 2 * queries : queries, keys, keys});
    TensorId gate = no_tensor;
    if (family_.gates_attention || family_.norms_heads_together) {
      const auto apart = [&](const char* name, size_t part) {
        const TensorId y = projections_.project(name, {qkv.at(part)}, x, options);
        if (!family_.norms_heads_together || part == 2) return y;
        return norm(fmt::format("{}_norm", name), stored(part == 0 ? "self_attn.q_norm" : "self_attn.k_norm"), y);
      };
      TensorId query = apart("attention.q", 0);
      if (family_.gates_attention) {
        gate = ops::half_of_heads(graph_, "attention.gate", query, heads.width, true);
        query = ops::half_of_heads(graph_, "attention.query", query, heads.width, false);
      }
      x = ops::concat(graph_, "attention.qkv", std::array{query, apart("attention.k", 1), apart("attention.v", 2)}, 2);
    } else {
      x = projections_.project("attention.qkv", qkv, x, options);
    }
    if (const int64_t times = key_repeats(); times > 1) {
      x = ops::repeat_key_heads(graph_, "attention.repeated", x, heads, times);
      heads.group /= times;
    }
    if (model_.qk_norm && !family_.norms_heads_together) {
      const TensorId query_gain = gain("attention.q_norm", stored("self_attn.q_norm"), heads.width, gain_offset());
      const TensorId key_gain = gain("attention.k_norm", stored("self_attn.k_norm"), heads.width, gain_offset());
      x = ops::qk_norm(graph_, "attention.qk_norm", x, query_gain, key_gain, heads, model_.norm_epsilon, gain_offset());
    }
    if (const auto limit = static_cast<float>(model_.qkv_clip); limit > 0)
      x = ops::pointwise(graph_, "attention.clipped", x, {ops::Formula::Kind::clamp, -limit, limit});
    if (names_.positions == nullptr && model_.has_rope(layer_))
      x = ops::rope(graph_, "attention.rope", x, rope_table().table, heads, rope_table().rows);
    // A window that holds the whole row is none, and leaves the faster kernels.
    const int64_t window = slides() && model_.window < request_.sequence ? model_.window : 0;
    const double scale =
        model_.query_scalar > 0 ? 1 / std::sqrt(static_cast<double>(model_.query_scalar)) : model_.attention_multiplier;
    x = ops::attention(graph_, window > 0 ? "attention.sliding" : "attention", x, heads,
                       {.window = window, .scale = scale, .positions = positions_});
    if (gate != no_tensor) x = gated("attention.gated", gate, x, ActivationFunction::sigmoid);
    return projections_.project("attention.out", {{stored(names_.attention_out), {model_.width}}}, x,
                                {.biased = attention_bias_, .into_residual = true});
  }

  // So that tensor ranks can share the heads, and if possible context ranks too.
  int64_t key_repeats() const {
    const int64_t context = graph_.context_dimension(tokens_) ? request_.context_parts : 1;
    for (const int64_t parts : {request_.head_parts * context, request_.head_parts}) {
      if (model_.heads % parts == 0) return std::lcm(model_.kv_heads, parts) / model_.kv_heads;
    }
    return 1;
  }

  // New heads forget over about 1 to 1,000 tokens.
  TensorId delta_net(TensorId x) {
    const int64_t count = model_.linear_value_heads, taps = model_.linear_taps;
    const ops::DeltaHeads heads{count / model_.linear_key_heads, model_.linear_key_width, model_.linear_value_width};
    const int64_t keys = model_.linear_key_heads * heads.key_width, values = count * heads.value_width;
    const std::string own = stored("linear_attn.");
    const auto uniform = [&](const char* name, const char* leaf, const Shape& shape, double low, double high) {
      return projections_.parameter(name, DType::f32, {{own + leaf, shape, (low + high) / 2, (high - low) / 2, true}});
    };
    TensorId qkv = projections_.project("delta.qkv", {{own + "in_proj_qkv", {keys, keys, values}}}, x);
    const double bound = 1 / std::sqrt(static_cast<double>(taps));
    qkv = ops::causal_convolution(
        graph_, "delta.convolution", qkv,
        uniform("delta.convolution.weight", "conv1d.weight", {2 * keys + values, 1, taps}, -bound, bound),
        segments_of({keys, keys, values}), function_of(model_.activation), positions_);
    const TensorId gates = projections_.project(
        "delta.gates", {{own + "in_proj_b", {count}}, {own + "in_proj_a", {count}}}, x, {.narrow = true});
    const TensorId log_rate = uniform("delta.log_rate", "A_log", {count}, 0, std::log(16));
    const TensorId step_bias = uniform("delta.step_bias", "dt_bias", {count}, std::log(1e-3), std::log(0.1));
    TensorId y = ops::delta_rule(graph_, "delta", qkv, gates, log_rate, step_bias, heads, positions_);
    y = ops::rms_norm(graph_, "delta.norm", y, gain("delta.norm", own + "norm", heads.value_width, 0),
                      model_.norm_epsilon, request_.compute);
    y = gated("delta.gated", projections_.project("delta.z", {{own + "in_proj_z", {values}}}, x), y,
              ActivationFunction::silu);
    return projections_.project("delta.out", {{own + "out_proj", {model_.width}}}, y, {.into_residual = true});
  }

  TensorId mlp(TensorId x) {
    const Shape parts(family_.gates_mlp ? 2 : 1, model_.ffn_width);
    x = projections_.project("ffn.up", modules(names_.mlp_up, parts), x, {.biased = mlp_bias_});
    x = family_.gates_mlp ? ops::swiglu(graph_, "ffn.swiglu", x, function_of(model_.activation))
                          : ops::activation(graph_, "ffn.gelu", x, ActivationFunction::gelu_tanh);
    return projections_.project("ffn.down", {{stored(names_.mlp_down), {model_.width}}}, x,
                                {.biased = mlp_bias_, .into_residual = true});
  }

  TensorId mixture(TensorId x) {
    return add_mixture(graph_, request_, projections_, stored("mlp."), x, function_of(model_.activation));
  }

  void add_head(TensorId x, TensorId table) {
    const TensorId weight =
        model_.tie_embeddings ? table : vocabulary_table("weight", "lm_head.weight", request_.compute);
    const ops::Vocabulary vocabulary{model_.vocab_size, request_.logit_bytes, request_.skips_unscored,
                                     static_cast<float>(model_.logit_cap)};
    switch (request_.objective) {
      case Objective::next_token: ops::output_head(graph_, "loss", x, weight, vocabulary, request_.z_loss); break;
      case Objective::dpo: ops::preference_head(graph_, "loss", x, weight, vocabulary, request_.dpo_beta); break;
    }
  }

  std::string stored(const char* module) const { return fmt::format("{}.{}.{}", names_.blocks, layer_, module); }
  // One for each part, or one for all.
  std::vector<Module> modules(const std::vector<const char*>& names, const Shape& parts) const {
    std::vector<Module> list;
    list.reserve(names.size());
    for (const char* name : names)
      list.push_back({stored(name), names.size() == 1 ? parts : Shape{parts.at(list.size())}});
    return list;
  }

  double gain_offset() const { return family_.norm == FamilyDescription::Norm::rms_from_one ? 1 : 0; }
  TensorId gain(const std::string& name, const std::string& module, int64_t width, double offset) {
    return projections_.parameter(name + ".gain", DType::f32, {{module + ".weight", {width}, 1 - offset}});
  }
  TensorId norm(const std::string& name, const std::string& module, TensorId x) {
    const int64_t width = graph_.type(x).columns();
    const TensorId scale = gain(name, module, width, gain_offset());
    if (family_.norm != FamilyDescription::Norm::layer)
      return ops::rms_norm(graph_, name, x, scale, model_.norm_epsilon, request_.compute, gain_offset());
    const TensorId shift = projections_.parameter(name + ".bias", DType::f32, {{module + ".bias", {width}}});
    return ops::layer_norm(graph_, name, x, scale, shift, model_.norm_epsilon, request_.compute);
  }

  TensorId gated(const std::string& name, TensorId gate, TensorId x, ActivationFunction function) {
    return ops::swiglu(graph_, name, ops::concat(graph_, name + ".pairs", std::array{gate, x}, 2), function);
  }
  TensorId scaled(const std::string& name, TensorId x, double factor) {
    return factor == 1 ? x : ops::pointwise(graph_, name, x, {ops::Formula::Kind::affine, static_cast<float>(factor)});
  }
  TensorId dropout(const std::string& name, TensorId x) {
    return request_.dropout > 0 ? ops::dropout(graph_, name + ".dropout", x, request_.dropout, request_.seed) : x;
  }

  const ModelRequest& request_;
  const Architecture& model_ = request_.architecture;
  const FamilyDescription& family_ = description_of(model_.family);
  const ModuleNames& names_ = family_.names;
  const bool attention_bias_ = model_.attention_bias || family_.always_biased;
  const bool mlp_bias_ = model_.mlp_bias || family_.always_biased;
  Graph graph_{request_.samples, "embedding"};
  Projections projections_{graph_, request_,
                           family_.stores_in_out ? ops::WeightOrder::in_out : ops::WeightOrder::out_in};
  TensorId tokens_ = ops::token_feed(graph_, request_.sequence, model_.vocab_size);
  TensorId positions_ = request_.packed ? ops::position_feed(graph_, request_.sequence) : no_tensor;
  ops::RopeRows angles_{.rows = positions_}, window_angles_{.rows = positions_};
  int64_t layer_ = 0;
};

}  // namespace

Graph build_transformer(const ModelRequest& request) { return TransformerBuilder(request).build(); }

}  // namespace tessera
