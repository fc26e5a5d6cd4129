#include "check_staging.hpp"

#include <algorithm>

#include "tessera/device/reference.hpp"

namespace tessera::check {
namespace {

constexpr int64_t guard_bytes = 16 * buffer_alignment;

Kernel with_workspace(const KernelCase& test, const Target& target) {
  Kernel kernel = test.enlarged.value_or(test.kernel);
  const int64_t usual = workspace_grant(kernel, target);
  const int64_t bytes = target.kind == DeviceKind::cuda ? test.gpu_workspace_bytes.value_or(usual) : usual;
  if (Workspace* workspace = workspace_of(kernel); workspace != nullptr && bytes > 0) *workspace = {{.slot = 0}, bytes};
  return with_slots(kernel, test.in_place);
}

}  // namespace

bool StagedKernel::fits(const Device& device, const KernelCase& test) {
  std::map<int, int64_t> slots;
  for (const Operand& operand : operands_of(with_workspace(test, device.target())))
    slots[operand.ref.slot] = operand.bytes;
  int64_t total = 0;
  for (const auto& [slot, bytes] : slots) total += bytes;
  // Whole operands have three copies on the host, which on a CPU is the same memory.
  const bool copies_count = device.target().kind == DeviceKind::cpu && !test.enlarged;
  return (copies_count ? 4 * total : total + total / 16) <= device.available_bytes();
}

StagedKernel::StagedKernel(Device& device, const KernelCase& test)
    : device_(device), kernel_(with_workspace(test, device.target())) {
  device.reserve(1, 0);
  std::map<std::string, int64_t> offsets;
  for (const Operand& operand : operands_of(test.kernel)) offsets[operand.name] = operand.ref.offset % buffer_alignment;
  rewrite_operands(kernel_, [&](const Operand& operand) {
    if (!places_.contains(operand.ref.slot)) {
      const int64_t shift = test.shifted == operand.name ? size_of(operand.elements.type) : offsets[operand.name];
      Allocation allocation = device.allocate(Pool::device, shift + operand.bytes + 2 * guard_bytes);
      std::byte* data = allocation.get() + shift + guard_bytes;
      places_.emplace(operand.ref.slot,
                      Place{operand.name, std::move(allocation), data, operand.bytes, operand.elements.matrix});
    }
    return Ref::at(places_.at(operand.ref.slot).data);
  });
}

void StagedKernel::upload(const std::vector<Bytes>& blocks) {
  for (const auto& [slot, place] : places_) {
    const Bytes guard = poison(slot, guard_bytes);
    fill(place.data - guard_bytes, guard_bytes, guard);
    fill(place.data, place.bytes, slot < std::ssize(blocks) ? blocks[slot] : guard);
    if (const int64_t codes = place.matrix.rows * place.matrix.columns;
        codes > 0 && std::ssize(blocks[slot]) <= codes) {
      const std::vector<float> scales = repeated_fp8_scales(slot);
      const auto bytes = std::as_bytes(std::span(scales));
      fill(place.data + codes, place.bytes - codes, {bytes.begin(), bytes.end()});
    }
    fill(place.data + place.bytes, guard_bytes, guard);
  }
}

std::optional<std::string> StagedKernel::prepare() {
  std::optional<std::string> choice = device_.prepare(kernel_);
  device_.synchronize();
  return choice;
}

void StagedKernel::run(int64_t times) {
  for (int64_t i = 0; i < times; ++i) device_.launch(kernel_, compute_stream);
  device_.synchronize();
}

Bytes StagedKernel::download(int slot, int64_t bytes) {
  const Place& place = places_.at(slot);
  return read(place.data + place.bytes - bytes, bytes);
}

double StagedKernel::element(int slot, DType type, int64_t index) {
  Bytes bytes = read(places_.at(slot).data + index * size_of(type), size_of(type));
  return HostArray(bytes.data(), type)[0];
}

void StagedKernel::require_no_overrun() {
  for (const auto& [slot, place] : places_) {
    for (const std::byte* zone : {place.data - guard_bytes, place.data + place.bytes}) {
      if (read(zone, guard_bytes) != poison(slot, guard_bytes)) fail("bytes outside {} were written", place.name);
    }
  }
}

void StagedKernel::fill(std::byte* to, int64_t bytes, const Bytes& block) {
  device_.copy(to, block.data(), std::min(bytes, std::ssize(block)), compute_stream);
  for (int64_t done = std::ssize(block); done < bytes; done *= 2) {
    device_.copy(to + done, to, std::min(done, bytes - done), compute_stream);
  }
  device_.synchronize();
}

Bytes StagedKernel::read(const std::byte* from, int64_t bytes) {
  Bytes values(bytes);
  device_.copy(values.data(), from, bytes, compute_stream);
  device_.synchronize();
  return values;
}

}  // namespace tessera::check
