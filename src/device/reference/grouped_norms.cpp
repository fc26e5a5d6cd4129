#include <cmath>
#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

void add_into(const Ref& totals, const std::vector<double>& sums) {
  const HostArray array(totals, DType::f32);
  for (int64_t i = 0; totals && i < std::ssize(sums); ++i) array.set(i, array[i] + sums[i]);
}

// One head of one token of a packed qkv.
struct Head {
  Head(const kernels::AttentionShape& shape, int64_t index) : start(index * shape.head_width) {
    const int64_t all = shape.heads + 2 * shape.kv_heads, normalised = shape.heads + shape.kv_heads;
    is_query = index % all < shape.heads;
    is_value = index % all >= normalised;
    statistic = index / all * normalised + index % all;
  }

  int64_t start, statistic;
  bool is_query, is_value;
};

int64_t head_count(const kernels::AttentionShape& shape) {
  return shape.tokens() * shape.qkv_width() / shape.head_width;
}

}  // namespace

void run(const kernels::GroupNorm& k) {
  const HostArray x(k.x, k.shape.type), y(k.y, k.shape.type), gain(k.gain, DType::f32), bias(k.bias, DType::f32);
  const HostArray statistics(k.statistics, DType::f32);
  const int64_t size = k.shape.length / k.groups * k.shape.inner;
#pragma omp parallel for
  for (int64_t group = 0; group < k.shape.outer * k.groups; ++group) {
    const int64_t begin = group * size, end = begin + size;
    double mean = 0, variance = 0;
    for (int64_t i = begin; i < end; ++i) mean += x[i] / static_cast<double>(size);
    for (int64_t i = begin; i < end; ++i) variance += (x[i] - mean) * (x[i] - mean) / static_cast<double>(size);
    const double rstd = 1 / std::sqrt(variance + k.epsilon);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t c = i / k.shape.inner % k.shape.length;
      y.set(i, (x[i] - mean) * rstd * gain[c] + bias[c]);
    }
    statistics.set(2 * group, mean);
    statistics.set(2 * group + 1, rstd);
  }
}

void run(const kernels::GroupNormBackward& k) {
  const HostArray x(k.x, k.shape.type), dy(k.dy, k.shape.type), dx(k.dx, k.shape.type);
  const HostArray gain(k.gain, DType::f32), statistics(k.statistics, DType::f32);
  const int64_t size = k.shape.length / k.groups * k.shape.inner;
  const auto channel = [&](int64_t i) { return i / k.shape.inner % k.shape.length; };
  std::vector<double> dgain(k.shape.length), dbias(k.shape.length);
  for (int64_t group = 0; group < k.shape.outer * k.groups; ++group) {
    const double rstd = statistics[2 * group + 1];
    const auto unit = [&](int64_t i) { return (x[i] - statistics[2 * group]) * rstd; };
    double through_mean = 0, through_variance = 0;
    for (int64_t i = group * size; i < (group + 1) * size; ++i) {
      dgain[channel(i)] += dy[i] * unit(i);
      dbias[channel(i)] += dy[i];
      through_mean += dy[i] * gain[channel(i)] / static_cast<double>(size);
      through_variance += dy[i] * gain[channel(i)] * unit(i) / static_cast<double>(size);
    }
    for (int64_t i = group * size; k.dx && i < (group + 1) * size; ++i) {
      dx.set(i, rstd * (dy[i] * gain[channel(i)] - through_mean - unit(i) * through_variance));
    }
  }
  add_into(k.dgain, dgain);
  add_into(k.dbias, dbias);
}

void run(const kernels::HeadNorm& k) {
  const HostArray x(k.x, k.shape.type), y(k.y, k.shape.type), statistics(k.statistics, DType::f32);
  const int64_t width = k.shape.head_width;
#pragma omp parallel for
  for (int64_t index = 0; index < head_count(k.shape); ++index) {
    const Head head(k.shape, index);
    const HostArray gain(head.is_query ? k.query_gain : k.key_gain, DType::f32);
    double squares = 0;
    for (int64_t d = 0; d < width; ++d) squares += x[head.start + d] * x[head.start + d];
    const double rstd = 1 / std::sqrt(squares / static_cast<double>(width) + k.epsilon);
    for (int64_t d = 0; d < width; ++d)
      y.set(head.start + d, x[head.start + d] * (head.is_value ? 1 : rstd * (gain[d] + k.gain_offset)));
    if (!head.is_value) statistics.set(head.statistic, rstd);
  }
  if (k.rotation.table) run_reference(k.rope());
}

void run(const kernels::HeadNormBackward& k) {
  if (k.rotation.table) {
    run_reference(k.rope());
    return run_reference(k.after_rope());
  }
  const HostArray x(k.x, k.shape.type), dy(k.dy, k.shape.type), dx(k.dx, k.shape.type);
  const int64_t width = k.shape.head_width;
  std::vector<double> dquery_gain(width), dkey_gain(width);
  for (int64_t index = 0; index < head_count(k.shape); ++index) {
    const Head head(k.shape, index);
    if (head.is_value) {
      for (int64_t i = head.start; k.dx && i < head.start + width; ++i) dx.set(i, dy[i]);
      continue;
    }
    const HostArray gain(head.is_query ? k.query_gain : k.key_gain, DType::f32);
    const double rstd = HostArray(k.statistics, DType::f32)[head.statistic];
    double through_variance = 0;
    for (int64_t d = 0; d < width; ++d) {
      const double term = dy[head.start + d] * x[head.start + d] * rstd;
      (head.is_query ? dquery_gain : dkey_gain)[d] += term;
      through_variance += term * (gain[d] + k.gain_offset) / static_cast<double>(width);
    }
    for (int64_t d = 0; k.dx && d < width; ++d) {
      dx.set(head.start + d,
             rstd * (dy[head.start + d] * (gain[d] + k.gain_offset) - x[head.start + d] * rstd * through_variance));
    }
  }
  add_into(k.dquery_gain, dquery_gain);
  add_into(k.dkey_gain, dkey_gain);
}

}  // namespace tessera::reference
