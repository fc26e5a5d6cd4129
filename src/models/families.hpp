#pragma once

#include "tessera/models/model.hpp"

namespace tessera {

Graph build_transformer(const ModelRequest& request);
Graph build_network(const ModelRequest& request);

}  // namespace tessera
