#pragma once

#include <compare>

#include "tessera/kernels/fp8.hpp"

// GEMMs in cuBLASLt's terms. Nothing here calls it.
namespace tessera::cuda {

// Counted in elements. A transposed matrix is used as the transpose of what is stored.
struct Matrix {
  void* data = nullptr;
  DType type{};
  int64_t leading = 0;
  int64_t batch_stride = 0;
  bool transposed = false;
  Fp8Scales scaling{};  // These two are for 8-bit factors.
  float* scales = nullptr;
};

Matrix transpose(Matrix matrix);

enum class GemmEpilogue : uint8_t { none, gelu, gelu_gradient, residual };

// Column-major, for each of a batch: c[m,n] = scale a[m,k] b[k,n] + bias[m], or c += the same.
struct Gemm {
  int64_t m = 0, n = 0, k = 0, batch = 1;
  Matrix a, b, c;
  const void* bias = nullptr;
  float scale = 1;
  bool accumulate = false;
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
  GemmEpilogue epilogue{};
  void* beside = nullptr;  // As FusedMatmul's, and laid out as c is.
};

// From a GEMM of row-major matrices, whose bias has length n. Read by columns, these are their own transposes.
Gemm from_row_major(Gemm gemm);

Gemm gemm_of(const kernels::Matmul& kernel);
Gemm gemm_of(const kernels::BatchedMatmul& kernel);
// Not with SwiGLU. A residual's bias is f32, at the start of the workspace.
Gemm gemm_of(const kernels::FusedMatmul& kernel);
Gemm gemm_of(const kernels::Fp8Matmul& kernel);

// An 8-bit product as bf16 ones, on a band of each factor's rows in the workspace.
class WidenedBands {
 public:
  explicit WidenedBands(const kernels::Fp8Matmul& kernel);
  // For the bands that start at this row and this column of the result.
  Gemm product(int64_t row, int64_t column) const;

  int64_t rows = 0;
  BFloat16 *a = nullptr, *b = nullptr;

 private:
  kernels::Fp8Matmul k_;
  int64_t library_bytes_ = 0;
};

// What cuBLASLt is told of a matrix.
struct MatrixLayout {
  DType type{};
  int64_t rows = 0, columns = 0;  // As stored.
  int64_t leading = 0, batch_stride = 0;
  bool transposed = false;
  uint32_t alignment = 0;
  Fp8Scales scaling{};

  auto operator<=>(const MatrixLayout&) const = default;
};

// All that the choice of an algorithm depends on.
struct GemmLayout {
  MatrixLayout a, b, c;
  int64_t batch = 1;
  uint32_t bias_alignment = 0;  // 0 without a bias.
  bool accumulate = false;
  int64_t workspace_bytes = 0;
  GemmEpilogue epilogue{};
  uint32_t beside_alignment = 0;

  bool is_fp8() const { return a.type == DType::e4m3; }
  auto operator<=>(const GemmLayout&) const = default;
};

GemmLayout layout_of(const Gemm& gemm);

}  // namespace tessera::cuda
