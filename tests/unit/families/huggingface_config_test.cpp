#include "tessera/families/huggingface_config.hpp"

#include "catch.hpp"
#include "tessera/deck/deck.hpp"
#include "tessera/families/family.hpp"

namespace tessera {
namespace {

using Kind = RopeScaling::Kind;

Architecture parse(const std::string& type, const std::string& more = "") {
  return parse_huggingface_config(fmt::format(R"({{"model_type":"{}"{}{}}})", type, more.empty() ? "" : ",", more),
                                  "FILE");
}

TEST_CASE("absent keys have the defaults of transformers", "[families]") {
  CHECK(parse("gpt2", R"("n_inner":null)") ==
        Architecture{Family::gpt2, 12, 768, 12, 12, 64, 3072, 50257, 1024, false, true, 1e4, 1e-5});
  CHECK(parse("llama") ==
        Architecture{Family::llama, 32, 4096, 32, 32, 128, 11008, 32000, 2048, false, false, 1e4, 1e-6});
  CHECK(parse("qwen2") ==
        Architecture{Family::llama, 32, 4096, 32, 32, 128, 22016, 151936, 32768, true, false, 1e4, 1e-6});
  CHECK(parse("qwen3", R"("hidden_size":1024)") ==
        Architecture{Family::llama, 32, 1024, 32, 32, 128, 22016, 151936, 32768, false, false, 1e4, 1e-6, true});
  CHECK(parse("llama", R"("num_attention_heads":64)").kv_heads == 64);
  CHECK(parse("qwen2", R"("num_attention_heads":64)").kv_heads == 32);
  CHECK(parse("gpt2", R"("hidden_size":24)").ffn_width == 96);
}

TEST_CASE("a written configuration reads back as the same architecture", "[families]") {
  for (const Architecture& model :
       {Architecture{Family::gpt2, 3, 30, 5, 5, 6, 47, 101, 19, false, false, 1e4, 3e-4},
        Architecture{Family::llama, 2, 48, 6, 2, 10, 100, 99, 17, false, true, 5e5, 1e-3},
        Architecture{Family::llama, 5, 24, 4, 1, 8, 33, 77, 21, true, false, 123.5, 2e-5},
        Architecture{Family::llama, 5, 24, 4, 1, 8, 33, 77, 21, false, false, 123.5, 2e-5, true, {Kind::linear, 2.5}},
        Architecture{
            Family::llama, 5, 24, 4, 1, 8, 33, 77, 21, false, true, 9, 2e-5, false, {Kind::llama3, 32, 0.5, 3, 7}}}) {
    CHECK(parse_huggingface_config(write_huggingface_config(model, 0, DType::f32, ""), "FILE") == model);
  }
}

TEST_CASE("a written configuration has the deck's dropout and the source's valid token ids", "[families]") {
  const std::string text =
      write_huggingface_config(parse("gpt2"), 0.25, DType::bf16,
                               R"({"eos_token_id":[50256],"bos_token_id":7,"pad_token_id":50257,"attn_pdrop":0.1})");
  for (const char* line : {R"("bos_token_id": 7,)", "\"eos_token_id\": [\n    50256\n  ]", R"("pad_token_id": null)",
                           R"("attn_pdrop": 0.0)", R"("embd_pdrop": 0.25)", R"("resid_pdrop": 0.25)",
                           R"("dtype": "bfloat16")", R"("torch_dtype": "bfloat16")"}) {
    CAPTURE(text, line);
    CHECK(text.find(line) != std::string::npos);
  }
}

TEST_CASE("rope_theta is read in both spellings", "[families]") {
  CHECK(parse("llama", R"("rope_theta":500000,"rope_scaling":null)").rope_theta == 5e5);
  CHECK(parse("llama", R"("rope_parameters":{"rope_type":"default","rope_theta":5e5})").rope_theta == 5e5);
  CHECK(parse("llama", R"("rope_theta":5e5,"rope_parameters":{"rope_type":"default"})").rope_theta == 5e5);
  CHECK_ERROR(bad_input, parse("llama", R"("rope_theta":1e4,"rope_parameters":{"rope_theta":5e5})"),
              "rope_parameters.rope_theta", "contradicts");
}

TEST_CASE("RoPE scaling is read in every spelling, and two must agree", "[families]") {
  const auto scaling = [](const std::string& more) { return parse("llama", more).rope_scaling; };
  const std::string linear = R"("rope_scaling":{"type":"linear","factor":2})";
  const std::string llama3 = R"({"rope_type":"llama3","factor":32,"low_freq_factor":2,"high_freq_factor":5)";
  CHECK(scaling(linear) == RopeScaling{Kind::linear, 2});
  CHECK(scaling(R"("rope_scaling":)" + llama3 + R"(,"original_max_position_embeddings":64})") ==
        RopeScaling{Kind::llama3, 32, 2, 5, 64});
  CHECK(scaling(R"("rope_scaling":null,"rope_parameters":)" + llama3 + "}") ==
        RopeScaling{Kind::llama3, 32, 2, 5, 2048});
  CHECK_ERROR(bad_input, scaling(linear + R"(,"rope_parameters":{"rope_type":"default"})"), "contradicts rope_scaling");
  CHECK_ERROR(bad_input, scaling(R"("rope_scaling":{"rope_type":"llama3","factor":8,"high_freq_factor":4})"),
              "rope_scaling.low_freq_factor is missing");
  CHECK_ERROR(bad_input, scaling(R"("rope_scaling":{"factor":2,"type":"dynamic"})"), "rope_scaling.type", "dynamic");
  CHECK_ERROR(bad_input, scaling(R"("rope_scaling":{"type":"longrope","short_factor":[1]})"), "short_factor",
              "64 numbers");
  const RopeScaling yarn = scaling(R"("rope_scaling":{"type":"yarn","original_max_position_embeddings":512})");
  CHECK((yarn.factor == 4 && yarn.attention_factor == 0));
  CHECK(yarn.implied_attention_factor() == Approx(1.138629436));
}

TEST_CASE("each family says in its own way which layers slide", "[families]") {
  using enum LayerType;
  const auto pattern = [](const char* type, const std::string& more) {
    const Architecture model = parse(type, R"("num_hidden_layers":4)" + (more.empty() ? "" : "," + more));
    return std::pair(model.window, model.layer_types);
  };
  using Pattern = std::pair<int64_t, std::vector<LayerType>>;
  const Pattern none{0, {full}};
  CHECK(pattern("qwen2", R"("sliding_window":8,"use_sliding_window":false,"max_window_layers":0)") == none);
  CHECK(pattern("qwen2", R"("use_sliding_window":true)") == none);
  CHECK(pattern("qwen3", R"("use_sliding_window":true,"max_window_layers":3)") ==
        Pattern{4096, {full, full, full, sliding}});
  CHECK(pattern("mistral", "") == Pattern{4096, {sliding}});
  CHECK(pattern("mistral", R"("sliding_window":null)") == none);
  CHECK(pattern("mistral",
                R"("layer_types":["full_attention","sliding_attention","full_attention","sliding_attention"])") ==
        Pattern{4096, {full, sliding}});
  CHECK(pattern("phi3", "") == none);
  CHECK(pattern("gemma3_text", R"("sliding_window_pattern":2,"sliding_window":5)") == Pattern{5, {sliding, full}});
  CHECK(pattern("olmo3", "") == Pattern{4096, {sliding, sliding, sliding, full}});
  CHECK(pattern("smollm3", R"("use_sliding_window":true,"sliding_window":7,"no_rope_layer_interval":2)") ==
        Pattern{7, {full, sliding}});
  CHECK(pattern("qwen3_5_text", R"("full_attention_interval":3)") == Pattern{0, {linear, linear, full}});
  CHECK_ERROR(bad_input, pattern("qwen2", R"("layer_types":["full_attention"])"), "layer_types", "4 names");
  CHECK_ERROR(bad_input, parse("qwen2", R"("num_hidden_layers":1,"layer_types":["sliding_attention"])"),
              "use_sliding_window");
}

TEST_CASE("every family survives a configuration and a checkpoint's deck, with each key off its default",
          "[families]") {
  for (const FamilyDescription& type : family_descriptions()) {
    CAPTURE(type.model_type);
    for (const bool changed : {false, true}) {
      Architecture model = parse(type.model_type);
      for (const ConfigKey& key : changed ? type.keys : std::vector<ConfigKey>()) {
        std::visit(
            [&]<class T>(T Architecture::*member) {
              if constexpr (std::is_same_v<T, bool>) {
                model.*member = !(model.*member);
              } else {
                model.*member = model.*member == 0 ? 24 : 2 * (model.*member);
              }
            },
            key.field);
      }
      if (changed && type.listed_layers) model.layer_types = {LayerType::full, *type.listed_layers};
      if (changed && type.longrope_context > 0) model.layer_types = {LayerType::sliding};
      if (type.names.positions != nullptr) model.kv_heads = model.heads;
      simplify(model);
      CHECK(parse_huggingface_config(write_huggingface_config(model, 0, DType::f32, ""), "FILE") == model);
      CHECK(architecture_of(Deck::parse("", "FILE", {}, {}).resolved(model), {}) == model);
    }
  }
}

TEST_CASE("a multimodal configuration gives its text model, and keeps the rest", "[families]") {
  const std::string source = R"({"model_type":"qwen3_5","vision_config":{"depth":3},"tie_word_embeddings":true,
      "text_config":{"hidden_size":64,"rope_parameters":{"rope_theta":5e6,"mrope_section":[1,2,3]}}})";
  Architecture model = parse_huggingface_config(source, "FILE");
  CHECK((model.family == Family::qwen3_5 && model.width == 64 && model.tie_embeddings && model.rope_theta == 5e6));
  model.rope_scaling = {.kind = Kind::yarn, .factor = 4, .original_context = 32768};
  const std::string written = write_multimodal_config(model, DType::f32, source);
  CHECK(parse_huggingface_config(written, "FILE") == model);
  for (const char* kept : {"mrope_section", R"("depth": 3)"}) CHECK(written.find(kept) != std::string::npos);
  CHECK_ERROR(bad_input, parse("gemma3", R"("text_config":{"head_dim":7})"), "FILE: text_config.head_dim");
}

TEST_CASE("what Tessera would compute differently is refused by name", "[families]") {
  const auto refused = [](const char* type, const std::string& key, const std::string& value) {
    CAPTURE(type, key, value);
    CHECK_ERROR(bad_input, parse(type, fmt::format(R"("{}":{})", key, value)), "FILE: " + key);
  };
  refused("gpt2", "activation_function", R"("gelu")");
  refused("gpt2", "scale_attn_weights", "false");
  refused("gpt2", "scale_attn_by_inverse_layer_idx", "true");
  refused("gpt2", "add_cross_attention", "true");
  refused("gpt2", "n_embd", "100");
  refused("llama", "hidden_act", R"("relu2")");
  refused("gemma3_text", "use_bidirectional_attention", "true");
  refused("gemma3_text", "rope_parameters", R"({"rope_type":"linear","factor":8})");
  refused("gemma3_text", "rope_parameters", R"({"sliding_attention":{"rope_type":"linear","factor":8}})");
  refused("olmo3", "rope_theta", "10000");
  refused("phi3", "rope_scaling", R"({"type":"linear","factor":2})");
  refused("phi3", "auto_map", R"({"AutoModelForCausalLM":"own.Model"})");
  refused("qwen3_5_text", "linear_num_key_heads", "5");
  refused("qwen3_5_text", "partial_rotary_factor", "0.02");
  refused("smollm3", "no_rope_layers", "[1,0]");
  refused("llama", "num_hidden_layers", "2000000000");
  refused("llama", "is_causal", "false");
  refused("llama", "rope_scaling", R"({"type":"linear"})");
  refused("llama", "partial_rotary_factor", "0.5");
  refused("llama", "quantization_config", R"({"bits":4})");
  refused("llama", "auto_map", R"({"AutoModelForCausalLM":"own.Model"})");
  refused("llama", "configuration_files", R"(["config.4.0.0.json"])");
  refused("llama", "num_key_value_heads", "5");
  refused("llama", "head_dim", "7");
  for (const char* value : {"0", "-1", "1.5", R"("12")", "true", "2147483648"}) refused("llama", "hidden_size", value);
  refused("llama", "rms_norm_eps", "0");
  refused("llama", "tie_word_embeddings", "1");
  CHECK_ERROR(bad_input, parse("gpt2", R"("n_layer":2,"num_hidden_layers":3)"), "contradicts n_layer");
  CHECK_ERROR(bad_input, parse("falcon"), R"(model_type is "falcon")", "llama");
  CHECK_ERROR(bad_input, parse_huggingface_config("{}", "FILE"), "model_type is missing");
  CHECK_ERROR(bad_input, parse("llama", R"("rope_theta":1e999)"), "FILE: is not valid JSON");
}

}  // namespace
}  // namespace tessera
