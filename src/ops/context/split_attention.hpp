#pragma once

#include "parts.hpp"

namespace tessera::ops {

// Causal attention among context ranks, which hold consecutive runs of positions.
TensorId split_attention(Graph& graph, const std::string& name, TensorId qkv, Heads heads,
                         const AttentionOptions& options);

}  // namespace tessera::ops
