#pragma once

#include <fmt/core.h>

#include "tessera/ops/ops.hpp"

// What ops ask of inputs that a deck has chosen. Messages give one sample's shape, as a deck does.
namespace tessera::ops {

template <class... Args>
[[noreturn]] void refuse_shape(fmt::format_string<Args...> format, Args&&... args) {
  throw ShapeError(fmt::format(format, std::forward<Args>(args)...));
}

inline const std::string& section_of(const Graph& graph, TensorId x) {
  return graph.sections.at(graph.tensors.at(x).section);
}

inline std::string describe_input(const Graph& graph, TensorId x) {
  return fmt::format("{} gives samples of shape {}", section_of(graph, x), describe(graph.row_type(x).shape));
}

inline void require_image(const Graph& graph, TensorId x, size_t axes = 2) {
  const size_t rank = graph.type(x).shape.size();
  if (rank == 2 + axes) return;
  constexpr std::array names{"length", "height, width", "depth, height, width"};
  const bool lacks_channels = rank == 1 + axes && section_of(graph, x) == "input";
  refuse_shape("takes samples of shape [channels, {}], but {}{}", names.at(axes - 1), describe_input(graph, x),
               lacks_channels ? ". If each dataset is one channel, set data.channel_axis = none" : "");
}

// `dim` as an index into the shape of `x`.
inline int checked_dimension(const Graph& graph, TensorId x, int64_t dim) {
  const int64_t rank = std::ssize(graph.type(x).shape), dimension = dim < 0 ? dim + rank : dim;
  if (dimension >= 1 && dimension < rank) return static_cast<int>(dimension);
  refuse_shape(
      "has dim = {0}, but {1}, so it must be from 1 to {2} or from -{2} to -1; axis 0 is the batch, whose samples stay "
      "apart",
      dim, describe_input(graph, x), rank - 1);
}

}  // namespace tessera::ops
