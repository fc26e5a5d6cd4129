#include <algorithm>
#include <cmath>
#include <vector>

#include "run.hpp"

namespace tessera {
namespace {

constexpr int least_fp8_exponent = -6, fp8_fraction_bits = 3;
constexpr uint8_t fp8_sign = 0x80, fp8_nan = 0x7f;

uint8_t code_of(double value) {
  if (std::isnan(value)) return fp8_nan;
  const double magnitude = std::min<double>(std::abs(value), fp8_largest);
  const int exponent = std::max(std::ilogb(magnitude), least_fp8_exponent);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(magnitude, fp8_fraction_bits - exponent)));
  return (((exponent - least_fp8_exponent) << fp8_fraction_bits) + steps) | (std::signbit(value) ? fp8_sign : 0);
}

double value_of(uint8_t code) {
  const int exponent = (code & fp8_nan) >> fp8_fraction_bits, fraction = code % 8;
  if ((code & fp8_nan) == fp8_nan) return NAN;
  const double magnitude = std::ldexp(exponent == 0 ? fraction : 8 + fraction,
                                      std::max(exponent - 1, 0) + least_fp8_exponent - fp8_fraction_bits);
  return (code & fp8_sign) != 0 ? -magnitude : magnitude;
}

double scale_for(double largest) {
  if (largest > std::ldexp(fp8_largest, 119)) return NAN;
  double scale = largest > 0 ? std::ldexp(1.0, std::ilogb(largest / fp8_largest)) : 0;
  if (largest > scale * fp8_largest) scale *= 2;
  return std::max(scale, 0x1p-100);
}

// `whole_scale` is for Fp8Scales::tensor.
void round_to_fp8(const std::vector<float>& values, const Fp8Matrix& matrix, void* data, double whole_scale) {
  const int64_t height = matrix.scales == Fp8Scales::tiles ? fp8_block : 1;
  for (int64_t top = 0; top < matrix.rows; top += height) {
    for (int64_t left = 0; left < matrix.columns; left += fp8_block) {
      const auto index = [&](int64_t i) { return (top + i / fp8_block) * matrix.columns + left + i % fp8_block; };
      double largest = 0;
      for (int64_t i = 0; i < height * fp8_block; ++i) largest = std::fmax(largest, std::abs(values[index(i)]));
      const double scale = matrix.scales == Fp8Scales::tensor ? whole_scale : scale_for(largest);
      *matrix.scale(data, top, left) = static_cast<float>(scale);
      for (int64_t i = 0; i < height * fp8_block; ++i)
        static_cast<uint8_t*>(data)[index(i)] = code_of(values[index(i)] / scale);
    }
  }
}

std::vector<BFloat16> source_of(const kernels::Quantize& k) {
  using Source = kernels::Quantize::Source;
  const auto [rows, columns, scales] = k.matrix;
  std::vector<BFloat16> values(rows * columns);
  const Ref out = Ref::at(values.data());
  if (k.source == Source::plain) std::copy_n(k.x.as<BFloat16>(), values.size(), values.begin());
  if (k.source == Source::swiglu) run_reference(kernels::SwiGlu{rows, columns, DType::bf16, k.x, out});
  if (k.source == Source::swiglu_gradient)
    run_reference(kernels::SwiGluBackward{rows, columns / 2, DType::bf16, k.x, k.dy, out});
  return values;
}

void round_source(std::span<const BFloat16> source, const Fp8Matrix& matrix, void* data, Fp8Range* range) {
  std::vector<float> values(source.size());
  std::ranges::transform(source, values.begin(), [](BFloat16 value) { return static_cast<float>(value); });
  round_to_fp8(values, matrix, data, range != nullptr ? range->scale : 0);
  if (range == nullptr) return;
  for (const float value : values) {
    range->largest = std::fmax(range->largest, std::abs(value));
    if (std::abs(value) > range->scale * fp8_largest) range->overflow = INFINITY;
  }
}

std::vector<BFloat16> widened_factor(const Fp8Matrix& matrix, const Ref& factor) {
  const std::vector<float> values = fp8_values(matrix, factor.address);
  return std::vector<BFloat16>(values.begin(), values.end());
}

}  // namespace

std::vector<float> fp8_values(const Fp8Matrix& matrix, void* data) {
  std::vector<float> values(matrix.rows * matrix.columns);
#pragma omp parallel for
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const double scale = *matrix.scale(data, i / matrix.columns, i % matrix.columns);
    values[i] = static_cast<float>(scale * value_of(static_cast<uint8_t*>(data)[i]));
  }
  return values;
}

namespace reference {

void write_narrow(const kernels::Fp8Rows& narrow, int64_t rows, int64_t columns, std::span<BFloat16> values) {
  if (narrow.by_rows)
    round_source(values, narrow.matrix(rows, columns), narrow.by_rows.address, narrow.range.as<Fp8Range>());
}

void run(const kernels::Quantize& k) {
  const auto [rows, columns, scales] = k.matrix;
  std::vector<std::byte> unwanted(k.by_rows ? 0 : k.matrix.bytes());
  void* by_rows = k.by_rows ? k.by_rows.address : unwanted.data();
  if (k.source != kernels::Quantize::Source::rounded) {
    const std::vector<BFloat16> source = source_of(k);
    if (k.wide) std::ranges::copy(source, k.wide.as<BFloat16>());
    round_source(source, k.matrix, by_rows, k.range.as<Fp8Range>());
  }
  if (!k.by_columns) return;
  const std::vector<float> values = fp8_values(k.matrix, by_rows);
  std::vector<float> transposed(values.size());
  for (int64_t i = 0; i < rows * columns; ++i) transposed[i % columns * rows + i / columns] = values[i];
  round_to_fp8(transposed, k.matrix.transposed(), k.by_columns.address, *k.matrix.scale(by_rows, 0, 0));
}

void run(const kernels::Fp8Matmul& k) {
  std::vector<BFloat16> a = widened_factor(k.matrix_a(), k.a), b = widened_factor(k.matrix_b(), k.b);
  run_reference(k.widened(Ref::at(a.data()), Ref::at(b.data())));
}

}  // namespace reference
}  // namespace tessera
