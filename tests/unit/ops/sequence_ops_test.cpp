#include <cmath>

#include "catch.hpp"
#include "op_harness.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

constexpr int64_t row_length = 12, row_tokens = samples * row_length;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

TEST_CASE("op: rope on a part of each head, with an amplitude", "[ops]") {
  constexpr ops::Heads narrow = {.group = 1, .width = 6};
  constexpr int64_t columns = 36 * narrow.width;
  OneOp graph(row_length);
  const TensorId qkv = graph.activation(columns);
  ops::rope(graph, "op", qkv, ops::rope_table(graph, "table", row_length, std::array{0.7}, 1.5), narrow);
  check_op(graph, [&](const std::vector<Values>& in) {
    return matrix(row_tokens, columns, [&](int64_t t, int64_t c) {
      const double *x = &in[0][t * columns + c], angle = 0.7 * static_cast<double>(t % row_length);
      if (c >= 24 * narrow.width || c % narrow.width >= 2) return *x;
      return 1.5 * (*x * std::cos(angle) + (c % narrow.width == 0 ? -x[1] : x[-1]) * std::sin(angle));
    });
  });
}

TEST_CASE("op: rms_norm of each head, with gains that start from one", "[ops]") {
  OneOp graph(row_length);
  const TensorId x = graph.activation(36);
  ops::rms_norm(graph, "op", x, graph.weight({3}), 0.1, DType::f32, 1);
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(row_tokens * 12, 3, [&](int64_t head, int64_t d) {
      const double* own = &in[0][3 * head];
      return own[d] / std::sqrt(sum(3, [&](int64_t i) { return own[i] * own[i]; }) / 3 + 0.1) * (1 + in[1][d]);
    });
  });
}

TEST_CASE("op: half_of_heads", "[ops]") {
  for (const bool second : {false, true}) {
    OneOp graph(row_length);
    ops::half_of_heads(graph, "op", graph.activation(72), 3, second);
    check_op(graph, [&](const std::vector<Values>& in) {
      return matrix(row_tokens * 12, 3,
                    [&](int64_t head, int64_t d) { return in[0][6 * head + (second ? 3 : 0) + d]; });
    });
  }
}

TEST_CASE("op: causal_convolution", "[ops]") {
  constexpr int64_t channels = 48, taps = 3;
  for (const bool packed : {false, true}) {
    OneOp graph(row_length);
    const TensorId x = graph.activation(channels), weight = graph.weight({channels, 1, taps});
    ops::causal_convolution(graph, "op", x, weight, {1, 1, 2}, ops::ActivationFunction::silu,
                            packed ? ops::position_feed(graph, row_length) : no_tensor);
    check_op(graph, [&](const std::vector<Values>& in) {
      return matrix(row_tokens, channels, [&](int64_t t, int64_t c) {
        const int64_t earlier = packed ? std::lround(in[2][t]) : t % row_length;
        const double total = sum(std::min(taps, earlier + 1), [&](int64_t back) {
          return in[1][c * taps + taps - 1 - back] * in[0][(t - back) * channels + c];
        });
        return total * logistic(total);
      });
    });
  }
}

// Twelve key heads of width 2, each with two value heads of width 1.
TEST_CASE("op: delta_rule", "[ops]") {
  for (const bool packed : {false, true}) {
    OneOp graph(row_length);
    const TensorId qkv = graph.activation(72), gates = graph.activation(48), log_rate = graph.weight({24});
    const TensorId step_bias = graph.weight({24});
    ops::delta_rule(graph, "op", qkv, gates, log_rate, step_bias, {2, 2, 1},
                    packed ? ops::position_feed(graph, row_length) : no_tensor);
    check_op(graph, [&](const std::vector<Values>& in) {
      const auto unit = [&](int64_t at) {
        const double length = std::sqrt(in[0][at] * in[0][at] + in[0][at + 1] * in[0][at + 1] + 1e-6);
        return std::array{in[0][at] / length, in[0][at + 1] / length};
      };
      Values out(row_tokens * 24);
      for (int64_t head = 0; head < 24; ++head) {
        std::array<double, 2> z{};
        for (int64_t t = 0; t < row_tokens; ++t) {
          const auto q = unit(72 * t + head / 2 * 2), k = unit(72 * t + 24 + head / 2 * 2);
          const bool starts = packed ? in[4][t] == 0 : t % row_length == 0;
          const double g = -std::exp(in[2][head]) * std::log1p(std::exp(in[1][48 * t + 24 + head] + in[3][head]));
          for (double& state : z) state *= starts ? 0 : std::exp(g);
          const double change =
              logistic(in[1][48 * t + head]) * (in[0][72 * t + 48 + head] - z[0] * k[0] - z[1] * k[1]);
          z = {z[0] + k[0] * change, z[1] + k[1] * change};
          out[24 * t + head] = (z[0] * q[0] + z[1] * q[1]) / std::sqrt(2);
        }
      }
      return out;
    });
  }
}

TEST_CASE("the delta rule saves a state for each chunk", "[ops]") {
  OneOp graph(130);
  const TensorId qkv = graph.activation(2 * 4 + 5), gates = graph.activation(2), rate = graph.weight({1});
  ops::delta_rule(graph, "op", qkv, gates, rate, graph.weight({1}), {1, 4, 5});
  CHECK(graph.type(graph.nodes.back().outputs[1]).shape == Shape{samples, 3, 1, 20});
}
