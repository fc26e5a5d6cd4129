#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#include "run.hpp"
#include "tessera/core/random.hpp"

namespace tessera::reference {
namespace {

constexpr double gelu_cubic = 0.044715;
const double gelu_scale = std::sqrt(2 / std::numbers::pi);

double gelu_tanh(double x) { return std::tanh(gelu_scale * (x + gelu_cubic * x * x * x)); }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double normal_below(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

double height(kernels::ActivationFunction function, double x) {
  if (function == kernels::ActivationFunction::relu) return x <= 0 ? 0 : x;
  if (function == kernels::ActivationFunction::tanh) return std::tanh(x);
  return x * (function == kernels::ActivationFunction::silu ? sigmoid(x) : normal_below(x));
}

double slope(kernels::ActivationFunction function, double saved) {
  if (function == kernels::ActivationFunction::relu) return saved <= 0 ? 0 : 1;
  if (function == kernels::ActivationFunction::tanh) return 1 - saved * saved;
  if (function == kernels::ActivationFunction::silu) return sigmoid(saved) * (1 + saved * sigmoid(-saved));
  return normal_below(saved) + saved * std::exp(-saved * saved / 2) / std::sqrt(2 * std::numbers::pi);
}

}  // namespace

void run(const kernels::Zero& k) { std::memset(k.out.address, 0, k.bytes); }

void run(const kernels::Convert& k) {
  const HostArray in(k.in, k.in_type), out(k.out, k.out_type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) out.set(i, in[i]);
}

void run(const kernels::Add& k) {
  const HostArray a(k.a, k.type), b(k.b, k.b_type), out(k.out, k.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) out.set(i, a[i] + b[i]);
}

void run(const kernels::AddRow& k) {
  const HostArray in(k.in, k.type), row(k.row, k.type), out(k.out, k.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.rows * k.columns; ++i) out.set(i, in[i] + row[i % k.columns]);
}

void run(const kernels::Gelu& k) {
  const HostArray x(k.x, k.type), y(k.y, k.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) y.set(i, x[i] * (1 + gelu_tanh(x[i])) / 2);
}

void run(const kernels::GeluBackward& k) {
  const HostArray x(k.x, k.type), dy(k.dy, k.type), dx(k.dx, k.type), dx_sums(k.dx_sums, DType::f32);
  std::vector<double> gradient(k.count);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) {
    const double t = gelu_tanh(x[i]);
    const double dt = (1 - t * t) * gelu_scale * (1 + 3 * gelu_cubic * x[i] * x[i]);
    gradient[i] = dy[i] * (1 + t + x[i] * dt) / 2;
    dx.set(i, gradient[i]);
  }
  for (int64_t c = 0; k.dx_sums && c < k.columns; ++c) {
    double sum = dx_sums[c];
    for (int64_t i = c; i < k.count; i += k.columns) sum += gradient[i];
    dx_sums.set(c, sum);
  }
}

void run(const kernels::SwiGlu& k) {
  const HostArray x(k.x, k.type), y(k.y, k.type);
#pragma omp parallel for
  for (int64_t r = 0; r < k.rows; ++r) {
    for (int64_t c = 0; c < k.width; ++c) {
      const double gate = x[2 * r * k.width + c], up = x[(2 * r + 1) * k.width + c];
      y.set(r * k.width + c, gate * sigmoid(gate) * up);
    }
  }
}

void run(const kernels::SwiGluBackward& k) {
  const HostArray x(k.x, k.type), dy(k.dy, k.type), dx(k.dx, k.type);
#pragma omp parallel for
  for (int64_t r = 0; r < k.rows; ++r) {
    for (int64_t c = 0; c < k.width; ++c) {
      const int64_t gate_at = 2 * r * k.width + c, up_at = gate_at + k.width;
      const double gate = x[gate_at], up = x[up_at], s = sigmoid(gate), d = dy[r * k.width + c];
      dx.set(gate_at, d * up * (s + gate * s * (1 - s)));
      dx.set(up_at, d * gate * s);
    }
  }
}

void run(const kernels::Dropout& k) {
  const HostArray in(k.in, k.type), out(k.out, k.type);
  const double rate = k.rate, threshold = std::floor(rate * 0x1p32);
  const auto step = static_cast<uint64_t>(k.step.as<StepValues>()->step);
#pragma omp parallel for
  for (int64_t i = 0; i < k.samples * k.rows * k.columns; ++i) {
    const int64_t row = part_number(k.row_part) * k.rows + i / k.columns % k.rows;
    const int64_t column = part_number(k.column_part) * k.columns + i % k.columns;
    const int64_t e = row * k.whole_columns + column;
    const auto position = static_cast<uint32_t>(k.positions.as<int32_t>()[i / k.columns / k.rows]);
    const uint32_t word = random_words(*k.key.as<uint64_t>(), e / 4, step << 32 | position).word[e % 4];
    out.set(i, word >= threshold ? in[i] / (1 - rate) : 0);
  }
}

void run(const kernels::Activate& k) {
  const HostArray x(k.x, k.type), y(k.y, k.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) y.set(i, height(k.function, x[i]));
}

void run(const kernels::ActivateBackward& k) {
  const HostArray saved(k.saved, k.type), dy(k.dy, k.type), dx(k.dx, k.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) dx.set(i, dy[i] * slope(k.function, saved[i]));
}

void run(const kernels::MeanSquaredError& k) {
  const HostArray predictions(k.predictions, k.type), values(k.values, DType::f32), errors(k.errors, DType::f32);
  const HostArray dpredictions(k.dpredictions, k.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.samples * k.width; ++i) {
    const double error = k.targets.as<int32_t>()[i / k.width] == unscored ? 0 : predictions[i] - values[i];
    errors.set(i, error);
    if (k.step) dpredictions.set(i, 2 * error * k.step.as<StepValues>()->target_weight);
  }
}

}  // namespace tessera::reference
