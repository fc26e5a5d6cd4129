#pragma once

#include <cstdint>

#include "tessera/deck/settings.hpp"
#include "tessera/graph/graph.hpp"

namespace tessera {

struct ModelRequest {
  Architecture architecture;
  int64_t samples = 0;  // In one microbatch, over all data ranks.
  int64_t sequence = 0;
  DType compute = DType::f32;
  double init_std = 0;
  double dropout = 0;
  uint64_t seed = 0;
  int64_t logit_bytes = 0;       // For one block of the output head.
  int64_t vocabulary_parts = 1;  // The vocabulary is padded so that so many ranks can share it.
  std::vector<std::string> freeze, reinitialize;
  bool packed = false;          // A sample holds several documents, which the feed of positions marks.
  bool skips_unscored = false;  // As in ops::Vocabulary.
  LoraSettings lora;
  Objective objective{};
  double dpo_beta = 0, z_loss = 0, balance_weight = 0;
  int64_t padding_token = -1;                 // Its embedding gets no gradient from the lookup.
  std::optional<Fp8Scaling> fp8;              // For the blocks' products.
  bool hidden_group = false;                  // The blocks' matrices are in ParameterGroup::hidden.
  bool weighs_targets = false;                // A regression has the feed of weights.
  bool any_targets = false;                   // A network's targets have whatever shape suits its output.
  int64_t norm_group = 0;                     // As ops::batch_norm's group_size.
  int64_t context_parts = 1, head_parts = 1;  // As in GraphShape.
};

inline constexpr const char* outputs_result = "outputs";  // The rows that a network predicts.

// The model with its loss. Pieces are named and oriented as in transformers, or for a network as in torch.nn.
Graph build_model(const ModelRequest& request);

// The same network for inputs of another shape, with targets to match. Refuses if that changes a stored tensor.
Architecture on_another_grid(const Architecture& network, const Shape& input_shape);

// Whether one of these glob patterns names a stored tensor.
bool matches_any(const std::vector<std::string>& patterns, const std::string& name);

// As GraphSource::miniatures.
std::vector<ModelRequest> miniatures_of(const ModelRequest& model, int64_t parts);

}  // namespace tessera
