#include "tessera/selftest/kernel_check.hpp"

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <set>

#include "catch.hpp"
#include "tessera/device/reference.hpp"
#include "tessera/selftest/check_cases.hpp"

using namespace tessera;
using namespace tessera::kernels;
using check::present;

namespace {

// Host memory, and whatever the test likes in place of the kernels.
class ScriptedDevice : public Device {
 public:
  explicit ScriptedDevice(std::function<void(const Kernel&)> script) : script_(std::move(script)) {}

  Target target() const override { return {}; }
  std::string description() const override { return "scripted"; }
  int64_t available_bytes() const override { return 1 << 24; }
  int64_t available_host_bytes() const override { return available_bytes(); }
  Allocation allocate(Pool, int64_t bytes) override {
    return {static_cast<std::byte*>(std::calloc(bytes, 1)), [](std::byte* memory) { std::free(memory); }};
  }
  void reserve(int, int) override {}
  std::optional<std::string> prepare(const Kernel&) override { return {}; }
  std::unique_ptr<Communicator> connect(const Job&, CommunicatorUse) override { return {}; }
  std::unique_ptr<Marks> make_marks(int, bool) override { return {}; }
  void launch(const Kernel& kernel, Stream) override { script_(kernel); }
  void copy(void* to, const void* from, int64_t bytes, Stream) override { std::memcpy(to, from, bytes); }
  void record(int, Stream) override {}
  void wait(int, Stream) override {}
  void synchronize() override {}

 private:
  std::function<void(const Kernel&)> script_;
};

void check_caught(const KernelCase& test, const std::string& fragment,
                  const std::function<void(const Kernel&)>& script) {
  ScriptedDevice device(script);
  const CheckResult result = check_kernel(device, test);
  CAPTURE(fragment, result.message);
  CHECK(result.verdict == Verdict::failed);
  CHECK(result.message.find(fragment) != std::string::npos);
}

// Runs a correct GELU, and then the damage.
void check_gelu_caught(const std::string& fragment, const std::function<void(float* x, float* y)>& damage) {
  check_caught({Activate{ActivationFunction::gelu_tanh, 5000, DType::f32, present, present}}, fragment,
               [&](const Kernel& kernel) {
                 run_reference(kernel);
                 damage(std::get<Activate>(kernel).x.as<float>(), std::get<Activate>(kernel).y.as<float>());
               });
}

}  // namespace

TEST_CASE("the CPU device passes every awkward case", "[selftest]") {
  const auto device = open_device({.kind = DeviceKind::cpu}, Job::world());
  std::set<size_t> kinds;
  for (const KernelCase& test : kernel_cases(CaseSizes::awkward)) {
    const CheckResult result = check_kernel(*device, test);
    INFO(test.name() << ": " << result.message);
    CHECK(result.verdict == Verdict::passed);
    kinds.insert(test.kernel.index());
  }
  CHECK(kinds.size() == std::variant_size_v<Kernel>);
}

TEST_CASE("the kernel check catches a faulty device", "[selftest]") {
  check_gelu_caught("y[77] is", [](float*, float* y) { y[77] += 3e-4F; });
  check_gelu_caught("by norm, above",
                    [](float*, float* y) { std::for_each(y, y + 5000, [](float& v) { v *= 1.00003F; }); });
  check_gelu_caught("outside y", [](float* x, float* y) { y[5000] = x[5000]; });
  check_gelu_caught("outside y", [](float*, float* y) { y[-1] += 1; });
  check_gelu_caught("x is an input, but was changed", [](float* x, float*) { x[9] = 0; });
  check_gelu_caught("out of order", [](float*, float*) { fail("out of order"); });
  int runs = 0;
  check_gelu_caught("a second run gave other bits in y", [&](float*, float* y) {
    if (++runs == 2) y[3] = std::nextafter(y[3], 9.0F);
  });
  check_caught({Activate{ActivationFunction::gelu_tanh, 50, DType::bf16, present, present}}, "y[49] is",
               [](const Kernel& kernel) {
                 Activate shortened = std::get<Activate>(kernel);
                 --shortened.count;
                 run_reference(shortened);
               });
  check_caught({Zero{7, present}}, "byte 6 of out is wrong", [](const Kernel& kernel) {
    run_reference(Zero{6, std::get<Zero>(kernel).out});
  });
}

TEST_CASE("the kernel check catches a product in TF32", "[selftest]") {
  check_caught({check::forward_matmul(8, 768, 8, DType::f32)}, "by norm", [](const Kernel& kernel) {
    Matmul k = std::get<Matmul>(kernel);
    std::vector<uint32_t> a(k.a.as<uint32_t>(), k.a.as<uint32_t>() + k.m * k.k);
    for (uint32_t& bits : a) bits = (bits + 0x1000) & ~0x1fffU;
    k.a = Ref::at(a.data());
    run_reference(k);
  });
}

TEST_CASE("an enlarged case is checked in its last rows and its sums", "[selftest]") {
  const check::NormOptions options{true, true, true, true};
  const KernelCase test{.kernel = check::norm_backward(3, 20, DType::f32, options),
                        .enlarged = check::norm_backward(21, 20, DType::f32, options)};
  ScriptedDevice device(run_reference);
  CHECK(check_kernel(device, test).verdict == Verdict::passed);
  check_caught(test, "dx[40] is", [](const Kernel& kernel) {
    NormBackward shortened = std::get<NormBackward>(kernel);
    --shortened.rows;
    run_reference(shortened);
  });
  const KernelCase sums{.kernel = ChannelSum{{3, 20, 1, DType::f32}, present, present},
                        .enlarged = ChannelSum{{3000, 20, 1, DType::f32}, present, present}};
  check_caught(sums, "by norm", [](const Kernel& kernel) {
    ChannelSum one_block_short = std::get<ChannelSum>(kernel);
    one_block_short.shape.outer -= 3;
    run_reference(one_block_short);
  });
  for (const KernelCase& huge : kernel_cases(CaseSizes::huge)) {
    CAPTURE(huge.name());
    CHECK(check_kernel(device, huge).verdict == Verdict::skipped);
    const std::vector<Operand> operands = operands_of(huge.enlarged.value_or(huge.kernel));
    CHECK(std::ranges::max(operands, {}, &Operand::bytes).bytes / size_of(DType::bf16) > int64_t{1} << 31);
  }
}

TEST_CASE("Sampled outputs agree with the reference, and show a result that is slightly off", "[selftest]") {
  ScriptedDevice sound(run_reference), wrong([](const Kernel& kernel) {
    run_reference(kernel);
    // The first cases of these two have larger terms, and round to bf16.
    const double error =
        std::holds_alternative<Fp8Matmul>(kernel) || std::holds_alternative<FusedMatmul>(kernel) ? 1 : 0.1;
    for (const Operand& operand : operands_of(kernel)) {
      if (operand.access == Access::read || operand.elements.content != Content::real) continue;
      const HostArray values(operand.ref, operand.elements.type);
      values.set(operand.elements.count - 1, values[operand.elements.count - 1] + error);
    }
  });
  std::set<size_t> kinds;
  for (const KernelCase& test : kernel_cases(CaseSizes::awkward)) {
    const auto* product = std::get_if<Matmul>(&test.kernel);
    if (!can_check_samples(test.kernel) || (product != nullptr && product->targets) || test.deviation > 1 ||
        work_of(test.kernel).matmul_operations > 1e7)
      continue;
    const CheckResult result = check_samples(sound, test, 100'000);
    CAPTURE(test.name(), result.message);
    CHECK(result.verdict == Verdict::passed);
    if (kinds.insert(test.kernel.index()).second) CHECK(check_samples(wrong, test, 1).verdict == Verdict::failed);
  }
  CHECK(kinds.size() == 11);
}
