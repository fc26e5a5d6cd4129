#pragma once

#include "../../launch/team.hpp"
#include "tessera/kernels/grids/batch_norm.hpp"

namespace tessera::cuda {

// Its lines are the planes.
template <class T>
struct BatchPlaneSumsBody {
  kernels::BatchSums k;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t plane) const {
    const int64_t area = k.batch.shape.inner, entry = k.batch.entry_of(plane);
    if (entry < 0) return;
    const auto x = [&](int64_t i) { return element<T>(k.x, plane * area + i); };
    const auto dy = [&](int64_t i) { return element<T>(k.dy, plane * area + i); };
    kernels::ChannelSums sums{static_cast<double>(area), k.dy ? team.sum(area, dy) : team.sum(area, x), 0};
    if (k.dy) {
      const kernels::ChannelStatistics own = k.statistics.as<kernels::ChannelStatistics>()[entry];
      sums.second = own.rstd * team.sum(area, [&](int64_t i) { return dy(i) * (x(i) - own.mean); });
    } else {
      // Squares are taken about the plane's own mean, where fp32 loses nothing to a large mean.
      const auto mean = static_cast<float>(sums.mean());
      sums.second = team.sum(area, [&](int64_t i) { return (x(i) - mean) * (x(i) - mean); }) +
                    mean * (2 * sums.first - sums.count * mean);
    }
    if (team.member() == 0) k.workspace.memory.as<kernels::ChannelSums>()[plane] = sums;
  }
};

// A thread for each channel, or for each channel of each group.
template <class K>
struct ChannelBody {
  K k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    if constexpr (std::is_same_v<K, kernels::BatchSums>) k.add_up(index);
    if constexpr (std::is_same_v<K, kernels::BatchStatistics> || std::is_same_v<K, kernels::PoolSums>) k.compute(index);
    if constexpr (std::is_same_v<K, kernels::RunningStatistics>) k.update(index);
  }
};

template <class Launcher>
void run(const kernels::BatchSums& k, Launcher& launcher) {
  with_real_type(k.batch.shape.type, [&]<class T>(T) {
    map_lines(launcher, BatchPlaneSumsBody<T>{k}, k.batch.planes(), k.batch.shape.inner);
  });
  map_range<1>(launcher, ChannelBody<kernels::BatchSums>{k}, {0, k.batch.shape.length});
}

template <class Launcher>
void run(const kernels::PoolSums& k, Launcher& launcher) {
  map_range<1>(launcher, ChannelBody<kernels::PoolSums>{k}, {0, k.samples * k.channels});
}

template <class Launcher>
void run(const kernels::BatchStatistics& k, Launcher& launcher) {
  map_range<1>(launcher, ChannelBody<kernels::BatchStatistics>{k}, {0, k.entries});
}

template <class Launcher>
void run(const kernels::RunningStatistics& k, Launcher& launcher) {
  map_range<1>(launcher, ChannelBody<kernels::RunningStatistics>{k}, {0, k.channels});
}

template <class T>
struct BatchNormBody {
  kernels::BatchNorm k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const kernels::BatchNorm::Rule rule = k.rule_of(place_of(index, k.batch.shape.inner).row);
    const Floats<N> x = load<N>(k.x.as<T>() + index);
    const Floats<N> added = k.residual ? load<N>(k.residual.as<T>() + index) : Floats<N>{};
    store(k.y.as<T>() + index, generate<N>([&](int i) {
            const float value = rule(x[i]) + added[i];
            return k.rectified && value < 0 ? 0.0F : value;
          }));
  }
};

template <class Launcher>
void run(const kernels::BatchNorm& k, Launcher& launcher) {
  const kernels::LineShape& shape = k.batch.shape;
  map_rows<BatchNormBody>(launcher, k, shape.type, k.batch.planes(), shape.inner, aligned(k.x, k.residual, k.y));
}

template <class T>
struct BatchNormBackwardBody {
  kernels::BatchNormBackward k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const kernels::BatchNormBackward::Rule rule = k.rule_of(place_of(index, k.batch.shape.inner).row);
    const Floats<N> x = load<N>(k.x.as<T>() + index), dy = load<N>(k.dy.as<T>() + index);
    store(k.dx.as<T>() + index, generate<N>([&](int i) { return rule(x[i], dy[i]); }));
  }
};

template <class Launcher>
void run(const kernels::BatchNormBackward& k, Launcher& launcher) {
  const kernels::LineShape& shape = k.batch.shape;
  map_rows<BatchNormBackwardBody>(launcher, k, shape.type, k.batch.planes(), shape.inner, aligned(k.x, k.dy, k.dx));
}

}  // namespace tessera::cuda
