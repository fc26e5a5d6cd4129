#include "tessera/kernels/scalar.hpp"

#include <cmath>
#include <limits>
#include <numbers>

#include "catch.hpp"

using namespace tessera;

namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

// The largest of error(x) over evenly spaced points. A NaN counts as infinite.
template <class Measure>
double worst(double from, double to, const Measure& error) {
  constexpr int points = 50021;
  double largest = 0;
  for (int point = 0; point <= points; ++point) {
    const double found = std::abs(error(static_cast<float>(from + (to - from) * point / points)));
    largest = std::isnan(found) ? infinity : std::max(largest, found);
  }
  return largest;
}

template <class Function>
double slope(const Function& function, double x) {
  return (function(x + 1e-5) - function(x - 1e-5)) / 2e-5;
}

double exact_gelu(double x) {
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

double exact_silu(double x) { return x / (1 + std::exp(-x)); }

bool close(double found, double exact) { return std::abs(found - exact) <= 1e-6 * std::abs(exact); }

}  // namespace

TEST_CASE("exp is within 2 ulp wherever it is neither 0 nor infinite", "[kernels]") {
  CHECK(worst(-86.9, 88.72, [](float x) {
          const double exact = std::exp(double{x});
          return (scalar::exp(x) - exact) / std::ldexp(1.0, std::ilogb(exact) - 23);
        }) <= 2);
  CHECK(scalar::exp(0.0F) == 1);
  CHECK(scalar::exp(-0.0F) == 1);
}

TEST_CASE("exp saturates, and keeps a NaN of either sign", "[kernels]") {
  for (const float x : {-87.1F, -104.0F, -1e30F, -infinity}) CHECK(scalar::exp(x) == 0);
  for (const float x : {88.73F, 200.0F, 1e30F, infinity}) CHECK(scalar::exp(x) == infinity);
  for (const float x : {not_a_number, -not_a_number}) {
    CHECK(std::isnan(scalar::exp(x)));
    CHECK(std::isnan(scalar::sigmoid(x)));
  }
  CHECK(scalar::sigmoid(-infinity) == 0);
  CHECK(scalar::sigmoid(infinity) == 1);
}

TEST_CASE("activations and their derivatives match the formulas in double", "[kernels]") {
  const auto size = [](float x) { return std::max(1.0F, std::abs(x)); };
  CHECK(worst(-100, 100, [&](float x) { return (scalar::gelu(x) - exact_gelu(x)) / size(x); }) < 3e-7);
  CHECK(worst(-100, 100, [&](float x) { return (scalar::swiglu(x, 2) - 2 * exact_silu(x)) / size(x); }) < 6e-7);
  CHECK(worst(-100, 100, [](float x) { return scalar::gelu_derivative(x) - slope(exact_gelu, x); }) < 4e-6);
  CHECK(worst(-100, 100, [](float x) { return scalar::swiglu_gradient(x, 4, 0.25F).gate - slope(exact_silu, x); }) <
        2e-6);
  CHECK(close(scalar::swiglu_gradient(1.5F, 7, 3).up, 3 * exact_silu(1.5)));
}

TEST_CASE("dropout keeps the words from its threshold up", "[kernels]") {
  const scalar::DropoutRule rule(0.75F);
  CHECK(rule.apply(2, 0xc0000000U) == 8);
  CHECK(rule.apply(2, 0xbfffffffU) == 0);
  CHECK(scalar::DropoutRule(0).apply(2, 0) == 2);
  CHECK(scalar::dropout_words(9, 3, 5, 7).word[2] == random_words(9, 7, 0x300000005U).word[2]);
}

TEST_CASE("the optimizer's rule", "[kernels]") {
  kernels::OptimizerStep k{.beta1 = 0.9, .beta2 = 0.999, .epsilon = 0.5F, .weight_decay = 0.25F, .clip_norm = 2};
  const StepValues step{.step = 2, .learning_rate = 0.5F, .first_correction = 4, .second_correction = 8};
  const scalar::OptimizerRule rule(k, step, {.gradient_squares = 16, .loss = 1});
  const double gradient = 6 * 2 / (4 + 1e-6);

  SECTION("AdamW decays the weight apart from the gradient") {
    float first = 1, second = 2;
    const float weight = rule.adamw(10, 6, first, second);
    const double exact_first = 0.9 + 0.1 * gradient, exact_second = 0.999 * 2 + 0.001 * gradient * gradient;
    CHECK(close(first, exact_first));
    CHECK(close(second, exact_second));
    CHECK(close(weight, 10 * (1 - 0.5 * 0.25) - 0.5 * 4 * exact_first / (8 * std::sqrt(exact_second) + 0.5)));
  }
  SECTION("SGD adds the decay to the gradient") {
    float momentum = 1;
    CHECK(close(rule.sgd(10, 6), 10 - 0.5 * (gradient + 2.5)));
    CHECK(close(rule.sgd(10, 6, momentum), 10 - 0.5 * (0.9 + gradient + 2.5)));
    CHECK(close(momentum, 0.9 + gradient + 2.5));
  }
  SECTION("clipping never enlarges, and 0 turns it off") {
    CHECK(scalar::OptimizerRule(k, step, {.gradient_squares = 1}).clip == 1);
    k.clip_norm = 0;
    CHECK(scalar::OptimizerRule(k, step, {.gradient_squares = 16}).clip == 1);
  }
  SECTION("both totals must be finite") {
    CHECK(rule.finite);
    CHECK(!scalar::OptimizerRule(k, step, {.loss = not_a_number}).finite);
    CHECK(!scalar::OptimizerRule(k, step, {.gradient_squares = infinity}).finite);
  }
}
