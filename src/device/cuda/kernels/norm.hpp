#pragma once

#include "../launch/fp8_pack.hpp"
#include "../launch/row.hpp"
#include "../launch/sums.hpp"
#include "tessera/kernels/norm.hpp"

namespace tessera::cuda {

template <int N, class K>
TESSERA_DEVICE Floats<N> gain_at(const K& k, int64_t column) {
  const Floats<N> stored = load<N>(k.gain.template as<float>() + column);
  return generate<N>([&](int i) { return stored[i] + k.gain_offset; });
}

template <class K>
TESSERA_DEVICE StripWriter narrow_writer(const K& k) {
  return {k.narrow.matrix(k.rows, k.width), k.narrow.by_rows.address, k.narrow.range.template as<Fp8Range>()};
}

// Calls `body` with the kernel for these operands. One that writes 8-bit values is apart, since it needs more
// registers.
template <template <class, int, bool> class RowKernel, class K, class Body>
void with_norm_kernel(const K& k, bool packs, Body body) {
  if (k.narrow.by_rows) return body(RowKernel<BFloat16, pack_size<float>, true>{k});
  with_real_type(k.type, [&]<class T>(T) {
    with_pack_size<pack_size<float>>(packs, [&](auto n) { body(RowKernel<T, n(), false>{k}); });
  });
}

// A block for each row.
template <class T, int N, bool narrow>
struct NormKernel {
  static constexpr int most_threads = 1024;
  kernels::Norm k;

  TESSERA_DEVICE void operator()() const {
    const RowShare<N> share{k.width};
    const int64_t start = block_index() * k.width;
    Floats<N> values[RowShare<N>::slots];
    share.held([&](int slot, int64_t column) { values[slot] = input(start + column); });
    if (k.branch) {
      share.axis(
          values, [&](int64_t column) { return input(start + column); },
          [&](const Floats<N>& sum, int64_t column) { store(k.sum.as<float>() + start + column, sum); });
    }
    const float* row = (k.branch ? k.sum.as<float>() : k.x.as<float>()) + start;
    const auto read = [&](int64_t column) { return load<N>(row + column); };
    const auto average = [&](auto term) {
      float total = 0;
      share.axis(values, read, [&](const Floats<N>& x, int64_t) {
        for (int i = 0; i < N; ++i) total += term(x[i]);
      });
      return sum_block(total) / static_cast<float>(k.width);
    };
    const float mean = k.centred ? average([](float x) { return x; }) : 0.0F;
    const float rstd = 1 / sqrtf(average([&](float x) { return (x - mean) * (x - mean); }) + k.epsilon);

    StripWriter writer = narrow_writer(k);
    share.axis(values, read, [&](const Floats<N>& x, int64_t column) {
      const Floats<N> gain = gain_at<N>(k, column);
      const Floats<N> bias = k.bias ? load<N>(k.bias.as<float>() + column) : Floats<N>{};
      const auto y = narrowed<T>(generate<N>([&](int i) { return (x[i] - mean) * rstd * gain[i] + bias[i]; }));
      if (!narrow || k.y) write_aligned(k.y.as<T>() + start + column, y);
      if constexpr (narrow) writer.write(block_index(), column, widen(y));
    });
    if constexpr (narrow) writer.finish();
    if (thread_index() == 0) {
      k.statistics.as<float>()[2 * block_index()] = mean;
      k.statistics.as<float>()[2 * block_index() + 1] = rstd;
    }
  }

  TESSERA_DEVICE Floats<N> input(int64_t index) const {
    const Floats<N> x = load<N>(k.x.as<float>() + index);
    return k.branch ? x + load<N>(k.branch.as<T>() + index) : x;
  }
};

template <template <class, int, bool> class RowKernel, class T, int N, bool narrow>
Grid norm_grid(const RowKernel<T, N, narrow>& kernel) {
  return {kernel.k.rows, threads_for_row(kernel.k.width / N, RowShare<N>::slots, kernel.most_threads), reduction_bytes};
}

template <class Launcher>
void run(const kernels::Norm& k, Launcher& launcher) {
  const bool packs = k.width % pack_size<float> == 0 && aligned(k.x, k.branch, k.sum, k.gain, k.bias, k.y);
  with_norm_kernel<NormKernel>(k, packs, [&](const auto& kernel) { launcher.launch(kernel, norm_grid(kernel)); });
}

// Blocks take rows in turn. Each leaves a row in the workspace, with its partial sums for dgain, dbias and dx_sums.
template <class T, int N, bool narrow>
struct NormBackwardKernel {
  static constexpr int most_threads = 512;
  static constexpr int slots = RowShare<N>::slots;
  kernels::NormBackward k;

  struct Inputs {
    Pack<float, N> x, dresidual;
    Pack<T, N> dy;
  };
  struct Sums {
    Floats<N> dgain, dbias, dx;
  };

  TESSERA_DEVICE void operator()() const {
    const RowShare<N> share{k.width};
    Sums sums[slots] = {};
    share.others([&](int64_t column) { store_sums(column, {}); });
    StripWriter writer = narrow_writer(k);
    for (int64_t row = block_index(); row < k.rows; row += block_count()) do_row(row, share, sums, writer);
    if constexpr (narrow) writer.finish();
    share.held([&](int slot, int64_t column) { store_sums(column, sums[slot]); });
  }

  TESSERA_DEVICE void do_row(int64_t row, const RowShare<N>& share, Sums (&sums)[slots], StripWriter& writer) const {
    const int64_t start = row * k.width;
    const auto read = [&](int64_t column) { return inputs_at(start + column); };
    Inputs inputs[slots];
    share.held([&](int slot, int64_t column) { inputs[slot] = read(column); });
    // Too few blocks fit a multiprocessor to keep the memory busy while they wait at the barriers.
    if (row + block_count() < k.rows)
      share.held([&](int, int64_t column) { ask_for(start + block_count() * k.width + column); });
    const float mean = k.statistics.as<float>()[2 * row];
    const float rstd = k.statistics.as<float>()[2 * row + 1];

    // The sums of dy * gain, and of that times the normalised input.
    Floats<2> totals{};
    share.axis(inputs, read, [&](const Inputs& in, int64_t column) {
      const Floats<N> gain = gain_at<N>(k, column);
      const Floats<N> dy = widen(in.dy);
      for (int i = 0; i < N; ++i) {
        totals[0] += dy[i] * gain[i];
        totals[1] += dy[i] * gain[i] * ((in.x.word[i] - mean) * rstd);
      }
    });
    totals = sum_block(totals);
    const float shift = k.centred ? totals[0] / static_cast<float>(k.width) : 0.0F;
    const float slope = totals[1] / static_cast<float>(k.width);

    const auto finish = [&](const Inputs& in, int64_t column, Sums sum) {
      const Floats<N> gain = gain_at<N>(k, column);
      const Floats<N> dy = widen(in.dy);
      const Floats<N> dx = generate<N>([&](int i) {
        const float normalised = (in.x.word[i] - mean) * rstd;
        sum.dgain[i] += dy[i] * normalised;
        sum.dbias[i] += dy[i];
        return (dy[i] * gain[i] - shift - normalised * slope) * rstd + in.dresidual.word[i];
      });
      if (k.dx) store(k.dx.as<float>() + start + column, dx);
      if (k.dbranch) store(k.dbranch.as<T>() + start + column, dx);
      if constexpr (narrow) writer.write(row, column, widen(narrowed<T>(dx)));
      sum.dx = sum.dx + dx;
      return sum;
    };
    share.held([&](int slot, int64_t column) { sums[slot] = finish(inputs[slot], column, sums[slot]); });
    share.others([&](int64_t column) { store_sums(column, finish(read(column), column, load_sums(column))); });
  }

  TESSERA_DEVICE Inputs inputs_at(int64_t index) const {
    return {fetch<N>(k.x.as<float>() + index),
            k.dresidual ? fetch<N>(k.dresidual.as<float>() + index) : Pack<float, N>{}, fetch<N>(k.dy.as<T>() + index)};
  }
  TESSERA_DEVICE void ask_for(int64_t index) const {
    prefetch(k.x.as<float>() + index);
    prefetch(k.dy.as<T>() + index);
    if (k.dresidual) prefetch(k.dresidual.as<float>() + index);
  }
  TESSERA_DEVICE float* partials(int64_t which, int64_t column) const {
    return k.workspace.memory.as<float>() + (block_index() * k.column_sums() + which) * k.width + column;
  }
  TESSERA_DEVICE Sums load_sums(int64_t column) const {
    return {k.dgain ? load<N>(partials(0, column)) : Floats<N>{},
            k.dbias ? load<N>(partials(k.dgain ? 1 : 0, column)) : Floats<N>{},
            k.dx_sums ? load<N>(partials(k.column_sums() - 1, column)) : Floats<N>{}};
  }
  TESSERA_DEVICE void store_sums(int64_t column, const Sums& sum) const {
    if (k.dgain) store(partials(0, column), sum.dgain);
    if (k.dbias) store(partials(k.dgain ? 1 : 0, column), sum.dbias);
    if (k.dx_sums) store(partials(k.column_sums() - 1, column), sum.dx);
  }
};

template <class Launcher>
void run(const kernels::NormBackward& k, Launcher& launcher) {
  const bool packs = k.width % pack_size<float> == 0 && aligned(k.x, k.gain, k.dy, k.dresidual, k.dx, k.dbranch);
  const int64_t columns = k.column_sums() * k.width;
  int64_t blocks = columns == 0 ? k.rows : std::min(k.rows, k.workspace.bytes / (columns * size_of(DType::f32)));
  with_norm_kernel<NormBackwardKernel>(k, packs, [&](const auto& kernel) {
    Grid grid = norm_grid(kernel);
    grid.blocks = blocks = std::min(blocks, launcher.resident_blocks(kernel, grid));
    launcher.launch(kernel, grid);
  });
  if (columns == 0) return;
  add_partial_rows(launcher, k.workspace.memory.as<float>(), blocks, columns,
                   totals_of(k.width, {k.dgain, k.dbias, k.dx_sums}));
}

}  // namespace tessera::cuda
