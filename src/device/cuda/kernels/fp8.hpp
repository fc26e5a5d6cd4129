#pragma once

#include "../launch/fp8_pack.hpp"
#include "../launch/sums.hpp"
#include "matmul.hpp"

namespace tessera::cuda {

// A tile of 128 by 128 rounded values in shared memory, on its way to the transposed copy.
struct SharedTile {
  static constexpr int side = fp8_block, threads = 256, column_rows = 16;
  uint32_t words[side][side / 4];
  float scales[side];

  // The lanes that read one column then find it in different banks.
  TESSERA_DEVICE uint32_t* word(int row, int column) { return &words[row][column / 4 ^ row / column_rows * 4]; }

  TESSERA_DEVICE void put(int row, int column, const Fp8Pack<8>& pack, float scale) {
    *reinterpret_cast<Fp8Pack<8>*>(word(row, column)) = pack;
    if (column == 0) scales[row] = scale;
  }

  // A thread takes 16 rows of four columns. `top` and `left` are the tile's place in the matrix.
  TESSERA_DEVICE void transpose(const Fp8Matrix& matrix, void* by_columns, int64_t top, int64_t left) {
    constexpr int lanes = side / column_rows;
    const int first_row = thread_index() % lanes * column_rows, first_column = thread_index() / lanes * 4;
    Fp8Pack<column_rows> columns[4];
    TESSERA_UNROLL
    for (int i = 0; i < column_rows / 4; ++i) {
      const auto row = [&](int number) { return *word(first_row + 4 * i + number, first_column); };
      const uint32_t a = row(0), b = row(1), c = row(2), d = row(3);
      TESSERA_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint32_t zip = half == 0 ? 0x5140 : 0x7362, upper = pick_bytes(a, b, zip), lower = pick_bytes(c, d, zip);
        columns[2 * half].word[i] = pick_bytes(upper, lower, 0x5410);
        columns[2 * half + 1].word[i] = pick_bytes(upper, lower, 0x7632);
      }
    }
    TESSERA_UNROLL
    for (int i = 0; i < 4; ++i) {
      float scale = scales[0];
      if (matrix.scales == Fp8Scales::strips) {
        const Floats<column_rows> codes = widen(columns[i]);
        const auto values = generate<column_rows>([&](int row) { return codes[row] * scales[first_row + row]; });
        scale = scalar::fp8_scale(largest_among<lanes>(largest_of(values)));
        columns[i] = to_fp8(values, scale);
      }
      StripWriter::store_strip(matrix.transposed(), by_columns, left + first_column + i, top + first_row, columns[i],
                               scale);
    }
  }
};

// A block for each tile. SwiGLU's gradient gives it two, one of the gates' and one of the values'.
template <kernels::Quantize::Source source>
struct QuantizeKernel {
  using Source = kernels::Quantize::Source;
  static constexpr int most_threads = SharedTile::threads, N = 8, lanes = fp8_block / N;
  static constexpr int tiles = source == Source::swiglu_gradient ? 2 : 1, rows_at_once = most_threads / lanes;
  static constexpr int in_flight = source == Source::swiglu_gradient ? 2 : 4;
  kernels::Quantize k;

  struct Inputs {
    Pack<BFloat16, N> x, up, dy;
  };

  TESSERA_SHARED int64_t width() const { return k.matrix.columns / tiles; }
  Grid grid() const {
    return {k.matrix.rows / fp8_block * (width() / fp8_block), most_threads,
            reduction_bytes + tiles * static_cast<int>(sizeof(SharedTile))};
  }

  TESSERA_DEVICE void operator()() const {
    const Place place = place_of(block_index(), width() / fp8_block);
    const int64_t top = place.row * fp8_block, left = place.column * fp8_block;
    if constexpr (source == Source::rounded) {
      fetch_rounded(top, left);
    } else {
      round_rows(top, left);
    }
    if (!k.by_columns) return;
    barrier();
    for (int tile = 0; tile < tiles; ++tile)
      shared(tile).transpose(k.matrix, k.by_columns.address, top, left + tile * width());
  }

 private:
  TESSERA_DEVICE static SharedTile& shared(int tile) {
    return reinterpret_cast<SharedTile*>(shared_memory() + reduction_bytes)[tile];
  }
  TESSERA_DEVICE static int own_column() { return thread_index() % lanes * N; }

  // Visits this thread's rows of the tile, reading several before it uses any.
  template <class Read, class Visit>
  TESSERA_DEVICE static void each_row(Read read, Visit visit) {
    for (int first = thread_index() / lanes; first < fp8_block; first += in_flight * rows_at_once) {
      decltype(read(0)) inputs[in_flight];
      TESSERA_UNROLL
      for (int i = 0; i < in_flight; ++i) inputs[i] = read(first + i * rows_at_once);
      TESSERA_UNROLL
      for (int i = 0; i < in_flight; ++i) visit(first + i * rows_at_once, inputs[i]);
    }
  }

  TESSERA_DEVICE void fetch_rounded(int64_t top, int64_t left) const {
    struct Strip {
      Fp8Pack<N> pack;
      float scale;
    };
    const uint8_t* first = k.by_rows.as<uint8_t>() + top * width() + left + own_column();
    each_row(
        [&](int row) {
          return Strip{read_aligned<Fp8Pack<N>>(first + row * width()),
                       *k.matrix.scale(k.by_rows.address, top + row, left)};
        },
        [&](int row, const Strip& strip) { shared(0).put(row, own_column(), strip.pack, strip.scale); });
  }

  TESSERA_DEVICE Inputs inputs_at(int64_t row, int64_t column) const {
    if constexpr (source == Source::plain) return {fetch<N>(k.x.as<BFloat16>() + row * width() + column)};
    const BFloat16* gate = k.x.as<BFloat16>() + row * 2 * width() + column;
    if constexpr (source == Source::swiglu) return {fetch<N>(gate), fetch<N>(gate + width())};
    return {fetch<N>(gate), fetch<N>(gate + width()), fetch<N>(k.dy.as<BFloat16>() + row * width() + column)};
  }

  TESSERA_DEVICE static Pack<BFloat16, N> result(const Inputs& in, int tile) {
    if constexpr (source == Source::plain) return in.x;
    const Floats<N> gate = widen(in.x), up = widen(in.up), dy = widen(in.dy);
    return narrowed<BFloat16>(generate<N>([&](int i) {
      if constexpr (source == Source::swiglu) return scalar::swiglu(gate[i], up[i]);
      const scalar::SwiGluGradient both = scalar::swiglu_gradient(gate[i], up[i], dy[i]);
      return tile == 0 ? both.gate : both.up;
    }));
  }

  TESSERA_DEVICE void round_rows(int64_t top, int64_t left) const {
    const int64_t column = left + own_column();
    const auto read = [&](int row) { return inputs_at(top + row, column); };
    float tile_scale = 0;
    if (source == Source::plain && k.matrix.scales == Fp8Scales::tiles) {
      float largest = 0;
      each_row(read, [&](int, const Inputs& in) { largest = fmaxf(largest, largest_of(widen(in.x))); });
      tile_scale = scalar::fp8_scale(reduce_block(largest, [](float a, float b) { return fmaxf(a, b); }));
    }
    StripWriter writer(k.matrix, k.by_rows.address, k.range.as<Fp8Range>(), tile_scale);
    each_row(read, [&](int row, const Inputs& in) {
      Pack<BFloat16, N> wide[tiles];
      TESSERA_UNROLL
      for (int tile = 0; tile < tiles; ++tile) wide[tile] = result(in, tile);
      TESSERA_UNROLL
      for (int tile = 0; tile < tiles; ++tile) {
        const int64_t at = column + tile * width();
        if (k.wide) write_aligned(k.wide.as<BFloat16>() + (top + row) * k.matrix.columns + at, wide[tile]);
        const Fp8Pack<N> pack = writer.write(top + row, at, widen(wide[tile]));
        if (k.by_columns) shared(tile).put(row, own_column(), pack, writer.scale());
      }
    });
    writer.finish();
  }
};

template <class Launcher>
void run(const kernels::Quantize& k, Launcher& launcher) {
  using enum kernels::Quantize::Source;
  const auto launch = [&](auto kernel) { launcher.launch(kernel, kernel.grid()); };
  switch (k.source) {
    case plain: return launch(QuantizeKernel<plain>{k});
    case swiglu: return launch(QuantizeKernel<swiglu>{k});
    case swiglu_gradient: return launch(QuantizeKernel<swiglu_gradient>{k});
    case rounded: return launch(QuantizeKernel<rounded>{k});
  }
}

struct WidenFp8Body {
  Fp8Matrix matrix;
  void* data;
  int64_t first_row;
  BFloat16* out;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place place = place_of(index, matrix.columns);
    const float scale = *matrix.scale(data, first_row + place.row, place.column);
    const uint8_t* codes = static_cast<uint8_t*>(data) + first_row * matrix.columns + index;
    const Floats<N> values = widen(read_aligned<Fp8Pack<N>>(codes));
    store(out + index, generate<N>([&](int i) { return values[i] * scale; }));
  }
};

template <class Launcher>
void run(const kernels::Fp8Matmul& k, Launcher& launcher) {
  if (launcher.multiply(gemm_of(k))) return;
  const WidenedBands bands(k);
  const auto widen_band = [&](const Fp8Matrix& matrix, const Ref& factor, int64_t first, BFloat16* out) {
    const int64_t count = std::min(bands.rows, matrix.rows - first) * k.k;
    map_range<pack_size<BFloat16>>(launcher, WidenFp8Body{matrix, factor.address, first, out}, {0, count});
  };
  for (int64_t row = 0; row < k.m; row += bands.rows) {
    widen_band(k.matrix_a(), k.a, row, bands.a);
    for (int64_t column = 0; column < k.n; column += bands.rows) {
      if (row == 0 || k.n > bands.rows) widen_band(k.matrix_b(), k.b, column, bands.b);
      multiply(launcher, bands.product(row, column));
    }
  }
}

}  // namespace tessera::cuda
