#pragma once

#include "tessera/ops/arrays.hpp"

// Ops on [samples, channels, axes...]. Each list has an entry for each of those axes: one to three, outermost first.
namespace tessera::ops {

struct Window {
  Shape kernel, stride, padding;
  Shape dilation = Shape(kernel.size(), 1);
};

// `weight` is [out channels, in channels / groups, kernel...]. A 1-D window of one pixel takes any number of axes.
TensorId convolution(Graph& graph, const std::string& name, TensorId x, TensorId weight, const Window& window,
                     PaddingMode mode = PaddingMode::zeros);
// `weight` is [in channels, out channels / groups, kernel...].
TensorId transposed_convolution(Graph& graph, const std::string& name, TensorId x, TensorId weight,
                                const Window& window, const Shape& output_padding, int64_t groups);

// With `ceil_mode`, a last window may reach past the padding.
TensorId max_pool(Graph& graph, const std::string& name, TensorId x, const Window& window, bool ceil_mode = false);
TensorId avg_pool(Graph& graph, const std::string& name, TensorId x, const Window& window, bool ceil_mode = false,
                  bool counts_padding = true);
TensorId adaptive_max_pool(Graph& graph, const std::string& name, TensorId x, const Shape& sizes);
TensorId adaptive_avg_pool(Graph& graph, const std::string& name, TensorId x, const Shape& sizes);

struct Interpolation {
  enum class Mode : uint8_t { nearest, nearest_exact, linear };

  std::vector<double> scales;  // One of these two is empty.
  Shape sizes;
  Mode mode{};
  bool align_corners = false;
};
TensorId upsample(Graph& graph, const std::string& name, TensorId x, const Interpolation& interpolation);

// Which frequencies a spectral convolution has weights for.
struct FourierModes {
  Shape counts;  // On the last axis they start at 0.
  // For each other axis. If it is empty they are centred, and a grid drops those that it is too small for.
  Shape lowest;
  bool odd_shift = false;  // On each of those axes that has an odd size, the result's frequencies are one lower.
};
// `weight` is fp32 [in channels, out channels, all modes, 2].
TensorId spectral_convolution(Graph& graph, const std::string& name, TensorId x, TensorId weight,
                              const FourierModes& modes);

// In these two, x may have any number of axes, and the gain and the bias are fp32.
TensorId group_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, TensorId bias, int64_t groups,
                    double epsilon);

struct RunningStatistics {
  TensorId mean = no_tensor, variance = no_tensor;
  // The state that counts their updates. Without it, they never change, and training uses them too.
  TensorId updates = no_tensor;
  double momentum = 0;
};
// Training takes the statistics of each group of samples, as the feed of groups marks them. A microbatch has room for
// as many groups as it has whole runs of `group_size` samples, or with 0 for one.
TensorId batch_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, TensorId bias,
                    const RunningStatistics& running, double epsilon, int64_t group_size);

}  // namespace tessera::ops
