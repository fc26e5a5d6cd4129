#pragma once

#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/shapes.hpp"

namespace tessera::kernels {

// A sparse linear map along one axis, which pads, crops, interpolates or averages:
// out[o,j,i] = the sum over t of weights[j,t] * in[o, sources[j,t], i].
// A term whose weight is 0 is left out, and a j whose first weight is 0 gives `fill`.
struct Resample {
  static constexpr const char* name = "resample";
  static constexpr Category category = Category::elementwise;
  LineShape shape;  // Of `in`.
  int64_t out_length = 0, taps = 0;
  // These j are a plain copy of `in` from `first_copied` on, and have no rows in the tables.
  Range copied;
  int64_t first_copied = 0;
  float fill = 0;
  Ref sources, weights, in, out;

  TESSERA_SHARED LineShape out_shape() const { return {shape.outer, out_length, shape.inner, shape.type}; }
  int64_t table_size() const { return std::max<int64_t>(out_length - copied.size(), 1) * taps; }
  // These two are for a j that is not copied.
  TESSERA_SHARED int64_t first_term(int64_t j) const { return (j < copied.begin ? j : j - copied.size()) * taps; }
  // `line` is in[o, 0, i].
  template <class T>
  TESSERA_SHARED float mixed(const T* line, int64_t j) const {
    const float* own = weights.as<float>() + first_term(j);
    float sum = own[0] == 0 ? fill : 0;
    for (int64_t t = 0; own[0] != 0 && t < taps; ++t) {
      if (own[t] != 0) sum += own[t] * static_cast<float>(line[sources.as<int32_t>()[first_term(j) + t] * shape.inner]);
    }
    return sum;
  }

  static void operands(auto& k, auto&& visit) {
    visit("sources", k.sources, Access::read, indices(k.table_size(), k.shape.length));
    visit("weights", k.weights, Access::read, floats(k.table_size()));
    visit("in", k.in, Access::read, reals(k.shape));
    visit("out", k.out, Access::write, reals(k.out_shape()));
  }
  KernelWork work() const {
    return vector_work(taps * (shape.inner == 1 ? 40 : 2), shape.lines() * (out_length - copied.size()));
  }
  std::string details() const {
    return format_text("{} to {} taps={} copied={}-{} from {} fill={}",
                       {shape.details(), out_length, taps, copied.begin, copied.end, first_copied, fill});
  }
  bool operator==(const Resample&) const = default;
};

}  // namespace tessera::kernels
