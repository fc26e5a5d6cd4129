#pragma once

#include <span>

#include "tessera/device/reference.hpp"

namespace tessera::reference {

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wnon-template-friend"
#endif

// Declares `run` for any kernel. Its family's file defines that overload, or the program fails to link.
template <class K>
struct Declared : K {
  friend void run(const K& k);
};

double activated(kernels::ActivationFunction function, double x);
double slope_at(kernels::ActivationFunction function, double x);
double log_sum_exp(std::span<const double> values);

bool allows_update(const StepTotals& totals);
// The factor on the gradient.
double clipping(double limit, const StepTotals& totals);

// Does nothing for an absent output.
void write_narrow(const kernels::Fp8Rows& narrow, int64_t rows, int64_t columns, std::span<BFloat16> values);

inline int64_t index_in_line(const kernels::LineShape& shape, int64_t line, int64_t c) {
  return (line / shape.inner * shape.length + c) * shape.inner + line % shape.inner;
}

}  // namespace tessera::reference
