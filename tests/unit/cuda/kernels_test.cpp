#include <omp.h>

#include <array>
#include <set>

#include "catch.hpp"
#include "device/cuda/launch/map.hpp"
#include "emulated_device.hpp"
#include "emulator.hpp"
#include "tessera/core/units.hpp"
#include "tessera/selftest/kernel_check.hpp"

namespace tessera::test {
namespace {

using namespace kernels;

// So small that blocks take several rows, and that rows overflow shared memory.
constexpr EmulatedGpu tiny_gpu{.resident_blocks = 3, .shared_bytes = 4 * KiB};
constexpr EmulatedGpu large_gpu{.resident_blocks = 1056, .shared_bytes = 227 * KiB};

template <class... K>
bool is_one_of(const Kernel& kernel) {
  return (std::holds_alternative<K>(kernel) || ...);
}

// Returns how many kinds of kernel it met.
size_t check_cases(const EmulatedGpu& gpu, const std::function<bool(const Kernel&)>& wanted) {
  // The reference's other threads would only spin while the emulator runs.
  const int threads = omp_get_max_threads();
  omp_set_num_threads(1);
  const auto device = emulated_device(gpu);
  std::set<size_t> kinds;
  for (const KernelCase& test : kernel_cases(CaseSizes::awkward)) {
    if (!wanted(test.kernel)) continue;
    const CheckResult result = check_kernel(*device, test);
    INFO(test.name() << ": " << result.message);
    CHECK(result.verdict == Verdict::passed);
    kinds.insert(test.kernel.index());
  }
  omp_set_num_threads(threads);
  return kinds.size();
}

struct RecordingBody {
  std::vector<int64_t>* indices;

  template <int N>
  void at(int64_t index) const {
    indices->push_back(index);
  }
};

}  // namespace

TEST_CASE("Every CUDA kernel agrees with the reference on an emulated GPU", "[cuda]") {
  CHECK(check_cases(tiny_gpu, [](const Kernel&) { return true; }) == std::variant_size_v<Kernel>);
}

TEST_CASE("Kernels whose grids depend on the GPU also agree on a large one", "[cuda]") {
  CHECK(check_cases(large_gpu, is_one_of<NormBackward, ChannelSum, Sum, CrossEntropy>) == 4);
}

TEST_CASE("Blocked attention splits samples and queries to fit a smaller workspace", "[cuda]") {
  EmulatedGpu gpu = tiny_gpu;
  gpu.workspace_divisor = 4;
  CHECK(check_cases(gpu, [](const Kernel& kernel) {
          const auto* forward = std::get_if<Attention>(&kernel);
          const auto* backward = std::get_if<AttentionBackward>(&kernel);
          return (forward != nullptr && forward->shape.sequence == 67) ||
                 (backward != nullptr && backward->shape.sequence == 67);
        }) == 2);
}

TEST_CASE("Products run where cuBLASLt has no algorithm", "[cuda]") {
  EmulatedGpu gpu = tiny_gpu;
  gpu.has_algorithms = false;
  CHECK(check_cases(gpu, [](const Kernel& kernel) {
          const auto* gemm = std::get_if<Matmul>(&kernel);
          const auto* batched = std::get_if<AttentionBackward>(&kernel);
          return (gemm != nullptr && gemm->m <= 20) || (batched != nullptr && batched->shape.head_width == 6);
        }) == 2);
}

TEST_CASE("Convolution and pooling run where cuDNN has no algorithm", "[cuda]") {
  EmulatedGpu gpu = tiny_gpu;
  gpu.has_algorithms = false;
  CHECK(
      check_cases(
          gpu, is_one_of<Convolution, ConvolutionInputGradient, ConvolutionWeightGradient, Pooling, PoolingBackward>) ==
      5);
}

TEST_CASE("Map indices are exact beyond 32 bits", "[cuda]") {
  constexpr int64_t far = int64_t{5} << 32;
  std::vector<int64_t> indices;
  const cuda::MapKernel<RecordingBody, 8> kernel{{&indices}, {far, far + 24}};
  emulate({2, 256}, 256, false, kernel);
  CHECK(indices == std::vector<int64_t>{far, far + 8, far + 16});

  for (const int64_t index : {int64_t{0}, (int64_t{1} << 31) + 5, (int64_t{1} << 32) - 1, int64_t{1} << 32, far + 7}) {
    for (const int64_t columns : {int64_t{1}, int64_t{1536}, (int64_t{1} << 32) + 3}) {
      CHECK(cuda::place_of(index, columns).row == index / columns);
      CHECK(cuda::place_of(index, columns).column == index % columns);
    }
  }
}

TEST_CASE("The emulator finds what a GPU would not forgive", "[cuda]") {
  const cuda::Grid grid{1, 64, 4};
  const auto run = [&](const std::function<void()>& kernel, bool backwards = false) {
    emulate(grid, grid.threads, backwards, kernel);
  };
  alignas(16) const std::array<float, 8> data{};
  CHECK_ERROR(failed, run([&] { cuda::fetch<4>(&data[1]); }), "misaligned");
  CHECK_ERROR(failed, run([] { cuda::shared_memory()[4] = std::byte{1}; }), "past its shared memory");
  CHECK_ERROR(failed, run([] { cuda::thread_index() < 32 ? cuda::barrier() : void(); }), "diverge");
  CHECK_ERROR(failed, emulate({1, 48}, 64, false, [] {}), "48 threads");

  const auto seen_by_second_warp = [&](bool with_barrier, bool backwards) {
    std::byte seen{};
    const auto kernel = [&] {
      if (cuda::thread_index() == 0) cuda::shared_memory()[0] = std::byte{7};
      if (with_barrier) cuda::barrier();
      if (cuda::thread_index() == 32) seen = cuda::shared_memory()[0];
    };
    run(kernel, backwards);
    return static_cast<int>(seen);
  };
  CHECK(seen_by_second_warp(true, false) == 7);
  CHECK(seen_by_second_warp(true, true) == 7);
  CHECK(seen_by_second_warp(false, false) != seen_by_second_warp(false, true));
}

}  // namespace tessera::test
