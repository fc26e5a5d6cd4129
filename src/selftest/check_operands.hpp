#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "tessera/selftest/kernel_check.hpp"

namespace tessera::check {

using Bytes = std::vector<std::byte>;

// The case's kernel with a slot for each operand, in order. In place, the output takes the slot of the input.
Kernel with_slots(Kernel kernel, bool in_place);
Kernel bound_to(Kernel kernel, std::vector<Bytes>& slots);

// Signalling NaNs in f32 and bf16, another for each slot, so that even a stray copy or sum of them changes the bits.
Bytes poison(int slot, int64_t bytes);

// Neighbours mostly differ.
std::vector<float> random_fp8_scales(uint64_t key, int64_t count);
// Those that repeat in an 8-bit operand whose values are a repeated block.
inline std::vector<float> repeated_fp8_scales(int slot) { return random_fp8_scales(slot, 251); }

// A case's random operands, for a kernel's own rules to adjust. An absent operand is left alone.
class Inputs {
 public:
  Inputs(const KernelCase& test, int64_t byte_limit);

  const KernelCase& test() const { return test_; }
  std::span<int32_t> indices(const Ref& operand);
  void transform(const Ref& operand, double (*function)(double));
  template <class T>
  void set(const Ref& operand, const T& value) {
    if (operand) std::memcpy(slots_.at(operand.slot).data(), &value, sizeof value);
  }
  std::vector<Bytes> release() { return std::move(slots_); }

 private:
  const KernelCase& test_;
  std::vector<Operand> operands_;
  std::vector<Bytes> slots_;
};

// By slot: seeded random inputs, and poison for outputs. Those of real numbers are cut short at `byte_limit`.
std::vector<Bytes> random_operands(const KernelCase& test, int64_t byte_limit);

// Replaces the inputs that a forward kernel would have left.
void fill_saved_values(const Kernel& bound);

}  // namespace tessera::check
