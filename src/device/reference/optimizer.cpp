#include <algorithm>
#include <cmath>

#include "run.hpp"

namespace tessera::reference {
namespace {

double after_adamw(const kernels::OptimizerStep& k, int64_t i, double weight, double gradient) {
  const StepValues& step = *k.step.as<StepValues>();
  const HostArray first(k.first_moment, DType::f32), second(k.second_moment, DType::f32);
  const double mean = k.beta1 * first[i] + (1 - k.beta1) * gradient;
  const double square = k.beta2 * second[i] + (1 - k.beta2) * gradient * gradient;
  first.set(i, mean);
  second.set(i, square);
  const double direction = mean * step.first_correction / (std::sqrt(square) * step.second_correction + k.epsilon);
  return weight - step.learning_rate * (k.weight_decay * weight + direction);
}

double after_sgd(const kernels::OptimizerStep& k, int64_t i, double weight, double gradient) {
  double direction = gradient + k.weight_decay * weight;
  if (k.first_moment) {
    const HostArray velocity(k.first_moment, DType::f32);
    direction += k.beta1 * velocity[i];
    velocity.set(i, direction);
  }
  return weight - k.step.as<StepValues>()->learning_rate * direction;
}

}  // namespace

bool allows_update(const StepTotals& totals) {
  return std::isfinite(totals.loss) && std::isfinite(totals.gradient_squares);
}

double clipping(double limit, const StepTotals& totals) {
  return limit > 0 ? std::min(1.0, limit / (std::sqrt(totals.gradient_squares) + 1e-6)) : 1;
}

void run(const kernels::OptimizerStep& k) {
  const StepTotals& totals = *k.totals.as<StepTotals>();
  const bool finite = allows_update(totals);
  const double clip = clipping(k.clip_norm, totals);
  const HostArray gradient(k.gradient, DType::f32), weights(k.weights, DType::f32), rounded(k.rounded, DType::bf16);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) {
    if (finite) weights.set(i, (k.adam ? after_adamw : after_sgd)(k, i, weights[i], clip * gradient[i]));
    if (k.rounded) rounded.set(i, weights[i]);
  }
}

}  // namespace tessera::reference
