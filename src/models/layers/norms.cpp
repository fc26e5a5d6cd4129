#include "rows.hpp"

namespace tessera {
namespace {

double epsilon_of(At at) { return at.has("epsilon") ? at.real("epsilon") : at.request.architecture.norm_epsilon; }

// A norm without one computes with a constant.
TensorId gain_or_bias(At at, const std::string& role, const Shape& shape, bool learnt) {
  const TensorType type{{element_count(shape)}, DType::f32};
  const double start = role == "weight" ? 1 : 0;
  if (learnt) return at.parameter(role, type, {.shape = shape, .constant = start});
  return ops::table(at.graph, role, type, [start](int64_t) { return start; });
}

std::array<TensorId, 2> channel_gain_and_bias(At at) {
  const Shape channels{at.x_shape()[1]};
  return {gain_or_bias(at, "weight", channels, at.flag("affine")),
          gain_or_bias(at, "bias", channels, at.flag("affine"))};
}

template <bool centred>
TensorId build_row_norm(At at) {
  const Shape sample = at.graph.row_type(at.x()).shape;
  const int64_t axes = at.integer("axes");
  if (axes > std::ssize(sample))
    refuse_layer("has axes = {}, but {} gives samples of shape {}", axes, at.layer.inputs.front(), describe(sample));
  const Shape normalised(sample.end() - axes, sample.end());
  Shape rows(sample.begin(), sample.end() - axes);
  rows.push_back(-1);
  TensorId x = axes > 1 ? ops::reshape(at.graph, "rows", at.x(), rows) : at.x();
  const TensorId gain = gain_or_bias(at, "weight", normalised, at.flag("affine"));
  if constexpr (centred) {
    const TensorId bias = gain_or_bias(at, "bias", normalised, at.flag("affine") && at.flag("bias"));
    x = ops::layer_norm(at.graph, "", x, gain, bias, epsilon_of(at), at.request.compute);
  } else {
    x = ops::rms_norm(at.graph, "", x, gain, epsilon_of(at), at.request.compute);
  }
  return axes > 1 ? ops::reshape(at.graph, "shaped", x, sample) : x;
}

TensorId build_group_norm(At at) {
  const auto [gain, bias] = channel_gain_and_bias(at);
  return ops::group_norm(at.graph, "", at.x(), gain, bias, at.integer("groups"), epsilon_of(at));
}

TensorId build_batch_norm(At at) {
  const auto [gain, bias] = channel_gain_and_bias(at);
  const bool training = at.flag("training");
  const auto statistic = [&](const char* role, double start) {
    const Piece piece{.shape = {at.x_shape()[1]}, .constant = start};
    return training ? at.state(role, piece) : at.parameter(role, {piece.shape, DType::f32}, piece, false);
  };
  ops::RunningStatistics running{statistic("running_mean", 0), statistic("running_var", 1)};
  if (training) running.updates = at.state("num_batches_tracked", {.shape = {1}, .form = Piece::Form::counter});
  running.momentum = at.real("momentum");
  return ops::batch_norm(at.graph, "", at.x(), gain, bias, running, epsilon_of(at), at.request.norm_group);
}

}  // namespace

LayerRows norm_rows() {
  using namespace layer_key;
  const Key affine = flag("affine", "true", "Learn a gain, and a bias");
  const Key epsilon =
      key("epsilon", {ValueKind::real, 0, 3e38}, "auto", "Added under the square root. auto is model.norm_epsilon");
  const Key axes = key("axes", {ValueKind::count, 1, 8}, "1", "How many of the last axes are normalised together");
  // clang-format off
  return {
      {{"layer_norm", "nn.LayerNorm", with_weights({axes, affine, bias(), epsilon})}, build_row_norm<true>},
      {{"rms_norm", "nn.RMSNorm", with_weights({axes, affine, epsilon})}, build_row_norm<false>},
      {{"group_norm", "nn.GroupNorm. With a group for each channel it is an instance norm",
        with_weights({key("groups", width(), "", "Groups of channels; must divide their number"), affine, epsilon})},
       build_group_norm},
      {{"batch_norm", "nn.BatchNorm1d, 2d or 3d, over each model.norm_group samples",
        with_weights({key("momentum", {ValueKind::real, 0, 1}, "0.1", "A group's share in the running statistics"),
                      epsilon, affine,
                      flag("training", "true", "With false, training too uses the running statistics, and keeps them")})},
       build_batch_norm},
  };
  // clang-format on
}

}  // namespace tessera
