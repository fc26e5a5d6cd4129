#include <algorithm>
#include <cmath>

#include "../run.hpp"

namespace tessera::reference {
namespace {

using kernels::ChannelStatistics;
using kernels::ChannelSums;

// Calls visit(element, channel, its entry among the sums or -1).
template <class Visit>
void for_grouped_elements(const kernels::GroupedBatch& batch, const Visit& visit) {
  const kernels::LineShape& shape = batch.shape;
  for (int64_t i = 0; i < shape.elements(); ++i) {
    const int64_t channel = i / shape.inner % shape.length, sample = i / shape.inner / shape.length;
    const int64_t group = batch.members ? batch.members.as<int32_t>()[sample] : 0;
    visit(i, channel, group == unscored ? -1 : group % batch.groups * shape.length + channel);
  }
}

double normalised_by(const Ref& statistics, int64_t entry, double x) {
  const ChannelStatistics& own = statistics.as<ChannelStatistics>()[entry];
  return (x - own.mean) * own.rstd;
}

// The sum of the squared distances from the mean.
double scatter_of(const ChannelSums& sums) { return std::max(sums.second - sums.first * sums.first / sums.count, 0.0); }

}  // namespace

void run(const kernels::BatchSums& k) {
  const int64_t channels = k.batch.shape.length;
  const HostArray x(k.x, k.batch.shape.type), dy(k.dy, k.batch.shape.type);
  auto* sums = k.sums.as<ChannelSums>();
  std::fill_n(sums, k.batch.groups * channels, ChannelSums{});
  for_grouped_elements(k.batch, [&](int64_t i, int64_t, int64_t entry) {
    if (entry < 0) return;
    sums[entry].count += 1;
    sums[entry].first += k.dy ? dy[i] : x[i];
    sums[entry].second += k.dy ? dy[i] * normalised_by(k.statistics, entry, x[i]) : x[i] * x[i];
  });
  for (int64_t entry = 0; entry < k.batch.groups * channels; ++entry) {
    if (k.dgain) k.dgain.as<float>()[entry % channels] += static_cast<float>(sums[entry].second);
    if (k.dbias) k.dbias.as<float>()[entry % channels] += static_cast<float>(sums[entry].first);
  }
}

void run(const kernels::PoolSums& k) {
  const HostArray sums(k.sums, DType::f64), pooled(k.pooled, DType::f64);
  for (int64_t i = 0; i < 3 * k.samples * k.channels; ++i) {
    const int64_t sample = i / 3 / k.channels, own = i / 3 % k.channels;
    double total = 0;
    for (int64_t c = 0; c < k.channels; ++c) {
      const double weight = k.gain && i % 3 > 0 ? k.gain.as<float>()[c] : 1;
      if (c / k.pool == own / k.pool) total += weight * sums[3 * (sample * k.channels + c) + i % 3];
    }
    pooled.set(i, total);
  }
}

void run(const kernels::BatchStatistics& k) {
  const HostArray statistics(k.statistics, DType::f32);
  for (int64_t entry = 0; entry < k.entries; ++entry) {
    double mean = 0, variance = 0, share = 0;
    if (!k.sums) {
      mean = k.mean.as<float>()[entry];
      variance = k.variance.as<float>()[entry];
    } else if (const ChannelSums& sums = k.sums.as<ChannelSums>()[entry]; sums.count > 0) {
      share = 1 / sums.count;
      mean = sums.first * share;
      variance = scatter_of(sums) * share;
    }
    statistics.set(3 * entry, mean);
    statistics.set(3 * entry + 1, 1 / std::sqrt(variance + k.epsilon));
    statistics.set(3 * entry + 2, share);
  }
}

void run(const kernels::RunningStatistics& k) {
  const HostArray mean(k.mean, DType::f32), variance(k.variance, DType::f32);
  for (int64_t entry = 0; entry < k.groups * k.channels; ++entry) {
    const ChannelSums& sums = k.sums.as<ChannelSums>()[entry];
    if (sums.count == 0) continue;
    const int64_t c = entry % k.channels;
    const double kept = 1.0 - k.momentum;
    mean.set(c, kept * mean[c] + k.momentum * sums.first / sums.count);
    variance.set(c, kept * variance[c] + k.momentum * scatter_of(sums) / std::max(sums.count - 1, 1.0));
    if (c == 0) *k.updates.as<float>() += 1;
  }
}

void run(const kernels::BatchNorm& k) {
  const DType type = k.batch.shape.type;
  const HostArray x(k.x, type), residual(k.residual, type), y(k.y, type);
  for_grouped_elements(k.batch, [&](int64_t i, int64_t channel, int64_t entry) {
    double value = k.residual ? residual[i] : 0;
    if (entry >= 0)
      value += normalised_by(k.statistics, entry, x[i]) * k.gain.as<float>()[channel] + k.bias.as<float>()[channel];
    y.set(i, k.rectified && value < 0 ? 0 : value);
  });
}

void run(const kernels::BatchNormBackward& k) {
  const DType type = k.batch.shape.type;
  const HostArray x(k.x, type), dy(k.dy, type), dx(k.dx, type);
  for_grouped_elements(k.batch, [&](int64_t i, int64_t channel, int64_t entry) {
    if (entry < 0) return dx.set(i, 0);
    const ChannelStatistics& own = k.statistics.as<ChannelStatistics>()[entry];
    const ChannelSums& sums = k.sums.as<ChannelSums>()[entry];
    const double through_statistics = own.share * (sums.first + normalised_by(k.statistics, entry, x[i]) * sums.second);
    const double gain = k.gain.as<float>()[channel];
    dx.set(i, (dy[i] * gain - through_statistics * (k.pooled ? 1 : gain)) * own.rstd);
  });
}

}  // namespace tessera::reference
