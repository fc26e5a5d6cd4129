#pragma once

#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "tessera/selftest/kernel_check.hpp"

// Kernels with their operands marked present, for the lists of cases and for measuring a machine.
namespace tessera::check {

inline constexpr Ref present{.slot = 0};
// Absent, and left so by `with_operands`.
inline constexpr Ref omitted{.offset = 1};
constexpr Ref present_if(bool wanted) { return wanted ? present : omitted; }

// Marks each operand present that is not `omitted`.
template <class K>
K with_operands(K k) {
  K::operands(k, [](const char*, Ref& ref, Access, const Elements&) { ref = ref == omitted ? Ref{} : present; });
  return k;
}

using Kernels = std::vector<Kernel>;

template <class... K>
Kernels each_with_operands(const K&... k) {
  return {with_operands(k)...};
}

// The three matmuls of a linear layer y = x W^T, with W stored as [outputs, inputs].
kernels::Matmul forward_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type, Ref bias = omitted);
kernels::Matmul input_gradient_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type);
kernels::Matmul weight_gradient_matmul(int64_t tokens, int64_t inputs, int64_t outputs, DType type);

// Those of a feed-forward block that have an epilogue, with SwiGLU or else with GELU and biases.
Kernels fused_matmuls(int64_t tokens, int64_t width, int64_t hidden, bool gated);
// A layer's three in 8 bits, with one scale for each factor or with block scales.
Kernels fp8_matmuls(int64_t tokens, int64_t inputs, int64_t outputs, bool one_scale, Ref bias = omitted);
kernels::Quantize quantize(const Fp8Matrix& matrix, kernels::Quantize::Source source, bool by_rows, bool by_columns);

// Conversions and additions.
Kernels elementwise_kernels(int64_t rows, int64_t columns, DType type);
kernels::Dropout dropout(int64_t samples, int64_t rows, int64_t columns, float rate, DType type);
kernels::Dropout shard_of(kernels::Dropout local, int64_t whole_columns);

Kernels expert_kernels(const kernels::Dispatch& dispatch, int64_t width, int64_t hidden, DType type);
Kernels delta_rules(const kernels::DeltaShape& shape, bool packed);
kernels::Rope rope(const kernels::AttentionShape& shape, bool inverse = false);

// Each of these lists has a forward kernel and then its gradients.
Kernels activations(kernels::ActivationFunction function, int64_t count, DType type);
Kernels biased_gelus(int64_t rows, int64_t columns, DType type);
Kernels swiglus(int64_t rows, int64_t width, DType type);
Kernels attentions(const kernels::AttentionShape& shape, const kernels::AttentionForm& form = {});
Kernels head_norms(const kernels::AttentionShape& shape, const kernels::Rotation& rotation = {.positions = omitted});
Kernels group_norms(const kernels::LineShape& shape, int64_t groups);
Kernels softmaxes(const kernels::LineShape& shape);
Kernels upsamplings(int64_t rows, int64_t columns, int64_t scale, DType type);

// Whether the bias and the ReLU that can be fused into a kernel are.
enum class Fusion : uint8_t { plain, fused };
Kernels convolutions(const kernels::WindowShape& shape, Fusion fusion);
Kernels max_poolings(const kernels::WindowShape& shape, Fusion fusion);
Kernels mean_poolings(const kernels::WindowShape& shape);
Kernels batch_norms(const kernels::LineShape& shape, int64_t groups, Fusion fusion);
Kernels mode_mixings(int64_t samples, int64_t in, int64_t out, int64_t modes);

inline kernels::WindowShape square(int64_t samples, int64_t channels, int64_t out_channels,
                                   const kernels::WindowAxis& side, DType type) {
  return {samples, channels, out_channels, {side, side}, type};
}

struct NormOptions {
  bool centred = false, bias = false, branch = false, residual = false, sums = false;
  std::optional<Fp8Scales> narrow;
};
kernels::Norm norm(int64_t rows, int64_t width, DType type, NormOptions options);
kernels::NormBackward norm_backward(int64_t rows, int64_t width, DType type, NormOptions options);

// With `step`, it forms the gradient too.
kernels::CrossEntropy cross_entropy(int64_t rows, int64_t columns, int64_t classes, DType type, Ref step = present);
kernels::CrossEntropy shard_of(kernels::CrossEntropy local, int64_t parts);
kernels::LogSumExp log_sum_exp(const kernels::CrossEntropy& shard);

// Regroup in both directions, and Slice.
Kernels piece_kernels(const kernels::Interleaving& shape);

enum class Optimizer : uint8_t { adamw, momentum, sgd };
kernels::OptimizerStep optimizer_step(int64_t count, Optimizer optimizer, float clip_norm = 1, Ref rounded = present);

std::vector<KernelCase> full_cases();
std::vector<KernelCase> huge_cases();

}  // namespace tessera::check
