#pragma once

#include "../markup.hpp"
#include "../run.hpp"

namespace tessera::report {

// A regression's error by channel, and a card for each sample that has pictures. Empty for any other run.
Markup channel_cards(const Run& run);

}  // namespace tessera::report
