#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "catch.hpp"
#include "op_harness.hpp"
#include "tessera/core/random.hpp"

using namespace tessera;
using namespace tessera::test;

namespace {

constexpr int64_t sequence = 12;
constexpr int64_t tokens = samples * sequence;
constexpr int64_t width = 24;

// 24 query heads, then 12 key heads and 12 value heads.
constexpr ops::Heads heads = {.group = 2, .width = 4};
constexpr int64_t qkv_width = 48 * heads.width;

}  // namespace

TEST_CASE("op: embedding", "[ops]") {
  OneOp graph(sequence);
  ops::embedding(graph, "op", ops::token_feed(graph, sequence, classes), graph.weight({classes + 1, width}));
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(tokens, width, [&](int64_t t, int64_t c) { return in[2][std::lround(in[0][t]) * width + c]; });
  });
}

TEST_CASE("op: embedding derives an order that is a stable sort by token", "[ops]") {
  OneOp graph;
  ops::embedding(graph, "op", ops::token_feed(graph, sequence, classes), graph.weight({classes, width}));
  std::mt19937 random(4);
  for (const uint32_t vocabulary : {1, 2, 256, 2049, 50257, 1 << 30}) {
    std::vector<int32_t> ids(1000), order(1000), expected(1000);
    for (int32_t& id : ids) id = static_cast<int32_t>(random() % 300 * 2654435761U % vocabulary);
    graph.find_feed(graph.feed("tokens.order"))->derive(ids, order);
    std::iota(expected.begin(), expected.end(), 0);
    std::ranges::stable_sort(expected, {}, [&](int32_t index) { return ids[index]; });
    CHECK(order == expected);
  }
}

TEST_CASE("op: add_positions", "[ops]") {
  OneOp graph(sequence);
  ops::add_positions(graph, "op", graph.activation(width), graph.weight({sequence + 3, width}));
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(samples, sequence * width,
                  [&](int64_t b, int64_t i) { return in[0][b * sequence * width + i] + in[1][i]; });
  });
}

TEST_CASE("op: bias", "[ops]") {
  OneOp graph(sequence);
  ops::bias(graph, "op", graph.activation(width), graph.weight({width}), {1, 1});
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(tokens, width, [&](int64_t t, int64_t c) { return in[0][t * width + c] + in[1][c]; });
  });
}

TEST_CASE("op: linear", "[ops]") {
  constexpr int64_t out = 36;
  for (const bool out_in : {true, false}) {
    OneOp graph(sequence);
    ops::linear(graph, "op", graph.activation(width), graph.weight(out_in ? Shape{out, width} : Shape{width, out}),
                out_in ? ops::WeightOrder::out_in : ops::WeightOrder::in_out,
                out_in ? ops::Segments{1} : ops::Segments{2, 1});
    check_op(graph, [&](const std::vector<Values>& in) {
      return matrix(tokens, out, [&](int64_t t, int64_t o) {
        return sum(width,
                   [&](int64_t i) { return in[0][t * width + i] * in[1][out_in ? o * width + i : i * out + o]; });
      });
    });
  }
}

TEST_CASE("op: add", "[ops]") {
  OneOp graph(sequence);
  ops::add(graph, "op", graph.activation(width), graph.activation(width));
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(1, tokens * width, [&](int64_t, int64_t i) { return in[0][i] + in[1][i]; });
  });
}

TEST_CASE("op: layer_norm and rms_norm", "[ops]") {
  constexpr double epsilon = 0.03;
  for (const bool centred : {true, false}) {
    OneOp graph(sequence);
    const TensorId x = graph.activation(width);
    const TensorId gain = graph.weight({width});
    if (centred) {
      ops::layer_norm(graph, "op", x, gain, graph.weight({width}), epsilon, DType::f32);
    } else {
      ops::rms_norm(graph, "op", x, gain, epsilon, DType::f32);
    }
    check_op(graph, [&](const std::vector<Values>& in) {
      return matrix(tokens, width, [&](int64_t t, int64_t c) {
        const double* row = &in[0][t * width];
        const double mean = centred ? sum(width, [&](int64_t i) { return row[i]; }) / width : 0;
        const double variance = sum(width, [&](int64_t i) { return std::pow(row[i] - mean, 2); }) / width;
        return (row[c] - mean) / std::sqrt(variance + epsilon) * in[1][c] + (centred ? in[2][c] : 0);
      });
    });
  }
}

TEST_CASE("op: gelu", "[ops]") {
  OneOp graph(sequence);
  ops::activation(graph, "op", graph.activation(width), ops::ActivationFunction::gelu_tanh);
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(1, tokens * width, [&](int64_t, int64_t i) {
      const double x = in[0][i];
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    });
  });
}

TEST_CASE("op: swiglu", "[ops]") {
  OneOp graph(sequence);
  ops::swiglu(graph, "op", graph.activation(2 * width));
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(tokens, width, [&](int64_t t, int64_t c) {
      const double gate = in[0][2 * t * width + c];
      return gate / (1 + std::exp(-gate)) * in[0][(2 * t + 1) * width + c];
    });
  });
}

TEST_CASE("op: dropout", "[ops]") {
  OneOp graph(sequence);
  ops::dropout(graph, "op", graph.activation(width), 0.25, 5);
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(samples, sequence * width, [&](int64_t b, int64_t i) {
      const RandomWords words =
          random_words(random_key(5, "test.op"), i / 4, (step.step << 32) + std::lround(in[3][b]));
      return words.word[i % 4] < (1U << 30) ? 0 : in[0][b * sequence * width + i] / 0.75;
    });
  });
}

TEST_CASE("op: rope, by index and by a feed of positions", "[ops]") {
  constexpr double theta = 37;
  constexpr int64_t half = heads.width / 2;
  for (const bool packed : {false, true}) {
    OneOp graph(sequence);
    const TensorId qkv = graph.activation(qkv_width);
    const TensorId table = ops::rope_table(graph, "table", sequence, std::array{1.0, 1 / std::sqrt(theta)});
    ops::rope(graph, "op", qkv, table, heads, packed ? ops::position_feed(graph, sequence) : no_tensor);
    check_op(graph, [&](const std::vector<Values>& in) {
      return matrix(tokens, qkv_width, [&](int64_t t, int64_t c) {
        const double* x = &in[0][t * qkv_width + c];
        if (c >= 36 * heads.width) return *x;
        const double position = packed ? in[2][t] : static_cast<double>(t % sequence);
        const double angle = position / std::pow(theta, static_cast<double>(c % half) / half);
        return *x * std::cos(angle) + (c % heads.width < half ? -x[half] : x[-half]) * std::sin(angle);
      });
    });
  }
}

TEST_CASE("op: qk_norm", "[ops]") {
  constexpr double epsilon = 0.03;
  OneOp graph(sequence);
  const TensorId qkv = graph.activation(qkv_width), query_gain = graph.weight({heads.width});
  ops::qk_norm(graph, "op", qkv, query_gain, graph.weight({heads.width}), heads, epsilon);
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(tokens * 48, heads.width, [&](int64_t head, int64_t d) {
      const double* x = &in[0][head * heads.width];
      if (head % 48 >= 36) return x[d];
      const double squares = sum(heads.width, [&](int64_t i) { return x[i] * x[i]; });
      return x[d] / std::sqrt(squares / heads.width + epsilon) * in[head % 48 < 24 ? 1 : 2][d];
    });
  });
}

namespace {

// `keys_of` gives the tokens that a token sees.
Values plain_attention(const Values& qkv, double scale, const std::function<Range(int64_t)>& keys_of) {
  return matrix(tokens, 24 * heads.width, [&](int64_t t, int64_t c) {
    const int64_t head = c / heads.width;
    const Range keys = keys_of(t);
    const auto at = [&](int64_t token, int64_t h, int64_t d) { return qkv[token * qkv_width + h * heads.width + d]; };
    const auto weight = [&](int64_t key) {
      return std::exp(
          scale * sum(heads.width, [&](int64_t d) { return at(t, head, d) * at(keys.begin + key, 24 + head / 2, d); }));
    };
    return sum(keys.size(),
               [&](int64_t key) { return weight(key) * at(keys.begin + key, 36 + head / 2, c % heads.width); }) /
           sum(keys.size(), weight);
  });
}

double log_sum_of(const std::vector<Values>& in, int64_t token) {
  return std::log(sum(classes, [&](int64_t v) {
    return std::exp(sum(width, [&](int64_t i) { return in[0][token * width + i] * in[1][v * width + i]; }));
  }));
}

double cross_entropy_of(const std::vector<Values>& in, int64_t token) {
  const int64_t target = std::lround(in[2][token]);
  if (target == unscored) return 0;
  return log_sum_of(in, token) -
         sum(width, [&](int64_t i) { return in[0][token * width + i] * in[1][target * width + i]; });
}

}  // namespace

TEST_CASE("op: attention", "[ops]") {
  OneOp graph(sequence);
  ops::attention(graph, "op", graph.activation(qkv_width), heads);
  check_op(graph, [](const std::vector<Values>& in) {
    return plain_attention(in[0], 0.5, [](int64_t t) { return Range{t - t % sequence, t + 1}; });
  });
}

TEST_CASE("op: attention within documents and a window", "[ops]") {
  OneOp graph(sequence);
  const TensorId qkv = graph.activation(qkv_width);
  ops::attention(graph, "op", qkv, heads, {.window = 4, .positions = ops::position_feed(graph, sequence)});
  check_op(graph, [](const std::vector<Values>& in) {
    return plain_attention(in[0], 0.5, [&](int64_t t) {
      return Range{t - std::min<int64_t>(std::lround(in[1][t]), 3), t + 1};
    });
  });
}

TEST_CASE("op: attention that is not causal, with a scale of its own", "[ops]") {
  OneOp graph(sequence);
  ops::attention(graph, "op", graph.activation(qkv_width), heads, {.causal = false, .scale = 0.25});
  check_op(graph, [](const std::vector<Values>& in) {
    return plain_attention(in[0], 0.25, [](int64_t t) { return Range{t - t % sequence, t - t % sequence + sequence}; });
  });
}

TEST_CASE("op: adapted_linear, with adapters on the first and the last of three projections", "[ops]") {
  constexpr int64_t rank = 2, out = 48;
  OneOp graph(sequence);
  const TensorId x = graph.activation(width), weight = graph.weight({out, width}),
                 down = graph.weight({2 * rank, width});
  const TensorId first = graph.weight({24, rank}), last = graph.weight({12, rank});
  ops::adapted_linear(graph, "op", x, weight, ops::WeightOrder::out_in, {2, 1, 1},
                      {.groups = {{down, {{first, {0, 1}}, {last, {2, 3}}}}}, .scale = 1.5});
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(tokens, out, [&](int64_t t, int64_t o) {
      const auto times_x = [&](const Values& rows, int64_t row) {
        return sum(width, [&](int64_t i) { return in[0][t * width + i] * rows[row * width + i]; });
      };
      const double adapter = sum(rank, [&](int64_t r) {
        if (o < 24) return in[3][o * rank + r] * times_x(in[2], r);
        return o < 36 ? 0 : in[4][(o - 36) * rank + r] * times_x(in[2], rank + r);
      });
      return times_x(in[1], o) + 1.5 * adapter;
    });
  });
}

TEST_CASE("op: output_head, over several blocks and with padded classes", "[ops]") {
  constexpr int64_t long_sequence = 36;
  for (const bool skips_unscored : {false, true}) {
    OneOp graph(long_sequence);
    ops::output_head(graph, "op", graph.activation(width), graph.weight({classes + 13, width}),
                     {classes, 1, skips_unscored});
    check_op(graph, [](const std::vector<Values>& in) {
      return Values{sum(samples * long_sequence, [&](int64_t t) { return cross_entropy_of(in, t); })};
    });
  }
}

TEST_CASE("RoPE's angles stay exact far into a sequence", "[ops]") {
  OneOp graph(1);
  ops::rope_table(graph, "table", 100002, std::array{1.0, 0.01});
  const std::vector<std::byte> table = graph.constants[0].compute();
  const auto* last = reinterpret_cast<const float*>(table.data()) + int64_t{100001} * 4;
  CHECK(std::abs(last[1] - std::cos(1000.01)) < 1e-7);
  CHECK(std::abs(last[2] - std::sin(100001.0)) < 1e-7);
}

TEST_CASE("A shape that breaks an op's rule is refused with the node and both shapes", "[ops]") {
  OneOp graph(sequence);
  CHECK_ERROR(bad_input, ops::linear(graph, "up", graph.activation(10), graph.weight({4, 9}), ops::WeightOrder::out_in),
              "test.up", "w [4, 9]", "x [12, 12, 10]");
}
