#include <cstring>
#include <new>

#include "tessera/device/local_device.hpp"
#include "tessera/device/reference.hpp"

namespace tessera {
namespace {

class PassedMarks final : public Marks {
 public:
  void place(int /*mark*/, Stream /*stream*/) override {}
  bool passed(int /*mark*/) override { return true; }
  double seconds_between(int /*first*/, int /*second*/) const override { return 0; }
};

// All work is done when it is issued.
class ReferenceDevice final : public Device {
 public:
  Target target() const override { return {}; }
  std::string description() const override { return "the reference kernels"; }
  int64_t available_bytes() const override { return INT64_MAX; }
  int64_t available_host_bytes() const override { return INT64_MAX; }

  Allocation allocate(Pool /*pool*/, int64_t bytes) override {
    constexpr std::align_val_t alignment{buffer_alignment};
    return {new (alignment) std::byte[bytes](), [](std::byte* start) { operator delete[](start, alignment); }};
  }
  void reserve(int /*streams*/, int /*events*/) override {}
  std::optional<std::string> prepare(const Kernel& /*kernel*/) override { return std::nullopt; }
  std::unique_ptr<Communicator> connect(const Job& /*group*/, CommunicatorUse /*use*/) override {
    fail("the reference runs on one rank");
  }
  std::unique_ptr<Marks> make_marks(int /*count*/, bool /*timed*/) override { return std::make_unique<PassedMarks>(); }

  void launch(const Kernel& kernel, Stream /*stream*/) override { run_reference(kernel); }
  void copy(void* to, const void* from, int64_t bytes, Stream /*stream*/) override { std::memcpy(to, from, bytes); }
  void record(int /*event*/, Stream /*stream*/) override {}
  void wait(int /*event*/, Stream /*stream*/) override {}
  void synchronize() override {}
};

}  // namespace

std::unique_ptr<Device> open_reference_device() { return std::make_unique<ReferenceDevice>(); }

}  // namespace tessera
