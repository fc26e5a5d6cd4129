#include <array>
#include <cmath>

#include "checks.hpp"

namespace tessera::check {

using namespace kernels;
using Source = Quantize::Source;

Quantize quantize(const Fp8Matrix& matrix, Source source, bool by_rows, bool by_columns) {
  const bool rounded = source == Source::rounded;
  return with_operands(Quantize{.matrix = matrix,
                                .source = source,
                                .x = present_if(!rounded),
                                .dy = present_if(source == Source::swiglu_gradient),
                                .by_rows = present_if(by_rows),
                                .by_columns = present_if(by_columns),
                                .wide = omitted,
                                .range = present_if(matrix.scales == Fp8Scales::tensor && !rounded)});
}

Kernels fp8_matmuls(int64_t tokens, int64_t inputs, int64_t outputs, bool one_scale, Ref bias) {
  const Fp8Scales weights = one_scale ? Fp8Scales::tensor : Fp8Scales::tiles;
  return each_with_operands(Fp8Matmul{.m = tokens, .n = outputs, .k = inputs, .b_scales = weights, .bias = bias},
                            Fp8Matmul{.m = tokens, .n = inputs, .k = outputs, .b_scales = weights, .bias = omitted},
                            Fp8Matmul{.m = outputs,
                                      .n = inputs,
                                      .k = tokens,
                                      .b_scales = one_scale ? Fp8Scales::tensor : Fp8Scales::strips,
                                      .accumulate = true,
                                      .bias = omitted});
}

namespace {

constexpr Fp8Matrix every_bf16_value = {512, 128, Fp8Scales::tensor};

void add_quantizers(Cases& cases) {
  using enum Fp8Scales;
  for (const Fp8Scales scales : {strips, tiles, tensor}) {
    add(cases, quantize({256, 640, scales}, Source::plain, true, true));
    add(cases, quantize({128, 256, scales}, Source::plain, true, false), 1e-5);
    add(cases, quantize({256, 128, scales}, Source::plain, false, true), 1e3);
    if (scales == tiles) continue;
    add(cases, quantize({256, 384, scales}, Source::rounded, true, true));
    for (const Source source : {Source::swiglu, Source::swiglu_gradient}) {
      add(cases, quantize({256, 512, scales}, source, true, true));
      Quantize also_wide = quantize({128, 256, scales}, source, true, false);
      also_wide.wide = present;
      add(cases, also_wide);
    }
  }
  add(cases, quantize({128, 128, strips}, Source::plain, true, true), 0);
  add(cases, quantize(every_bf16_value, Source::plain, true, true));
}

// A scale in the wrong place shows only if blocks differ in size. No NaN would compare equal.
void vary_blocks(const Quantize& k) {
  if (k.source != Source::plain) return;
  const HostArray x(k.x, DType::bf16);
  for (int64_t i = 0; i < k.matrix.rows * k.matrix.columns; ++i) {
    const int64_t row = i / k.matrix.columns, column = i % k.matrix.columns;
    const auto all = static_cast<float>(same_bits<BFloat16>(static_cast<uint16_t>(i)));
    const auto exponent = static_cast<int>(row % 3 + column % 2 + (row / fp8_block + 2 * (column / fp8_block)) % 5);
    x.set(i, k.matrix == every_bf16_value ? (std::isnan(all) ? 0 : all) : std::ldexp(x[i], exponent - 3));
  }
}

Tolerance rounding_tolerance(const Quantize& k, const KernelCase&, DType output) {
  return k.source == Source::plain || k.source == Source::rounded ? Tolerance{} : usual_tolerance(output);
}

void add_fp8_matmuls(Cases& cases) {
  for (const bool one_scale : {false, true}) {
    add(cases, fp8_matmuls(128, 128, 128, one_scale, omitted));
    add(cases, fp8_matmuls(256, 640, 384, one_scale, present));
  }
  // Without 8-bit products, these then take several bands of each factor.
  for (const Kernel& kernel : fp8_matmuls(384, 256, 384, false, present))
    cases.push_back({.kernel = kernel, .gpu_workspace_bytes = 2 * 256 * 256 * size_of(DType::bf16)});
}

Tolerance fp8_matmul_tolerance(const Fp8Matmul& k, const KernelCase&, DType output) {
  return sum_tolerance(output, k.k, DType::e4m3);
}

}  // namespace

Checks<Quantize> checks(const Quantize&) {
  return {.add_cases = add_quantizers, .fill_saved = vary_blocks, .tolerance = rounding_tolerance};
}

Checks<Fp8Matmul> checks(const Fp8Matmul&) { return {.add_cases = add_fp8_matmuls, .tolerance = fp8_matmul_tolerance}; }

}  // namespace tessera::check
