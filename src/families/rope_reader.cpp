#include <fmt/core.h>

#include <cmath>

#include "config.hpp"

namespace tessera {
namespace {

using Kind = RopeScaling::Kind;

constexpr const char* fraction_key = "partial_rotary_factor";

Kind kind_in(const Config& rope, const FamilyDescription& type) {
  const char* key = rope.has("rope_type") ? "rope_type" : "type";
  if (!rope.has(key)) return Kind::none;
  if (type.longrope_context == 0) return static_cast<Kind>(rope.choice(key, rope_type_names));
  return rope.choice(key, {"default", "longrope", "su", "yarn"}) == 0 ? Kind::none
                                                                      : Kind::longrope;  // Its older names.
}

void read_yarn(const Config& rope, RopeScaling& scaling) {
  scaling.beta_fast = rope.positive("beta_fast", scaling.beta_fast);
  scaling.beta_slow = rope.positive("beta_slow", scaling.beta_slow);
  scaling.truncate = rope.flag("truncate", !rope.mentions("truncate"));
  if (scaling.attention_factor > 0 || !rope.has("mscale") || !rope.has("mscale_all_dim")) return;
  const auto amplitude = [&](const char* key) {
    return 1 + 0.1 * rope.positive(key) * std::log(std::max(scaling.factor, 1.0));
  };
  scaling.attention_factor = amplitude("mscale") / amplitude("mscale_all_dim");
}

RopeScaling read_scaling(const Config& config, const Config& rope, const FamilyDescription& type,
                         const Architecture& model) {
  RopeScaling scaling{kind_in(rope, type)};
  if (scaling.kind == Kind::none) {
    if (rope.positive("factor", 1) != 1) rope.reject("factor", "Tessera supports only 1");
    return scaling;
  }
  if (scaling.kind == Kind::linear) return {Kind::linear, rope.positive("factor")};
  const int64_t outer = config.size(original_key, type.longrope_context);
  scaling.original_context = rope.size(original_key, outer > 0 ? outer : model.context_length);
  if (outer > 0 && outer != scaling.original_context)
    config.reject(original_key,
                  fmt::format("it contradicts that of the RoPE scaling, which is {}", scaling.original_context));
  if (scaling.kind == Kind::llama3) {
    scaling.factor = rope.positive("factor");
    scaling.low_frequency_factor = rope.positive("low_freq_factor");
    scaling.high_frequency_factor = rope.positive("high_freq_factor");
    if (scaling.high_frequency_factor <= scaling.low_frequency_factor)
      rope.reject("high_freq_factor", "it must be above low_freq_factor");
    return scaling;
  }
  scaling.factor = rope.positive(
      "factor", static_cast<double>(model.context_length) / static_cast<double>(scaling.original_context));
  scaling.attention_factor = rope.positive("attention_factor", 0);
  if (scaling.kind == Kind::yarn) {
    read_yarn(rope, scaling);
  } else {
    scaling.short_factors = rope.positives("short_factor", model.rope_width() / 2);
    scaling.long_factors = rope.positives("long_factor", model.rope_width() / 2);
  }
  return scaling;
}

// A number that several of the objects may give.
double agreed(const std::vector<Config>& objects, const char* key, double fallback) {
  double value = 0;
  for (const Config& own : objects) {
    const double stated = own.positive(key, value);
    if (value != 0 && stated != value) own.reject(key, fmt::format("it contradicts {} {}", key, value));
    value = stated;
  }
  return value == 0 ? fallback : value;
}

void read_window_rope(const Config& rope, const FamilyDescription& type, Architecture& model) {
  if (kind_in(rope, type) != Kind::none)
    rope.reject(rope.has("rope_type") ? "rope_type" : "type",
                "Tessera scales RoPE only in the layers of full attention");
  if (rope.positive(fraction_key, 1) != 1) rope.reject(fraction_key, "Tessera supports only 1 for this model_type");
  model.window_rope_theta = rope.positive("rope_theta", model.window_rope_theta);
}

}  // namespace

// transformers 4 has rope_theta and rope_scaling. 5 has both inside rope_parameters, for each type of layer if they
// differ.
void read_rope(const Config& config, const FamilyDescription& type, Architecture& model) {
  const Config older = config.child("rope_scaling");
  Config newer = config.child("rope_parameters");
  const bool by_layer = model.window_rope_theta > 0;
  if (by_layer) {
    if (newer.has("rope_type") || newer.has("type") || newer.has("rope_theta"))
      config.reject("rope_parameters", "this model_type needs them under full_attention and sliding_attention");
    read_window_rope(newer.child("sliding_attention"), type, model);
    newer = newer.child("full_attention");
  }
  const std::vector objects = {config, older, newer};
  for (const Config& own : objects) {
    if (own.has("full_attention")) own.reject("full_attention", "this model_type has one RoPE for all layers");
    if (!type.turns_part_of_heads && own.positive(fraction_key, 1) != 1)
      own.reject(fraction_key, "Tessera supports only 1 for this model_type");
    if (by_layer && !own.flag("truncate", true)) own.reject("truncate", "transformers ignores it for this model_type");
  }
  model.rope_theta = agreed(objects, "rope_theta", model.rope_theta);
  // transformers saves its default beside the value in force, which is the inner one.
  model.rope_fraction = agreed({older, newer}, fraction_key, config.positive(fraction_key, model.rope_fraction));
  if (model.rope_fraction > 1 || model.rope_width() == 0 || model.rope_width() % 2 != 0) {
    (newer.has(fraction_key) ? newer : config)
        .reject(model.rope_fraction == 1 ? "head_dim" : fraction_key,
                fmt::format("RoPE needs heads of even width, and would turn {} of {} features", model.rope_width(),
                            model.head_width));
  }
  model.rope_scaling = read_scaling(config, newer.empty() ? older : newer, type, model);
  if (!older.empty() && read_scaling(config, older, type, model) != model.rope_scaling)
    config.reject("rope_parameters", "it contradicts rope_scaling");
}

}  // namespace tessera
