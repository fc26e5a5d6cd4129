#pragma once

#include "tessera/kernels/grids/pooling.hpp"

// Pooling over squares of 2x2 that do not overlap, which is what most networks do. These loops work on the images
// where they lie, while oneDNN transposes them and must find each maximum again for its gradient.
namespace tessera::cpu {

bool is_2x2(const kernels::WindowShape& shape);
void pool_2x2(const kernels::Pooling& k);
void pool_2x2(const kernels::PoolingBackward& k);

}  // namespace tessera::cpu
