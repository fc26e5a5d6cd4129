#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "tessera/selftest/kernel_check.hpp"

namespace tessera::check {

using Bytes = std::vector<std::byte>;

// The case's kernel with a slot for each operand, in order. In place, the output takes the slot of the input.
Kernel with_slots(Kernel kernel, bool in_place);
Kernel bound_to(Kernel kernel, std::vector<Bytes>& slots);

// Whether it only copies or clears, whatever the type. Its operands then count as bf16.
bool moves_bytes(const Kernel& kernel);
DType element_type(const Kernel& kernel, std::string_view operand);

// Signalling NaNs in f32 and bf16, another for each slot, so that even a stray copy or sum of them changes the bits.
Bytes poison(int slot, int64_t bytes);

// By slot: seeded random inputs, and poison for outputs. Those of real numbers are cut short at `byte_limit`.
std::vector<Bytes> random_operands(const KernelCase& test, int64_t byte_limit);

// Replaces the inputs that a forward kernel would have left.
void fill_saved_values(const Kernel& bound);

}  // namespace tessera::check
