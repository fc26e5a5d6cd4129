#pragma once

#include <cmath>
#include <span>

#include "../check_operands.hpp"
#include "tessera/device/reference.hpp"
#include "tessera/selftest/check_cases.hpp"

namespace tessera::check {

using Cases = std::vector<KernelCase>;
using Sizes = std::pair<int64_t, int64_t>;

inline constexpr double f32_rounding = 0x1p-24, bf16_rounding = 0x1p-8;

struct Tolerance {
  double norm = 0;     // Relative to the expected values' norm.
  double element = 0;  // Relative to the expected value's size plus the root mean square of them all.
  double ignored = 0;  // An absolute error that counts as none.
};

// For an output of this type: its rounding in bf16, and otherwise some tens of roundings, far less than TF32's 5e-4,
// plus `growth` where errors pile up.
Tolerance usual_tolerance(DType output, double growth = 0);
// The same for a sum of so many products.
Tolerance sum_tolerance(DType output, int64_t terms, DType factors);

template <class K>
Tolerance exact(const K&, const KernelCase&, DType) {
  return {};
}

// An update that is skipped changes no bit.
template <class K>
Tolerance update_tolerance(const K&, const KernelCase& test, DType output) {
  return std::isfinite(test.totals.loss + test.totals.gradient_squares) ? usual_tolerance(output) : Tolerance{};
}

// How the self-test tries one kernel. Only the first member is required.
template <class K>
struct Checks {
  // Small cases that reach every path. Those of other kernels are dropped, so a family can share one function.
  void (*add_cases)(Cases&);
  // Changes the random inputs. The kernel's operands are slots.
  void (*adjust_inputs)(const K&, Inputs&) = nullptr;
  // Replaces the inputs that a forward kernel would have left. The operands are bound to host memory.
  void (*fill_saved)(const K&) = nullptr;
  Tolerance (*tolerance)(const K&, const KernelCase&, DType output) = nullptr;
};

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wnon-template-friend"
#endif

// Declares `checks` for any kernel. Its family's file defines that overload, or the program fails to link.
template <class K>
struct Declared : K {
  friend Checks<K> checks(const K&);
};

template <class K>
Checks<K> checks_of() {
  return checks(Declared<K>{});
}

template <void (*add_cases)(Cases&, DType)>
void in_each_type(Cases& cases) {
  for (const DType type : {DType::f32, DType::bf16}) add_cases(cases, type);
}

// Also in place, where the kernel allows that.
void add(Cases& cases, const Kernel& kernel, double deviation = 1);
void add(Cases& cases, const Kernels& list, double deviation = 1);
// For sizes that suit vector accesses, which any one unaligned operand must then prevent.
void add_unaligned(Cases& cases, const Kernel& kernel, int32_t part = 0);
void add_unaligned(Cases& cases, const Kernels& list);
// The usual awkward sizes, large inputs and unaligned operands, for kernels that work on rows or on lines.
void add_row_cases(Cases& cases, DType type, Kernels (*make)(int64_t rows, int64_t columns, DType));
void add_line_cases(Cases& cases, DType type, Kernels (*make)(const kernels::LineShape&));

// So that a norm's mean matters.
template <class K>
void move_x_off_centre(const K& k, Inputs& inputs) {
  inputs.transform(k.x, [](double x) { return x + 0.5; });
}

// Turns random numbers into each token's place in its document, with long and short documents in every row.
void mark_documents(std::span<int32_t> positions, int64_t sequence);
// Puts the last class, the first, and `unscored` among random targets.
void vary_targets(std::span<int32_t> targets, int64_t classes);
// So that the largest of several values is often not the only one.
void round_to_halves(const Ref& bound, const kernels::LineShape& shape);

}  // namespace tessera::check
