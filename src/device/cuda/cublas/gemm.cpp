#include "gemm.hpp"

#include <numeric>
#include <utility>

namespace tessera::cuda {
namespace {

// No algorithm asks for more than 16 bytes. Stopping there keeps the choice, and so the bits, the same in any arena.
uint32_t alignment_of(const void* address) {
  return static_cast<uint32_t>(std::gcd(reinterpret_cast<uintptr_t>(address), uintptr_t{16}));
}

MatrixLayout layout_of(const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.transposed) std::swap(rows, columns);
  return {
      matrix.type, rows, columns, matrix.leading, matrix.batch_stride, matrix.transposed, alignment_of(matrix.data)};
}

}  // namespace

Matrix transpose(Matrix matrix) {
  matrix.transposed = !matrix.transposed;
  return matrix;
}

Gemm from_row_major(Gemm gemm) {
  std::swap(gemm.m, gemm.n);
  std::swap(gemm.a, gemm.b);
  return gemm;
}

Gemm gemm_of(const kernels::Matmul& kernel) {
  return from_row_major({.m = kernel.m,
                         .n = kernel.n,
                         .k = kernel.k,
                         .a = {kernel.a.address, kernel.in_type, kernel.stored_a().pitch, 0, kernel.a_transposed},
                         .b = {kernel.b.address, kernel.in_type, kernel.stored_b().pitch, 0, kernel.b_transposed},
                         .c = {kernel.c.address, kernel.out_type, kernel.stored_c().pitch},
                         .bias = kernel.bias.address,
                         .accumulate = kernel.accumulate,
                         .workspace = kernel.workspace.memory.address,
                         .workspace_bytes = kernel.workspace.bytes});
}

GemmLayout layout_of(const Gemm& gemm) {
  return {.a = layout_of(gemm.a, gemm.m, gemm.k),
          .b = layout_of(gemm.b, gemm.k, gemm.n),
          .c = layout_of(gemm.c, gemm.m, gemm.n),
          .batch = gemm.batch,
          .bias_alignment = gemm.bias == nullptr ? 0 : alignment_of(gemm.bias),
          .accumulate = gemm.accumulate,
          .workspace_bytes = gemm.workspace_bytes};
}

}  // namespace tessera::cuda
