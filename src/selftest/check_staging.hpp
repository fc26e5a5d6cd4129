#pragma once

#include <map>
#include <vector>

#include "check_operands.hpp"

namespace tessera::check {

// A case's kernel on the device, with its workspace, and with each operand between two guard zones.
class StagedKernel {
 public:
  static bool fits(const Device& device, const KernelCase& test);

  StagedKernel(Device& device, const KernelCase& test);

  // Fills each slot by repeating its block, and poisons the workspace and the guard zones.
  void upload(const std::vector<Bytes>& blocks);
  std::optional<std::string> prepare();
  void run(int64_t times);
  // The last `bytes` of a slot.
  Bytes download(int slot, int64_t bytes);
  // One element of a slot.
  double element(int slot, DType type, int64_t index);
  // Fails if an operand's guard zones have changed.
  void require_no_overrun();
  std::string fast_path() { return device_.fast_path(kernel_); }

  // In blocks of that size.
  int64_t repeats(int slot, int64_t block_bytes) const { return places_.at(slot).bytes / block_bytes; }

 private:
  struct Place {
    const char* name;
    Allocation allocation;
    std::byte* data;
    int64_t bytes;
    Fp8Matrix matrix;
  };

  void fill(std::byte* to, int64_t bytes, const Bytes& block);
  Bytes read(const std::byte* from, int64_t bytes);

  Device& device_;
  Kernel kernel_;
  std::map<int, Place> places_;
};

}  // namespace tessera::check
