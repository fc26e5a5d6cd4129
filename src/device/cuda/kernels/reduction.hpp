#pragma once

#include "../launch/sums.hpp"
#include "../launch/team.hpp"
#include "tessera/kernels/reduction.hpp"

namespace tessera::cuda {

// Its lines are the channels of each sample.
template <class T>
struct PlaneSumBody {
  kernels::ChannelSum k;

  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t plane) const {
    const float sum = team.sum(k.shape.inner, [&](int64_t i) { return element<T>(k.in, plane * k.shape.inner + i); });
    team.write(k.workspace.memory.as<float>() + plane, sum);
  }
};

template <class Launcher>
void sum_planes(const kernels::ChannelSum& k, Launcher& launcher) {
  const kernels::LineShape& shape = k.shape;
  with_real_type(shape.type,
                 [&]<class T>(T) { map_lines(launcher, PlaneSumBody<T>{k}, shape.outer * shape.length, shape.inner); });
  add_partial_rows(launcher, k.workspace.memory.as<float>(), shape.outer, shape.length,
                   {shape.length, k.sums.as<float>()});
}

template <class Launcher>
void run(const kernels::ChannelSum& k, Launcher& launcher) {
  const kernels::LineShape& s = k.shape;
  if (s.inner > 1) return sum_planes(k, launcher);
  with_real_type(s.type, [&]<class T>(T) {
    sum_columns<T>(launcher, StoredTerms<T>{k.in.as<T>()}, aligned(k.in), s.outer, s.length, k.sums, k.workspace);
  });
}

// Each block gives one element of `out`.
template <class T, int N>
struct TotalKernel {
  static constexpr int most_threads = 256;
  const T* in;
  double* out;
  int64_t count;
  bool squares, accumulate;

  TESSERA_DEVICE void operator()() const {
    double sum = 0;
    const auto include = [&](double value) { sum += squares ? value * value : value; };
    const int64_t thread = block_index() * block_size() + thread_index();
    const int64_t packed = count / N * N;
    stream_packs(
        thread * N, block_count() * block_size() * N, packed, [&](int64_t index) { return fetch<N>(in + index); },
        [&](const Pack<T, N>& pack, int64_t) {
          for (int i = 0; i < N; ++i) include(pack.word[i]);
        });
    if (packed + thread < count) include(in[packed + thread]);
    sum = sum_block(sum);
    if (thread_index() == 0) out[block_index()] = accumulate ? out[block_index()] + sum : sum;
  }
};

template <class Launcher>
void run(const kernels::Sum& k, Launcher& launcher) {
  using Fold = TotalKernel<double, 1>;
  auto* partials = k.workspace.memory.as<double>();
  Grid grid{1, Fold::most_threads, reduction_bytes};
  with_pack_size<pack_size<float>>(aligned(k.in), [&](auto n) {
    const TotalKernel<float, n()> kernel{k.in.as<float>(), partials, k.count, k.squares, false};
    grid.blocks = std::min(launcher.resident_blocks(kernel, grid), k.workspace.bytes / size_of(DType::f64));
    launcher.launch(kernel, grid);
  });
  launcher.launch(Fold{partials, k.total.as<double>(), grid.blocks, false, true}, {1, grid.threads, reduction_bytes});
}

}  // namespace tessera::cuda
