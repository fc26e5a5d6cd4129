#pragma once

#include <optional>
#include <string>

#include "../command.hpp"

namespace tessera::cli {

inline constexpr Option weights_option = {"checkpoint", "FILE|best|last|initial",
                                          "A checkpoint, a run directory's last, or a step of this run (default last)"};

inline std::optional<std::string> named_weights(const Arguments& arguments) {
  const auto named = arguments.options.find(weights_option.name);
  return named == arguments.options.end() ? std::nullopt : std::optional(named->second);
}

}  // namespace tessera::cli
