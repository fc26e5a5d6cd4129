// Padding, and its opposite.
#include <algorithm>

#include "../context/halos.hpp"
#include "../shape_checks.hpp"
#include "axis_map.hpp"

namespace tessera::ops {
namespace {

// Where a place of the padded axis has its value from. Both count as the input does.
std::optional<int64_t> padded_from(int64_t place, Range kept, PaddingMode mode) {
  if (place >= kept.begin && place < kept.end) return place;
  switch (mode) {
    case PaddingMode::circular: return place + (place < kept.begin ? kept.size() : -kept.size());
    case PaddingMode::reflect: return 2 * (place < kept.begin ? kept.begin : kept.end - 1) - place;
    case PaddingMode::replicate: return std::clamp(place, kept.begin, kept.end - 1);
    case PaddingMode::zeros: break;
  }
  return std::nullopt;
}

}  // namespace

TensorId pad(Graph& graph, const std::string& name, TensorId x, const Shape& sides, PaddingMode mode, double value) {
  const Shape shape = graph.type(x).shape;
  if (sides.size() % 2 != 0 || sides.size() / 2 >= shape.size()) {
    refuse_shape("has sides = {}, but {}; it takes two numbers for each axis, from the last one backwards",
                 describe(sides), describe_input(graph, x));
  }
  std::vector<AxisMap> maps;
  for (size_t axis = 0; axis < sides.size() / 2; ++axis) {
    const size_t dimension = shape.size() - 1 - axis;
    const int64_t size = shape[dimension], before = sides[2 * axis], after = sides[2 * axis + 1];
    if (before == 0 && after == 0) continue;
    // PyTorch wraps around what a crop leaves, but reflects the whole axis.
    const Range cropped{std::max<int64_t>(-before, 0), size + std::min<int64_t>(after, 0)};
    const Range kept = mode == PaddingMode::circular ? cropped : Range{0, size};
    const int64_t most = mode == PaddingMode::circular  ? kept.size()
                         : mode == PaddingMode::reflect ? size - 1
                                                        : INT64_MAX;
    if (cropped.empty() || std::max(before, after) > most) {
      refuse_shape(
          "pads an axis of {} by {} and {}, which {}; {}", size, before, after,
          cropped.empty() ? "leaves nothing of it" : fmt::format("is more than the {} that its mode allows", most),
          describe_input(graph, x));
    }
    const auto terms = [=](int64_t output, const AxisMap::AddTerm& add) {
      if (const auto source = padded_from(output - before, kept, mode)) add(*source, 1);
    };
    maps.push_back({dimension, before + size + after, terms, value});
  }
  return map_axes(graph, name, "pad", x, maps);
}

TensorId pad_each_part(Graph& graph, const std::string& name, TensorId x, const HaloSizes& halos, PaddingMode mode) {
  const int64_t size = graph.type(x).shape[halos.dimension], own = size / graph.context.parts;
  const int64_t padded = halos.before + own + halos.after;
  const auto terms = [=](int64_t output, const AxisMap::AddTerm& add) {
    if (const auto source = padded_from(output / padded * own + output % padded - halos.before, {0, size}, mode))
      add(*source, 1);
  };
  return map_axes(graph, name, "pad", x, std::array{AxisMap{halos.dimension, graph.context.parts * padded, terms}});
}

TensorId slice(Graph& graph, const std::string& name, TensorId x, int64_t dim, int64_t start,
               std::optional<int64_t> stop, int64_t step) {
  const auto dimension = static_cast<size_t>(checked_dimension(graph, x, dim));
  const int64_t size = graph.type(x).shape[dimension];
  const auto place = [&](int64_t index) { return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size); };
  const Range taken{place(start), place(stop.value_or(size))};
  if (taken.empty()) {
    refuse_shape("takes nothing from {} to {} along dim = {}, as {}", start, stop.value_or(size), dim,
                 describe_input(graph, x));
  }
  const AxisMap map{dimension, ceil_divide(taken.size(), step),
                    [=](int64_t output, const AxisMap::AddTerm& add) { add(taken.begin + output * step, 1); }};
  return map_axes(graph, name, "slice", x, std::span(&map, map.length == size ? 0 : 1));
}

}  // namespace tessera::ops
