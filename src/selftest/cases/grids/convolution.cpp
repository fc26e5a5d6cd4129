#include "../checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels convolutions(const WindowShape& shape, Fusion fusion) {
  const bool fused = fusion == Fusion::fused;
  return each_with_operands(Convolution{.shape = shape, .bias = present_if(fused), .rectified = fused},
                            ConvolutionInputGradient{.shape = shape},
                            ConvolutionWeightGradient{.shape = shape, .dbias = present_if(fused)});
}

namespace {

void add_convolutions(Cases& cases, DType type) {
  Fusion fusion = Fusion::plain;
  for (const WindowShape& shape :
       {square(1, 1, 1, {1, 1, 1, 0}, type),
        square(3, 1, 16, {9, 3, 1, 1}, type),
        square(2, 3, 5, {7, 7, 1, 0}, type),  // The kernel is the image.
        square(2, 16, 32, {6, 3, 1, 1}, type),
        square(2, 17, 1, {8, 3, 2, 1}, type),
        square(2, 8, 20, {7, 1, 2, 0}, type),
        square(1, 4, 4, {11, 2, 4, 0}, type),  // Some pixels are in no window.
        square(2, 2, 3, {2, 5, 1, 2}, type),   // The kernel is larger than the image.
        square(1, 5, 2, {3, 1, 1, 2}, type),   // Some windows hold only padding.
        {2, 3, 4, {{5, 2, 1, 1}, {13, 4, 3, 0}}, type},
        square(11, 2, 2, {50, 2, 1, 0}, type),  // A CPU takes this in unequal slices.
        {3, 5, 7, {{37, 5, 3, 2}}, type},
        {2, 3, 5, {{5, 3, 2, 1}, {4, 2, 1, 0}, {7, 4, 3, 2}}, type},
        {3, 17, 9, {{3, 3, 1, 1}, {4, 3, 1, 1}, {2, 3, 1, 1}}, type},
        {2, 2, 3, {{4, 1, 2, 2}, {1, 1, 1, 0}, {5, 2, 1, 0}}, type},    // Layers of padding.
        {2, 3, 18, {{10, 3, 1, 1}, {7, 3, 1, 1}, {6, 3, 1, 0}}, type},  // A CPU takes this by Winograd's method.
        square(2, 3, 5, {9, 3, 1, 2, 2}, type),
        {2, 4, 3, {{23, 4, 2, 1, 3}}, type},
        {2, 6, 4, {{6, 3, 2, 1}, {7, 2, 1, 0, 2}}, type, 2},
        {2, 20, 20, {{8, 7, 1, 3}, {8, 7, 1, 3}}, type, 20},
        {1, 3, 6, {{5, 3, 1, 1}, {5, 3, 1, 1}}, type, 3},
        {2, 6, 9, {{5, 2, 1, 1, 2}, {4, 3, 2, 1}, {3, 2, 1, 0}}, type, 3}}) {
    fusion = fusion == Fusion::plain ? Fusion::fused : Fusion::plain;
    add(cases, convolutions(shape, fusion));
  }
  // A GPU widens bf16 factors two samples at a time.
  cases.push_back({.kernel = convolutions(square(5, 3, 4, {9, 3, 1, 1}, type), Fusion::fused).back(),
                   .gpu_workspace_bytes = 10240});
  add_unaligned(cases, convolutions(square(1, 8, 8, {4, 3, 1, 1}, type), Fusion::fused));
}

Tolerance weight_gradient_tolerance(const ConvolutionWeightGradient& k, const KernelCase&, DType output) {
  return sum_tolerance(output, k.shape.y().lines(), k.shape.type);
}

}  // namespace

Checks<Convolution> checks(const Convolution&) { return {.add_cases = in_each_type<add_convolutions>}; }

Checks<ConvolutionInputGradient> checks(const ConvolutionInputGradient&) {
  return {.add_cases = in_each_type<add_convolutions>};
}

Checks<ConvolutionWeightGradient> checks(const ConvolutionWeightGradient&) {
  return {.add_cases = in_each_type<add_convolutions>, .tolerance = weight_gradient_tolerance};
}

}  // namespace tessera::check
