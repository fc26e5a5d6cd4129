#pragma once

#include <span>
#include <string>
#include <vector>

#include "tessera/deck/settings.hpp"

namespace tessera {

struct HeldOut {
  std::vector<std::string> kept;      // Patterns and files, in the order of the list.
  std::vector<std::string> left_out;  // Files.
};

// Takes the files of `others` out of what the glob patterns of `list` match, by whatever path or link they are named. A
// file that `list` names literally is kept, and so is a pattern that appears in both lists.
HeldOut hold_out(std::span<const std::string> list, std::span<const std::string> others, DataFormat format);

}  // namespace tessera
