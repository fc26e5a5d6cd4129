#include "tessera/selftest/check_cases.hpp"

#include <cmath>

#include "tessera/program/print.hpp"

namespace tessera {

std::string KernelCase::name() const {
  std::string text = describe(enlarged.value_or(kernel));
  if (in_place) text += ", in place";
  if (!shifted.empty()) text += fmt::format(", {} unaligned", shifted);
  if (part != 0) text += fmt::format(", part {}", part);
  if (row_part != 0) text += fmt::format(", row part {}", row_part);
  if (gpu_workspace_bytes) text += fmt::format(", {} bytes of GPU workspace", *gpu_workspace_bytes);
  if (deviation != 1) text += fmt::format(", inputs x{}", deviation);
  if (!std::isfinite(totals.loss + totals.gradient_squares)) {
    text += fmt::format(", totals {} and {}", totals.loss, totals.gradient_squares);
  }
  return text;
}

std::vector<KernelCase> kernel_cases(CaseSizes sizes) {
  if (sizes == CaseSizes::awkward) return check::awkward_cases();
  return sizes == CaseSizes::full ? check::full_cases() : check::huge_cases();
}

namespace check {

using namespace kernels;

void add(Cases& cases, const Kernel& kernel, double deviation) {
  cases.push_back({.kernel = kernel, .deviation = deviation});
  if (in_place_pair(kernel)) cases.push_back({.kernel = kernel, .in_place = true, .deviation = deviation});
}

void add_unaligned(Cases& cases, const Kernel& kernel, int32_t part) {
  for (const Operand& operand : operands_of(kernel))
    cases.push_back({.kernel = kernel, .shifted = operand.name, .part = part});
}

Matmul forward_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type, bool bias) {
  return {tokens, outputs, inputs, false, true, false, type, type, present, present, present_if(bias), present};
}

Matmul input_gradient_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type) {
  return {tokens, inputs, outputs, false, false, false, type, type, present, present, {}, present};
}

Matmul weight_gradient_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type) {
  return {outputs, inputs, tokens, true, false, true, type, DType::f32, present, present, {}, present};
}

std::vector<Kernel> elementwise_kernels(int64_t rows, int64_t columns, DType type) {
  const int64_t count = rows * columns;
  const DType other = type == DType::f32 ? DType::bf16 : DType::f32;
  return {Convert{count, other, type, present, present},
          Add{count, type, type, present, present, present},
          Add{count, other, type, present, present, present},
          AddRow{rows, columns, type, present, present, present},
          Gelu{count, type, present, present},
          GeluBackward{count, type, present, present, present},
          GeluBackward{count, type, present, present, present, present, columns},
          SwiGlu{rows, columns, type, present, present},
          SwiGluBackward{rows, columns, type, present, present, present}};
}

Dropout dropout(int64_t samples, int64_t rows, int64_t columns, float rate, DType type) {
  return {samples, rows, columns, columns, rate, type, present, present, present, {}, {}, present, present};
}

Dropout shard_of(Dropout local, int64_t whole_columns) {
  local.whole_columns = whole_columns;
  local.row_part = local.column_part = present;
  return local;
}

// Epsilon is large enough for its misuse to show.
Norm norm(int64_t rows, int64_t width, DType type, NormOptions options) {
  const Ref branch = present_if(options.branch);
  return {rows,   width,   options.centred,          1e-2F,   type,   present, branch,
          branch, present, present_if(options.bias), present, present};
}

NormBackward norm_backward(int64_t rows, int64_t width, DType type, NormOptions options) {
  return {rows,
          width,
          options.centred,
          type,
          present,
          present,
          present,
          present,
          present_if(options.residual),
          present,
          present_if(options.branch),
          present,
          present_if(options.bias),
          present_if(options.sums)};
}

Rope rope(const AttentionShape& shape, bool inverse) { return {shape, inverse, present, present, present}; }
Attention attention(const AttentionShape& shape) { return {shape, present, present, present}; }
AttentionBackward attention_backward(const AttentionShape& shape) {
  return {shape, present, present, present, present, present};
}

HeadNorm head_norm(const AttentionShape& shape) { return {shape, 1e-2F, present, present, present, present, present}; }
HeadNormBackward head_norm_backward(const AttentionShape& shape) {
  return {shape, present, present, present, present, present, present, present, present};
}

Embed embed(int64_t tokens, int64_t width, int64_t rows, DType type) {
  return {tokens, width, rows, present, type, present, present, present};
}

EmbedBackward embed_backward(int64_t tokens, int64_t width, int64_t rows) {
  return {tokens, width, rows, present, present, present, present, present};
}

CrossEntropy cross_entropy(int64_t rows, int64_t columns, int64_t classes, DType type, bool gradient) {
  return {rows, columns, classes, type, present, present, present_if(gradient), present};
}

CrossEntropy shard_of(CrossEntropy local, int64_t parts) {
  local.parts = parts;
  local.part = local.log_sums = present;
  return local;
}

LogSumExp log_sum_exp(const CrossEntropy& shard) {
  return {shard.rows, shard.columns, shard.classes, shard.type, shard.part, present, present};
}

std::vector<Kernel> piece_kernels(const Interleaving& shape) {
  return {Regroup{shape, true, present, present}, Regroup{shape, false, present, present},
          Slice{shape, present, present, present}};
}

OptimizerStep optimizer_step(int64_t count, Optimizer optimizer, float clip_norm, bool rounded) {
  const bool adam = optimizer == Optimizer::adamw;
  return {.count = count,
          .adam = adam,
          .beta1 = optimizer == Optimizer::sgd ? 0 : 0.9,
          .beta2 = adam ? 0.95 : 0,
          .epsilon = 1e-2F,
          .weight_decay = 0.1F,
          .clip_norm = clip_norm,
          .step = present,
          .totals = present,
          .gradient = present,
          .weights = present,
          .first_moment = present_if(optimizer != Optimizer::sgd),
          .second_moment = present_if(adam),
          .rounded = present_if(rounded)};
}

}  // namespace check
}  // namespace tessera
