#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tessera/deck/keys.hpp"
#include "tessera/models/model.hpp"
#include "tessera/ops/grids.hpp"

namespace tessera {

// A network's parameters and state, by their stored names.
using StoredNames = std::map<std::string, TensorId>;

// What the build function of a layer works with. The layer is the graph's current section, and its main node takes an
// empty name, so that it goes by the layer's. Faults are ops::ShapeErrors.
class LayerBuilder {
 public:
  LayerBuilder(Graph& its_graph, const ModelRequest& its_request, const Layer& its_layer,
               std::vector<TensorId> its_inputs, StoredNames& stored)
      : graph(its_graph), request(its_request), layer(its_layer), inputs(std::move(its_inputs)), stored_(stored) {}

  // Adds the layer's nodes by its row in the table, and returns its result.
  TensorId build();

  TensorId x() const { return inputs.front(); }
  Shape x_shape() const { return graph.type(x()).shape; }

  // False for `auto` and `none`, and for a key that the layer's type lacks.
  bool has(const std::string& key) const;
  template <class T>
  const T& get(const std::string& key) const {
    return std::get<T>(layer.attributes.at(key));
  }
  bool flag(const std::string& key) const { return get<bool>(key); }
  int64_t integer(const std::string& key) const { return get<int64_t>(key); }
  double real(const std::string& key) const { return get<double>(key); }
  const Shape& list(const std::string& key) const { return get<Shape>(key); }
  template <class Enum>
  Enum choice(const ValueType& type, const std::string& key) const {
    return static_cast<Enum>(std::ranges::find(type.keywords, get<std::string>(key)) - type.keywords.begin());
  }
  // How many axes follow the channels, if they are one to three.
  size_t grid_axes() const;
  // A list with an entry for each axis.
  template <class Number = int64_t>
  std::vector<Number> for_axes(const std::string& key, size_t axes) const {
    const auto& given = get<std::vector<Number>>(key);
    require_axes(key, given.size(), axes);
    return given.size() == axes ? given : std::vector<Number>(axes, given.front());
  }

  // Each of these is stored under the next name in `tensors`, or as LAYER.ROLE. Layers share one that they both name.
  // Ops see `type`, which has the piece's elements in any shape.
  TensorId parameter(const std::string& role, const TensorType& type, Piece piece, bool trained = true);
  TensorId state(const std::string& role, Piece piece);
  // torch.nn's initialisation, for weights and biases alike.
  TensorId uniform(const std::string& role, const Shape& shape, int64_t fan_in);

  Graph& graph;
  const ModelRequest& request;
  const Layer& layer;
  const std::vector<TensorId> inputs;

 private:
  void require_axes(const std::string& key, size_t given, size_t axes) const;
  std::vector<std::string> names(const std::string& key) const;
  std::string next_name(const std::string& role);
  void check_names() const;

  StoredNames& stored_;
  std::vector<std::string> roles_;  // Of its tensors so far.
};

}  // namespace tessera
