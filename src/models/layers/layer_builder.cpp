#include "layer_builder.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "../freeze.hpp"
#include "rows.hpp"

namespace tessera {

TensorId LayerBuilder::build() {
  const auto is_own = [&](const LayerRow& row) { return row.kind.name == layer.type; };
  const auto row = std::ranges::find_if(layer_rows(), is_own);
  if (row == layer_rows().end()) fail("layer {} has the unknown type {}", layer.name, layer.type);
  const TensorId result = row->build(*this);
  check_names();
  return result;
}

bool LayerBuilder::has(const std::string& key) const {
  const auto found = layer.attributes.find(key);
  return found != layer.attributes.end() && found->second != Attribute(std::string("auto")) &&
         found->second != Attribute(std::string("none"));
}

// The op refuses any other number, in the terms of an image.
size_t LayerBuilder::grid_axes() const {
  const size_t axes = x_shape().size() - 2;
  return axes >= 1 && axes <= 3 ? axes : 2;
}

void LayerBuilder::require_axes(const std::string& key, size_t given, size_t axes) const {
  if (given == 1 || given == axes) return;
  refuse_layer(
      "has {} numbers for {}, but takes one, or one for each of the {} axes after the channels. {} gives samples "
      "of shape {}",
      given, key, axes, layer.inputs.front(), describe(graph.row_type(x()).shape));
}

std::vector<std::string> LayerBuilder::names(const std::string& key) const {
  return has(key) ? names_in(get<std::string>(key)) : std::vector<std::string>();
}

std::string LayerBuilder::next_name(const std::string& role) {
  roles_.push_back(role);
  const std::vector<std::string> given = names("tensors");
  if (roles_.size() > given.size()) return layer.inputs.empty() ? layer.name : layer.name + "." + role;
  const std::string& name = given[roles_.size() - 1];
  if (name.find('/') != std::string::npos || name == "." || name == "__metadata__")
    refuse_layer("names a tensor {}, which checkpoints and exports cannot store", name);
  return name;
}

void LayerBuilder::check_names() const {
  if (has("tensors") && names("tensors").size() != roles_.size()) {
    refuse_layer("has {} name(s) in tensors, but {} tensor(s): {}", names("tensors").size(), roles_.size(),
                 fmt::join(roles_, ", "));
  }
  for (const std::string& role : names("frozen")) {
    if ((role != "weight" && role != "bias") || std::ranges::count(roles_, role) == 0)
      refuse_layer("has {} in frozen, which takes its own weight and bias", role);
  }
}

TensorId LayerBuilder::parameter(const std::string& role, const TensorType& type, Piece piece, bool trained) {
  piece.name = next_name(role);
  trained = trained && std::ranges::count(names("frozen"), role) == 0 && !is_frozen(request, piece.name);
  // Weight decay goes by the stored shape.
  const ParameterGroup group = !trained ? ParameterGroup::frozen
                               : piece.shape.size() > (piece.form == Piece::Form::complex ? 2U : 1U)
                                   ? ParameterGroup::matrices
                                   : ParameterGroup::vectors;
  const auto [known, is_new] = stored_.try_emplace(piece.name);
  if (is_new) {
    known->second = graph.add_parameter(role, type, {piece}, trained ? std::nullopt : std::optional(group));
    graph.parameters.back().group = group;
    return known->second;
  }
  const auto first = std::ranges::find(graph.parameters, known->second, &Parameter::tensor);
  if (first == graph.parameters.end() || graph.type(first->tensor) != type || first->group != group ||
      first->pieces.front().shape != piece.shape) {
    refuse_layer("shares {} with [layer.{}], which needs another shape, precision or value of frozen for it",
                 piece.name, graph.sections[graph.tensors[known->second].section]);
  }
  return known->second;
}

TensorId LayerBuilder::state(const std::string& role, Piece piece) {
  piece.name = next_name(role);
  const auto [known, is_new] = stored_.try_emplace(piece.name);
  if (!is_new) {
    refuse_layer("shares {} with [layer.{}], but running statistics that are updated belong to one layer", piece.name,
                 graph.sections[graph.tensors[known->second].section]);
  }
  return known->second = graph.add_state(role, {piece.shape, DType::f32}, piece);
}

TensorId LayerBuilder::uniform(const std::string& role, const Shape& shape, int64_t fan_in) {
  const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
  return parameter(role, {shape, request.compute}, {.shape = shape, .deviation = bound, .uniform = true});
}

}  // namespace tessera
