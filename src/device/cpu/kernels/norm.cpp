#include <cmath>

#include "../column_sums.hpp"
#include "../fp8_strips.hpp"
#include "run.hpp"

namespace tessera::cpu {
namespace {

template <class T>
void normalise_row(const kernels::Norm& k, int64_t row) {
  const int64_t start = row * k.width;
  const float* x = k.x.as<float>() + start;
  if (k.branch) {
    const T* branch = k.branch.as<T>() + start;
    float* sum = k.sum.as<float>() + start;
    for_lanes(k.width, [=](int64_t c) { sum[c] = x[c] + float(branch[c]); });
    x = sum;
  }
  const auto width = static_cast<float>(k.width);
  const float mean = k.centred ? sum_lanes(k.width, [=](int64_t c) { return x[c]; }) / width : 0.0F;
  const float variance = sum_lanes(k.width, [=](int64_t c) { return (x[c] - mean) * (x[c] - mean); }) / width;
  const float rstd = 1 / std::sqrt(variance + k.epsilon);
  k.statistics.as<float>()[2 * row] = mean;
  k.statistics.as<float>()[2 * row + 1] = rstd;

  const auto scaled = [=, gain = k.gain.as<float>(), offset = k.gain_offset](int64_t c) {
    return (x[c] - mean) * rstd * (gain[c] + offset);
  };
  const auto write = [&](auto result) {
    if (k.y) for_lanes(k.width, [=, y = k.y.as<T>() + start](int64_t c) { y[c] = T(result(c)); });
    write_narrow_row(k.narrow, k.rows, k.width, row, result);
  };
  if (const float* bias = k.bias.as<float>()) return write([=](int64_t c) { return scaled(c) + bias[c]; });
  write(scaled);
}

template <class T>
void differentiate_row(const kernels::NormBackward& k, int64_t row, float* dgain, float* dbias, float* dx_sums) {
  const int64_t start = row * k.width;
  const float mean = k.statistics.as<float>()[2 * row];
  const float rstd = k.statistics.as<float>()[2 * row + 1];
  const T* dy = k.dy.as<T>() + start;
  const auto unit = [=, x = k.x.as<float>() + start](int64_t c) { return (x[c] - mean) * rstd; };
  const auto dunit = [=, gain = k.gain.as<float>(), offset = k.gain_offset](int64_t c) {
    return float(dy[c]) * (gain[c] + offset);
  };

  if (k.dgain) for_lanes(k.width, [=](int64_t c) { dgain[c] += float(dy[c]) * unit(c); });
  if (k.dbias) add_to(k.width, dy, dbias);
  if (!k.dx) return;

  // dx has no component along the normalised input nor, if centred, along the all-ones vector.
  const auto width = static_cast<float>(k.width);
  const float along = sum_lanes(k.width, [=](int64_t c) { return dunit(c) * unit(c); }) / width;
  const float shift = k.centred ? sum_lanes(k.width, dunit) / width : 0.0F;
  const auto gradient = [=](int64_t c) { return (dunit(c) - shift - unit(c) * along) * rstd; };
  float* dx = k.dx.as<float>() + start;
  if (k.dresidual) {
    const float* dresidual = k.dresidual.as<float>() + start;
    for_lanes(k.width, [=](int64_t c) { dx[c] = gradient(c) + dresidual[c]; });
  } else {
    for_lanes(k.width, [=](int64_t c) { dx[c] = gradient(c); });
  }
  if (k.dbranch) convert(k.width, dx, k.dbranch.as<T>() + start);
  write_narrow_row(k.narrow, k.rows, k.width, row, [=](int64_t c) { return dx[c]; });
  if (k.dx_sums) add_to(k.width, dx, dx_sums);
}

}  // namespace

void run(const kernels::Norm& k) {
  with_real_type(k.type,
                 [&]<class T>(T) { for_rows(k.rows, k.width, [&](int64_t row) { normalise_row<T>(k, row); }); });
}

void run(const kernels::NormBackward& k) {
  const int64_t second = k.dgain ? k.width : 0, last = std::max<int64_t>(k.column_sums() - 1, 0) * k.width;
  const ColumnSums sums(k.workspace, k.rows, k.column_sums() * k.width, k.width);
  with_real_type(k.type, [&]<class T>(T) {
    sums.collect(
        [&](int64_t row, float* partial) { differentiate_row<T>(k, row, partial, partial + second, partial + last); });
  });
  if (k.dgain) sums.add_into({0, k.width}, k.dgain.as<float>());
  if (k.dbias) sums.add_into({second, second + k.width}, k.dbias.as<float>());
  if (k.dx_sums) sums.add_into({last, last + k.width}, k.dx_sums.as<float>());
}

}  // namespace tessera::cpu
