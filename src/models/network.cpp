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
    for (const Layer& layer : network_.layers) graph_.output = results_[layer.name] = add_layer(layer);
    if (graph_.parameters.empty())
      refuse("the network has no parameter to train; add a layer of type linear or conv2d");
    add_loss();
    return std::move(graph_);
  }

 private:
  void add_input() {
    graph_.begin_section("input");
    const Shape input = network_.input_shape.empty() ? Shape{1} : network_.input_shape;
    const std::optional<Shape> values = network_.loss == LossKind::mse ? std::optional(Shape{}) : std::nullopt;
    graph_.add_sample_feeds(request_.samples, input, {}, values);
    const TensorId feed = graph_.feeds.inputs;
    results_["input"] = request_.compute == DType::f32 ? feed : ops::cast(graph_, "cast", feed, request_.compute);
  }

  void add_loss() {
    const Shape output = sample_shape(graph_.output);
    check_output(network_, output);
    graph_.begin_section("loss");
    // The targets take their shape from the output, since the deck's may have an axis of size 1 more or less.
    if (network_.loss == LossKind::mse) {
      extend(graph_.feeds.target_values, output);
      ops::squared_error(graph_, "", graph_.output);
    } else {
      extend(graph_.feeds.targets, std::span(output).subspan(1));
      ops::cross_entropy(graph_, "", graph_.output);
    }
  }

  void extend(TensorId feed, std::span<const int64_t> axes) {
    Shape& shape = graph_.tensors[feed].type.shape;
    shape.insert(shape.end(), axes.begin(), axes.end());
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
  Graph graph_;
  std::map<std::string, TensorId> results_;
};

}  // namespace

Graph build_network(const ModelRequest& request) { return NetworkBuilder(request).build(); }

}  // namespace tessera
