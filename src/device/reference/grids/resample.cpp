#include "../run.hpp"

namespace tessera::reference {

void run(const kernels::Resample& k) {
  const HostArray in(k.in, k.shape.type), out(k.out, k.shape.type), weights(k.weights, DType::f32);
  for (int64_t line = 0; line < k.shape.lines(); ++line) {
    const auto source = [&](int64_t place) { return in[index_in_line(k.shape, line, place)]; };
    for (int64_t j = 0, term = 0; j < k.out_length; ++j) {
      double value = 0;
      if (j >= k.copied.begin && j < k.copied.end) {
        value = source(k.first_copied + j - k.copied.begin);
      } else {
        for (int64_t own = term; own < term + k.taps; ++own) {
          if (weights[own] != 0) value += weights[own] * source(k.sources.as<int32_t>()[own]);
        }
        if (weights[term] == 0) value = k.fill;
        term += k.taps;
      }
      out.set(index_in_line(k.out_shape(), line, j), value);
    }
  }
}

}  // namespace tessera::reference
