#include "descriptions.hpp"

namespace tessera::families {

FamilyDescription gpt2() {
  return {.model_type = "gpt2",
          .class_name = "GPT2LMHeadModel",
          .defaults = {.family = Family::gpt2,
                       .layers = 12,
                       .width = 768,
                       .heads = 12,
                       .vocab_size = 50257,
                       .context_length = 1024,
                       .tie_embeddings = true,
                       .rope_theta = 1e4,
                       .norm_epsilon = 1e-5},
          .keys = {{.name = "n_layer", .field = &Architecture::layers, .alias = "num_hidden_layers"},
                   {.name = "n_embd", .field = &Architecture::width, .alias = "hidden_size"},
                   {.name = "n_head", .field = &Architecture::heads, .alias = "num_attention_heads"},
                   {.name = "n_positions", .field = &Architecture::context_length, .alias = "max_position_embeddings"},
                   {"n_inner", &Architecture::ffn_width},
                   {"vocab_size", &Architecture::vocab_size},
                   {"tie_word_embeddings", &Architecture::tie_embeddings},
                   {"layer_norm_epsilon", &Architecture::norm_epsilon}},
          .names = {.embedding = "transformer.wte",
                    .blocks = "transformer.h",
                    .final_norm = "transformer.ln_f",
                    .positions = "transformer.wpe",
                    .attention_norm = "ln_1",
                    .mlp_norm = "ln_2",
                    .qkv = {"attn.c_attn"},
                    .mlp_up = {"mlp.c_fc"},
                    .attention_out = "attn.c_proj",
                    .mlp_down = "mlp.c_proj"},
          .norm = FamilyDescription::Norm::layer,
          .gates_mlp = false,
          .always_biased = true,
          .stores_in_out = true,
          .activation_key = "activation_function",
          .read_more = [](const Config& config, Architecture& model) {
            config.require_flag("scale_attn_weights", true);
            config.require_flag("scale_attn_by_inverse_layer_idx", false);
            if (model.width % model.heads != 0)
              config.reject("n_embd", std::to_string(model.heads) + " heads do not divide it");
            if (model.ffn_width == 0) model.ffn_width = 4 * model.width;
          }};
}

}  // namespace tessera::families
