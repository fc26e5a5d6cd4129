#pragma once

#include <cstdint>

#include "../matrix.hpp"

// The innermost loops of every matmul, for one thread and factors that fit its cache.
namespace tessera::cpu {

// The columns whose sums stay in registers together. It divides MatmulLayout::widest_panel.
int64_t panel_width();

// A right factor whose rows can be read up to the end of a whole cache line.
struct Panels {
  // NOLINTNEXTLINE(google-explicit-constructor): a plain matrix is panels side by side.
  Panels(Matrix<float> matrix, bool pairs = false) : first(matrix), distance(panel_width()), paired(pairs) {}
  Panels(float* data, int64_t depth, bool pairs)
      : first{data, panel_width()}, distance(depth * panel_width()), paired(pairs) {}

  Matrix<float> first;
  int64_t distance;
  // Each float of both factors holds two bf16 terms of the sum. Only where multiplies_pairs().
  bool paired;
};

// A left factor whose element (r, k) is data[rows[r] + terms[k]], as an image's windows are.
struct Gathered {
  const float* data;
  const int64_t* rows;
  const int64_t* terms;
};

// Cache lines that later work needs. A matmul fetches them one by one, while its arithmetic hides the wait.
struct Lookahead {
  const void* const* next = nullptr;
  const void* const* end = nullptr;
};

// c[m,n] = start[m,n] + a[m,k] b[k,n]. The start may be c itself, one row with a stride of 0, or absent.
void multiply(int64_t m, int64_t n, int64_t k, Factor<float> a, Panels b, Matrix<float> start, Matrix<float> c,
              Lookahead ahead = {});
void multiply_gathered(int64_t m, int64_t n, int64_t k, Gathered a, Panels b, Matrix<float> start, Matrix<float> c);

}  // namespace tessera::cpu
