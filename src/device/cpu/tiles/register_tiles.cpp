#include "register_tiles.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "vectors.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tessera::cpu {
namespace {

// With these, the sums, one row of b and one number of a fill 16 or 32 vector registers.
constexpr int tile_rows = 6;
constexpr int tile_vectors([[maybe_unused]] VectorLevel level) {
#ifdef __x86_64__
  if (level != VectorLevel::avx512) return 2;
#endif
  return 4;
}

// Hides a value's origin. Otherwise g++ rewrites addresses into more terms than there are registers.
template <class T>
void keep_as_is(T& value) {
  asm("" : "+r"(value));
}

struct Strided {
  const float* data;
  int64_t row_stride, term_stride;
};

// In both kinds of left factor, an element lies at its row's start plus its term's offset.
const float* row_start(const Strided& a, int row) { return a.data + row * a.row_stride; }
const float* row_start(const Gathered& a, int row) { return a.data + a.rows[row]; }
int64_t term_offset(const Strided& /*a*/, int64_t cursor) { return cursor; }
int64_t term_offset(const Gathered& a, int64_t cursor) { return a.terms[cursor]; }
int64_t cursor_step(const Strided& a) { return a.term_stride; }
int64_t cursor_step(const Gathered& /*a*/) { return 1; }
void drop_rows(Strided& a, int64_t rows) { a.data += rows * a.row_stride; }
void drop_rows(Gathered& a, int64_t rows) { a.rows += rows; }

template <class Left>
struct Tile {
  int64_t depth;
  Left a;
  Matrix<float> b, start, c;
  Lookahead ahead;
};

// The instructions of a tile.
template <VectorLevel vector_level>
struct FloatTerms {
  static constexpr VectorLevel level = vector_level;

  template <class Floats>
  static void add(const float& a, const Floats& b, Floats& sums) {
    sums += a * b;
  }
  template <class Body>
  static void run(const Body& body) {
    run_at<level>(body);
  }
};

#ifdef __x86_64__
struct PairedTerms {
  static constexpr VectorLevel level = VectorLevel::avx512;
  using Floats = Lanes<16>::Floats;

  [[gnu::target("avx512f,avx512bf16")]] static void add(const float& a, const Floats& b, Floats& sums) {
    sums = _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(_mm512_set1_ps(a)), reinterpret_cast<__m512bh>(b));
  }
  template <class Body>
  [[gnu::flatten, gnu::target("avx512f,avx512bf16")]] static void run(const Body& body) {
    body();
  }
};
#endif

template <class Terms, int rows, int vectors, class Left>
void multiply_tile(Tile<Left>& tile) {
  constexpr int lanes = lanes_of(Terms::level);
  using L = Lanes<lanes>;
  typename L::Floats sums[rows][vectors] = {};
  const Left a = tile.a;
  const float* starts[rows];
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
    starts[r] = row_start(a, r);
    keep_as_is(starts[r]);
  }
  const int64_t depth = tile.depth;
  int64_t cursor = 0;
  Matrix<float> b = tile.b;
  const auto add_term = [&] {
    const int64_t offset = term_offset(a, cursor);
    typename L::Floats terms[vectors];
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) L::load(b.data + v * lanes, terms[v]);
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v) Terms::add(starts[r][offset], terms[v], sums[r][v]);
    }
    keep_as_is(b.data += b.stride);
    keep_as_is(cursor += cursor_step(a));
  };
  constexpr int terms_per_fetch = 4;
  const int64_t wanted = tile.ahead.end - tile.ahead.next;
  const int64_t fetches = std::is_same_v<Left, Strided> ? std::min(wanted, depth / terms_per_fetch) : 0;
  for (const auto *line = tile.ahead.next, *end = line + fetches; line != end; ++line) {
    __builtin_prefetch(*line, 0, 2);
#pragma GCC unroll 8
    for (int i = 0; i < terms_per_fetch; ++i) add_term();
  }
  tile.ahead.next += fetches;
#pragma GCC unroll 2
  for (int64_t left = depth - fetches * terms_per_fetch; left > 0; --left) add_term();

  const Matrix<float> start = tile.start, c = tile.c;
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) {
      if (start.data != nullptr) {
        typename L::Floats earlier;
        L::load(start[r] + v * lanes, earlier);
        sums[r][v] += earlier;
      }
      L::store(sums[r][v], c[r] + v * lanes);
    }
  }
}

template <class Terms, int rows, int vectors, class Left>
void run_tile(Tile<Left>& tile) {
  Terms::run([&] { multiply_tile<Terms, rows, vectors>(tile); });
}

template <class Terms, class Left>
void multiply_with(int64_t m, int64_t n, Tile<Left> tile, int64_t panel_distance) {
  constexpr int lanes = lanes_of(Terms::level), vectors = tile_vectors(Terms::level), width = lanes * vectors;
  static constexpr auto functions = []<int... i>(std::integer_sequence<int, i...>) {
    return std::array{&run_tile<Terms, i / vectors + 1, i % vectors + 1, Left>...};
  }(std::make_integer_sequence<int, tile_rows * vectors>());

  const Tile<Left> whole = tile;
  // The last two strips share their rows: a lone row would wait for each of its sums.
  const auto height = [](int64_t left) {
    return left > tile_rows && left < 2 * tile_rows ? left / 2 : std::min<int64_t>(left, tile_rows);
  };
  for (int64_t row = 0; row < m;) {
    const int64_t rows = height(m - row);
    tile.b = whole.b;
    for (int64_t column = 0; column < n; column += width, tile.b.data += panel_distance) {
      const int64_t columns = std::min<int64_t>(width, n - column);
      const auto function = functions[(rows - 1) * vectors + (columns - 1) / lanes];
      const Matrix<float> c = whole.c.from(row, column);
      tile.start = whole.start.from(row, column);
      tile.c = c;
      if (columns % lanes == 0) {
        function(tile);
        continue;
      }
      float space[tile_rows * width] = {};
      tile.c = {space, width};
      if (whole.start.data != nullptr) convert(rows, columns, std::exchange(tile.start, tile.c), tile.c);
      function(tile);
      convert(rows, columns, tile.c, c);
    }
    row += rows;
    drop_rows(tile.a, rows);
  }
}

template <class Left>
void multiply_tiles(int64_t m, int64_t n, const Tile<Left>& tile, const Panels& b) {
#ifdef __x86_64__
  if (b.paired) return multiply_with<PairedTerms>(m, n, tile, b.distance);
#endif
  with_vector_level([&]<VectorLevel level>() { multiply_with<FloatTerms<level>>(m, n, tile, b.distance); });
}

}  // namespace

int64_t panel_width() { return int64_t{lanes_of(vector_level())} * tile_vectors(vector_level()); }

void multiply(int64_t m, int64_t n, int64_t k, Factor<float> a, Panels b, Matrix<float> start, Matrix<float> c,
              Lookahead ahead) {
  const int64_t stride = a.stored.stride;
  const Strided left{a.stored.data, a.transposed ? 1 : stride, a.transposed ? stride : 1};
  const Tile<Strided> tile{k, left, b.first, start, c, ahead};
  multiply_tiles(m, n, tile, b);
}

void multiply_gathered(int64_t m, int64_t n, int64_t k, Gathered a, Panels b, Matrix<float> start, Matrix<float> c) {
  const Tile<Gathered> tile{k, a, b.first, start, c};
  multiply_tiles(m, n, tile, b);
}

}  // namespace tessera::cpu
