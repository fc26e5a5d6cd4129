#include "tessera/selftest/check_cases.hpp"

namespace tessera::check {
namespace {

using namespace kernels;

WindowShape square(int64_t samples, int64_t channels, int64_t out_channels, const WindowAxis& side, DType type) {
  return {samples, channels, out_channels, side, side, type};
}

// With the bias and the ReLU that can be fused into them, or without.
std::vector<Kernel> convolutions(const WindowShape& shape, bool fused) {
  return {Convolution{shape, present, present, present, present_if(fused), fused},
          ConvolutionInputGradient{shape, present, present, present},
          ConvolutionWeightGradient{shape, present, present, present, present_if(fused)}};
}

std::vector<Kernel> poolings(const WindowShape& shape, bool maximum, bool rectified) {
  return {Pooling{shape, maximum, present, present},
          PoolingBackward{shape, maximum, present_if(maximum), present_if(maximum), present, present, rectified}};
}

std::vector<Kernel> activations(ActivationFunction function, int64_t count, DType type) {
  return {Activate{function, count, type, present, present},
          ActivateBackward{function, count, type, present, present, present}};
}

std::vector<Kernel> line_kernels(const LineShape& shape) {
  return {AddChannels{shape, present, present, present},
          ChannelSum{shape, present, present},
          Softmax{shape, present, present},
          SoftmaxBackward{shape, present, present, present},
          SoftmaxCrossEntropy{shape, present, present, present, present},
          SoftmaxCrossEntropy{shape, present, present, present, present, present, present}};
}

std::vector<Kernel> group_norms(const LineShape& shape, int64_t groups) {
  return {GroupNorm{shape, groups, 1e-2F, present, present, present, present, present},
          GroupNormBackward{shape, groups, present, present, present, present, present, present, present}};
}

std::vector<Kernel> resizings(int64_t rows, int64_t columns, int64_t scale, DType type) {
  return {Upsample{rows, columns, scale, false, type, present, present},
          Upsample{rows, columns, scale, true, type, present, present}};
}

MeanSquaredError comparison(int64_t samples, int64_t width, DType type, bool gradient) {
  return {samples, width, type, present, present, present, present, present_if(gradient), present_if(gradient)};
}

void add_all(Cases& cases, const std::vector<Kernel>& kernels, double deviation = 1) {
  for (const Kernel& kernel : kernels) add(cases, kernel, deviation);
}

void add_all_unaligned(Cases& cases, const std::vector<Kernel>& kernels) {
  for (const Kernel& kernel : kernels) add_unaligned(cases, kernel);
}

void add_convolutions(Cases& cases, DType type) {
  bool fused = false;
  for (const WindowShape& shape : {square(1, 1, 1, {1, 1, 1, 0}, type),
                                   square(3, 1, 16, {9, 3, 1, 1}, type),
                                   square(2, 3, 5, {7, 7, 1, 0}, type),  // The kernel is the image.
                                   square(2, 16, 32, {6, 3, 1, 1}, type),
                                   square(2, 17, 1, {8, 3, 2, 1}, type),
                                   square(2, 8, 20, {7, 1, 2, 0}, type),
                                   square(1, 4, 4, {11, 2, 4, 0}, type),  // Some pixels are in no window.
                                   square(2, 2, 3, {2, 5, 1, 2}, type),   // The kernel is larger than the image.
                                   square(1, 5, 2, {3, 1, 1, 2}, type),   // Some windows hold only padding.
                                   {2, 3, 4, {5, 2, 1, 1}, {13, 4, 3, 0}, type},
                                   square(11, 2, 2, {50, 2, 1, 0}, type)}) {  // A CPU takes this in unequal slices.
    add_all(cases, convolutions(shape, fused = !fused));
  }
  // A GPU widens bf16 factors two samples at a time.
  cases.push_back(
      {.kernel = convolutions(square(5, 3, 4, {9, 3, 1, 1}, type), true).back(), .gpu_workspace_bytes = 10240});
  add_all_unaligned(cases, convolutions(square(1, 8, 8, {4, 3, 1, 1}, type), true));
}

void add_poolings(Cases& cases, DType type) {
  for (const WindowShape& shape : {square(1, 1, 1, {1, 1, 1, 0}, type),
                                   square(2, 3, 3, {2, 2, 2, 0}, type),
                                   square(2, 3, 3, {7, 2, 2, 0}, type),
                                   square(3, 5, 5, {14, 2, 2, 0}, type),
                                   square(1, 2, 2, {28, 2, 2, 0}, type),
                                   {2, 17, 17, {5, 2, 2, 0}, {75, 2, 2, 0}, type},
                                   square(2, 18, 18, {9, 3, 2, 1}, type),
                                   square(3, 2, 2, {5, 5, 5, 0}, type),
                                   square(1, 4, 4, {11, 2, 4, 0}, type),
                                   {2, 3, 3, {5, 2, 1, 1}, {13, 4, 3, 0}, type},
                                   square(11, 1, 1, {50, 3, 1, 0}, type)}) {
    for (const bool maximum : {false, true}) add_all(cases, poolings(shape, maximum, false));
    add(cases, poolings(shape, true, true).back());
  }
  add_all_unaligned(cases, poolings(square(1, 8, 8, {8, 2, 2, 0}, type), true, true));
}

void add_group_norms(Cases& cases, DType type) {
  const LineShape aligned{3, 6, 16, type};
  for (const auto& [shape, groups] : {std::pair{LineShape{1, 5, 1, type}, 1},
                                      {aligned, 3},
                                      {{2, 4, 7, type}, 4},
                                      {{5, 6, 1027, type}, 2},
                                      {{2, 70, 3, type}, 1}}) {
    add_all(cases, group_norms(shape, groups));
  }
  for (int bits = 1; bits < 7; ++bits) {
    add(cases, GroupNormBackward{aligned, 2, present, present, present, present, present_if((bits & 1) != 0),
                                 present_if((bits & 2) != 0), present_if((bits & 4) != 0)});
  }
  add_all_unaligned(cases, group_norms(aligned, 2));
}

}  // namespace

void add_network_cases(Cases& cases, DType type) {
  for (const ActivationFunction function :
       {ActivationFunction::relu, ActivationFunction::exact_gelu, ActivationFunction::silu, ActivationFunction::tanh}) {
    for (const int64_t count : {7, 17003}) add_all(cases, activations(function, count, type));
    for (const double deviation : {1e-3, 50.0}) add_all(cases, activations(function, 144, type), deviation);
  }
  add_all_unaligned(cases, activations(ActivationFunction::silu, 48, type));
  for (const LineShape& shape : {LineShape{1, 1, 1, type},
                                 {23, 10, 1, type},
                                 {3, 5, 7, type},
                                 {9, 2051, 1, type},
                                 {2, 3, 3000, type},
                                 {2, 130, 3, type}}) {
    add_all(cases, line_kernels(shape));
  }
  add_all(cases, line_kernels({9, 12, 8, type}), 50);
  add_all_unaligned(cases, line_kernels({2, 4, 16, type}));
  for (const bool gradient : {false, true}) {
    for (const int64_t width : {1, 7, 48, 2051}) add(cases, comparison(9, width, type, gradient));
  }
  add_unaligned(cases, comparison(3, 48, type, true));
  for (const int64_t scale : {1, 2, 3}) {
    for (const int64_t columns : {1, 7, 131}) add_all(cases, resizings(33, columns, scale, type));
  }
  add_convolutions(cases, type);
  add_poolings(cases, type);
  add_group_norms(cases, type);
}

// A small classifier's layers, and those of a U-Net, which has an eighth as many samples.
void add_full_network_cases(Cases& cases, int64_t samples, DType type) {
  const int64_t fields = samples / 8;
  const LineShape field{fields, 32, 64 * 64, type};
  for (const std::vector<Kernel>& kernels : {convolutions(square(samples, 1, 32, {28, 3, 1, 1}, type), true),
                                             poolings(square(samples, 32, 32, {28, 2, 2, 0}, type), true, true),
                                             convolutions(square(samples, 32, 64, {14, 3, 1, 1}, type), true),
                                             poolings(square(samples, 64, 64, {14, 2, 2, 0}, type), true, true),
                                             convolutions(square(fields, 32, 32, {64, 3, 1, 1}, type), false),
                                             convolutions(square(fields, 64, 128, {32, 3, 2, 1}, type), false),
                                             convolutions(square(fields, 32, 1, {64, 1, 1, 0}, type), false),
                                             poolings(square(fields, 32, 32, {64, 2, 2, 0}, type), false, false),
                                             poolings(square(fields, 32, 32, {64, 3, 2, 1}, type), true, false),
                                             activations(ActivationFunction::relu, field.elements(), type),
                                             activations(ActivationFunction::exact_gelu, field.elements(), type),
                                             group_norms(field, 8),
                                             resizings(fields * 32 * 32, 32, 2, type),
                                             line_kernels(field),
                                             {comparison(fields, field.length * field.inner, type, true)}}) {
    for (const Kernel& kernel : kernels) cases.push_back({kernel});
  }
}

}  // namespace tessera::check
