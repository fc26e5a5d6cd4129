#pragma once

#include <cstdint>

#include "../matrix.hpp"

namespace tessera::cpu {

// Copies a piece of a factor, as rows of floats, for one thread.
void stage(int64_t rows, int64_t columns, Factor<float> from, Matrix<float> to);
void stage(int64_t rows, int64_t columns, Factor<BFloat16> from, Matrix<float> to);
void stage(int64_t rows, int64_t columns, Factor<Zipped> from, Matrix<float> to);

}  // namespace tessera::cpu
