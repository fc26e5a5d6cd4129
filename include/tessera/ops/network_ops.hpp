#pragma once

#include <array>
#include <span>
#include <string>

#include "tessera/graph/graph.hpp"

// The layers of a network, with the meaning that torch.nn gives them. Each function adds one node and returns its
// result. Dimension 0 is the sample, and images are [samples, channels, height, width]. The caller checks the shapes.
// linear, bias, add, layer_norm, gelu and dropout of ops.hpp serve networks too.
namespace tessera::ops {

// Pairs are height and width.
struct Window {
  std::array<int64_t, 2> kernel{}, stride{}, padding{};
};

// `weight` is [out channels, in channels, height, width].
TensorId conv2d(Graph& graph, const std::string& name, TensorId x, TensorId weight, const Window& window);
TensorId channel_bias(Graph& graph, const std::string& name, TensorId x, TensorId bias);
TensorId max_pool(Graph& graph, const std::string& name, TensorId x, const Window& window);
TensorId avg_pool(Graph& graph, const std::string& name, TensorId x, const Window& window);
TensorId upsample(Graph& graph, const std::string& name, TensorId x, int64_t scale);

TensorId relu(Graph& graph, const std::string& name, TensorId x, bool in_place);
TensorId exact_gelu(Graph& graph, const std::string& name, TensorId x);
TensorId silu(Graph& graph, const std::string& name, TensorId x);
TensorId tanh(Graph& graph, const std::string& name, TensorId x);
// Dimensions are not negative.
TensorId softmax(Graph& graph, const std::string& name, TensorId x, int dimension);
// The gain and the bias are fp32.
TensorId group_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, TensorId bias, int64_t groups,
                    double epsilon);

TensorId flatten(Graph& graph, const std::string& name, TensorId x);
TensorId concat(Graph& graph, const std::string& name, std::span<const TensorId> parts, int dimension);
TensorId cast(Graph& graph, const std::string& name, TensorId x, DType type);

// Summed losses. Like the output head, they form their input's gradient from StepValues::target_weight.
// Logits are [samples, classes, ...] against the target feed's [samples, ...]. The sum "accuracy" counts the hits.
TensorId cross_entropy(Graph& graph, const std::string& name, TensorId logits);
// Against the feed of target values, which has the same shape, for the samples whose target is not `unscored`.
TensorId squared_error(Graph& graph, const std::string& name, TensorId predictions);

}  // namespace tessera::ops
