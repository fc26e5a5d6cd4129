#pragma once

#include <string>

#include "tessera/data/normalization.hpp"

// The file beside an exported network, by which its users scale inputs and outputs as the training did.
namespace tessera {

inline constexpr const char* normalization_file = "normalization.json";

std::string normalization_to_json(const Normalization& normalization);
// `file` starts the messages.
Normalization normalization_from_json(const std::string& text, const std::string& file);

}  // namespace tessera
