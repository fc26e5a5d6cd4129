#pragma once

#include <optional>
#include <string>

#include "tessera/core/dtype.hpp"
#include "tessera/families/architecture.hpp"

// A Hugging Face config.json, in the spelling of transformers 4 or 5.
namespace tessera {

// Refuses by name whatever Tessera would not compute as transformers does. `file` starts the messages.
// A multimodal configuration gives its text model.
Architecture parse_huggingface_config(const std::string& text, const std::string& file);
bool is_multimodal_config(const std::string& text, const std::string& file);

// What a configuration says of training.
struct TrainingHints {
  std::optional<double> init_std, balance_weight;
  std::optional<int64_t> padding_token;
  std::vector<std::string> dropouts;  // The keys of rates above 0, which a deck overrules.
};
TrainingHints training_hints(const std::string& text, const std::string& file);

// In both spellings. Token ids are taken from `source_config`, which may be empty.
std::string write_huggingface_config(const Architecture& architecture, double dropout, DType dtype,
                                     const std::string& source_config);
// The multimodal `source_config`, with this text model.
std::string write_multimodal_config(const Architecture& architecture, DType dtype, const std::string& source_config);

}  // namespace tessera
