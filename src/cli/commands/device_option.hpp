#pragma once

#include <optional>
#include <string>

#include "../command.hpp"
#include "tessera/machine/target.hpp"

namespace tessera::cli {

// The value of --device. Empty for auto.
inline std::optional<DeviceKind> parse_device(const std::string& word) {
  if (keyword(word) == "cpu") return DeviceKind::cpu;
  if (keyword(word) == "cuda") return DeviceKind::cuda;
  if (keyword(word) != "auto") refuse("--device is '{}', but must be auto, cpu or cuda", word);
  return std::nullopt;
}

}  // namespace tessera::cli
