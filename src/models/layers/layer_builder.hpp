#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "../freeze.hpp"

namespace tessera {

// What the build function of a layer works with. The layer is the graph's current section, and its main node takes an
// empty name, so that it goes by the layer's.
struct LayerBuilder {
  Graph& graph;
  const ModelRequest& request;
  const Layer& layer;
  std::vector<TensorId> inputs;

  TensorId x() const { return inputs.front(); }
  Shape x_shape() const { return graph.type(x()).shape; }

  bool flag(const std::string& key) const { return std::get<bool>(layer.attributes.at(key)); }
  int64_t integer(const std::string& key) const { return std::get<int64_t>(layer.attributes.at(key)); }
  double real(const std::string& key) const { return std::get<double>(layer.attributes.at(key)); }
  const Shape& list(const std::string& key) const { return std::get<Shape>(layer.attributes.at(key)); }

  // Stored as LAYER.NAME.
  TensorId parameter(const std::string& name, DType type, Piece piece) const {
    piece.name = layer.name + "." + name;
    return add_parameter(graph, request, name, {piece.shape, type}, {piece});
  }
  // torch.nn's initialisation, for weights and biases alike.
  TensorId uniform(const std::string& name, const Shape& shape, int64_t fan_in) const {
    const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
    return parameter(name, request.compute, {.shape = shape, .deviation = bound, .uniform = true});
  }
};

// Adds the layer's nodes by its row in the table, and returns its result.
TensorId build_layer(const LayerBuilder& builder);

}  // namespace tessera
