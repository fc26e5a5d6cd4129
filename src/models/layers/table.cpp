#include <algorithm>

#include "rows.hpp"
#include "tessera/models/layers.hpp"

namespace tessera {

const LayerRows& layer_rows() {
  static const LayerRows rows = [] {
    LayerRows all;
    for (const auto family : {product_rows, grid_rows, activation_rows, norm_rows, array_rows})
      std::ranges::copy(family(), std::back_inserter(all));
    return all;
  }();
  return rows;
}

LayerKinds layer_kinds() {
  static const std::vector<LayerKind> kinds = [] {
    std::vector<LayerKind> all;
    std::ranges::transform(layer_rows(), std::back_inserter(all), &LayerRow::kind);
    return all;
  }();
  return kinds;
}

}  // namespace tessera
