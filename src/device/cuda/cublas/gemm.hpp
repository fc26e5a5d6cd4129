#pragma once

#include <compare>

#include "tessera/kernels/matmul.hpp"

// GEMMs in cuBLASLt's terms. Nothing here calls it.
namespace tessera::cuda {

// Counted in elements. A transposed matrix is used as the transpose of what is stored.
struct Matrix {
  void* data = nullptr;
  DType type{};
  int64_t leading = 0;
  int64_t batch_stride = 0;
  bool transposed = false;
};

Matrix transpose(Matrix matrix);

// Column-major, for each of a batch: c[m,n] = scale a[m,k] b[k,n] + bias[m], or c += the same.
struct Gemm {
  int64_t m = 0, n = 0, k = 0, batch = 1;
  Matrix a, b, c;
  const void* bias = nullptr;
  float scale = 1;
  bool accumulate = false;
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
};

// From a GEMM of row-major matrices, whose bias has length n. Read by columns, these are their own transposes.
Gemm from_row_major(Gemm gemm);

Gemm gemm_of(const kernels::Matmul& kernel);

// What cuBLASLt is told of a matrix.
struct MatrixLayout {
  DType type{};
  int64_t rows = 0, columns = 0;  // As stored.
  int64_t leading = 0, batch_stride = 0;
  bool transposed = false;
  uint32_t alignment = 0;

  auto operator<=>(const MatrixLayout&) const = default;
};

// All that the choice of an algorithm depends on.
struct GemmLayout {
  MatrixLayout a, b, c;
  int64_t batch = 1;
  uint32_t bias_alignment = 0;  // 0 without a bias.
  bool accumulate = false;
  int64_t workspace_bytes = 0;

  auto operator<=>(const GemmLayout&) const = default;
};

GemmLayout layout_of(const Gemm& gemm);

}  // namespace tessera::cuda
