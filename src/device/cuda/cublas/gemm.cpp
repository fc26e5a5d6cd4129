#include "gemm.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tessera/machine/target.hpp"

namespace tessera::cuda {
namespace {

// No algorithm asks for more than 16 bytes. Stopping there keeps the choice, and so the bits, the same in any arena.
uint32_t alignment_of(const void* address) {
  return static_cast<uint32_t>(std::gcd(reinterpret_cast<uintptr_t>(address), uintptr_t{16}));
}

MatrixLayout layout_of(const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.transposed) std::swap(rows, columns);
  return {
      matrix.type,   rows, columns, matrix.leading, matrix.batch_stride, matrix.transposed, alignment_of(matrix.data),
      matrix.scaling};
}

Matrix fp8_factor(const Fp8Matrix& matrix, const Ref& data, bool transposed) {
  return {data.address, DType::e4m3, matrix.columns, 0, transposed, matrix.scales, matrix.scale(data.address, 0, 0)};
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

Gemm gemm_of(const kernels::BatchedMatmul& kernel) {
  Gemm gemm = gemm_of(kernel.member(0));
  gemm.batch = kernel.batch;
  // Read by columns, the factors have changed places.
  gemm.a.batch_stride = kernel.k * kernel.n;
  gemm.b.batch_stride = kernel.a_stride();
  gemm.c.batch_stride = kernel.m * kernel.n;
  return gemm;
}

Gemm gemm_of(const kernels::FusedMatmul& kernel) {
  using Epilogue = kernels::FusedMatmul::Epilogue;
  Gemm gemm = gemm_of(kernel.product());
  gemm.c = {kernel.c.address, kernel.c_elements().type, kernel.n};
  gemm.beside = kernel.beside.address;
  gemm.epilogue = kernel.epilogue == Epilogue::gelu       ? GemmEpilogue::gelu
                  : kernel.epilogue == Epilogue::residual ? GemmEpilogue::residual
                                                          : GemmEpilogue::gelu_gradient;
  if (kernel.bias && kernel.epilogue == Epilogue::residual) gemm.bias = kernel.workspace.memory.address;
  return gemm;
}

Gemm gemm_of(const kernels::Fp8Matmul& kernel) {
  return from_row_major({.m = kernel.m,
                         .n = kernel.n,
                         .k = kernel.k,
                         .a = fp8_factor(kernel.matrix_a(), kernel.a, false),
                         .b = fp8_factor(kernel.matrix_b(), kernel.b, true),
                         .c = {kernel.c.address, kernel.out_type(), kernel.n},
                         .bias = kernel.bias.address,
                         .accumulate = kernel.accumulate,
                         .workspace = kernel.workspace.memory.address,
                         .workspace_bytes = kernel.workspace.bytes});
}

WidenedBands::WidenedBands(const kernels::Fp8Matmul& kernel)
    : k_(kernel), library_bytes_(cuda_workspace_grant(kernel.widened(), {})) {
  rows = (kernel.workspace.bytes - library_bytes_) / (2 * kernel.k * size_of(DType::bf16)) / fp8_block * fp8_block;
  a = kernel.workspace.memory.as<BFloat16>() + library_bytes_ / size_of(DType::bf16);
  b = a + rows * kernel.k;
}

Gemm WidenedBands::product(int64_t row, int64_t column) const {
  kernels::Matmul part = k_.widened(Ref::at(a), Ref::at(b));
  part.m = std::min(rows, k_.m - row);
  part.n = std::min(rows, k_.n - column);
  part.c = Ref::at(k_.c.as<std::byte>() + (row * k_.n + column) * size_of(k_.out_type()));
  part.c_pitch = k_.n;
  if (k_.bias) part.bias = Ref::at(k_.bias.as<BFloat16>() + column);
  part.workspace = {k_.workspace.memory, library_bytes_};
  return gemm_of(part);
}

GemmLayout layout_of(const Gemm& gemm) {
  return {.a = layout_of(gemm.a, gemm.m, gemm.k),
          .b = layout_of(gemm.b, gemm.k, gemm.n),
          .c = layout_of(gemm.c, gemm.m, gemm.n),
          .batch = gemm.batch,
          .bias_alignment = gemm.bias == nullptr ? 0 : alignment_of(gemm.bias),
          .accumulate = gemm.accumulate,
          .workspace_bytes = gemm.workspace_bytes,
          .epilogue = gemm.epilogue,
          .beside_alignment = alignment_of(gemm.beside)};
}

}  // namespace tessera::cuda
