#include <cmath>
#include <map>

#include "families.hpp"
#include "freeze.hpp"
#include "network_shapes.hpp"
#include "tessera/core/error.hpp"
#include "tessera/ops/network_ops.hpp"
#include "tessera/ops/ops.hpp"

namespace tessera {
namespace {

// A layer is a section, and its main node has no name of its own, so that it goes by the layer's.
class NetworkBuilder {
 public:
  explicit NetworkBuilder(const ModelRequest& request) : request_(request), network_(request.architecture.network) {}

  Graph build() {
    check_connections(network_);
    add_input();
    TensorId output = no_tensor;
    for (const Layer& layer : network_.layers) output = results_[layer.name] = add_layer(layer);
    if (graph_.parameters.empty())
      refuse("the network has no parameter to train; add a layer of type linear or conv2d");
    add_loss(output);
    return std::move(graph_);
  }

 private:
  void add_input() {
    const Shape input = network_.input_shape.empty() ? Shape{1} : network_.input_shape;
    const TensorId feed = graph_.add_feed("inputs", {input, DType::f32}, {.streamed = true, .model_input = true});
    results_["input"] = request_.compute == DType::f32 ? feed : ops::cast(graph_, "cast", feed, request_.compute);
  }

  // The targets take their shape from the output, since the deck's may have an axis of size 1 more or less.
  void add_loss(TensorId output) {
    check_output(network_, sample_shape(output));
    graph_.add_result(outputs_result, Result::Kind::rows, output);
    graph_.begin_section("loss");
    switch (network_.loss) {
      case LossKind::cross_entropy: ops::cross_entropy(graph_, "", output); break;
      case LossKind::mse: ops::squared_error(graph_, "", output); break;
    }
  }

  TensorId add_layer(const Layer& layer) {
    std::vector<TensorId> inputs;
    std::vector<Shape> shapes;
    shapes.reserve(layer.inputs.size());
    for (const std::string& name : layer.inputs) shapes.push_back(sample_shape(inputs.emplace_back(results_.at(name))));
    check_inputs(layer, shapes);
    graph_.begin_section(layer.name);
    const TensorId x = inputs.front();
    const ops::Window window{layer.kernel, layer.stride, layer.padding};
    switch (layer.type) {
      case LayerType::linear: return linear(layer, x);
      case LayerType::conv2d: return conv2d(layer, x, window);
      case LayerType::max_pool: return ops::max_pool(graph_, "", x, window);
      case LayerType::avg_pool: return ops::avg_pool(graph_, "", x, window);
      case LayerType::upsample: return ops::upsample(graph_, "", x, layer.scale);
      case LayerType::relu: return ops::relu(graph_, "", x, layer.inplace);
      case LayerType::gelu: return ops::exact_gelu(graph_, "", x);
      case LayerType::gelu_tanh: return ops::gelu(graph_, "", x);
      case LayerType::silu: return ops::silu(graph_, "", x);
      case LayerType::tanh: return ops::tanh(graph_, "", x);
      case LayerType::softmax: return ops::softmax(graph_, "", x, dimension_of(layer, shapes.front()));
      case LayerType::layer_norm:
      case LayerType::group_norm: return norm(layer, x);
      case LayerType::dropout: return ops::dropout(graph_, "", x, layer.rate, request_.seed);
      case LayerType::flatten: return ops::flatten(graph_, "", x);
      case LayerType::add: return sum(inputs);
      case LayerType::concat: return ops::concat(graph_, "", inputs, dimension_of(layer, shapes.front()));
    }
    fail("layer {} has no type", layer.name);
  }

  TensorId linear(const Layer& layer, TensorId x) {
    const int64_t in = graph_.type(x).columns();
    x = ops::linear(graph_, "", x, uniform("weight", {layer.features, in}, in), ops::WeightOrder::out_in);
    return layer.bias ? ops::bias(graph_, "biased", x, uniform("bias", {layer.features}, in)) : x;
  }

  TensorId conv2d(const Layer& layer, TensorId x, const ops::Window& window) {
    const Shape shape{layer.channels, sample_shape(x).front(), layer.kernel[0], layer.kernel[1]};
    const int64_t fan_in = element_count(shape) / layer.channels;
    x = ops::conv2d(graph_, "", x, uniform("weight", shape, fan_in), window);
    return layer.bias ? ops::channel_bias(graph_, "biased", x, uniform("bias", {layer.channels}, fan_in)) : x;
  }

  TensorId norm(const Layer& layer, TensorId x) {
    const bool grouped = layer.type == LayerType::group_norm;
    const Shape shape{grouped ? sample_shape(x).front() : sample_shape(x).back()};
    const TensorId gain = parameter("weight", DType::f32, {.shape = shape, .constant = 1});
    const TensorId bias = parameter("bias", DType::f32, {.shape = shape});
    const double epsilon = request_.architecture.norm_epsilon;
    if (grouped) return ops::group_norm(graph_, "", x, gain, bias, layer.groups, epsilon);
    return ops::layer_norm(graph_, "", x, gain, bias, epsilon, request_.compute);
  }

  TensorId sum(std::span<const TensorId> terms) {
    TensorId total = terms.front();
    for (size_t term = 1; term < terms.size(); ++term) {
      total = ops::add(graph_, term + 1 == terms.size() ? "" : fmt::format("partial.{}", term), total, terms[term]);
    }
    return total;
  }

  // torch.nn's start for weights and biases alike.
  TensorId uniform(const std::string& name, const Shape& shape, int64_t fan_in) {
    const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
    return parameter(name, request_.compute, {.shape = shape, .deviation = bound, .uniform = true});
  }

  TensorId parameter(const std::string& name, DType type, Piece piece) {
    piece.name = graph_.sections.back() + "." + name;
    return add_parameter(graph_, request_, name, {piece.shape, type}, {piece});
  }

  Shape sample_shape(TensorId tensor) const {
    const Shape shape = graph_.type(tensor).shape;
    return {shape.begin() + 1, shape.end()};
  }

  const ModelRequest& request_;
  const Network& network_;
  Graph graph_{request_.samples, "input"};
  std::map<std::string, TensorId> results_;
};

}  // namespace

Graph build_network(const ModelRequest& request) { return NetworkBuilder(request).build(); }

}  // namespace tessera
