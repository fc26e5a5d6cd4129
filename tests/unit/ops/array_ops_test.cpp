#include <cmath>

#include "catch.hpp"
#include "op_harness.hpp"
#include "tessera/ops/grids.hpp"

namespace tessera::test {
namespace {

using Operands = std::vector<Values>;
constexpr int64_t dozen = 12;

// For samples [dozen, length]. A negative source stands for `fill`.
PlainLoop picking(int64_t length, const Shape& sources, double fill = 0) {
  return [=](const Operands& in) {
    return matrix(samples * dozen, std::ssize(sources),
                  [&](int64_t row, int64_t j) { return sources[j] < 0 ? fill : in[0][row * length + sources[j]]; });
  };
}

TEST_CASE("op: pad and slice", "[ops]") {
  using enum ops::PaddingMode;
  OneOp graph;
  const auto check_padding = [&](const Shape& sides, ops::PaddingMode mode, const Shape& sources, double fill = 0) {
    ops::pad(graph, "op", graph.images({dozen, 4}), sides, mode, fill);
    check_op(graph, picking(4, sources, fill));
  };
  check_padding({2, -1}, zeros, {-1, -1, 0, 1, 2}, 1.5);
  check_padding({2, 4}, circular, {2, 3, 0, 1, 2, 3, 0, 1, 2, 3});
  check_padding({3, 1}, reflect, {3, 2, 1, 0, 1, 2, 3, 2});
  check_padding({-1, 3}, replicate, {1, 2, 3, 3, 3, 3});
  ops::slice(graph, "op", graph.images({dozen, 9}), -1, 1, -1, 3);
  check_op(graph, picking(9, {1, 4, 7}));
}

TEST_CASE("op: linear interpolation and adaptive means", "[ops]") {
  OneOp graph;
  const auto check_weights = [&](const std::vector<Values>& rows) {
    check_op(graph, [&](const Operands& in) {
      return matrix(samples * dozen, std::ssize(rows), [&](int64_t line, int64_t j) {
        return sum(3, [&](int64_t i) { return rows[j][i] * in[0][line * 3 + i]; });
      });
    });
  };
  ops::upsample(graph, "op", graph.images({dozen, 3}), {.scales = {2}, .mode = ops::Interpolation::Mode::linear});
  check_weights({{1, 0, 0}, {0.75, 0.25, 0}, {0.25, 0.75, 0}, {0, 0.75, 0.25}, {0, 0.25, 0.75}, {0, 0, 1}});
  ops::adaptive_avg_pool(graph, "op", graph.images({dozen, 3}), {2});
  check_weights({{0.5, 0.5, 0}, {0, 0.5, 0.5}});
}

TEST_CASE("op: reshape and permute", "[ops]") {
  OneOp graph;
  const TensorId x = graph.images({2 * dozen, 5, dozen});
  CHECK(graph.row_type(ops::reshape(graph, "op", x, {dozen, -1, 0})).shape == Shape{dozen, 10, dozen});
  check_op(graph, [](const Operands& in) { return in[0]; });
  ops::permute(graph, "op", graph.images({dozen, 2 * dozen}), {0, 2, 1});
  check_op(graph, [](const Operands& in) {
    return matrix(samples * 2 * dozen, dozen, [&](int64_t row, int64_t c) {
      return in[0][(row / (2 * dozen) * dozen + c) * 2 * dozen + row % (2 * dozen)];
    });
  });
}

TEST_CASE("op: sums and products that broadcast", "[ops]") {
  for (const bool multiplies : {false, true}) {
    OneOp graph;
    const std::array inputs{graph.images({dozen, 1}), graph.images({dozen, dozen})};
    (multiplies ? ops::product : ops::sum)(graph, "op", inputs);
    check_op(graph, [&](const Operands& in) {
      return matrix(samples * dozen, dozen, [&](int64_t row, int64_t c) {
        return multiplies ? in[0][row] * in[1][row * dozen + c] : in[0][row] + in[1][row * dozen + c];
      });
    });
  }
}

TEST_CASE("op: expand, mean and for_each_sample", "[ops]") {
  OneOp graph;
  ops::expand(graph, "op", graph.images({dozen, 1}), {-1, dozen});
  check_op(graph, picking(1, Shape(dozen)));
  ops::reduce(graph, "op", graph.images({dozen, dozen}), {1}, ops::Reduction::mean, false);
  check_op(graph, [](const Operands& in) {
    return matrix(samples, dozen, [&](int64_t b, int64_t c) {
      return sum(dozen, [&](int64_t r) { return in[0][(b * dozen + r) * dozen + c] / dozen; });
    });
  });
  ops::for_each_sample(graph, "op", graph.weight({dozen, dozen}));
  check_op(graph, [](const Operands& in) {
    return matrix(samples, dozen * dozen, [&](int64_t, int64_t i) { return in[0][i]; });
  });
}

TEST_CASE("op: matmul", "[ops]") {
  OneOp graph;
  const TensorId a = graph.images({dozen, dozen});
  ops::matmul(graph, "op", a, graph.images({dozen, 2 * dozen}));
  check_op(graph, [](const Operands& in) {
    return matrix(samples * dozen, 2 * dozen, [&](int64_t row, int64_t c) {
      return sum(dozen,
                 [&](int64_t k) { return in[0][row * dozen + k] * in[1][(row - row % dozen + k) * 2 * dozen + c]; });
    });
  });
}

TEST_CASE("op: pointwise", "[ops]") {
  using Kind = ops::Formula::Kind;
  const auto check = [](const ops::Formula& formula, double (*function)(double)) {
    OneOp graph;
    ops::pointwise(graph, "op", graph.images({dozen}), formula);
    check_op(graph, [&](const Operands& in) {
      return matrix(1, samples * dozen, [&](int64_t, int64_t i) { return function(in[0][i]); });
    });
  };
  check({Kind::affine, 2, -1}, [](double x) { return 2 * x - 1; });
  check({Kind::power, 3}, [](double x) { return x * x * x; });
  check({Kind::softplus, 2}, [](double x) { return std::log1p(std::exp(2 * x)) / 2; });
}

TEST_CASE("Array ops refuse what does not fit, in one sample's terms", "[ops]") {
  OneOp graph;
  graph.begin_section("before");
  const TensorId x = graph.images({3, 4});
  CHECK_ERROR(bad_input, ops::reshape(graph, "op", x, {5, -1}), "before gives samples of shape [3, 4]", "12 elements");
  CHECK_ERROR(bad_input, ops::reshape(graph, "op", x, {-1, -1}), "do not fit");
  CHECK_ERROR(bad_input, ops::reshape(graph, "op", x, {1, 1, 1, 1, 1, 1, 3, 4}), "the limit is 7");
  CHECK_ERROR(bad_input, ops::permute(graph, "op", x, {1, 0, 2}), "0, which is the batch");
  CHECK_ERROR(bad_input, ops::expand(graph, "op", x, {3, 8}), "only those of size 1");
  CHECK_ERROR(bad_input, ops::slice(graph, "op", x, 1, 3, {}, 1), "takes nothing");
  CHECK_ERROR(bad_input, ops::pad(graph, "op", x, {4, 0}, ops::PaddingMode::reflect), "more than the 3");
  CHECK_ERROR(bad_input, ops::pad(graph, "op", x, {-2, -2}, ops::PaddingMode::zeros), "leaves nothing");
  CHECK_ERROR(bad_input, ops::pad(graph, "op", x, Shape(6), ops::PaddingMode::zeros), "two numbers for each axis");
  CHECK_ERROR(bad_input, ops::sum(graph, "op", std::array{x, graph.images({3})}), "shapes that broadcast");
  CHECK_ERROR(bad_input, ops::matmul(graph, "op", x, x), "[..., m, k] and [..., k, n]");
  CHECK_ERROR(bad_input, ops::reduce(graph, "op", x, {2, -1}, ops::Reduction::sum, false), "twice");
  CHECK_ERROR(bad_input, ops::upsample(graph, "op", graph.images({1, 1 << 20}), {.scales = {1024}}), "the limit is");
}

}  // namespace
}  // namespace tessera::test
