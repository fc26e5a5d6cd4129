#pragma once

#include <string>

#include "tessera/deck/settings.hpp"

namespace tessera {

// Tells one set of weights from another: a checkpoint's, or a folder's however they are sharded. It reads a little of
// every tensor, and is empty if they cannot be read. Checkpoints store it, so it can never change.
std::string weights_fingerprint(const ModelSettings& model);

}  // namespace tessera
