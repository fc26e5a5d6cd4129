#include "window_call.hpp"

#include <algorithm>

#include "tessera/core/arithmetic.hpp"

namespace tessera::cuda {
namespace {

constexpr int64_t most_elements = INT32_MAX;

Ref moved(const Ref& bound, int64_t bytes) { return bound ? Ref::at(bound.as<std::byte>() + bytes) : bound; }

int64_t sample_elements(const kernels::LineShape& tensor) { return tensor.length * tensor.inner; }

int64_t wide_bytes(const kernels::LineShape& tensor, int64_t samples) {
  return round_up(samples * sample_elements(tensor) * size_of(DType::f32), buffer_alignment);
}

std::vector<int> narrowed(const std::vector<int64_t>& sizes) { return {sizes.begin(), sizes.end()}; }

}  // namespace

std::vector<WindowCall> slices_of(const WindowCall& call, int64_t most_samples) {
  const int64_t x = sample_elements(call.shape.x()), y = sample_elements(call.shape.y());
  const int64_t samples = std::clamp<int64_t>(most_elements / std::max(x, y), 1, most_samples);
  std::vector<WindowCall> slices;
  for (int64_t first = 0; first < call.shape.samples; first += samples) {
    WindowCall& slice = slices.emplace_back(call);
    slice.shape.samples = std::min(samples, call.shape.samples - first);
    for (Ref* tensor : {&slice.x, &slice.dx}) *tensor = moved(*tensor, first * x * size_of(call.shape.type));
    for (Ref* tensor : {&slice.y, &slice.dy}) *tensor = moved(*tensor, first * y * size_of(call.shape.type));
  }
  return slices;
}

Widening::Widening(const WindowCall& narrow) {
  const kernels::WindowShape& shape = narrow.shape;
  const int64_t sample_bytes = wide_bytes(shape.x(), 1) + wide_bytes(shape.y(), 1);
  samples = std::clamp<int64_t>(narrow.workspace.bytes / 2 / sample_bytes, 1, shape.samples);
  dy_offset = wide_bytes(shape.x(), samples);
  end = dy_offset + wide_bytes(shape.y(), samples);
}

WindowCall Widening::widened(WindowCall slice) const {
  slice.shape.type = DType::f32;
  slice.widened = true;
  slice.x = slice.workspace.memory;
  slice.dy = moved(slice.x, dy_offset);
  slice.workspace = {moved(slice.x, end), slice.workspace.bytes - end};
  return slice;
}

bool fits_descriptors(const kernels::WindowShape& shape) {
  return std::max({shape.x().elements(), shape.y().elements(), shape.weights()}) <= most_elements;
}

WindowDescriptors descriptors_of(const WindowCall& call) {
  const kernels::WindowShape& s = call.shape;
  return {.work = call.work,
          .x = narrowed(s.x_sizes()),
          .y = narrowed(s.y_sizes()),
          .filter = narrowed(s.weight_sizes()),
          .window = narrowed(s.per_axis(&kernels::WindowAxis::kernel)),
          .stride = narrowed(s.per_axis(&kernels::WindowAxis::stride)),
          .padding = narrowed(s.per_axis(&kernels::WindowAxis::padding)),
          .dilation = narrowed(s.per_axis(&kernels::WindowAxis::dilation)),
          .groups = static_cast<int>(s.groups),
          .type = s.type,
          .maximum = call.maximum,
          .tensor_cores = is_bf16(s.type) || call.widened,
          .beta = call.adds ? 1.0F : 0.0F,
          .workspace_bytes = call.workspace.bytes};
}

bool admits_algorithm(WindowWork work, int algorithm, bool deterministic) {
  // Three kinds of GEMM, and Winograd's smallest tile.
  if (work == WindowWork::convolution) return algorithm <= 2 || algorithm == 6;
  // Of the gradients' GEMMs, 0 and 3 add with atomics.
  if (algorithm == 0) return !deterministic;
  if (work == WindowWork::input_gradient) return algorithm == 1 || algorithm == 4;
  return algorithm == 1 || (algorithm == 3 && !deterministic);
}

}  // namespace tessera::cuda
