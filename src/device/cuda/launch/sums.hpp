#pragma once

#include <array>

#include "map.hpp"
#include "row.hpp"

// Sums in two launches, without atomics: blocks leave partial sums in the workspace, and these are then added in order.
namespace tessera::cuda {

inline constexpr int loads_in_flight = 4;

// Visits what `read` gives at first, first + stride and so on before `end`, reading several before it uses any.
template <class Read, class Visit>
TESSERA_DEVICE void stream_packs(int64_t first, int64_t stride, int64_t end, Read read, Visit visit) {
  int64_t index = first;
  for (; index + (loads_in_flight - 1) * stride < end; index += loads_in_flight * stride) {
    decltype(read(index)) packs[loads_in_flight];
    TESSERA_UNROLL
    for (int i = 0; i < loads_in_flight; ++i) packs[i] = read(index + i * stride);
    TESSERA_UNROLL
    for (int i = 0; i < loads_in_flight; ++i) visit(packs[i], index + i * stride);
  }
  for (; index < end; index += stride) visit(read(index), index);
}

// The launch template for column reductions. A block takes a warp's width of packs from one slice of the rows, and
// gives that slice's sums to `sink`. The rows are dealt out to all warps of all slices in turn.
// The source's `read` only loads, and its `terms` makes of that what is to be summed.
template <class Source, class Sink, int N>
struct ColumnKernel {
  static constexpr int most_threads = Sink::threads;
  static constexpr int tile = warp_size * N;
  Source source;
  Sink sink;
  int64_t rows, columns, slices;

  TESSERA_DEVICE void operator()() const {
    const int warps = block_size() / warp_size;
    const Place block = place_of(block_index(), ceil_divide(columns, tile));
    const int64_t column = block.column * tile + int64_t{thread_index() % warp_size} * N;
    const int64_t first_row = block.row * warps + thread_index() / warp_size;
    Floats<N> sum{};
    if (column < columns) {
      stream_packs(
          first_row * columns + column, slices * warps * columns, rows * columns,
          [&](int64_t index) { return source.template read<N>(index); },
          [&](const auto& loaded, int64_t index) { sum = sum + source.template terms<N>(loaded, index); });
    }
    auto* of_thread = reinterpret_cast<Floats<N>*>(shared_memory());
    of_thread[thread_index()] = sum;
    barrier();
    if (thread_index() >= warp_size || column >= columns) return;
    for (int warp = 1; warp < warps; ++warp) sum = sum + of_thread[warp * warp_size + thread_index()];
    for (int i = 0; i < N; ++i) sink.take(block.row * columns + column + i, sum[i]);
  }

  Grid grid(int threads) const {
    return {slices * ceil_divide(columns, tile), threads, threads * static_cast<int>(sizeof(Floats<N>))};
  }
};

template <class T>
struct StoredTerms {
  const T* in;

  template <int N>
  TESSERA_DEVICE Pack<T, N> read(int64_t index) const {
    return fetch<N>(in + index);
  }
  template <int N>
  TESSERA_DEVICE Floats<N> terms(const Pack<T, N>& pack, int64_t /*index*/) const {
    return widen(pack);
  }
};

struct PartialRows {
  static constexpr int threads = 256;
  float* out;

  TESSERA_DEVICE void take(int64_t index, float sum) const { out[index] = sum; }
};

// Up to three arrays, whose partial sums lie side by side in each row.
struct Totals {
  static constexpr int threads = 1024;
  int64_t width;
  float *first, *second = nullptr, *third = nullptr;

  TESSERA_DEVICE void take(int64_t column, float sum) const {
    const Place place = place_of(column, width);
    (place.row == 0 ? first : place.row == 1 ? second : third)[place.column] += sum;
  }
};

// Of those arrays that are present.
inline Totals totals_of(int64_t width, std::initializer_list<Ref> candidates) {
  std::array<Ref, 3> arrays;
  std::copy_if(candidates.begin(), candidates.end(), arrays.begin(), [](const Ref& array) { return bool(array); });
  return {width, arrays[0].as<float>(), arrays[1].as<float>(), arrays[2].as<float>()};
}

template <class Launcher>
void add_partial_rows(Launcher& launcher, const float* partials, int64_t rows, int64_t columns, const Totals& totals) {
  const ColumnKernel<StoredTerms<float>, Totals, 1> fold{{partials}, totals, rows, columns, 1};
  launcher.launch(fold, fold.grid(threads_for_row(rows * warp_size, loads_in_flight, Totals::threads)));
}

// sums[c] += the sum over r of the source's terms at [r,c]
template <class T, class Source, class Launcher>
void sum_columns(Launcher& launcher, const Source& source, bool source_aligned, int64_t rows, int64_t columns,
                 const Ref& sums, const Workspace& workspace) {
  auto* partials = workspace.memory.as<float>();
  with_pack_size<pack_size<T>>(columns % pack_size<T> == 0 && source_aligned, [&](auto n) {
    ColumnKernel<Source, PartialRows, n()> kernel{source, {partials}, rows, columns, 1};
    const Grid one_slice = kernel.grid(PartialRows::threads);
    kernel.slices = std::clamp<int64_t>(launcher.resident_blocks(kernel, one_slice) / one_slice.blocks, 1,
                                        workspace.bytes / (columns * size_of(DType::f32)));
    launcher.launch(kernel, kernel.grid(PartialRows::threads));
    add_partial_rows(launcher, partials, kernel.slices, columns, {columns, sums.as<float>()});
  });
}

}  // namespace tessera::cuda
