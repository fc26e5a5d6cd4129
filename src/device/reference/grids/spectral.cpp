#include <complex>
#include <vector>

#include "../run.hpp"

namespace tessera::reference {

void run(const kernels::MixModes& k) {
  using Complex = std::complex<double>;
  using Result = kernels::MixModes::Result;
  const auto in_spectrum = [&](const Ref& spectrum, int64_t vector, int64_t mode) {
    float* real = spectrum.as<float>() + 2 * vector * k.modes + mode;
    return std::pair(real, real + k.modes);
  };
  const auto in_weights = [&](int64_t vector, int64_t mode) {
    float* real = k.weight.as<float>() + 2 * (vector * k.modes + mode);
    return std::pair(real, real + 1);
  };
  const auto value = [](std::pair<float*, float*> parts) { return Complex(*parts.first, *parts.second); };
  const int64_t results =
      k.result == Result::y ? k.samples * k.out : k.in * (k.result == Result::x ? k.samples : k.out);
  for (int64_t mode = 0; mode < k.modes; ++mode) {
    std::vector<Complex> sums(results);
    for (int64_t term = 0; term < k.samples * k.in * k.out; ++term) {
      const int64_t x = term / k.out, w = term % (k.in * k.out), y = x / k.in * k.out + term % k.out;
      if (k.result == Result::y) sums[y] += value(in_spectrum(k.x, x, mode)) * value(in_weights(w, mode));
      if (k.result == Result::x) sums[x] += value(in_spectrum(k.y, y, mode)) * conj(value(in_weights(w, mode)));
      if (k.result == Result::weight)
        sums[w] += conj(value(in_spectrum(k.x, x, mode))) * value(in_spectrum(k.y, y, mode));
    }
    for (int64_t i = 0; i < results; ++i) {
      const bool adds = k.result == Result::weight;
      const auto parts = adds ? in_weights(i, mode) : in_spectrum(k.result == Result::x ? k.x : k.y, i, mode);
      const Complex total = sums[i] + (adds ? value(parts) : 0);
      *parts.first = static_cast<float>(total.real());
      *parts.second = static_cast<float>(total.imag());
    }
  }
}

}  // namespace tessera::reference
