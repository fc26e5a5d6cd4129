#pragma once

#include "tessera/deck/settings.hpp"

// Checks of a network as a whole. Each op checks its own inputs.
namespace tessera {

// The start of a message about a layer: its place in the deck, its name and its type.
std::string layer_title(const Layer& layer);

// Refuses a layer whose result nothing reads.
void check_connections(const Network& network);
// Refuses a last result that the loss cannot compare with the targets. `output` is one sample's shape.
void check_output(const Network& network, const Shape& output);

}  // namespace tessera
