#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "tessera/kernels/activation.hpp"
#include "tessera/kernels/attention.hpp"
#include "tessera/kernels/convolution.hpp"
#include "tessera/kernels/elementwise.hpp"
#include "tessera/kernels/embedding.hpp"
#include "tessera/kernels/matmul.hpp"
#include "tessera/kernels/norm.hpp"
#include "tessera/kernels/optimizer.hpp"
#include "tessera/kernels/reduction.hpp"
#include "tessera/kernels/shards.hpp"
#include "tessera/kernels/softmax.hpp"

namespace tessera {

// A kernel is its arguments. Each struct lists its operands with their access and size, from which lowering takes
// lifetimes and the verifier its proofs. Every size is at least 1, and kernels never communicate.
using Kernel = std::variant<
    kernels::Zero, kernels::Convert, kernels::Add, kernels::AddRow, kernels::Gelu, kernels::GeluBackward,
    kernels::SwiGlu, kernels::SwiGluBackward, kernels::Dropout, kernels::Matmul, kernels::Embed, kernels::EmbedBackward,
    kernels::Norm, kernels::NormBackward, kernels::Rope, kernels::Attention, kernels::AttentionBackward,
    kernels::ColumnSum, kernels::Sum, kernels::LogSumExp, kernels::CrossEntropy, kernels::OptimizerStep,
    kernels::Regroup, kernels::Slice, kernels::KeepFirst, kernels::Activate, kernels::ActivateBackward,
    kernels::AddChannels, kernels::ChannelSum, kernels::Softmax, kernels::SoftmaxBackward, kernels::SoftmaxCrossEntropy,
    kernels::MeanSquaredError, kernels::GroupNorm, kernels::GroupNormBackward, kernels::HeadNorm,
    kernels::HeadNormBackward, kernels::Upsample, kernels::JoinRows, kernels::CropRows, kernels::Convolution,
    kernels::ConvolutionInputGradient, kernels::ConvolutionWeightGradient, kernels::Pooling, kernels::PoolingBackward>;

struct Operand {
  const char* name;
  Ref ref;
  Access access;
  int64_t bytes;
};

std::string_view name_of(const Kernel& kernel);

// Those that are present, the workspace included.
std::vector<Operand> operands_of(const Kernel& kernel);
void rewrite_operands(Kernel& kernel, const std::function<Ref(const Operand&)>& replacement);

// The input and the output that may be the very same bytes. No other written operand may overlap another operand.
std::optional<std::pair<Ref, Ref>> in_place_pair(const Kernel& kernel);

// Null for a kernel that never takes one.
Workspace* workspace_of(Kernel& kernel);

}  // namespace tessera
