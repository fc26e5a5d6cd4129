#pragma once

#include <span>

#include "markup.hpp"
#include "run.hpp"

namespace tessera::report {

Markup deck_card(const StoredDeck& deck);

// Each key in which the runs differ, with the runs that have each of its values.
Markup differences_card(std::span<const Run> runs);

}  // namespace tessera::report
