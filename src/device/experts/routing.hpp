#pragma once

#include "tessera/kernels/scalar.hpp"
#include "tessera/kernels/sequences/experts.hpp"

// The experts' kernels on lines, written once for both back ends. A team has `each` and `sum` over indices, `largest`,
// and `write` and `add` for one number.
namespace tessera::experts {

// A line is a token. An expert is chosen if fewer than `active` come before it, which needs no order among the team.
struct RouteToken {
  kernels::Route k;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t token) const {
    const int64_t experts = k.experts, active = k.active;
    const float* z = k.logits.as<float>() + token * experts;
    float *p = k.probabilities.as<float>() + token * experts, *w = k.weights.as<float>() + token * experts;
    team.each(experts, [=](int64_t e) { w[e] = 0; });
    for (int other = 0; other < experts; ++other) {
      team.each(experts, [=, rival = z[other]](int64_t e) {
        w[e] += (other < static_cast<int>(e) ? rival >= z[e] : rival > z[e]) ? 1.0F : 0.0F;
      });
    }
    const float largest = team.largest(experts, [=](int64_t e) { return z[e]; });
    team.each(experts, [=](int64_t e) {
      p[e] = scalar::exp(z[e] - largest);
      w[e] = w[e] < static_cast<float>(active) ? p[e] : 0.0F;
    });
    const float all = team.sum(experts, [=](int64_t e) { return p[e]; });
    const float divisor = k.normalizes ? team.sum(experts, [=](int64_t e) { return w[e]; }) : all;
    team.each(experts, [=](int64_t e) {
      p[e] /= all;
      w[e] /= divisor;
    });
  }
};

// A line is an expert.
struct BalanceExpert {
  kernels::Balance k;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t expert) const {
    const int64_t experts = k.experts;
    double load = 0;
    for (int64_t sample = 0; sample < k.samples; ++sample) {
      const int32_t* real = k.real.as<int32_t>() + sample * k.sequence;
      const float* p = k.probabilities.as<float>() + sample * k.sequence * experts + expert;
      const float* w = k.weights.as<float>() + sample * k.sequence * experts + expert;
      float* counts = k.counts ? k.counts.as<float>() + 2 * (sample * experts + expert) : nullptr;
      const bool counted = k.counts && k.slopes;
      const float chose =
          counted ? counts[0]
                  : team.sum(k.sequence, [=](int64_t t) { return real[t] != 0 && w[t * experts] != 0 ? 1.0F : 0.0F; });
      load += chose;
      if (k.loads) continue;
      const float tokens =
          counted ? counts[1] : team.sum(k.sequence, [=](int64_t t) { return real[t] != 0 ? 1.0F : 0.0F; });
      if (!k.slopes) {
        team.write(counts, chose);
        team.write(counts + 1, tokens);
        continue;
      }
      const float likely = team.sum(k.sequence, [=](int64_t t) { return real[t] != 0 ? p[t * experts] : 0.0F; });
      const float slope = tokens > 0 ? static_cast<float>(experts) * chose / tokens / tokens : 0;
      team.write(k.slopes.as<float>() + sample * experts + expert, slope);
      team.write(k.terms.as<float>() + sample * experts + expert, slope * likely);
    }
    if (k.loads) team.add(k.loads.as<double>() + expert, load);
  }
};

// A line is a token.
template <class T>
struct DifferentiateRoute {
  kernels::RouteBackward k;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t token) const {
    const int64_t start = token * k.experts;
    const float *p = k.probabilities.as<float>() + start, *w = k.weights.as<float>() + start;
    const float *dw = k.dweights.as<float>() + start, *slopes = k.slopes.as<float>() + token / k.sequence * k.experts;
    const float* shares = k.normalizes ? w : p;  // Of the softmax that gave the weights.
    const float factor = k.real.as<int32_t>()[token] != 0 ? k.factor * k.step.as<StepValues>()->sample_weight : 0;
    const float along = team.sum(k.experts, [=](int64_t e) { return w[e] * dw[e]; });
    const float mean_slope = team.sum(k.experts, [=](int64_t e) { return p[e] * slopes[e]; });
    team.each(k.experts, [=, dz = k.dlogits.as<T>() + start](int64_t e) {
      dz[e] = T(w[e] * dw[e] - shares[e] * along + factor * p[e] * (slopes[e] - mean_slope));
    });
  }
};

// A line is a row.
template <class T, kernels::ActivationFunction function>
struct GateRow {
  kernels::ExpertGate k;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t row) const {
    if (row >= k.dispatch.used()) return;
    const int64_t width = k.width, choice = k.dispatch.choices.as<int32_t>()[row];
    const float weight = k.weights.as<float>()[choice];
    const T *gate = k.x.as<T>() + 2 * row * width, *up = gate + width;
    T* y = k.y.as<T>() + row * width;
    if (!k.dy)
      return team.each(width,
                       [=](int64_t c) { y[c] = T(weight * scalar::swiglu<function>(float(gate[c]), float(up[c]))); });
    const float dweight =
        team.sum(width, [=, dy = k.dy.as<T>() + row * width, dx = k.dx.as<T>() + 2 * row * width](int64_t c) {
          const float open = float(gate[c]), value = float(up[c]), given = float(dy[c]);
          const float plain = scalar::swiglu<function>(open, value);
          const scalar::SwiGluGradient gradient = scalar::swiglu_gradient<function>(open, value, weight * given);
          y[c] = T(weight * plain);
          dx[c] = T(gradient.gate);
          dx[width + c] = T(gradient.up);
          return given * plain;
        });
    team.write(k.dweights.as<float>() + choice, dweight);
  }
};

}  // namespace tessera::experts
