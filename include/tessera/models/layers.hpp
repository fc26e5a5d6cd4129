#pragma once

#include "tessera/deck/keys.hpp"

namespace tessera {

// The types of layer that a network may have, for the readers of decks and checkpoints.
LayerKinds layer_kinds();

}  // namespace tessera
