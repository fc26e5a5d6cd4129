#include "device/cpu/onednn/windows.hpp"

#include <omp.h>

#include <random>

#include "catch.hpp"
#include "device/back_ends.hpp"
#include "device/cpu/parallel.hpp"
#include "selftest/check_operands.hpp"
#include "tessera/device/reference.hpp"
#include "tessera/machine/cpu_workspace.hpp"
#include "tessera/program/print.hpp"
#include "tessera/selftest/check_cases.hpp"

using namespace tessera;
using namespace tessera::kernels;
using check::present;

namespace {

std::vector<Kernel> convolutions(const WindowShape& shape) {
  return {Convolution{shape, present, present, present, present, true},
          ConvolutionInputGradient{shape, present, present, present},
          ConvolutionWeightGradient{shape, present, present, present, present}};
}

}  // namespace

TEST_CASE("convolutions and poolings of random shapes fit their workspace on any team", "[device]") {
  std::mt19937 random(3);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  const auto axis = [&] {
    const int64_t kernel = up_to(5);
    return WindowAxis{kernel + up_to(12) - 1, kernel, up_to(3), up_to(kernel / 2 + 1) - 1};
  };
  for (const int threads : {1, 3, 8}) {
    const auto device = open_cpu_device({.threads = threads}, Job::world());
    for (int trial = 0; trial < 8; ++trial) {
      WindowShape shape{up_to(5), up_to(35), up_to(35), {axis(), axis()}, trial % 2 == 0 ? DType::f32 : DType::bf16};
      std::vector<Kernel> list = convolutions(shape);
      shape.out_channels = shape.channels;
      list.insert(list.end(), {Pooling{shape, true, present, present},
                               PoolingBackward{shape, true, present, present, present, present}});
      for (const Kernel& kernel : list) {
        const CheckResult result = check_kernel(*device, {kernel});
        INFO(threads << " threads, " << describe(kernel) << ": " << result.message);
        CHECK(result.verdict == Verdict::passed);
      }
    }
  }
}

TEST_CASE("windows of random shapes with depth fit their workspace on any team", "[device]") {
  std::mt19937 random(5);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  const auto axis = [&] {
    const int64_t kernel = up_to(4);
    return WindowAxis{kernel + up_to(5) - 1, kernel, up_to(3), up_to(kernel / 2 + 1) - 1};
  };
  for (const int threads : {1, 3, 8}) {
    const auto device = open_cpu_device({.threads = threads}, Job::world());
    for (int trial = 0; trial < 6; ++trial) {
      WindowShape shape{
          up_to(5), up_to(20), up_to(20), {axis(), axis(), axis()}, trial % 2 == 0 ? DType::f32 : DType::bf16};
      std::vector<Kernel> list = convolutions(shape);
      shape.out_channels = shape.channels;
      for (const auto& more : {check::max_poolings(shape, check::Fusion::plain), check::mean_poolings(shape)})
        list.insert(list.end(), more.begin(), more.end());
      for (const Kernel& kernel : list) {
        const CheckResult result = check_kernel(*device, {kernel});
        INFO(threads << " threads, " << describe(kernel) << ": " << result.message);
        CHECK(result.verdict == Verdict::passed);
      }
    }
  }
}

TEST_CASE("the usual layers with depth get oneDNN's fast code within their grants", "[device]") {
  for (const int threads : {48, 8, 1, 2}) {
    omp_set_num_threads(threads);
    cpu::Windows windows(false);
    for (const auto& [channels, out_channels, side] : {std::tuple{1, 32, WindowAxis{128, 3, 1, 1}},
                                                       {4, 32, {96, 3, 1, 1}},
                                                       {32, 32, {128, 3, 1, 1}},
                                                       {16, 16, {64, 5, 1, 2}},
                                                       {16, 16, {8, 3, 1, 1}},
                                                       {32, 64, {64, 3, 2, 1}},
                                                       {256, 256, {8, 3, 1, 1}},
                                                       {32, 3, {64, 1, 1, 0}}}) {
      for (const DType type : {DType::f32, DType::bf16}) {
        for (Kernel kernel : convolutions({2, channels, out_channels, {side, side, side}, type})) {
          *workspace_of(kernel) = {present, workspace_grant(kernel, {.threads = threads})};
          CAPTURE(threads);
          CHECK(windows.prepare(kernel).value_or("") == "");
        }
      }
    }
  }
}

TEST_CASE("a window's listing shows its depth only if it has one", "[device]") {
  const WindowAxis rows{10, 3, 2, 1}, columns{21, 5, 4, 2};
  CHECK(WindowShape{2, 3, 4, {rows, columns}, DType::f32}.details() ==
        "2x3x10x21 fp32 to 4 kernel=3x5 stride=2x4 padding=1x2");
  CHECK(WindowShape{2, 3, 4, {{8, 2, 1, 0}, rows, columns}, DType::f32}.details() ==
        "2x3x8x10x21 fp32 to 4 kernel=2x3x5 stride=1x2x4 padding=0x1x2");
}

TEST_CASE("convolutions in bands, of several panels, and with more terms than one block", "[device]") {
  const cpu::VectorLevel best = cpu::vector_level();
  const auto device = open_cpu_device({.threads = 6}, Job::world());
  for (const cpu::VectorLevel level : {cpu::VectorLevel::baseline, best}) {
    cpu::vector_level() = level;
    for (const WindowShape& shape : {WindowShape{2, 2, 3, {{61, 3, 1, 1}, {50, 3, 1, 1}}, DType::f32},
                                     {2, 3, 2, {{75, 5, 2, 2}, {66, 4, 3, 1}}, DType::bf16},
                                     {1, 2, 2, {{3, 2, 1, 0}, {700, 3, 1, 1}}, DType::f32},
                                     {40, 3, 4, {{5, 3, 1, 1}, {9, 1, 3, 0}}, DType::f32},
                                     {2, 3, 4, {{2, 1, 3, 2}, {1, 2, 4, 3}}, DType::f32},
                                     {3, 2, 100, {{7, 3, 1, 1}, {8, 3, 1, 1}}, DType::f32},
                                     {3, 3, 71, {{31, 3, 1, 1}, {29, 3, 1, 1}}, DType::bf16},
                                     {41, 5, 3, {{5, 3, 2, 1}, {4, 3, 1, 1}}, DType::bf16},
                                     {1, 233, 229, {{2, 3, 1, 1}, {2, 3, 1, 1}}, DType::bf16},
                                     {2, 130, 120, {{3, 3, 1, 1}, {2, 3, 1, 1}}, DType::f32}}) {
      for (const Kernel& kernel : convolutions(shape)) {
        const CheckResult result = check_kernel(*device, {kernel});
        INFO(describe(kernel) << ": " << result.message);
        CHECK(result.verdict == Verdict::passed);
      }
    }
  }
}

TEST_CASE("Winograd's convolutions agree with the reference at any padding, width and team", "[device]") {
  const cpu::VectorLevel best = cpu::vector_level();
  for (const int threads : {1, 3}) {
    cpu::vector_level() = threads == 1 ? cpu::VectorLevel::baseline : best;
    const auto device = open_cpu_device({.threads = threads}, Job::world());
    for (const WindowShape& shape : {WindowShape{3, 16, 17, {{37, 3, 1, 1}, {29, 3, 1, 1}}, DType::f32},
                                     {9, 18, 16, {{6, 3, 1, 0}, {131, 3, 1, 3}}, DType::f32},
                                     {25, 70, 66, {{7, 3, 1, 1}, {6, 3, 1, 1}}, DType::f32},
                                     {2, 3, 20, {{11, 3, 1, 1}, {13, 3, 1, 1}, {12, 3, 1, 1}}, DType::f32},
                                     {1, 17, 2, {{5, 3, 1, 0}, {6, 3, 1, 2}, {9, 3, 1, 0}}, DType::bf16},
                                     {2, 2, 5, {{3, 2, 1, 3}, {4, 3, 1, 1}, {5, 3, 1, 1}}, DType::f32}}) {
      using enum cpu::ConvolutionLayout::Kind;
      CAPTURE(threads, shape.details());
      for (const auto kind : {forward, input_gradient, weight_gradient})
        CHECK(cpu::WinogradLayout::of(shape, kind, threads));
      for (const Kernel& kernel : convolutions(shape)) {
        const CheckResult result = check_kernel(*device, {kernel});
        INFO(describe(kernel) << ": " << result.message);
        CHECK(result.verdict == Verdict::passed);
      }
    }
  }
}

TEST_CASE("threads without work, and long sequences, are granted no more workspace", "[device]") {
  const auto grant = [](const Kernel& kernel, int threads) { return workspace_grant(kernel, {.threads = threads}); };
  const Kernel wide = convolutions({2, 16, 16, {{1, 3, 1, 1}, {160000, 3, 1, 1}}, DType::f32}).front();
  CHECK(grant(wide, 48) == grant(wide, 2));
  const WindowShape deep{8, 512, 512, {{7, 3, 1, 1}, {7, 3, 1, 1}}, DType::f32};
  CHECK(grant(convolutions(deep).back(), 48) < 48 * deep.weights() * size_of(DType::f32) / 3);
  const auto attention = [](int64_t sequence) {
    return check::attentions({1, sequence, 8, 8, 128, DType::f32}).front();
  };
  CHECK(grant(attention(32768), 48) == grant(attention(2048), 48));
}

TEST_CASE("the usual layers get oneDNN's fast bf16 code within their grants", "[device]") {
  if (cpu::vector_level() < cpu::VectorLevel::avx512) return;
  for (const int threads : {2, 48}) {
    omp_set_num_threads(threads);
    cpu::Windows windows(true);
    for (const auto& [channels, out_channels, side] : {std::tuple{3, 64, WindowAxis{224, 7, 2, 3}},
                                                       {1, 32, {28, 3, 1, 1}},
                                                       {64, 128, {56, 1, 2, 0}},
                                                       {128, 256, {28, 3, 2, 1}},
                                                       {512, 512, {7, 3, 1, 1}},
                                                       {64, 64, {56, 3, 1, 1}},
                                                       {32, 1, {512, 1, 1, 0}}}) {
      for (Kernel kernel : convolutions({8, channels, out_channels, {side, side}, DType::bf16})) {
        *workspace_of(kernel) = {present, workspace_grant(kernel, {.threads = threads})};
        CAPTURE(threads);
        CHECK(windows.prepare(kernel).value_or("") == "");
      }
    }
  }
}

// oneDNN emulates the bf16 instructions wherever there is AVX-512.
TEST_CASE("convolutions that keep their factors in bf16 agree with the reference", "[device]") {
  if (cpu::vector_level() < cpu::VectorLevel::avx512) return;
  omp_set_num_threads(2);
  cpu::Windows windows(true);
  for (const int64_t channels : {1, 19}) {
    for (const Kernel& unplaced : convolutions({3, channels, 20, {{9, 3, 2, 1}, {8, 3, 1, 1}}, DType::bf16})) {
      std::vector<check::Bytes> found = check::random_operands({unplaced}, INT32_MAX), expected = found;
      const Kernel kernel = check::with_slots(unplaced, false);
      run_reference(check::bound_to(kernel, expected));
      check::Bytes workspace = check::poison(0, workspace_grant(kernel, {.threads = 2}));
      Kernel bound = check::bound_to(kernel, found);
      *workspace_of(bound) = {Ref::at(workspace.data()), std::ssize(workspace)};
      windows.run(bound);
      for (const Operand& operand : operands_of(kernel)) {
        const DType type = operand.elements.type;
        const HostArray ours(found[operand.ref.slot].data(), type), right(expected[operand.ref.slot].data(), type);
        int64_t wrong = 0;
        for (int64_t i = 0; i < operand.bytes / size_of(type); ++i)
          wrong += std::abs(ours[i] - right[i]) <= std::abs(right[i]) / 128 + 1e-4 ? 0 : 1;
        INFO(describe(kernel) << ": " << operand.name);
        CHECK(wrong == 0);
      }
    }
  }
}
