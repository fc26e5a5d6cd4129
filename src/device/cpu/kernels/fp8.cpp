#include <cstring>

#include "../fp8_strips.hpp"
#include "run.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cpu {
namespace {

using Source = kernels::Quantize::Source;

// 128 by 128 elements, which stay in the cache until both copies are written.
class Tile {
 public:
  Tile(const kernels::Quantize& k, int64_t top, int64_t left) : k_(k), top_(top), left_(left) {}

  void run() {
    const float shared_scale = k_.matrix.scales == Fp8Scales::tiles && k_.x ? tile_scale() : 0;
    for (int64_t row = 0; row < fp8_block; ++row) k_.source == Source::rounded ? fetch(row) : round(row, shared_scale);
    for (int64_t column = 0; k_.by_columns && column < fp8_block; ++column) transpose(column);
  }

 private:
  int64_t start(int64_t row) const { return (top_ + row) * k_.matrix.columns + left_; }

  float tile_scale() const {
    float largest = 0;
    for (int64_t row = 0; row < fp8_block; ++row)
      largest = std::max(largest, largest_in_strip(k_.x.as<BFloat16>() + start(row)));
    return scalar::fp8_scale(largest);
  }

  const BFloat16* source(int64_t row, BFloat16* room) const {
    if (k_.source == Source::plain) return k_.x.as<BFloat16>() + start(row);
    const int64_t width = k_.source == Source::swiglu ? k_.matrix.columns : k_.matrix.columns / 2;
    const BFloat16 *gate = k_.x.as<BFloat16>() + (top_ + row) * 2 * width + left_ % width, *up = gate + width;
    if (k_.source == Source::swiglu) {
      for_lanes(fp8_block, [=](int64_t i) { room[i] = BFloat16(scalar::swiglu(float(gate[i]), float(up[i]))); });
      return room;
    }
    const BFloat16* dy = k_.dy.as<BFloat16>() + (top_ + row) * width + left_ % width;
    const auto both = [=](int64_t i) { return scalar::swiglu_gradient(float(gate[i]), float(up[i]), float(dy[i])); };
    if (left_ < width) {
      for_lanes(fp8_block, [=](int64_t i) { room[i] = BFloat16(both(i).gate); });
    } else {
      for_lanes(fp8_block, [=](int64_t i) { room[i] = BFloat16(both(i).up); });
    }
    return room;
  }

  void round(int64_t row, float shared_scale) {
    BFloat16 room[fp8_block];
    const BFloat16* values = source(row, room);
    if (k_.wide) std::copy_n(values, fp8_block, k_.wide.as<BFloat16>() + start(row));
    scales_[row] = shared_scale != 0 ? shared_scale : strip_scale(largest_in_strip(values), k_.range.as<Fp8Range>());
    round_strip(values, scales_[row], codes_[row]);
    if (!k_.by_rows) return;
    std::memcpy(k_.by_rows.as<uint8_t>() + start(row), codes_[row], fp8_block);
    store_scale(k_.matrix, k_.by_rows.address, top_ + row, left_, scales_[row]);
  }

  void fetch(int64_t row) {
    std::memcpy(codes_[row], k_.by_rows.as<uint8_t>() + start(row), fp8_block);
    scales_[row] = *k_.matrix.scale(k_.by_rows.address, top_ + row, left_);
  }

  void transpose(int64_t column) const {
    uint8_t* codes = k_.by_columns.as<uint8_t>() + (left_ + column) * k_.matrix.rows + top_;
    for (int64_t row = 0; row < fp8_block; ++row) codes[row] = codes_[row][column];
    float scale = scales_[0];
    if (k_.matrix.scales == Fp8Scales::strips) {
      float values[fp8_block];
      for_lanes(fp8_block, [&](int64_t row) { values[row] = scalar::from_e4m3(codes[row]) * scales_[row]; });
      scale = scalar::fp8_scale(largest_in_strip(values));
      round_strip(values, scale, codes);
    }
    store_scale(k_.matrix.transposed(), k_.by_columns.address, left_ + column, top_, scale);
  }

  const kernels::Quantize& k_;
  int64_t top_, left_;
  uint8_t codes_[fp8_block][fp8_block];
  float scales_[fp8_block];
};

void widen(const Fp8Matrix& matrix, const Ref& narrow, BFloat16* wide) {
  for_rows(matrix.rows, matrix.columns, [&](int64_t row) {
    for (int64_t column = 0; column < matrix.columns; column += fp8_block) {
      const int64_t start = row * matrix.columns + column;
      for_lanes(fp8_block, [to = wide + start, codes = narrow.as<uint8_t>() + start,
                            scale = *matrix.scale(narrow.address, row, column)](int64_t i) {
        to[i] = BFloat16(scalar::from_e4m3(codes[i]) * scale);
      });
    }
  });
}

}  // namespace

void run(const kernels::Quantize& k) {
  const int64_t across = k.matrix.columns / fp8_block;
  for_rows(k.matrix.rows / fp8_block * across, fp8_block * fp8_block,
           [&](int64_t tile) { Tile(k, tile / across * fp8_block, tile % across * fp8_block).run(); });
}

void run(const kernels::Fp8Matmul& k) {
  BFloat16 *a = k.workspace.memory.as<BFloat16>(), *b = a + k.m * k.k, *rest = b + k.n * k.k;
  widen(k.matrix_a(), k.a, a);
  widen(k.matrix_b(), k.b, b);
  kernels::Matmul product = k.widened(Ref::at(a), Ref::at(b));
  product.workspace = {Ref::at(rest), k.workspace.bytes - (rest - a) * size_of(DType::bf16)};
  run_kernel(product);
}

}  // namespace tessera::cpu
