#include "device/cuda/cudnn/window_call.hpp"

#include <set>

#include "catch.hpp"
#include "tessera/machine/target.hpp"

namespace tessera::cuda {
namespace {

using kernels::WindowShape;

std::set<int> admitted(WindowWork work, bool deterministic) {
  std::set<int> algorithms;
  for (int algorithm = 0; algorithm < 8; ++algorithm) {
    if (admits_algorithm(work, algorithm, deterministic)) algorithms.insert(algorithm);
  }
  return algorithms;
}

}  // namespace

TEST_CASE("cuDNN's descriptors keep height and width apart, and fp32 off the tensor cores", "[cuda]") {
  WindowCall call{WindowWork::convolution, {2, 3, 4, {{10, 3, 2, 1}, {21, 5, 4, 2}}, DType::f32}};
  const WindowDescriptors described = descriptors_of(call);
  CHECK(described.x == std::vector{2, 3, 10, 21});
  CHECK(described.y == std::vector{2, 4, 5, 6});
  CHECK(described.filter == std::vector{4, 3, 3, 5});
  CHECK(described.stride == std::vector{2, 4});
  CHECK(described.padding == std::vector{1, 2});
  CHECK_FALSE(described.tensor_cores);
  call.shape.type = DType::bf16;
  CHECK(descriptors_of(call).tensor_cores);
}

TEST_CASE("cuDNN gets a 1-D window as one row, and a 3-D window in 5-D tensors", "[cuda]") {
  const WindowDescriptors line = descriptors_of({.shape = {2, 3, 4, {{21, 5, 4, 2}}, DType::f32}});
  CHECK(line.x == std::vector{2, 3, 1, 21});
  CHECK(line.y == std::vector{2, 4, 1, 6});
  CHECK(line.filter == std::vector{4, 3, 1, 5});
  CHECK(line.window == std::vector{1, 5});
  CHECK(line.stride == std::vector{1, 4});
  CHECK(line.padding == std::vector{0, 2});
  const WindowDescriptors volume =
      descriptors_of({.shape = {2, 3, 4, {{8, 2, 1, 0}, {10, 3, 2, 1}, {21, 5, 4, 2}}, DType::f32}});
  CHECK(volume.x == std::vector{2, 3, 8, 10, 21});
  CHECK(volume.y == std::vector{2, 4, 7, 5, 6});
  CHECK(volume.filter == std::vector{4, 3, 2, 3, 5});
  CHECK(volume.window == std::vector{2, 3, 5});
  CHECK(volume.stride == std::vector{1, 2, 4});
  CHECK(volume.padding == std::vector{0, 1, 2});
}

TEST_CASE("Algorithms with atomics are admitted only where bits need not repeat", "[cuda]") {
  CHECK(admitted(WindowWork::convolution, true) == std::set{0, 1, 2, 6});
  CHECK(admitted(WindowWork::input_gradient, true) == std::set{1, 4});
  CHECK(admitted(WindowWork::input_gradient, false) == std::set{0, 1, 4});
  CHECK(admitted(WindowWork::weight_gradient, true) == std::set{1});
  CHECK(admitted(WindowWork::weight_gradient, false) == std::set{0, 1, 3});
}

TEST_CASE("Images beyond 2^31 elements go to cuDNN in slices of samples", "[cuda]") {
  const kernels::WindowAxis side{1024, 3, 1, 1};
  std::byte start{};
  const WindowCall call{.shape = {70, 3, 64, {side, side}, DType::bf16}, .x = Ref::at(&start), .y = Ref::at(&start)};
  const auto offset = [&](const Ref& ref) {
    return reinterpret_cast<intptr_t>(ref.address) - reinterpret_cast<intptr_t>(&start);
  };
  CHECK_FALSE(fits_descriptors(call.shape));
  int64_t done = 0;
  for (const WindowCall& slice : slices_of(call, call.shape.samples)) {
    CHECK(fits_descriptors(slice.shape));
    CHECK(slice.shape.samples == std::min<int64_t>(31, 70 - done));
    CHECK(offset(slice.x) == done * 3 * 1024 * 1024 * 2);
    CHECK(offset(slice.y) == done * 64 * 1024 * 1024 * 2);
    CHECK_FALSE(slice.dx);
    done += slice.shape.samples;
  }
  CHECK(done == 70);
}

TEST_CASE("Widened factors leave cuDNN half of the granted workspace", "[cuda]") {
  for (const int64_t size : {1, 29, 300, 4001}) {
    const WindowShape shape{37, 3, 11, {{size, 1, 1, 0}, {size, 1, 1, 0}}, DType::bf16};
    const int64_t grant = workspace_grant(kernels::ConvolutionWeightGradient{shape}, {.kind = DeviceKind::cuda});
    const Widening widening({.shape = shape, .workspace = {.bytes = grant}});
    CHECK(widening.dy_offset >= widening.samples * 3 * size * size * 4);
    CHECK(widening.end - widening.dy_offset >= widening.samples * 11 * size * size * 4);
    CHECK(widening.end <= grant / 2);
  }
}

}  // namespace tessera::cuda
