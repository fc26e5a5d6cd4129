// Layers that make, rearrange, join or reduce arrays.
#include "rows.hpp"

namespace tessera {
namespace {

template <bool trained>
TensorId build_stored_array(At at) {
  Piece piece{.shape = at.list("shape"), .constant = at.real("value")};
  piece.is_buffer = !trained;
  if (trained) piece.deviation = at.real("deviation");
  if (piece.constant != 0 && piece.deviation != 0)
    refuse_layer("has a value and a deviation; it starts from one of the two");
  if (!trained && !at.flag("persistent")) piece.form = Piece::Form::nothing;
  return ops::for_each_sample(at.graph, "", at.parameter("weight", {piece.shape, at.request.compute}, piece, trained));
}

TensorId build_pad(At at) {
  const auto mode = at.choice<ops::PaddingMode>(layer_key::padding_modes(), "padding_mode");
  if (mode != ops::PaddingMode::zeros && at.real("value") != 0)
    refuse_layer("has a value, which needs padding_mode = zeros");
  return ops::pad(at.graph, "", at.x(), at.list("sides"), mode, at.real("value"));
}

TensorId build_slice(At at) {
  return ops::slice(at.graph, "", at.x(), at.integer("dim"), at.integer("start"),
                    at.has("stop") ? std::optional(at.integer("stop")) : std::nullopt, at.integer("step"));
}

template <ops::Reduction reduction>
TensorId build_reduction(At at) {
  return ops::reduce(at.graph, "", at.x(), at.list("dims"), reduction, at.flag("keepdim"));
}

}  // namespace

LayerRows array_rows() {
  using namespace layer_key;
  using enum ValueKind;
  using enum LayerKind::Inputs;
  constexpr double most = 1 << 30;
  const auto sizes = [](double least) {
    return key("shape", {integers, least, most}, "",
               "One sample's. In reshape, -1 takes what is left and 0 keeps a size. In expand, -1 keeps it");
  };
  const Key value = key("value", any_real(), "0", "What fills the padding, or a tensor at the start");
  const std::vector reduced{key("dims", {integers, -16, 16}, "", "The axes to sum over"),
                            flag("keepdim", "false", "Keep those axes, with a size of 1")};
  // clang-format off
  return {
      {{"flatten", "nn.Flatten: one axis a sample"}, [](At at) { return ops::flatten(at.graph, "", at.x()); }},
      {{"reshape", "torch.reshape of each sample", {sizes(-1)}},
       [](At at) { return ops::reshape(at.graph, "", at.x(), at.list("shape")); }},
      {{"permute", "torch.permute", {key("order", {integers, 0, 16}, "", "The input's axes in their new order, from 0")}},
       [](At at) { return ops::permute(at.graph, "", at.x(), at.list("order")); }},
      {{"expand", "Tensor.expand of each sample", {sizes(-1)}},
       [](At at) { return ops::expand(at.graph, "", at.x(), at.list("shape")); }},
      {{"pad", "torch.nn.functional.pad",
        {key("sides", {integers, -(1 << 14), 1 << 14}, "",
             "Elements before and after each axis, from the last axis backwards. A negative number crops"),
         padding_mode(), value}},
       build_pad},
      {{"slice", "start:stop:step along one axis, as in Python",
        {dim(""), key("start", {integer, -most, most}, "0", "The first index"),
         key("stop", {integer, -most, most}, "none", "The index after the last"),
         key("step", {count, 1, most}, "1", "The distance between the indices")}},
       build_slice},
      {{"concat", "torch.cat of two inputs or more", {dim("1")}, several},
       [](At at) { return ops::concat(at.graph, "", at.inputs, at.integer("dim")); }},
      {{"add", "The sum of two inputs or more, whose samples broadcast", {}, several},
       [](At at) { return ops::sum(at.graph, "", at.inputs); }},
      {{"multiply", "The product of two inputs or more, whose samples broadcast", {}, several},
       [](At at) { return ops::product(at.graph, "", at.inputs); }},
      {{"mean", "torch.mean", reduced}, build_reduction<ops::Reduction::mean>},
      {{"sum", "torch.sum", reduced}, build_reduction<ops::Reduction::sum>},
      {{"parameter", "nn.Parameter, which every sample gets. It has no inputs, and is stored as NAME",
        with_weights({sizes(1), value,
                      key("deviation", {real, 0, 3e38}, "0", "Above 0: the tensor starts as normal noise")}),
        none},
       build_stored_array<true>},
      {{"constant", "A buffer: like parameter, but never trained",
        {sizes(1), value, flag("persistent", "true", "It is part of the exported state_dict"), tensors()}, none},
       build_stored_array<false>},
  };
  // clang-format on
}

}  // namespace tessera
