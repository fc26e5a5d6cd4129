#include "tessera/execute/check.hpp"

#include "catch.hpp"
#include "planner/plans.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/device/reference.hpp"
#include "tessera/execute/start_up_policy.hpp"

using namespace tessera;

namespace {

// The CPU device, with `damage` done after each kernel. A library stands behind its products until that is avoided.
class DamagedDevice : public Device {
 public:
  using Damage = std::function<void(const Kernel&, bool by_library)>;

  DamagedDevice(Damage damage, bool has_library) : damage_(std::move(damage)), has_library_(has_library) {}

  Target target() const override { return cpu_->target(); }
  std::string description() const override { return "a damaged card"; }
  int64_t available_bytes() const override { return cpu_->available_bytes(); }
  int64_t available_host_bytes() const override { return cpu_->available_host_bytes(); }
  Allocation allocate(Pool pool, int64_t bytes) override { return cpu_->allocate(pool, bytes); }
  void reserve(int streams, int events) override { cpu_->reserve(streams, events); }
  std::optional<std::string> prepare(const Kernel& kernel) override { return cpu_->prepare(kernel); }
  std::string fast_path(const Kernel& kernel) override {
    return has_library_ && std::holds_alternative<kernels::Matmul>(kernel) ? "the library" : "";
  }
  std::set<std::string> slow_paths() const override { return slow; }
  void avoid(const std::set<std::string>& paths) override { has_library_ &= !paths.contains("the library"); }
  std::unique_ptr<Communicator> connect(const Job& group, CommunicatorUse use) override {
    return cpu_->connect(group, use);
  }
  std::unique_ptr<Marks> make_marks(int count, bool timed) override { return cpu_->make_marks(count, timed); }
  void launch(const Kernel& kernel, Stream stream) override {
    cpu_->launch(kernel, stream);
    damage_(kernel, !fast_path(kernel).empty());
  }
  void copy(void* to, const void* from, int64_t bytes, Stream stream) override { cpu_->copy(to, from, bytes, stream); }
  void record(int event, Stream stream) override { cpu_->record(event, stream); }
  void wait(int event, Stream stream) override { cpu_->wait(event, stream); }
  void synchronize() override { cpu_->synchronize(); }

  std::set<std::string> slow;

 private:
  std::unique_ptr<Device> cpu_ = open_device({.kind = DeviceKind::cpu, .threads = 1}, Job::world());
  Damage damage_;
  bool has_library_;
};

constexpr int64_t real_width = 256;

CheckReport check_with(DamagedDevice::Damage damage, bool has_library = false, std::set<std::string> slow = {}) {
  const Job& job = Job::world();
  test::Asked asked(job.size(), fmt::format("model.layers=4 model.width={} model.heads=4 model.kv_heads=2 "
                                            "model.ffn_width=512 model.vocab_size=300 data.sequence_length=64 "
                                            "train.batch_size=6 parallel.data={} parallel.sharding=megatron",
                                            real_width, job.size()));
  asked.request.resources.target = {DeviceKind::cpu};
  DamagedDevice device(std::move(damage), has_library);
  device.slow = std::move(slow);
  Executor executor(device, job, {}, 0, 0);
  return check_plan(asked.request, plan_model(asked.request), device, executor, job);
}

// Its real outputs are a hundredth too large.
void enlarge(const Kernel& kernel) {
  for (const Operand& operand : operands_of(kernel)) {
    if (operand.access == Access::read || operand.elements.content != Content::real) continue;
    const HostArray values(operand.ref, operand.elements.type);
    for (int64_t index = 0; index < operand.elements.count; ++index) values.set(index, 1.01 * values[index]);
  }
}

bool is_real_product(const Kernel& kernel) {
  const auto* product = std::get_if<kernels::Matmul>(&kernel);
  return product != nullptr && product->k == real_width && product->n == 2 * real_width;
}

bool failure_has(const CheckReport& report, const std::string& text) {
  UNSCOPED_INFO(report.failure);
  return report.failure.find(text) != std::string::npos;
}

}  // namespace

TEST_CASE("A check names a wrong kernel, with its rank and device", "[check]") {
  CHECK(check_with([](const Kernel&, bool) {}).failure.empty());
  const int last = Job::world().size() - 1;
  for (const std::string name : {"swiglu_backward", "optimizer_step", "attention"}) {
    const CheckReport report = check_with([&](const Kernel& kernel, bool) {
      if (name_of(kernel) == name && Job::world().rank() == last) enlarge(kernel);
    });
    CHECK(report.failure.starts_with("the kernel " + name + " "));
    CHECK(failure_has(report, fmt::format("on rank {} (", last)));
    CHECK(failure_has(report, "a damaged card"));
    CHECK(failure_has(report, "right on other ranks") == (last > 0));
  }
}

TEST_CASE("A check finds an algorithm that is wrong only at the real sizes, and does without it", "[check]") {
  const auto in_library = [](const Kernel& kernel, bool by_library) {
    if (by_library && is_real_product(kernel)) enlarge(kernel);
  };
  const CheckReport mended = check_with(in_library, true);
  CHECK(mended.failure.empty());
  CHECK(mended.avoided_paths == std::set<std::string>{"the library"});

  const auto anywhere = [](const Kernel& kernel, bool) {
    if (is_real_product(kernel)) enlarge(kernel);
  };
  const CheckReport lost = check_with(anywhere, true);
  CHECK(lost.failure.starts_with("the kernel matmul "));
  CHECK(failure_has(lost, fmt::format("k={}", real_width)));
}

TEST_CASE("All ranks do without a fast path that one of them has found slow", "[check]") {
  std::set<std::string> slow;
  if (Job::world().rank() == Job::world().size() - 1) slow.insert("the library");
  bool last_by_library = true;
  const auto watch = [&](const Kernel& kernel, bool by_library) {
    if (is_real_product(kernel)) last_by_library = by_library;
  };
  const CheckReport report = check_with(watch, true, slow);
  CHECK(report.failure.empty());
  CHECK(report.avoided_paths == std::set<std::string>{"the library"});
  CHECK(!last_by_library);
}

TEST_CASE("A check finds what goes wrong only within a step", "[check]") {
  const auto in_steps = [&](const std::function<void(const Kernel&)>& damage) {
    return [damage](const Kernel& kernel, bool) {
      const bool is_training = std::string_view(current_progress().activity).starts_with("training");
      if (is_training && name_of(kernel) == "swiglu_backward") damage(kernel);
    };
  };
  CHECK(check_with(in_steps(enlarge)).failure.starts_with("the miniature's gradient of model."));

  bool struck = false;
  const auto flip_once = [&](const Kernel& kernel) {
    if (!std::exchange(struck, true)) *operands_of(kernel).back().ref.as<uint32_t>() ^= 1U << 8;
  };
  CHECK(check_with(in_steps(flip_once)).failure.starts_with("the miniature gave other bits"));
}

TEST_CASE("A check is due unless the plan has passed on the same executable, cards and libraries", "[check]") {
  PlannedModel model{.reused = true, .checked_on = "here"};
  CHECK(!check_is_due({}, model, "here"));
  CHECK(check_is_due({}, model, "elsewhere"));
  CHECK(check_is_due(true, model, "here"));
  model.reused = false;
  CHECK(check_is_due({}, model, "here"));
}
