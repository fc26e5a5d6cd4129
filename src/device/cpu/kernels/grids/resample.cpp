#include <algorithm>

#include "../../parallel.hpp"
#include "../run.hpp"

namespace tessera::cpu {
namespace {

// Vectors run along the inner dimension.
template <class T>
void mix_rows(const kernels::Resample& k, const T* in, int64_t j, T* out) {
  constexpr int64_t block = 256;
  const int64_t inner = k.shape.inner;
  const float* weights = k.weights.as<float>() + k.first_term(j);
  const int32_t* sources = k.sources.as<int32_t>() + k.first_term(j);
  if (weights[0] == 0) return void(std::fill_n(out, inner, T(k.fill)));
  for (int64_t first = 0; first < inner; first += block) {
    const int64_t count = std::min(block, inner - first);
    float sums[block];
    for_lanes(count, [&sums](int64_t i) { sums[i] = 0; });
    for (int64_t t = 0; t < k.taps; ++t) {
      if (weights[t] == 0) continue;
      for_lanes(count, [&sums, weight = weights[t], from = in + sources[t] * inner + first](int64_t i) {
        sums[i] += weight * float(from[i]);
      });
    }
    for_lanes(count, [&sums, to = out + first](int64_t i) { to[i] = T(sums[i]); });
  }
}

}  // namespace

void run(const kernels::Resample& k) {
  const int64_t inner = k.shape.inner;
  with_real_type(k.shape.type, [&]<class T>(T) {
    for_rows(k.shape.outer, k.out_length * inner, [&](int64_t outer) {
      const T* in = k.in.as<T>() + outer * k.shape.length * inner;
      T* out = k.out.as<T>() + outer * k.out_length * inner;
      std::copy_n(in + k.first_copied * inner, k.copied.size() * inner, out + k.copied.begin * inner);
      for (const Range rest : {Range{0, k.copied.begin}, Range{k.copied.end, k.out_length}}) {
        for (int64_t j = rest.begin; j < rest.end; ++j) {
          if (inner == 1) {
            out[j] = T(k.mixed(in, j));
          } else {
            mix_rows(k, in, j, out + j * inner);
          }
        }
      }
    });
  });
}

}  // namespace tessera::cpu
