#include <algorithm>
#include <map>
#include <set>

#include "families.hpp"
#include "layers/layer_builder.hpp"
#include "tessera/core/error.hpp"
#include "tessera/ops/ops.hpp"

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

std::string layer_title(const Layer& layer) {
  return fmt::format("{}: [layer.{}] ({})", layer.origin, layer.name, layer.type);
}

void check_connections(const Network& network) {
  std::set<std::string> read{network.layers.back().name};
  for (const Layer& layer : network.layers) {
    if (layer.type != "coordinates") read.insert(layer.inputs.begin(), layer.inputs.end());  // It needs no values.
  }
  if (!read.contains("input")) refuse("{}: no layer reads the input", network.layers.front().origin);
  for (const Layer& layer : network.layers) {
    if (read.contains(layer.name)) continue;
    refuse(
        "{} leads nowhere: no later layer reads it, and only the last one, {}, goes to the loss. Name it in a layer's "
        "inputs, or remove it",
        layer_title(layer), network.layers.back().name);
  }
}

// `output` is one sample's shape.
void check_output(const Network& network, const Shape& output) {
  const Shape& target = network.target_shape;
  const std::string found = fmt::format(
      "{} is the last layer and gives samples of shape {}, but the targets have shape {} (data.target_shape)",
      layer_title(network.layers.back()), describe(output), describe(target));
  if (is_regression(network.loss)) {
    if (!suits_mse(output, target))
      refuse("{}; the loss needs the two to be equal. {}", found, mse_advice(output, target));
    return;
  }
  const Shape positions(output.begin() + 1, output.end());
  if (target == positions || target == with_one_channel(positions)) return;
  refuse(
      "{}; cross_entropy takes logits [classes] against one class number, or [classes, height, width] against [height, "
      "width]{}",
      found, cross_entropy_advice(output, target));
}

// The input, each layer and the loss are a section each.
class NetworkBuilder {
 public:
  explicit NetworkBuilder(const ModelRequest& request) : request_(request), network_(request.architecture.network) {}

  Graph build() {
    check_connections(network_);
    add_input();
    TensorId output = no_tensor;
    for (const Layer& layer : network_.layers) output = results_[layer.name] = add_layer(layer);
    if (request_.freeze.empty() && std::ranges::none_of(graph_.parameters, is_trained, &Parameter::group))
      refuse("the network has no parameter to train; add a layer of type linear or conv2d");
    add_loss(output);
    return std::move(graph_);
  }

 private:
  void add_input() {
    const Shape input = network_.input_shape.empty() ? Shape{1} : network_.input_shape;
    const auto divides = [&](int64_t size) { return size % request_.context_parts == 0; };
    graph_.context.parts = request_.context_parts;
    if (const auto axis = std::find_if(input.begin() + 1, input.end(), divides);
        axis != input.end() && request_.context_parts > 1)
      graph_.context = {request_.context_parts, input.size() + 1, static_cast<size_t>(axis - input.begin()) + 1};
    const TensorId feed = graph_.add_feed("inputs", {input, DType::f32}, {.streamed = true, .model_input = true});
    results_["input"] = request_.compute == DType::f32 ? feed : ops::cast(graph_, "cast", feed, request_.compute);
  }

  // The targets take their shape from the output, since the deck's may have an axis of size 1 more or less.
  void add_loss(TensorId output) {
    if (!request_.any_targets) check_output(network_, sample_shape(output));
    // Training validates a regression channel by channel.
    graph_.add_result(outputs_result, is_regression(network_.loss) ? Result::Kind::measured_rows : Result::Kind::rows,
                      output);
    graph_.begin_section("loss");
    const auto regress = [&](ops::ErrorMeasure measure) {
      ops::regression_loss(graph_, "", output, measure, request_.weighs_targets);
    };
    switch (network_.loss) {
      case LossKind::cross_entropy: ops::cross_entropy(graph_, "", output); break;
      case LossKind::mse: regress(ops::ErrorMeasure::squared); break;
      case LossKind::l1: regress(ops::ErrorMeasure::absolute); break;
      case LossKind::relative_l2: regress(ops::ErrorMeasure::relative); break;
    }
  }

  TensorId add_layer(const Layer& layer) {
    std::vector<TensorId> inputs;
    inputs.reserve(layer.inputs.size());
    for (const std::string& name : layer.inputs) inputs.push_back(results_.at(name));
    graph_.begin_section(layer.name);
    try {
      return LayerBuilder(graph_, request_, layer, inputs, stored_).build();
    } catch (const ops::ShapeError& error) {
      refuse("{} {}", layer_title(layer), error.what());
    }
  }

  Shape sample_shape(TensorId tensor) const {
    const Shape shape = graph_.type(tensor).shape;
    return {shape.begin() + 1, shape.end()};
  }

  const ModelRequest& request_;
  const Network& network_;
  Graph graph_{request_.samples, "input"};
  std::map<std::string, TensorId> results_;
  StoredNames stored_;
};

}  // namespace

Graph build_network(const ModelRequest& request) { return NetworkBuilder(request).build(); }

Architecture on_another_grid(const Architecture& network, const Shape& input_shape) {
  if (network.network.fixed_grid) refuse("its layers hold the sizes of that one (model.fixed_grid)");
  ModelRequest request{.architecture = network, .samples = 1, .any_targets = true};
  const Graph before = build_network(request);
  Network& moved = request.architecture.network;
  moved.input_shape = input_shape;
  const Graph after = build_network(request);
  for (size_t index = 0; index < before.parameters.size(); ++index) {
    const Piece &old = before.parameters[index].pieces.front(), &now = after.parameters.at(index).pieces.front();
    if (old.shape != now.shape)
      refuse("{} would have shape {}, and not {}", old.name, describe(now.shape), describe(old.shape));
  }
  const auto output_of = [](const Graph& graph) { return graph.row_type(graph.result(outputs_result).tensor).shape; };
  const Shape output = output_of(after);
  if (output == output_of(before)) return request.architecture;
  const Shape positions(output.begin() + 1, output.end());
  moved.target_shape = is_regression(moved.loss)                    ? output
                       : moved.target_shape.size() == output.size() ? with_one_channel(positions)
                                                                    : positions;
  return request.architecture;
}

}  // namespace tessera
