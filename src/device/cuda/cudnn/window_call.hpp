#pragma once

#include <vector>

#include "tessera/kernels/grids/convolution.hpp"

// Convolution and pooling in the terms of cuDNN's calls.
namespace tessera::cuda {

enum class WindowWork : uint8_t { convolution, input_gradient, weight_gradient, pooling, pooling_gradient };

// All tensors have the shape's type. Those that the work does not use are absent.
struct WindowCall {
  WindowWork work{};
  kernels::WindowShape shape;
  bool maximum = false;
  Ref x, y, dx, dy;
  Ref weight;  // Or its gradient.
  Workspace workspace;
  bool adds = false;     // To what the result holds.
  bool widened = false;  // Its fp32 factors were bf16, so TF32 holds them exactly.
};

// Its samples in runs that cuDNN can count in 32 bits, if one sample allows that, and of at most `most_samples`.
std::vector<WindowCall> slices_of(const WindowCall& call, int64_t most_samples);

// cuDNN gives a weight's gradient the type of x, so bf16 factors are first widened into the workspace.
struct Widening {
  explicit Widening(const WindowCall& narrow);
  // The same slice on the fp32 copies, with what is left of the workspace.
  WindowCall widened(WindowCall slice) const;

  int64_t samples = 0;  // At a time.
  int64_t dy_offset = 0, end = 0;
};

// What cuDNN's descriptors are set to. Tensors are dense NCHW or NCDHW, since cuDNN convolves and pools over two
// or three axes. Sums are fp32.
struct WindowDescriptors {
  WindowWork work{};
  std::vector<int> x, y, filter;
  std::vector<int> window, stride, padding, dilation;  // Outermost axis first.
  int groups = 1;
  DType type{};
  bool maximum = false;
  bool tensor_cores = false;  // They would round fp32 to TF32.
  float beta = 0;             // The factor on what the result held before.
  int64_t workspace_bytes = 0;

  bool operator==(const WindowDescriptors&) const = default;
};
bool fits_descriptors(const kernels::WindowShape& shape);
WindowDescriptors descriptors_of(const WindowCall& call);

// By cuDNN's number for a convolution algorithm. Fourier transforms and the larger Winograd tiles lose digits.
bool admits_algorithm(WindowWork work, int algorithm, bool deterministic);

}  // namespace tessera::cuda
