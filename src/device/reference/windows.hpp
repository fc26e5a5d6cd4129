#pragma once

#include <algorithm>
#include <vector>

#include "run.hpp"

namespace tessera::reference {

// Calls visit(pixel of x, tap) for what the window of this pixel of y covers, but for padding.
template <class Visit>
void for_window(const kernels::WindowShape& s, int64_t out_pixel, const Visit& visit) {
  const int64_t top = out_pixel / s.columns.out() * s.rows.stride - s.rows.padding;
  const int64_t left = out_pixel % s.columns.out() * s.columns.stride - s.columns.padding;
  for (int64_t row = std::max<int64_t>(top, 0); row < std::min(top + s.rows.kernel, s.rows.size); ++row) {
    for (int64_t column = std::max<int64_t>(left, 0); column < std::min(left + s.columns.kernel, s.columns.size);
         ++column) {
      visit(row * s.columns.size + column, (row - top) * s.columns.kernel + column - left);
    }
  }
}

inline void store(const HostArray& array, const std::vector<double>& values) {
  for (int64_t i = 0; i < std::ssize(values); ++i) array.set(i, values[i]);
}

}  // namespace tessera::reference
