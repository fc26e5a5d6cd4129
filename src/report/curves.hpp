#pragma once

#include <span>

#include "markup.hpp"
#include "run.hpp"

namespace tessera::report {

// A card for each quantity that the run has.
Markup curve_cards(const History& history);

// Empty without any.
Markup expert_load_card(const std::vector<double>& loads);

// A card for each quantity that any of the runs has, with a curve for each run.
Markup overlaid_cards(std::span<const Run> runs);

}  // namespace tessera::report
