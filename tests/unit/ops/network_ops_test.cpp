
#include <algorithm>
#include <cmath>

#include "catch.hpp"
#include "op_harness.hpp"
#include "tessera/core/random.hpp"
#include "tessera/ops/grids.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

using Inputs = std::vector<Values>;
constexpr int64_t side = 12;

// A window over an image, with the sizes of its results.
struct Sweep {
  Shape image;
  ops::Window window;
  Shape out;
  int64_t pixels = element_count(image), results = element_count(out), taps = element_count(window.kernel);

  // What a tap of a result's window sees in one plane.
  double seen(const Values& x, int64_t plane, int64_t result, int64_t tap, double padding) const {
    int64_t pixel = 0, distance = 1;
    for (size_t i = image.size(); i-- > 0;) {
      const int64_t place =
          result % out[i] * window.stride[i] - window.padding[i] + tap % window.kernel[i] * window.dilation[i];
      if (place < 0 || place >= image[i]) return padding;
      pixel += place * distance;
      distance *= image[i];
      result /= out[i];
      tap /= window.kernel[i];
    }
    return x[plane * pixels + pixel];
  }
};

Sweep sweep_of(int axes) {
  if (axes == 1) return {{8}, {.kernel = {4}, .stride = {3}, .padding = {2}}, {3}};
  if (axes == 2) return {{5, 6}, {.kernel = {3, 2}, .stride = {2, 3}, .padding = {1, 0}}, {3, 2}};
  return {{3, 2, 4}, {.kernel = {2, 1, 3}, .stride = {2, 1, 3}, .padding = {1, 0, 1}}, {2, 2, 2}};
}

Shape prefixed(Shape first, const Shape& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

void check_convolution(int axes, int64_t out_channels) {
  constexpr int64_t channels = 12;
  const Sweep s = sweep_of(axes);
  OneOp graph;
  const TensorId x = graph.images(prefixed({channels}, s.image));
  const TensorId y =
      ops::convolution(graph, "op", x, graph.weight(prefixed({out_channels, channels}, s.window.kernel)), s.window);
  CHECK(graph.type(y).shape == prefixed({samples, out_channels}, s.out));
  CHECK(graph.nodes.back().op->type() == "conv" + std::to_string(axes) + "d");
  check_op(graph, [&](const Inputs& in) {
    return matrix(samples * out_channels, s.results, [&](int64_t plane, int64_t result) {
      return sum(channels * s.taps, [&](int64_t w) {
        return s.seen(in[0], plane / out_channels * channels + w / s.taps, result, w % s.taps, 0) *
               in[1][plane % out_channels * channels * s.taps + w];
      });
    });
  });
  CHECK(graph.cost().forward == 2 * samples * out_channels * s.results * channels * s.taps);
}

void check_poolings(int axes) {
  const Sweep s = sweep_of(axes);
  for (const bool maximum : {true, false}) {
    OneOp graph;
    const TensorId x = graph.images(prefixed({side}, s.image));
    const TensorId y = maximum ? ops::max_pool(graph, "op", x, s.window) : ops::avg_pool(graph, "op", x, s.window);
    CHECK(graph.type(y).shape == prefixed({samples, side}, s.out));
    check_op(graph, [&](const Inputs& in) {
      return matrix(samples * side, s.results, [&](int64_t plane, int64_t result) {
        const Values pixels = matrix(
            1, s.taps, [&](int64_t, int64_t tap) { return s.seen(in[0], plane, result, tap, maximum ? -1e9 : 0); });
        return maximum ? std::ranges::max(pixels)
                       : sum(s.taps, [&](int64_t tap) { return pixels[tap] / static_cast<double>(s.taps); });
      });
    });
  }
}

PlainLoop each_element(const std::function<double(double)>& function) {
  return [=](const Inputs& in) {
    return matrix(1, std::ssize(in[0]), [&](int64_t, int64_t i) { return function(in[0][i]); });
  };
}

double standardised(const double* values, int64_t count, int64_t index, double epsilon) {
  const auto size = static_cast<double>(count);
  const double mean = sum(count, [&](int64_t i) { return values[i]; }) / size;
  const double variance = sum(count, [&](int64_t i) { return (values[i] - mean) * (values[i] - mean); }) / size;
  return (values[index] - mean) / std::sqrt(variance + epsilon);
}

}  // namespace

TEST_CASE("op: conv1d", "[ops]") { check_convolution(1, 24); }
TEST_CASE("op: conv2d", "[ops]") { check_convolution(2, 24); }
TEST_CASE("op: conv3d", "[ops]") { check_convolution(3, 12); }

TEST_CASE("op: a grouped and dilated convolution", "[ops]") {
  constexpr int64_t groups = 12, in_each = 2, out_each = 3, out = groups * out_each;
  const Sweep s{{7}, {.kernel = {3}, .stride = {2}, .padding = {1}, .dilation = {2}}, {3}};
  OneOp graph;
  const TensorId x = graph.images({groups * in_each, 7});
  ops::convolution(graph, "op", x, graph.weight({out, in_each, 3}), s.window);
  check_op(graph, [&](const Inputs& in) {
    return matrix(samples * out, s.results, [&](int64_t plane, int64_t result) {
      return sum(in_each * s.taps, [&](int64_t w) {
        return s.seen(in[0], plane / out_each * in_each + w / s.taps, result, w % s.taps, 0) *
               in[1][plane % out * in_each * s.taps + w];
      });
    });
  });
}

TEST_CASE("op: conv_transpose1d", "[ops]") {
  constexpr int64_t length = 3, taps = 3, stride = 2, padding = 1, out_length = 6;
  OneOp graph;
  const TensorId x = graph.images({side, length});
  ops::transposed_convolution(graph, "op", x, graph.weight({side, side, taps}), {{taps}, {stride}, {padding}}, {1}, 1);
  check_op(graph, [&](const Inputs& in) {
    return matrix(samples * side, out_length, [&](int64_t plane, int64_t place) {
      return sum(side * length, [&](int64_t source) {
        const int64_t tap = place + padding - source % length * stride;
        if (tap < 0 || tap >= taps) return 0.0;
        return in[0][plane / side * side * length + source] *
               in[1][(source / length * side + plane % side) * taps + tap];
      });
    });
  });
}

// The harness gives each sample a group below 11 at random, which the op takes modulo the number that it has room for.
TEST_CASE("op: batch_norm over all samples", "[ops]") {
  constexpr int64_t area = 3, count = samples * area;
  OneOp graph;
  const TensorId x = graph.images({side, area}), gain = graph.weight({side}), bias = graph.weight({side});
  const auto state = [&](int64_t size) { return graph.add_state("state", {{size}, DType::f32}); };
  ops::batch_norm(graph, "op", x, gain, bias, {state(side), state(side), state(1), 0.1}, 0.03, samples);
  check_op(graph, [&](const Inputs& in) {
    return matrix(samples * side, area, [&](int64_t plane, int64_t i) {
      const int64_t c = plane % side;
      const Values channel =
          matrix(samples, area, [&](int64_t b, int64_t j) { return in[0][(b * side + c) * area + j]; });
      return standardised(channel.data(), count, plane / side * area + i, 0.03) * in[1][c] + in[2][c];
    });
  });
}

TEST_CASE("op: max_pool and avg_pool in 1-D", "[ops]") { check_poolings(1); }
TEST_CASE("op: max_pool and avg_pool", "[ops]") { check_poolings(2); }
TEST_CASE("op: max_pool and avg_pool in 3-D", "[ops]") { check_poolings(3); }

TEST_CASE("Convolution and pooling refuse windows that do not suit their input", "[ops]") {
  OneOp graph;
  graph.begin_section("before");
  const TensorId line = graph.images({3, 8}), volume = graph.images({3, 4, 5, 6});
  const auto pool = [&](TensorId x, const ops::Window& window) { ops::max_pool(graph, "op", x, window); };
  const ops::Window along = sweep_of(1).window, cube{{5, 5, 5}, {1, 1, 1}, {0, 0, 0}};
  CHECK_ERROR(bad_input, pool(volume, along), "takes samples of shape [channels, length], but before gives");
  CHECK_ERROR(bad_input, pool(line, cube), "[channels, depth, height, width]");
  CHECK_ERROR(bad_input, pool(volume, cube), "whose depth, height and width with any padding are only");
  CHECK_ERROR(bad_input, pool(line, {{11}, {1}, {1}}), "whose length with any padding is only");
  CHECK_ERROR(bad_input, pool(line, {{3}, {1}, {2}}), "more than half of its kernel");
  const Shape four(4, 1);
  for (const ops::Window& window :
       {ops::Window{}, {four, four, four}, {{2}, {1, 1}, {0}}, {{0}, {1}, {0}}, {{2}, {0}, {0}}, {{2}, {1}, {-1}}})
    CHECK_ERROR(bad_input, pool(line, window), "no window of one to three axes");
  for (const Shape& weight : {Shape{5, 2, 4}, {5, 3, 3}, {5, 3, 1, 4}})
    CHECK_ERROR(bad_input, ops::convolution(graph, "op", line, graph.weight(weight), along), "has weights of shape");
}

TEST_CASE("op: channel_bias", "[ops]") {
  OneOp graph;
  ops::channel_bias(graph, "op", graph.images({side, side}), graph.weight({side}));
  check_op(graph, [](const Inputs& in) {
    return matrix(samples * side, side,
                  [&](int64_t plane, int64_t i) { return in[0][plane * side + i] + in[1][plane % side]; });
  });
}

TEST_CASE("op: upsample", "[ops]") {
  OneOp graph;
  ops::upsample(graph, "op", graph.images({side, side, side}), {.scales = {2, 2}});
  check_op(graph, [](const Inputs& in) {
    return matrix(samples * side * side * 2, side * 2,
                  [&](int64_t row, int64_t column) { return in[0][row / 2 * side + column / 2]; });
  });
}

TEST_CASE("op: relu, exact_gelu, silu, tanh and sigmoid", "[ops]") {
  const auto check = [](ops::ActivationFunction which, const std::function<double(double)>& function) {
    OneOp graph;
    ops::activation(graph, "op", graph.images({side, side}), which, true);
    check_op(graph, each_element(function));
  };
  check(ops::ActivationFunction::relu, [](double x) { return std::max(x, 0.0); });
  check(ops::ActivationFunction::gelu, [](double x) { return x / 2 * (1 + std::erf(x / std::sqrt(2.0))); });
  check(ops::ActivationFunction::silu, [](double x) { return x / (1 + std::exp(-x)); });
  check(ops::ActivationFunction::tanh, [](double x) { return std::tanh(x); });
  check(ops::ActivationFunction::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); });
}

TEST_CASE("op: leaky_relu", "[ops]") {
  OneOp graph;
  ops::leaky_relu(graph, "op", graph.images({side, side}), 0.25);
  check_op(graph, each_element([](double x) { return x > 0 ? x : x / 4; }));
}

TEST_CASE("op: softmax", "[ops]") {
  for (const int dimension : {1, 2}) {
    OneOp graph;
    ops::softmax(graph, "op", graph.images({side, side}), dimension);
    const int64_t stride = dimension == 1 ? side : 1;
    check_op(graph, [&](const Inputs& in) {
      return matrix(1, std::ssize(in[0]), [&](int64_t, int64_t i) {
        const int64_t first = i - i / stride % side * stride;
        return std::exp(in[0][i]) / sum(side, [&](int64_t c) { return std::exp(in[0][first + c * stride]); });
      });
    });
  }
}

TEST_CASE("op: group_norm", "[ops]") {
  constexpr int64_t channels = 24, area = 3, size = 2 * area;
  OneOp graph;
  const TensorId x = graph.images({channels, 1, area}), gain = graph.weight({channels});
  ops::group_norm(graph, "op", x, gain, graph.weight({channels}), channels / 2, 0.03);
  check_op(graph, [](const Inputs& in) {
    return matrix(samples * channels / 2, size, [&](int64_t group, int64_t i) {
      const int64_t channel = (2 * group + i / area) % channels;
      return standardised(&in[0][group * size], size, i, 0.03) * in[1][channel] + in[2][channel];
    });
  });
}

TEST_CASE("op: flatten and cast", "[ops]") {
  const PlainLoop unchanged = each_element([](double x) { return x; });
  OneOp graph;
  CHECK(graph.type(ops::flatten(graph, "op", graph.images({side, 3, 5}))).shape == Shape{samples, side * 15});
  check_op(graph, unchanged);
  for (const DType type : {DType::f32, DType::bf16}) {
    CHECK(graph.type(ops::cast(graph, "op", graph.images({side}), type)).dtype == type);
    check_op(graph, unchanged);
  }
}

TEST_CASE("op: concat", "[ops]") {
  for (const Shape& sizes : {Shape{12}, {24, 12, 36}, {1, 2, 3, 1, 5}}) {
    for (const int dimension : {1, 2}) {
      OneOp graph;
      std::vector<TensorId> parts;
      for (const int64_t size : sizes)
        parts.push_back(graph.images(dimension == 1 ? Shape{size, side} : Shape{side, size}));
      ops::concat(graph, "op", parts, dimension);
      check_op(graph, [&](const Inputs& in) {
        const int64_t rows = dimension == 1 ? samples : samples * side;
        Values joined;
        for (int64_t row = 0; row < rows; ++row) {
          for (const Values& part : in) {
            const int64_t length = std::ssize(part) / rows;
            joined.insert(joined.end(), part.begin() + row * length, part.begin() + (row + 1) * length);
          }
        }
        return joined;
      });
    }
  }
}

TEST_CASE("op: cross_entropy, of samples and of pixels", "[ops]") {
  for (const Shape& pixels : {Shape{}, {side, side}}) {
    OneOp graph;
    Shape logits = pixels;
    logits.insert(logits.begin(), classes);
    ops::cross_entropy(graph, "op", graph.images(logits));
    const int64_t area = element_count(pixels);
    check_op(graph, [&](const Inputs& in) {
      Values totals(2);
      for (int64_t i = 0; i < samples * area; ++i) {
        const int64_t target = std::lround(in[1][i]);
        if (target == unscored) continue;
        const Values line =
            matrix(1, classes, [&](int64_t, int64_t c) { return in[0][(i / area * classes + c) * area + i % area]; });
        totals[0] += std::log(sum(classes, [&](int64_t c) { return std::exp(line[c]); })) - line[target];
        totals[1] += line[target] == std::ranges::max(line) ? 1 : 0;
      }
      return totals;
    });
  }
}

TEST_CASE("op: squared_error", "[ops]") {
  OneOp graph;
  ops::regression_loss(graph, "op", graph.images({side, side}), ops::ErrorMeasure::squared);
  check_op(graph, [](const Inputs& in) {
    const auto square = [&](int64_t i) {
      return in[1][i / (side * side)] == unscored ? 0 : std::pow(in[0][i] - in[3][i], 2);
    };
    return Values{sum(samples * side * side, square)};
  });
}

TEST_CASE("op: linear, bias and layer_norm in a network", "[ops]") {
  for (const Shape& sample : {Shape{side}, {side, side}}) {
    const int64_t rows = samples * element_count(sample) / side;
    OneOp graph;
    ops::bias(graph, "op", graph.images(sample), graph.weight({side}));
    check_op(graph, [&](const Inputs& in) {
      return matrix(rows, side, [&](int64_t r, int64_t c) { return in[0][r * side + c] + in[1][c]; });
    });
    ops::linear(graph, "op", graph.images(sample), graph.weight({side, side}), ops::WeightOrder::out_in);
    check_op(graph, [&](const Inputs& in) {
      return matrix(rows, side, [&](int64_t r, int64_t o) {
        return sum(side, [&](int64_t i) { return in[0][r * side + i] * in[1][o * side + i]; });
      });
    });
  }
  for (const DType type : {DType::f32, DType::bf16}) {
    OneOp graph;
    const TensorId x = graph.images({7}, type), gain = graph.weight({7});
    ops::layer_norm(graph, "op", x, gain, graph.weight({7}), 0.03, type);
    check_op(graph, [](const Inputs& in) {
      return matrix(samples, 7, [&](int64_t r, int64_t c) {
        return standardised(&in[0][r * 7], 7, c, 0.03) * in[1][c] + in[2][c];
      });
    });
  }
}

TEST_CASE("op: dropout on vectors and images", "[ops]") {
  for (const Shape& sample : {Shape{side}, {side, side, 3}}) {
    OneOp graph;
    ops::dropout(graph, "op", graph.images(sample), 0.25, 5);
    const int64_t size = element_count(sample);
    check_op(graph, [&](const Inputs& in) {
      return matrix(samples, size, [&](int64_t b, int64_t i) {
        const uint32_t word =
            random_words(random_key(5, "test.op"), i / 4, (step.step << 32) + std::lround(in[3][b])).word[i % 4];
        return word < (1U << 30) ? 0 : in[0][b * size + i] / 0.75;
      });
    });
  }
}

TEST_CASE("ReLU and softmax cost one operation an element, each way", "[ops]") {
  OneOp graph;
  const TensorId x = graph.add_tensor("x", {{4, 16, 64, 64}, DType::f32}, Role::activation);
  ops::activation(graph, "plain", x, ops::ActivationFunction::relu, false);
  ops::activation(graph, "in_place", x, ops::ActivationFunction::relu, true);
  ops::softmax(graph, "softmax", x, 3);
  for (const Node& node : graph.nodes) {
    const Cost cost = node.op->cost(graph.types(node.inputs));
    CHECK(cost.forward == 262144);
    CHECK(cost.backward == 262144);
    CHECK(node.op->accounting().in_place == (node.name == "in_place"));
    CHECK(node.op->accounting().backward_temporary == (node.name == "softmax"));
  }
}

TEST_CASE("A network's rules name no sequence, whatever a tensor's rank", "[ops]") {
  OneOp graph;
  ops::activation(graph, "op", graph.images({3, 4}), ops::ActivationFunction::gelu_tanh);
  CHECK(graph.nodes.back().op->rule() == "x[b,c,w] -> y[b,c,w]");
  ops::activation(graph, "op", graph.images(Shape(11, 1)), ops::ActivationFunction::gelu_tanh);
  CHECK(graph.nodes.back().op->rule().starts_with("x[b,c,_,_,t,u,x,y,z,d,h,w]"));
}
