#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cases/checks.hpp"

// Single elements of a large kernel's outputs, from the kernel's definition.
namespace tessera::check {

// An operand that is a short block many times over, so the host knows all of it without holding it.
struct Repeated {
  std::vector<float> block;

  double operator[](int64_t index) const { return block[static_cast<uint64_t>(index) % block.size()]; }
};

struct TermSum {
  double value = 0;
  double squares = 0;  // Of the terms. Rounding errors grow with its root.

  void add(double term) { value += term, squares += term * term; }
};

struct SingleOutputs {
  Ref operand;
  int64_t terms = 1;  // About how many an element takes.
  double tolerance = 0;
  std::function<TermSum(int64_t index)> at;
};

// The kernel's operands are slots, by which `reals` goes. Its indices are bound to host memory. Empty for a kernel
// that has no such form.
std::vector<SingleOutputs> single_outputs(const Kernel& kernel, const std::vector<Repeated>& reals);

}  // namespace tessera::check
