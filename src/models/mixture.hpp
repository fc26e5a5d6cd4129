#pragma once

#include "projections.hpp"

namespace tessera {

// A block's router and experts, with the shared one if the model has it. Their stored names begin with `prefix`.
TensorId add_mixture(Graph& graph, const ModelRequest& request, Projections& projections, const std::string& prefix,
                     TensorId x, ops::ActivationFunction function);

}  // namespace tessera
