#include "network_checks.hpp"

#include <algorithm>
#include <set>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

Shape with_one_channel(Shape shape) {
  shape.insert(shape.begin(), 1);
  return shape;
}

// With data.channel_axis = none, a table [N,K] has the shape [1, K], and K datasets [N,1] have [K, 1].
bool suits_mse(const Shape& output, const Shape& target) {
  if (output == target) return true;
  if (output.size() != 1) return false;
  return target == Shape{1, output[0]} || target == Shape{output[0], 1} || (target.empty() && output[0] == 1);
}

const char* mse_advice(const Shape& output, const Shape& target) {
  if (output.size() == 3 && output[0] == 1 && target.size() == 2 && element_count(output) == element_count(target)) {
    return "Targets [N,H,W] lack the axis that data.channel_axis names: store them as [N,1,H,W] for first or [N,H,W,1] "
           "for last, or set it to none if each input dataset is one channel too";
  }
  if (output.size() == 1 && target.size() == 2) {
    return "To take datasets [N,K] and [N] as one table, set data.target_shape to their number of columns";
  }
  return "Both are channels first: change the last layer, or check data.targets and data.channel_axis";
}

const char* cross_entropy_advice(const Shape& output, const Shape& target) {
  if (std::ranges::is_permutation(output, target)) {
    return ". If the targets are one-hot, store their class numbers (argmax) instead, or set model.loss = mse";
  }
  const bool one_position = output.size() > 1 && element_count(output) == output[0];
  return one_position && element_count(target) == 1 ? ". Add a layer of type flatten" : "";
}

}  // namespace

std::string layer_title(const Layer& layer) {
  return fmt::format("{}: [layer.{}] ({})", layer.origin, layer.name, layer.type);
}

void check_connections(const Network& network) {
  std::set<std::string> read{network.layers.back().name};
  for (const Layer& layer : network.layers) read.insert(layer.inputs.begin(), layer.inputs.end());
  for (const Layer& layer : network.layers) {
    if (read.contains(layer.name)) continue;
    refuse(
        "{} leads nowhere: no later layer reads it, and only the last one, {}, goes to the loss. Name it in a layer's "
        "inputs, or remove it",
        layer_title(layer), network.layers.back().name);
  }
}

void check_output(const Network& network, const Shape& output) {
  const Shape& target = network.target_shape;
  const std::string found = fmt::format(
      "{} is the last layer and gives samples of shape {}, but the targets have shape {} (data.target_shape)",
      layer_title(network.layers.back()), describe(output), describe(target));
  if (network.loss == LossKind::mse) {
    if (!suits_mse(output, target)) refuse("{}; mse needs the two to be equal. {}", found, mse_advice(output, target));
    return;
  }
  const Shape positions(output.begin() + 1, output.end());
  if (target == positions || target == with_one_channel(positions)) return;
  refuse(
      "{}; cross_entropy takes logits [classes] against one class number, or [classes, height, width] against [height, "
      "width]{}",
      found, cross_entropy_advice(output, target));
}

}  // namespace tessera
