#pragma once

#include <string>
#include <vector>

#include "tessera/models/model.hpp"

namespace tessera {

// Whether model.freeze names a stored tensor, or LoRA leaves it frozen.
bool is_frozen(const ModelRequest& request, const std::string& stored_name);

// Whether a projection of a block gets an adapter. One that is trained whole does not.
bool is_adapted(const ModelRequest& request, const std::string& module);

// It has no gradient if its pieces are frozen. They must be all frozen or all trained.
TensorId add_parameter(Graph& graph, const ModelRequest& request, const std::string& name, const TensorType& type,
                       std::vector<Piece> pieces);

// Refuses a pattern or a LoRA target that matches nothing, and a model with nothing left to train.
void check_freeze(const Graph& graph, const ModelRequest& request);

}  // namespace tessera
