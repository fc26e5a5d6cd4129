#include <algorithm>
#include <cstring>

#include "../matrix.hpp"
#include "../tiles/register_tiles.hpp"
#include "../tiles/staging.hpp"
#include "run.hpp"
#include "tessera/machine/cpu_workspace.hpp"

// A block of b is copied into panels that stay in the second-level cache. The rows of a then pass it in bands, and
// while one band is multiplied, the next one's lines are fetched.
namespace tessera::cpu {
namespace {

class LineList {
 public:
  explicit LineList(float* space) : first_(reinterpret_cast<const void**>(space)), end_(first_) {}

  template <class T>
  void add(int64_t rows, int64_t columns, Factor<T> piece) {
    if (piece.transposed) std::swap(rows, columns);
    constexpr int64_t line = 64 / sizeof(T);
    const int64_t lines = ceil_divide(columns, line);
    // Whole vectors of addresses are stored, and the next row overwrites those that were too many.
    for (int64_t row = 0; row < rows; ++row, end_ += lines) {
      for (int64_t first = 0; first < lines; first += 8) {
        for_lanes(8,
                  [to = end_ + first, from = piece.stored[row] + first * line](int64_t i) { to[i] = from + i * line; });
      }
    }
  }
  Lookahead all() const { return {first_, end_}; }

 private:
  const void **first_, **end_;
};

// The part of a matmul that one copy of b's panels serves.
struct Block {
  Range rows, columns, terms;
};

// A factor's bf16 terms two by two, where they lie side by side in the stored rows and where they lie in successive
// ones.
Factor<float> pairs_along_rows(Factor<BFloat16> factor) {
  return {{reinterpret_cast<float*>(factor.stored.data), factor.stored.stride / 2}, factor.transposed};
}

Factor<Zipped> pairs_across_rows(Factor<BFloat16> factor) {
  return {{{factor.stored.data, 2 * factor.stored.stride}, factor.stored.stride}, factor.transposed};
}

// One thread's rectangle of the result.
template <class T, bool paired = false>
class Rectangle {
 public:
  Rectangle(const kernels::Matmul& k, const MatmulLayout& layout, float* space, Range rows, Range columns)
      : k_(k),
        layout_(layout),
        space_(space),
        block_n_(paired                                  ? layout.paired_block_n
                 : vector_level() == VectorLevel::avx512 ? layout.block_n
                                                         : layout.narrow_block_n),
        whole_{rows, columns, {0, k.k}},
        a_{{k.a.as<T>(), k.stored_a().pitch}, k.a_transposed},
        b_{{k.b.as<T>(), k.stored_b().pitch}, k.b_transposed},
        c_pitch_(k.stored_c().pitch) {}

  void compute() const {
    for (Block block = block_at(whole_.rows.begin, whole_.columns.begin, 0); !block.rows.empty();) {
      const Block next = after(block);
      multiply_block(block, next);
      block = next;
    }
  }

 private:
  Block block_at(int64_t row, int64_t column, int64_t term) const {
    return {intersect(whole_.rows, {row, row + layout_.block_m}),
            intersect(whole_.columns, {column, column + block_n_}),
            intersect(whole_.terms, {term, term + (paired ? layout_.paired_block_k : layout_.block_k)})};
  }

  static int64_t depth_of(const Block& block) { return block.terms.size() / (paired ? 2 : 1); }

  // After the last block comes one without rows.
  Block after(const Block& block) const {
    if (block.terms.end < whole_.terms.end) return block_at(block.rows.begin, block.columns.begin, block.terms.end);
    if (block.columns.end < whole_.columns.end) return block_at(block.rows.begin, block.columns.end, 0);
    return block_at(block.rows.end, whole_.columns.begin, 0);
  }

  template <class Out>
  Matrix<Out> result_of(const Block& block, int64_t row) const {
    return Matrix<Out>{k_.c.as<Out>(), c_pitch_}.from(block.rows.begin + row, block.columns.begin);
  }

  // Sums that are rounded at once all use the first band's room, which stays in the cache.
  bool rounded_at_once(const Block& block) const { return k_.out_type == DType::bf16 && block.terms.size() == k_.k; }
  bool rounds(const Block& block) const { return k_.out_type == DType::bf16 && block.terms.end == k_.k; }

  Matrix<float> sums_of(const Block& block, int64_t row) const {
    if (k_.out_type != DType::bf16) return result_of<float>(block, row);
    const Matrix<float> sums{space_ + layout_.c, spread_stride(block.columns.size())};
    return sums.from(rounded_at_once(block) ? 0 : row, 0);
  }

  Matrix<float> bias_of(const Block& block) const {
    if (!k_.bias || block.terms.begin > 0) return {};
    with_real_type(k_.out_type, [&]<class Out>(Out) {
      convert(block.columns.size(), k_.bias.as<Out>() + block.columns.begin, space_ + layout_.bias);
    });
    return {space_ + layout_.bias, 0};
  }

  Panels pack(const Block& block) const {
    const Factor<T> b = b_.from(block.terms.begin, block.columns.begin);
    if constexpr (paired) {
      return b.transposed ? pack(block, pairs_along_rows(b)) : pack(block, pairs_across_rows(b));
    } else {
      return pack(block, b);
    }
  }

  template <class Stored>
  Panels pack(const Block& block, Factor<Stored> b) const {
    const int64_t depth = depth_of(block), n = block.columns.size();
    const Panels panels(space_ + layout_.b, depth, paired);
    const int64_t width = panels.first.stride;
    // A few stored rows at a time, each from end to end, which is what the processor fetches ahead by itself.
    const int64_t step = b.transposed ? depth : 8;
    for (int64_t row = 0; row < depth; row += step) {
      Matrix<float> panel = panels.first.from(row, 0);
      for (int64_t column = 0; column < n; column += width, panel.data += panels.distance) {
        stage(std::min(step, depth - row), std::min(width, n - column), b.from(row, column), panel);
      }
    }
    return panels;
  }

  Factor<float> band_of(const Block& block, int64_t row, int64_t rows) const {
    const Factor<T> a = a_.from(block.rows.begin + row, block.terms.begin);
    const Matrix<float> band{space_ + layout_.a, spread_stride(depth_of(block))};
    if constexpr (paired) {
      if (!a.transposed) return pairs_along_rows(a);
      stage(rows, depth_of(block), pairs_across_rows(a), band);
    } else {
      if constexpr (std::is_same_v<T, float>) {
        if (!a.transposed) return a;
      }
      stage(rows, depth_of(block), a, band);
    }
    return {band};
  }

  void list_band(const Block& block, int64_t row, LineList& lines) const {
    const int64_t rows = std::min(layout_.band_rows, block.rows.size() - row);
    if (rows == 0) return;
    lines.add(rows, block.terms.size(), a_.from(block.rows.begin + row, block.terms.begin));
    if (!rounded_at_once(block)) lines.add(rows, block.columns.size(), Factor<float>{sums_of(block, row)});
    if (rounds(block)) lines.add(rows, block.columns.size(), Factor<BFloat16>{result_of<BFloat16>(block, row)});
  }

  // A block's last rows share out the stored rows of the next block of b.
  void list_panels(const Block& next, int64_t rows_left, LineList& lines) const {
    if (next.rows.empty() || rows_left - layout_.band_rows >= MatmulLayout::fetching_rows) return;
    Range terms = next.terms, columns = next.columns;
    Range& stored = b_.transposed ? columns : terms;
    const auto fetched = [&](int64_t left) {
      constexpr int64_t all = MatmulLayout::fetching_rows;
      return stored.end - stored.size() * std::clamp<int64_t>(left, 0, all) / all;
    };
    stored = {fetched(rows_left), fetched(rows_left - layout_.band_rows)};
    if (!stored.empty()) lines.add(terms.size(), columns.size(), b_.from(terms.begin, columns.begin));
  }

  // What the band at this row fetches.
  Lookahead lookahead(const Block& block, int64_t row, const Block& next) const {
    LineList lines(space_ + layout_.lines);
    const bool last = row + layout_.band_rows >= block.rows.size();
    list_band(last ? next : block, last ? 0 : row + layout_.band_rows, lines);
    list_panels(next, block.rows.size() - row, lines);
    return lines.all();
  }

  void multiply_block(const Block& block, const Block& next) const {
    const int64_t m = block.rows.size(), n = block.columns.size();
    const Panels b = pack(block);
    const Matrix<float> bias = bias_of(block);
    for (int64_t row = 0; row < m; row += layout_.band_rows) {
      const int64_t rows = std::min(layout_.band_rows, m - row);
      const Lookahead ahead = lookahead(block, row, next);
      const Matrix<float> sums = sums_of(block, row), start = k_.accumulate || block.terms.begin > 0 ? sums : bias;
      if (k_.accumulate && k_.out_type == DType::bf16 && block.terms.begin == 0)
        convert(rows, n, result_of<BFloat16>(block, row), sums);
      multiply(rows, n, depth_of(block), band_of(block, row, rows), b, start, sums, ahead);
      if (rounds(block)) convert(rows, n, sums, result_of<BFloat16>(block, row));
    }
  }

  const kernels::Matmul& k_;
  const MatmulLayout& layout_;
  float* space_;
  int64_t block_n_;
  Block whole_;
  Factor<T> a_, b_;
  int64_t c_pitch_;
};

// Whole cache lines go to each thread.
Range share_lines(int64_t total, int64_t parts, int64_t index) {
  const Range lines = share(ceil_divide(total, 16), parts, index);
  return {lines.begin * 16, std::min(lines.end * 16, total)};
}

void compute_rectangle(const kernels::Matmul& k, const MatmulLayout& layout, int64_t part, Range rows, Range columns) {
  float* space = k.workspace.memory.as<float>() + part * layout.thread_floats;
  if (takes_pairs(k)) return Rectangle<BFloat16, true>(k, layout, space, rows, columns).compute();
  with_real_type(k.in_type, [&]<class T>(T) { Rectangle<T>(k, layout, space, rows, columns).compute(); });
}

// The blocks of the whole product serve the shorter one too.
kernels::Matmul without_zero_rows(kernels::Matmul k) {
  if (!k.targets || k.bias || (k.a_transposed && !k.accumulate)) return k;
  int64_t rows = k.stored_a().rows;
  while (rows > 0 && k.targets.as<int32_t>()[rows - 1] == unscored) --rows;
  if (!k.a_transposed) {
    k.m = rows;
  } else if (!k.b_transposed) {
    k.k = std::min(k.k, round_up(rows, 2));  // bf16 terms go in pairs.
  }
  return k;
}

}  // namespace

bool takes_pairs(const kernels::Matmul& k) {
  const auto aligned = [](const Ref& factor) {
    return reinterpret_cast<uintptr_t>(factor.address) % alignof(float) == 0;
  };
  const bool even = k.k % 2 == 0 && k.a_pitch % 2 == 0 && k.b_pitch % 2 == 0;
  return k.in_type == DType::bf16 && even && aligned(k.a) && aligned(k.b) && multiplies_pairs();
}

void run(const kernels::Matmul& whole) {
  const MatmulLayout layout(whole, team_size());
  const kernels::Matmul k = without_zero_rows(whole);
  if (k.m < whole.m && !k.accumulate) {
    const int64_t row_bytes = k.n * size_of(k.out_type);
    for_rows(whole.m - k.m, k.n,
             [&](int64_t row) { std::memset(k.c.as<char>() + (k.m + row) * row_bytes, 0, row_bytes); });
  }
  if (k.k == 0) return;
  for_parts(layout.row_parts * layout.column_parts, [&](int64_t part) {
    const Range rows = share_lines(k.m, layout.row_parts, part / layout.column_parts);
    const Range columns = share_lines(k.n, layout.column_parts, part % layout.column_parts);
    if (!rows.empty() && !columns.empty()) compute_rectangle(k, layout, part, rows, columns);
  });
}

void run(const kernels::BatchedMatmul& k) {
  if (k.batch < team_size()) {
    for (int64_t i = 0; i < k.batch; ++i) run_kernel(k.member(i));
    return;
  }
  const MatmulLayout layout(k.member(0), 1);
  const int64_t parts = parts_for(k.batch * k.m * k.n * ceil_divide(k.k, 16));
  for_parts(parts, [&](int64_t part) {
    const Range own = share(k.batch, parts, part);
    for (int64_t i = own.begin; i < own.end; ++i) compute_rectangle(k.member(i), layout, part, {0, k.m}, {0, k.n});
  });
}

// The threads share out the work of all experts evenly, however those are loaded. A thread's share of an expert is some
// rows of its result.
void run(const kernels::GroupedMatmul& k) {
  const MatmulLayout layout(k.sizes(k.dispatch.room()), 1);
  const int64_t used = k.dispatch.used(), parts = parts_for(used * k.out * ceil_divide(k.in, 16));
  for_parts(parts, [&](int64_t part) {
    const Range own = share(used, parts, part);
    for (int64_t expert = 0; expert < k.dispatch.experts; ++expert) {
      const int32_t* first = k.dispatch.offsets.as<int32_t>() + expert;
      const Range rows{first[0], first[1]}, common = intersect(own, rows);
      if (common.empty()) continue;
      kernels::Matmul product = k.member(expert);
      product.workspace = k.workspace;
      const auto scaled = [&](int64_t row) { return (row - rows.begin) * product.m / rows.size(); };
      const Range results{scaled(common.begin), scaled(common.end)};
      if (!results.empty()) compute_rectangle(product, layout, part, results, {0, product.n});
    }
  });
}

void run(const kernels::FusedMatmul& k) {
  k.run_apart([](const auto& part) { run_kernel(part); });
}

}  // namespace tessera::cpu
