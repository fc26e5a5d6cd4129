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
  ops::embedding(graph, "op", ops::token_feed(graph, sequence), graph.weight({classes + 1, width}));
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(tokens, width, [&](int64_t t, int64_t c) { return in[2][std::lround(in[0][t]) * width + c]; });
  });
}

TEST_CASE("op: embedding derives an order that is a stable sort by token", "[ops]") {
  OneOp graph;
  ops::embedding(graph, "op", ops::token_feed(graph, sequence), graph.weight({classes, width}));
  std::mt19937 random(4);
  for (const uint32_t vocabulary : {1, 2, 256, 2049, 50257, 1 << 30}) {
    std::vector<int32_t> ids(1000), order(1000), expected(1000);
    for (int32_t& id : ids) id = static_cast<int32_t>(random() % 300 * 2654435761U % vocabulary);
    graph.find_feed(graph.feed("order"))->derive(ids, order);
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

TEST_CASE("op: rope", "[ops]") {
  constexpr double theta = 37;
  constexpr int64_t half = heads.width / 2;
  OneOp graph(sequence);
  ops::rope(graph, "op", graph.activation(qkv_width),
            ops::rope_table(graph, sequence, std::array{1.0, 1 / std::sqrt(theta)}), heads);
  check_op(graph, [&](const std::vector<Values>& in) {
    return matrix(tokens, qkv_width, [&](int64_t t, int64_t c) {
      const double* x = &in[0][t * qkv_width + c];
      if (c >= 36 * heads.width) return *x;
      const double angle = static_cast<double>(t % sequence) / std::pow(theta, static_cast<double>(c % half) / half);
      return *x * std::cos(angle) + (c % heads.width < half ? -x[half] : x[-half]) * std::sin(angle);
    });
  });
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

TEST_CASE("op: attention", "[ops]") {
  OneOp graph(sequence);
  ops::attention(graph, "op", graph.activation(qkv_width), heads);
  check_op(graph, [](const std::vector<Values>& in) {
    return matrix(tokens, 24 * heads.width, [&](int64_t t, int64_t c) {
      const int64_t head = c / heads.width;
      const auto at = [&](int64_t token, int64_t h, int64_t d) {
        return in[0][token * qkv_width + h * heads.width + d];
      };
      const auto weight = [&](int64_t back) {
        const double score =
            sum(heads.width, [&](int64_t d) { return at(t, head, d) * at(t - back, 24 + head / 2, d); });
        return std::exp(score / std::sqrt(heads.width));
      };
      const int64_t seen = t % sequence + 1;
      return sum(seen, [&](int64_t back) { return weight(back) * at(t - back, 36 + head / 2, c % heads.width); }) /
             sum(seen, weight);
    });
  });
}

TEST_CASE("op: output_head, over several blocks and with padded classes", "[ops]") {
  constexpr int64_t long_sequence = 36;
  OneOp graph(long_sequence);
  ops::output_head(graph, "op", graph.activation(width), graph.weight({classes + 13, width}), classes, 1);
  check_op(graph, [](const std::vector<Values>& in) {
    return Values{sum(samples * long_sequence, [&](int64_t t) {
      const auto logit = [&](int64_t v) {
        return sum(width, [&](int64_t i) { return in[0][t * width + i] * in[1][v * width + i]; });
      };
      const int64_t target = std::lround(in[2][t]);
      if (target == unscored) return 0.0;
      return std::log(sum(classes, [&](int64_t v) { return std::exp(logit(v)); })) - logit(target);
    })};
  });
}

TEST_CASE("RoPE's angles stay exact far into a sequence", "[ops]") {
  OneOp graph(1);
  ops::rope_table(graph, 100002, std::array{1.0, 0.01});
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
