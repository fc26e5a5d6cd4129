#include <map>

#include "families.hpp"
#include "layers/layer_builder.hpp"
#include "network_checks.hpp"
#include "tessera/core/error.hpp"
#include "tessera/ops/ops.hpp"

namespace tessera {
namespace {

// The input, each layer and the loss are a section each.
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
    inputs.reserve(layer.inputs.size());
    for (const std::string& name : layer.inputs) inputs.push_back(results_.at(name));
    graph_.begin_section(layer.name);
    try {
      return build_layer({graph_, request_, layer, inputs});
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
};

}  // namespace

Graph build_network(const ModelRequest& request) { return NetworkBuilder(request).build(); }

}  // namespace tessera
