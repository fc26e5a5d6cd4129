#include <algorithm>
#include <limits>

#include "../../parallel.hpp"
#include "../run.hpp"

namespace tessera::cpu {
namespace {

using kernels::ChannelSums;

// Squares are taken about each block's own mean, where fp32 loses nothing to a large mean.
template <class T>
ChannelSums sums_of_values(const T* x, int64_t count) {
  constexpr int64_t block = 2048;
  ChannelSums sums{static_cast<double>(count), 0, 0};
  for (int64_t first = 0; first < count; first += block, x += block) {
    const int64_t size = std::min(block, count - first);
    const double total = sum_lanes(size, [=](int64_t i) { return float(x[i]); });
    const auto mean = static_cast<float>(total / static_cast<double>(size));
    const double squares = sum_lanes(size, [=](int64_t i) { return (float(x[i]) - mean) * (float(x[i]) - mean); });
    sums.first += total;
    sums.second += squares + mean * (2 * total - static_cast<double>(size) * mean);
  }
  return sums;
}

template <class T>
ChannelSums sums_of_gradients(const T* x, const T* dy, int64_t count, const kernels::ChannelStatistics& own) {
  return {static_cast<double>(count), long_sum(count, [=](int64_t i) { return float(dy[i]); }),
          own.rstd * long_sum(count, [=, mean = own.mean](int64_t i) { return float(dy[i]) * (float(x[i]) - mean); })};
}

// Calls body(zero of the type, plane, its elements).
template <class Body>
void for_planes(const kernels::GroupedBatch& batch, const Body& body) {
  const int64_t area = batch.shape.inner;
  with_real_type(batch.shape.type, [&](auto zero) {
    for_rows(batch.planes(), area, [&](int64_t plane) { body(zero, plane, Range{plane * area, (plane + 1) * area}); });
  });
}

}  // namespace

void run(const kernels::BatchSums& k) {
  for_planes(k.batch, [&]<class T>(T, int64_t plane, Range own) {
    const int64_t entry = k.batch.entry_of(plane);
    if (entry < 0) return;
    const T* x = k.x.as<T>() + own.begin;
    k.workspace.memory.as<ChannelSums>()[plane] =
        k.dy ? sums_of_gradients(x, k.dy.as<T>() + own.begin, own.size(),
                                 k.statistics.as<kernels::ChannelStatistics>()[entry])
             : sums_of_values(x, own.size());
  });
  for_rows(k.batch.shape.length, 8 * k.batch.shape.outer, [&](int64_t channel) { k.add_up(channel); });
}

void run(const kernels::PoolSums& k) {
  for (int64_t entry = 0; entry < k.samples * k.channels; ++entry) k.compute(entry);
}

void run(const kernels::BatchStatistics& k) {
  for (int64_t entry = 0; entry < k.entries; ++entry) k.compute(entry);
}

void run(const kernels::RunningStatistics& k) {
  for (int64_t channel = 0; channel < k.channels; ++channel) k.update(channel);
}

void run(const kernels::BatchNorm& k) {
  const float least = k.rectified ? 0 : -std::numeric_limits<float>::infinity();
  for_planes(k.batch, [&]<class T>(T, int64_t plane, Range own) {
    const auto finish = [=, rule = k.rule_of(plane), x = k.x.as<T>(), y = k.y.as<T>()](int64_t i, float added) {
      const float value = rule(float(x[i])) + added;
      y[i] = T(value < least ? least : value);
    };
    if (!k.residual) return for_lanes(own, [=](int64_t i) { finish(i, 0); });
    for_lanes(own, [=, residual = k.residual.as<T>()](int64_t i) { finish(i, float(residual[i])); });
  });
}

void run(const kernels::BatchNormBackward& k) {
  for_planes(k.batch, [&]<class T>(T, int64_t plane, Range own) {
    for_lanes(own, [rule = k.rule_of(plane), x = k.x.as<T>(), dy = k.dy.as<T>(), dx = k.dx.as<T>()](int64_t i) {
      dx[i] = T(rule(float(x[i]), float(dy[i])));
    });
  });
}

}  // namespace tessera::cpu
