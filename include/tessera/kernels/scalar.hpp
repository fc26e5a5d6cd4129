#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "tessera/core/dtype.hpp"
#include "tessera/core/portable.hpp"
#include "tessera/core/random.hpp"
#include "tessera/kernels/activation.hpp"
#include "tessera/kernels/elementwise.hpp"
#include "tessera/kernels/muon.hpp"
#include "tessera/kernels/optimizer.hpp"
#include "tessera/kernels/pointwise.hpp"
#include "tessera/kernels/step_values.hpp"

// The arithmetic of one element, for both back ends. On the host it has no calls, so that loops over it vectorise.
namespace tessera::scalar {

// Keeps a NaN and both infinities right. On the host it is within 2 ulp, and 0 from about -87 down.
TESSERA_SHARED float exp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  // Clamped on the bits: after a comparison of floats, g++ would compute the caller's result once for each outcome.
  const uint32_t nan_bits = 0U - static_cast<uint32_t>(std::isnan(x));
  const uint32_t raised = std::min(same_bits<uint32_t>(x), same_bits<uint32_t>(-87.3F));
  x = same_bits<float>(std::min(static_cast<int32_t>(raised), same_bits<int32_t>(89.0F)));
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  constexpr float rounder = 0x1.8p23F;
  const float shifted = x * 1.44269504F + (rounder + 126);
  const float n = shifted - (rounder + 126);
  const float r = (x - n * 0x1.62e4p-1F) - n * 0x1.7f7d1cp-20F;
  // 2 e^r times 2^(n - 1), because 2^n itself can be out of range where the result is not.
  const float tail = 2.0F / 24 + r * (2.0F / 120 + r * (2.0F / 720 + r * (2.0F / 5040)));
  const float series = 2 + r * (2 + r * (1 + r * (2.0F / 6 + r * tail)));
  return series * same_bits<float>(same_bits<uint32_t>(shifted) << 23 | nan_bits);
#endif
}

TESSERA_SHARED float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, 1.0F + exp(-x));
#else
  return 1.0F / (1.0F + exp(-x));
#endif
}

// The tanh form of GELU, through (1 + tanh(u)) / 2 = sigmoid(2 u), where 2 u = x (linear + cubic x^2).
inline constexpr float gelu_linear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
inline constexpr float gelu_cubic = 0.044715F * gelu_linear;

TESSERA_SHARED float gelu_gate(float x) { return sigmoid(x * (gelu_linear + gelu_cubic * x * x)); }
TESSERA_SHARED float gelu(float x) { return x * gelu_gate(x); }
TESSERA_SHARED float gelu_derivative(float x) {
  const float gate = gelu_gate(x);
  return gate + x * gate * (1 - gate) * (gelu_linear + 3 * gelu_cubic * x * x);
}

// The standard normal density, and its integral to within 2e-7 (Abramowitz and Stegun, 26.2.17).
TESSERA_SHARED float normal_density(float x) { return 0.3989422804F * exp(-0.5F * x * x); }
TESSERA_SHARED float normal_below(float x) {
  const float t = 1 / (1 + 0.2316419F * fabsf(x));
  const float series = 0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F)));
  const float tail = normal_density(x) * t * series;
  return x < 0 ? tail : 1 - tail;
}

TESSERA_SHARED float tanh(float x) {
  // Near 0, the difference would cancel.
  const float square = x * x;
  const float series = -1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315 + square * (62.0F / 2835)));
  const float difference = 2 * sigmoid(2 * x) - 1;
  return square < 0.0625F ? x + x * square * series : difference;
}

template <kernels::ActivationFunction function>
TESSERA_SHARED float activate(float x) {
  if constexpr (function == kernels::ActivationFunction::relu) {
    return x <= 0 ? 0.0F : x;
  } else if constexpr (function == kernels::ActivationFunction::gelu) {
    return x * normal_below(x);
  } else if constexpr (function == kernels::ActivationFunction::gelu_tanh) {
    return gelu(x);
  } else if constexpr (function == kernels::ActivationFunction::silu) {
    return x * sigmoid(x);
  } else if constexpr (function == kernels::ActivationFunction::sigmoid) {
    return sigmoid(x);
  } else {
    static_assert(function == kernels::ActivationFunction::tanh);
    return tanh(x);
  }
}

// See ActivateBackward.
template <kernels::ActivationFunction function>
TESSERA_SHARED float activate_backward(float saved, float dy) {
  if constexpr (function == kernels::ActivationFunction::relu) {
    return saved <= 0 ? 0.0F : dy;
  } else if constexpr (function == kernels::ActivationFunction::gelu) {
    return dy * (normal_below(saved) + saved * normal_density(saved));
  } else if constexpr (function == kernels::ActivationFunction::gelu_tanh) {
    return dy * gelu_derivative(saved);
  } else if constexpr (function == kernels::ActivationFunction::silu) {
    const float open = sigmoid(saved);
    return dy * open * (1 + saved * (1 - open));
  } else if constexpr (function == kernels::ActivationFunction::sigmoid) {
    return dy * saved * (1 - saved);
  } else {
    static_assert(function == kernels::ActivationFunction::tanh);
    return dy * (1 - saved * saved);
  }
}

// CUDA's own reduction of large angles takes local memory, so on a GPU the angle is reduced in fp64.
#ifdef __CUDA_ARCH__
TESSERA_SHARED float half_turns(float angle) {
  const double all = angle * 0.3183098861837907;
  return static_cast<float>(all - 2 * rint(all / 2));
}
TESSERA_SHARED float sin(float x) { return sinpif(half_turns(x)); }
TESSERA_SHARED float cos(float x) { return cospif(half_turns(x)); }
#else
TESSERA_SHARED float sin(float x) { return sinf(x); }
TESSERA_SHARED float cos(float x) { return cosf(x); }
#endif

// Above it, PyTorch's softplus is linear.
inline constexpr float softplus_threshold = 20;

// These two call the C library for the rarer kinds.
TESSERA_SHARED float value_of(kernels::Formula::Kind kind, float p, float q, float x) {
  using Kind = kernels::Formula::Kind;
  switch (kind) {
    case Kind::affine: return p * x + q;
    case Kind::power: return powf(x, p);
    case Kind::clamp: return x < p ? p : x > q ? q : x;
    case Kind::elu: return x > 0 ? x : p * (x > -0x1p-6F ? x + x * x * (0.5F + x / 6) : exp(x) - 1);
    case Kind::softplus: return p * x > softplus_threshold ? x : log1pf(expf(p * x)) / p;
    case Kind::exp: return exp(x);
    case Kind::log: return logf(x);
    case Kind::abs: return fabsf(x);
    case Kind::sin: return sin(x);
    case Kind::cos: break;
  }
  return cos(x);
}

TESSERA_SHARED float slope_of(kernels::Formula::Kind kind, float p, float q, float x) {
  using Kind = kernels::Formula::Kind;
  switch (kind) {
    case Kind::affine: return p;
    case Kind::power: return p == 0 ? 0 : p * powf(x, p - 1);
    case Kind::clamp: return x >= p && x <= q ? 1.0F : 0.0F;
    case Kind::elu: return x > 0 ? 1 : p * exp(x);
    case Kind::softplus: return p * x > softplus_threshold ? 1 : sigmoid(p * x);
    case Kind::exp: return exp(x);
    case Kind::log: return 1 / x;
    case Kind::abs: return x > 0 ? 1.0F : x < 0 ? -1.0F : 0.0F;
    case Kind::sin: return cos(x);
    case Kind::cos: break;
  }
  return -sin(x);
}

// dy times the slope at the input x.
template <kernels::ActivationFunction function>
TESSERA_SHARED float activate_backward_at(float x, float dy) {
  return activate_backward<function>(kernels::slope_follows_from_output(function) ? activate<function>(x) : x, dy);
}

template <kernels::ActivationFunction function = kernels::ActivationFunction::silu>
TESSERA_SHARED float swiglu(float gate, float up) {
  return activate<function>(gate) * up;
}

struct SwiGluGradient {
  float gate, up;
};
template <kernels::ActivationFunction function = kernels::ActivationFunction::silu>
TESSERA_SHARED SwiGluGradient swiglu_gradient(float gate, float up, float dy) {
  const bool silu = function == kernels::ActivationFunction::silu;
  return {activate_backward_at<function>(gate, dy * up),
          silu ? dy * gate * sigmoid(gate) : dy * activate<function>(gate)};
}

// The random words of elements 4 * quad to 4 * quad + 3 of the sample at this position of the global batch.
TESSERA_SHARED RandomWords dropout_words(uint64_t key, int64_t step, int32_t position, int64_t quad) {
  return random_words(key, static_cast<uint64_t>(quad),
                      static_cast<uint64_t>(step) << 32 | static_cast<uint32_t>(position));
}

// The number, in the whole sample, of the first element of a shard's row.
TESSERA_SHARED int64_t dropout_row_start(const kernels::Dropout& k, int64_t row) {
  return (part_number(k.row_part) * k.rows + row) * k.whole_columns + part_number(k.column_part) * k.columns;
}

// For a rate below 1.
struct DropoutRule {
  uint32_t threshold;
  float scale;

  TESSERA_SHARED explicit DropoutRule(float rate)
      : threshold(static_cast<uint32_t>(rate * 0x1p32F)), scale(1 / (1 - rate)) {}
  TESSERA_SHARED float apply(float value, uint32_t word) const { return word >= threshold ? value * scale : 0.0F; }
};

// How many columns of a shard of logits are not padding.
template <class Logits>
TESSERA_SHARED int64_t classes_held(const Logits& k) {
  // std::clamp takes references, for which nvcc would put its arguments in memory.
  const int64_t left = k.classes - part_number(k.part) * k.columns;
  if (left < 0) return 0;
  return left < k.columns ? left : k.columns;
}

TESSERA_SHARED bool is_finite(double value) { return (same_bits<uint64_t>(value) >> 52 & 0x7ffU) != 0x7ffU; }
TESSERA_SHARED bool is_finite(const StepTotals& totals) {
  return is_finite(totals.loss) && is_finite(totals.gradient_squares);
}
TESSERA_SHARED float clip_factor(float limit, double squares) {
  const double factor = limit / (sqrt(squares) + 1e-6);
  return limit > 0 && factor < 1 ? static_cast<float>(factor) : 1.0F;
}

// Returns Nesterov's direction.
TESSERA_SHARED float muon_direction(float beta, float gradient, float& momentum) {
  momentum += (1 - beta) * (gradient - momentum);
  return gradient + beta * (momentum - gradient);
}

struct NewtonSchulzRule {
  float identity, gram, square;  // The factors on each.

  TESSERA_SHARED NewtonSchulzRule(const kernels::NewtonSchulzFactor& k, float trace) {
    using K = kernels::NewtonSchulzFactor;
    const float least = K::least_norm * K::least_norm, squares = !k.normalises ? 1 : trace > least ? trace : least;
    const float scale = k.scale / sqrtf(squares);
    identity = K::a * scale;
    gram = K::b * scale / squares;
    square = K::c * scale / squares / squares;
  }
  TESSERA_SHARED float at(bool diagonal, float of_gram, float of_square) const {
    return gram * of_gram + square * of_square + (diagonal ? identity : 0.0F);
  }
};

// What all elements of one update have in common. Nothing may be updated unless `finite`.
struct OptimizerRule {
  bool finite;
  float clip;  // The factor on the gradient.
  float learning_rate, weight_decay, epsilon;
  float beta1, beta2, complement1, complement2;
  float shrink, step_size, second_correction;

  TESSERA_SHARED OptimizerRule(const kernels::OptimizerStep& k, const StepValues& step, const StepTotals& totals)
      : finite(is_finite(totals)),
        clip(clip_factor(k.clip_norm, totals.gradient_squares)),
        learning_rate(step.learning_rate),
        weight_decay(k.weight_decay),
        epsilon(k.epsilon),
        beta1(static_cast<float>(k.beta1)),
        beta2(static_cast<float>(k.beta2)),
        complement1(static_cast<float>(1 - k.beta1)),
        complement2(static_cast<float>(1 - k.beta2)),
        shrink(1 - step.learning_rate * k.weight_decay),
        step_size(step.learning_rate * step.first_correction),
        second_correction(step.second_correction) {}

  // Each returns the new weight.
  TESSERA_SHARED float adamw(float weight, float gradient, float& first_moment, float& second_moment) const {
    gradient *= clip;
    first_moment += complement1 * (gradient - first_moment);
    second_moment = beta2 * second_moment + complement2 * gradient * gradient;
    return weight * shrink - step_size * first_moment / (sqrtf(second_moment) * second_correction + epsilon);
  }
  TESSERA_SHARED float sgd(float weight, float gradient) const {
    return weight - learning_rate * sgd_direction(weight, gradient);
  }
  TESSERA_SHARED float sgd(float weight, float gradient, float& momentum) const {
    momentum = beta1 * momentum + sgd_direction(weight, gradient);
    return weight - learning_rate * momentum;
  }

 private:
  TESSERA_SHARED float sgd_direction(float weight, float gradient) const {
    return clip * gradient + weight_decay * weight;
  }
};

}  // namespace tessera::scalar
