#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

namespace {

Fp8Rows narrow_rows(const NormOptions& options) {
  return {present_if(options.narrow.has_value()), present_if(options.narrow == Fp8Scales::tensor)};
}

}  // namespace

// Epsilon is large enough for its misuse to show.
Norm norm(int64_t rows, int64_t width, DType type, NormOptions options) {
  return with_operands(Norm{.rows = rows,
                            .width = width,
                            .centred = options.centred,
                            .epsilon = 1e-2F,
                            .type = type,
                            .branch = present_if(options.branch),
                            .sum = present_if(options.branch),
                            .bias = present_if(options.bias),
                            .y = present_if(!options.narrow || !options.branch),
                            .narrow = narrow_rows(options)});
}

NormBackward norm_backward(int64_t rows, int64_t width, DType type, NormOptions options) {
  return with_operands(NormBackward{.rows = rows,
                                    .width = width,
                                    .centred = options.centred,
                                    .type = type,
                                    .dresidual = present_if(options.residual),
                                    .dbranch = present_if(options.branch && !options.narrow),
                                    .dbias = present_if(options.bias),
                                    .dx_sums = present_if(options.sums),
                                    .narrow = narrow_rows(options)});
}

namespace {

void add_norms(Cases& cases, DType type) {
  const auto both = [&](int64_t rows, int64_t width, NormOptions options) {
    add(cases, norm(rows, width, type, options));
    add(cases, norm_backward(rows, width, type, options));
  };
  const NormOptions everything{.centred = true, .bias = true, .branch = true, .residual = true, .sums = true};
  for (const auto& [rows, width] :
       {Sizes{1, 5}, {301, 48}, {9, 100}, {19, 768}, {5, 1027}, {3, 1536}, {3, 4096}, {2, 16384}, {2, 20000}}) {
    both(rows, width, everything);
    both(rows, width, {});
  }
  for (int bits = 0; bits < 8; ++bits) {
    const bool centred = (bits & 1) != 0, bias = (bits & 2) != 0, branch = (bits & 4) != 0;
    both(6, 40, {.centred = centred, .bias = bias, .branch = branch, .residual = true});
    add(cases, norm_backward(6, 40, type, {.centred = centred, .bias = bias, .branch = branch, .sums = true}));
  }
  for (const int64_t width : {7, 48}) {
    Norm forward = norm(6, width, type, {});
    NormBackward backward = norm_backward(6, width, type, {});
    forward.gain_offset = backward.gain_offset = 1;
    add(cases, Kernels{forward, backward});
  }
  // Some of the input, the gain and the bias are frozen.
  for (int bits = 1; bits < 7; ++bits) {
    NormBackward frozen = norm_backward(70, 40, type, {.centred = true, .bias = (bits & 1) != 0, .sums = bits == 5});
    if ((bits & 2) == 0) frozen.dgain = {};
    if ((bits & 4) == 0) frozen.dx = {};
    add(cases, frozen);
  }
  for (const Fp8Scales scales : {Fp8Scales::strips, Fp8Scales::tensor}) {
    if (!is_bf16(type)) continue;
    both(128, 128, {.centred = true, .bias = true, .sums = true, .narrow = scales});
    both(128, scales == Fp8Scales::strips ? 4224 : 384, {.branch = true, .residual = true, .narrow = scales});
  }
  add_unaligned(cases, norm(3, 48, type, everything));
  add_unaligned(cases, norm_backward(3, 48, type, everything));
}

void normalise(const NormBackward& k) {
  std::vector<float> unused(k.rows * k.width);
  run_reference(Norm{.rows = k.rows,
                     .width = k.width,
                     .centred = k.centred,
                     .epsilon = 1e-5F,
                     .type = DType::f32,
                     .x = k.x,
                     .gain = k.gain,
                     .y = Ref::at(unused.data()),
                     .statistics = k.statistics});
}

}  // namespace

Checks<Norm> checks(const Norm&) { return {.add_cases = in_each_type<add_norms>, .adjust_inputs = move_x_off_centre}; }

Checks<NormBackward> checks(const NormBackward&) {
  return {.add_cases = in_each_type<add_norms>, .adjust_inputs = move_x_off_centre, .fill_saved = normalise};
}

}  // namespace tessera::check
