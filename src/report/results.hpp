#pragma once

#include <span>

#include "markup.hpp"
#include "run.hpp"

// The figures that sum a run up.
namespace tessera::report {

int status_colour(const Run& run);

Markup result_tiles(const Run& run);
// A row for each run, and a column for each figure that any of them has.
Markup results_card(std::span<const Run> runs);

}  // namespace tessera::report
