#include <cmath>
#include <numbers>
#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

using kernels::ActivationFunction;

constexpr double gelu_cubic = 0.044715;
const double gelu_scale = std::sqrt(2 / std::numbers::pi);

double gelu_tanh(double x) { return std::tanh(gelu_scale * (x + gelu_cubic * x * x * x)); }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double normal_below(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

double slope(ActivationFunction function, double saved) {
  switch (function) {
    case ActivationFunction::relu: return saved <= 0 ? 0 : 1;
    case ActivationFunction::gelu:
      return normal_below(saved) + saved * std::exp(-saved * saved / 2) / std::sqrt(2 * std::numbers::pi);
    case ActivationFunction::gelu_tanh: {
      const double t = gelu_tanh(saved);
      return (1 + t + saved * (1 - t * t) * gelu_scale * (1 + 3 * gelu_cubic * saved * saved)) / 2;
    }
    case ActivationFunction::silu: return sigmoid(saved) * (1 + saved * sigmoid(-saved));
    case ActivationFunction::tanh: return 1 - saved * saved;
    case ActivationFunction::sigmoid: return saved * (1 - saved);
  }
  return NAN;
}

}  // namespace

double activated(ActivationFunction function, double x) {
  switch (function) {
    case ActivationFunction::relu: return x <= 0 ? 0 : x;
    case ActivationFunction::gelu: return x * normal_below(x);
    case ActivationFunction::gelu_tanh: return x * (1 + gelu_tanh(x)) / 2;
    case ActivationFunction::silu: return x * sigmoid(x);
    case ActivationFunction::tanh: return std::tanh(x);
    case ActivationFunction::sigmoid: return sigmoid(x);
  }
  return NAN;
}

double slope_at(ActivationFunction function, double x) {
  return slope(function, slope_follows_from_output(function) ? activated(function, x) : x);
}

void run(const kernels::Activate& k) {
  const HostArray x(k.x, k.type), y(k.y, k.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) y.set(i, activated(k.function, x[i]));
}

void run(const kernels::ActivateBackward& k) {
  const HostArray saved(k.saved, k.type), dy(k.dy, k.type), dx(k.dx, k.type), dx_sums(k.dx_sums, DType::f32);
  std::vector<double> gradient(k.count);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) {
    gradient[i] = dy[i] * slope(k.function, saved[i]);
    dx.set(i, gradient[i]);
  }
  for (int64_t c = 0; k.dx_sums && c < k.columns; ++c) {
    double sum = dx_sums[c];
    for (int64_t i = c; i < k.count; i += k.columns) sum += gradient[i];
    dx_sums.set(c, sum);
  }
}

void run(const kernels::LeakyRelu& k) {
  const HostArray x(k.x, k.type), in(k.in, k.type), out(k.out, k.type);
  for (int64_t i = 0; i < k.count; ++i) out.set(i, x[i] > 0 ? in[i] : k.slope * in[i]);
}

void run(const kernels::SwiGlu& k) {
  const HostArray x(k.x, k.type), y(k.y, k.type);
#pragma omp parallel for
  for (int64_t r = 0; r < k.rows; ++r) {
    for (int64_t c = 0; c < k.width; ++c) {
      const double gate = x[2 * r * k.width + c], up = x[(2 * r + 1) * k.width + c];
      y.set(r * k.width + c, activated(k.function, gate) * up);
    }
  }
}

void run(const kernels::SwiGluBackward& k) {
  const HostArray x(k.x, k.type), dy(k.dy, k.type), dx(k.dx, k.type);
#pragma omp parallel for
  for (int64_t r = 0; r < k.rows; ++r) {
    for (int64_t c = 0; c < k.width; ++c) {
      const int64_t gate_at = 2 * r * k.width + c, up_at = gate_at + k.width;
      const double gate = x[gate_at], up = x[up_at], d = dy[r * k.width + c];
      dx.set(gate_at, d * up * slope_at(k.function, gate));
      dx.set(up_at, d * activated(k.function, gate));
    }
  }
}

}  // namespace tessera::reference
