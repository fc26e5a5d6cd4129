#pragma once

#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "tessera/selftest/kernel_check.hpp"

// Kernels with their operands marked present, from which the lists of cases are made.
namespace tessera::check {

inline constexpr Ref present{.slot = 0};
constexpr Ref present_if(bool wanted) { return wanted ? present : Ref{}; }

using Cases = std::vector<KernelCase>;
// Also in place, where the kernel allows that.
void add(Cases& cases, const Kernel& kernel, double deviation = 1);
// For sizes that suit vector accesses, which any one unaligned operand must then prevent.
void add_unaligned(Cases& cases, const Kernel& kernel, int32_t part = 0);

// The three products of a linear layer y = x W^T, with W stored as [outputs, inputs].
kernels::Matmul forward_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type, bool bias);
kernels::Matmul input_gradient_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type);
kernels::Matmul weight_gradient_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type);

// The kernels that treat every element alone, but for Zero and Dropout.
std::vector<Kernel> elementwise_kernels(int64_t rows, int64_t columns, DType type);
kernels::Dropout dropout(int64_t samples, int64_t rows, int64_t columns, float rate, DType type);
kernels::Dropout shard_of(kernels::Dropout local, int64_t whole_columns);

struct NormOptions {
  bool centred = false, bias = false, branch = false, residual = false, sums = false;
};
kernels::Norm norm(int64_t rows, int64_t width, DType type, NormOptions options);
kernels::NormBackward norm_backward(int64_t rows, int64_t width, DType type, NormOptions options);

kernels::Rope rope(const kernels::AttentionShape& shape, bool inverse);
kernels::Attention attention(const kernels::AttentionShape& shape);
kernels::AttentionBackward attention_backward(const kernels::AttentionShape& shape);
kernels::Embed embed(int64_t tokens, int64_t width, int64_t rows, DType type);
kernels::EmbedBackward embed_backward(int64_t tokens, int64_t width, int64_t rows);
kernels::CrossEntropy cross_entropy(int64_t rows, int64_t columns, int64_t classes, DType type, bool gradient);
kernels::CrossEntropy shard_of(kernels::CrossEntropy local, int64_t parts);
kernels::LogSumExp log_sum_exp(const kernels::CrossEntropy& shard);

// Regroup in both directions, and Slice.
std::vector<Kernel> piece_kernels(const kernels::Interleaving& shape);

enum class Optimizer : uint8_t { adamw, momentum, sgd };
kernels::OptimizerStep optimizer_step(int64_t count, Optimizer optimizer, float clip_norm, bool rounded);

kernels::HeadNorm head_norm(const kernels::AttentionShape& shape);
kernels::HeadNormBackward head_norm_backward(const kernels::AttentionShape& shape);
// The kernels that only networks use, in awkward sizes and in those of training.
void add_network_cases(Cases& cases, DType type);
void add_full_network_cases(Cases& cases, int64_t samples, DType type);

std::vector<KernelCase> awkward_cases();
std::vector<KernelCase> full_cases();
std::vector<KernelCase> huge_cases();

}  // namespace tessera::check
