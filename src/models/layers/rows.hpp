#pragma once

#include "layer_builder.hpp"

// The table of layers, with a file for each family of rows. A new type is a row and its op, which checks the shapes.
namespace tessera {

using At = LayerBuilder&;

struct LayerRow {
  LayerKind kind;
  TensorId (*build)(At);
};
using LayerRows = std::vector<LayerRow>;

LayerRows product_rows();
LayerRows grid_rows();
LayerRows activation_rows();
LayerRows norm_rows();
LayerRows array_rows();
// All of them.
const LayerRows& layer_rows();

// The message lacks its subject, which is the layer.
template <class... Args>
[[noreturn]] void refuse_layer(fmt::format_string<Args...> format, Args&&... args) {
  throw ops::ShapeError(fmt::format(format, std::forward<Args>(args)...));
}

// Keys and values that several families have. The manual describes a key as the first type has it.
namespace layer_key {

// An empty default makes the key required.
inline Key key(const std::string& leaf, const ValueType& type, std::string_view fallback, std::string_view meaning) {
  return {"layer.NAME." + leaf, type, fallback, KeyRole::architecture, meaning};
}

inline ValueType width() { return {ValueKind::count, 1, 1 << 24}; }
inline ValueType any_real() { return {ValueKind::real, -3e38, 3e38}; }
// In the order of ops::PaddingMode.
inline ValueType padding_modes() {
  return {.kind = ValueKind::keyword, .keywords = {"zeros", "circular", "reflect", "replicate"}};
}

inline Key flag(const std::string& leaf, std::string_view fallback, std::string_view meaning) {
  return key(leaf, {ValueKind::boolean}, fallback, meaning);
}
inline Key bias() { return flag("bias", "true", "Add a bias"); }
inline Key padding_mode() { return key("padding_mode", padding_modes(), "zeros", "What the padding holds"); }
inline Key dim(std::string_view fallback) {
  return key("dim", {ValueKind::integer, -16, 16}, fallback, "An axis: 0 is the batch, and -1 the last");
}
inline Key tensors() {
  return key("tensors", {ValueKind::names}, "auto",
             "The stored names of the layer's tensors, in PyTorch's order. auto is NAME.weight, NAME.bias and so on");
}
// Those of a layer with weights.
inline std::vector<Key> with_weights(std::vector<Key> keys) {
  keys.push_back(tensors());
  keys.push_back(key("frozen", {ValueKind::names}, "none", "Of weight and bias, those that are not trained"));
  return keys;
}

}  // namespace layer_key
}  // namespace tessera
