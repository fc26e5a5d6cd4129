#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "tessera/kernels/activation.hpp"
#include "tessera/kernels/borders.hpp"
#include "tessera/kernels/elementwise.hpp"
#include "tessera/kernels/embedding.hpp"
#include "tessera/kernels/fp8.hpp"
#include "tessera/kernels/grids/batch_norm.hpp"
#include "tessera/kernels/grids/convolution.hpp"
#include "tessera/kernels/grids/pooling.hpp"
#include "tessera/kernels/grids/resample.hpp"
#include "tessera/kernels/grids/spectral.hpp"
#include "tessera/kernels/grouped_norms.hpp"
#include "tessera/kernels/loss.hpp"
#include "tessera/kernels/matmul.hpp"
#include "tessera/kernels/muon.hpp"
#include "tessera/kernels/norm.hpp"
#include "tessera/kernels/optimizer.hpp"
#include "tessera/kernels/pointwise.hpp"
#include "tessera/kernels/reduction.hpp"
#include "tessera/kernels/sequences/attention.hpp"
#include "tessera/kernels/sequences/causal_convolution.hpp"
#include "tessera/kernels/sequences/delta_rule.hpp"
#include "tessera/kernels/sequences/experts.hpp"
#include "tessera/kernels/shards.hpp"
#include "tessera/kernels/softmax.hpp"
#include "tessera/kernels/strided.hpp"

namespace tessera {
namespace kernels {

template <Described... K>
using OneOf = std::variant<K...>;

// A line for each family, whose file has the same name here, in each back end and in selftest/cases/.
// clang-format off
using Any = OneOf<
    Activate, ActivateBackward, LeakyRelu, SwiGlu, SwiGluBackward,
    Rope, Attention, AttentionBackward,
    BatchSums, PoolSums, BatchStatistics, RunningStatistics, BatchNorm, BatchNormBackward,
    CausalConvolution, CausalConvolutionBackward,
    Convolution, ConvolutionInputGradient, ConvolutionWeightGradient,
    DeltaRule, DeltaRuleBackward,
    Zero, Convert, Add, Scale, AddChannels, Dropout,
    Embed, EmbedBackward,
    Route, Balance, RouteBackward, SortChoices, SpreadTokens, GroupedMatmul, ExpertGate,
    Quantize, Fp8Matmul,
    GroupNorm, GroupNormBackward, HeadNorm, HeadNormBackward,
    LogSumExp, CrossEntropy, ScoredFirst, PreferenceLoss, RegressionLoss,
    Matmul, BatchedMatmul, FusedMatmul,
    MuonDirection, NewtonSchulzFactor, MuonStep,
    Norm, NormBackward,
    OptimizerStep,
    Pointwise,
    Pooling, PoolingBackward, Upsample,
    ChannelSum, Sum,
    Resample, Borders,
    Regroup, Slice, KeepFirst, JoinRows, CropRows,
    Softmax, SoftmaxBackward, SoftmaxCrossEntropy,
    MixModes,
    Broadcast, Reduce>;
// clang-format on

}  // namespace kernels

// A kernel is its arguments: see kernels::Described. Every size is at least 1, and kernels never communicate.
using Kernel = kernels::Any;

struct Operand {
  const char* name;
  Ref ref;
  Access access;
  int64_t bytes;
  Elements elements;
};

std::string_view name_of(const Kernel& kernel);
kernels::Category category_of(const Kernel& kernel);
kernels::KernelWork work_of(const Kernel& kernel);
kernels::Traffic traffic_of(const Kernel& kernel);
// Its name, sizes, types and options, without the places of its operands.
std::string describe(const Kernel& kernel);

// Those that are present, the workspace included.
std::vector<Operand> operands_of(const Kernel& kernel);
void rewrite_operands(Kernel& kernel, const std::function<Ref(const Operand&)>& replacement);

// The input and the output that may be the very same bytes. No other written operand may overlap another operand.
std::optional<std::pair<Ref, Ref>> in_place_pair(const Kernel& kernel);

// Null for a kernel that never takes one.
Workspace* workspace_of(Kernel& kernel);

}  // namespace tessera
