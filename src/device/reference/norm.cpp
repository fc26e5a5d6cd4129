#include <cmath>
#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

double normalised(const kernels::NormBackward& k, int64_t r, int64_t c) {
  const HostArray x(k.x, DType::f32), statistics(k.statistics, DType::f32);
  return (x[r * k.width + c] - statistics[2 * r]) * statistics[2 * r + 1];
}

void add_parameter_gradients(const kernels::NormBackward& k) {
  const HostArray dy(k.dy, k.type), dgain(k.dgain, DType::f32), dbias(k.dbias, DType::f32);
#pragma omp parallel for
  for (int64_t c = 0; c < k.width; ++c) {
    double gain_sum = 0, bias_sum = 0;
    for (int64_t r = 0; r < k.rows; ++r) {
      gain_sum += dy[r * k.width + c] * normalised(k, r, c);
      bias_sum += dy[r * k.width + c];
    }
    if (k.dgain) dgain.set(c, dgain[c] + gain_sum);
    if (k.dbias) dbias.set(c, dbias[c] + bias_sum);
  }
}

}  // namespace

void run(const kernels::Norm& k) {
  const HostArray x(k.x, DType::f32), branch(k.branch, k.type), sum(k.sum, DType::f32), y(k.y, k.type);
  std::vector<BFloat16> narrow(k.narrow.by_rows ? k.rows * k.width : 0);
  const HostArray gain(k.gain, DType::f32), bias(k.bias, DType::f32), statistics(k.statistics, DType::f32);
  const auto width = static_cast<double>(k.width);
#pragma omp parallel for
  for (int64_t r = 0; r < k.rows; ++r) {
    const int64_t start = r * k.width;
    std::vector<double> row(k.width);
    for (int64_t c = 0; c < k.width; ++c) row[c] = x[start + c] + (k.branch ? branch[start + c] : 0);
    double mean = 0, variance = 0;
    for (const double value : row) mean += k.centred ? value / width : 0;
    for (const double value : row) variance += (value - mean) * (value - mean) / width;
    const double rstd = 1 / std::sqrt(variance + k.epsilon);
    for (int64_t c = 0; c < k.width; ++c) {
      if (k.sum) sum.set(start + c, row[c]);
      const double result = (row[c] - mean) * rstd * (gain[c] + k.gain_offset) + (k.bias ? bias[c] : 0);
      if (k.y) y.set(start + c, result);
      if (k.narrow.by_rows) narrow[start + c] = BFloat16(static_cast<float>(result));
    }
    statistics.set(2 * r, mean);
    statistics.set(2 * r + 1, rstd);
  }
  write_narrow(k.narrow, k.rows, k.width, narrow);
}

void run(const kernels::NormBackward& k) {
  const HostArray gain(k.gain, DType::f32), statistics(k.statistics, DType::f32), dy(k.dy, k.type);
  const HostArray dresidual(k.dresidual, DType::f32), dx(k.dx, DType::f32), dbranch(k.dbranch, k.type);
  const auto width = static_cast<double>(k.width);
  add_parameter_gradients(k);
  if (!k.dx) return;
#pragma omp parallel for
  for (int64_t r = 0; r < k.rows; ++r) {
    const int64_t start = r * k.width;
    double through_mean = 0, through_variance = 0;
    for (int64_t c = 0; c < k.width; ++c) {
      if (k.centred) through_mean += dy[start + c] * (gain[c] + k.gain_offset) / width;
      through_variance += dy[start + c] * (gain[c] + k.gain_offset) * normalised(k, r, c) / width;
    }
    for (int64_t c = 0; c < k.width; ++c) {
      const double inner =
          dy[start + c] * (gain[c] + k.gain_offset) - through_mean - normalised(k, r, c) * through_variance;
      const double gradient = statistics[2 * r + 1] * inner + (k.dresidual ? dresidual[start + c] : 0);
      dx.set(start + c, gradient);
      if (k.dbranch) dbranch.set(start + c, gradient);
    }
  }
  std::vector<BFloat16> narrow(k.dx.as<float>(), k.dx.as<float>() + (k.narrow.by_rows ? k.rows * k.width : 0));
  write_narrow(k.narrow, k.rows, k.width, narrow);
  if (k.dx_sums)
    run_reference(kernels::ChannelSum{.shape = {k.rows, k.width, 1, DType::f32}, .in = k.dx, .sums = k.dx_sums});
}

}  // namespace tessera::reference
