#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "tessera/comm/job.hpp"

namespace tessera {

// `preferred` is the best step while checkpoint.keep_best is on, and otherwise the last.
enum class WhichStep : uint8_t { last, best, preferred };

// For the words `last` and `best`.
std::optional<WhichStep> which_step(std::string_view word);

// Collective. What a user means by a path: that file, or that step of a run directory. A step that is damaged or gone
// is refused, and no other is taken in its place.
std::filesystem::path checkpoint_at(const std::filesystem::path& source, WhichStep which, const Job& job);

}  // namespace tessera
