#pragma once

#include <algorithm>
#include <vector>

#include "../run.hpp"

namespace tessera::reference {

// Calls visit(pixel of x, tap) for what the window of this pixel of y covers, but for padding.
template <class Visit>
void for_window(const kernels::WindowShape& s, int64_t out_pixel, const Visit& visit) {
  std::array<int64_t, 3> start{}, first{}, last{};  // The window's corner, and its taps that lie within the image.
  for (const int i : {2, 1, 0}) {
    const kernels::WindowAxis& axis = s.axes[i];
    start[i] = out_pixel % axis.out() * axis.stride - axis.padding;
    first[i] = ceil_divide(std::max<int64_t>(-start[i], 0), axis.dilation);
    last[i] = std::min(axis.kernel, ceil_divide(std::max<int64_t>(axis.size - start[i], 0), axis.dilation)) - 1;
    out_pixel /= axis.out();
  }
  for (int64_t d = first[0]; d <= last[0]; ++d) {
    for (int64_t r = first[1]; r <= last[1]; ++r) {
      const int64_t row = (start[0] + d * s.depth().dilation) * s.rows().size + start[1] + r * s.rows().dilation;
      const int64_t pixel = row * s.columns().size + start[2], tap = (d * s.rows().kernel + r) * s.columns().kernel;
      for (int64_t c = first[2]; c <= last[2]; ++c) visit(pixel + c * s.columns().dilation, tap + c);
    }
  }
}

inline void store(const HostArray& array, const std::vector<double>& values) {
  for (int64_t i = 0; i < std::ssize(values); ++i) array.set(i, values[i]);
}

}  // namespace tessera::reference
