#pragma once

#include "tessera/kernels/description.hpp"

namespace tessera::kernels {

// For each Fourier mode, the complex product y[samples, out] = x[samples, in] weight[in, out], or one of its gradients.
// All is f32. Spectra are [samples, channels, 2, modes], and weights are [in, out, modes, 2], as PyTorch stores them.
struct MixModes {
  static constexpr const char* name = "mix_modes";
  static constexpr Category category = Category::matmul;
  // The operand that is computed. Where that is not y, it and y are gradients, and the weight's is added to.
  enum class Result : uint8_t { y, x, weight };

  int64_t samples = 0, in = 0, out = 0, modes = 0;
  Result result{};
  Ref x, weight, y;

  // A matrix of vectors of modes.
  struct Factor {
    float* data;
    int64_t row_stride, column_stride;
    float sign;  // On the imaginary parts.

    TESSERA_SHARED float* at(int64_t row, int64_t column) const {
      return data + row * row_stride + column * column_stride;
    }
  };
  // c[m,n] = a[m,k] b[k,n]
  struct Product {
    int64_t m, n, k;
    Factor a, b, c;
  };
  Product product() const {
    const int64_t vector = 2 * modes;
    const Factor xs{x.as<float>(), in * vector, vector, 1}, ys{y.as<float>(), out * vector, vector, 1},
        weights{weight.as<float>(), out * vector, vector, 1};
    const auto adjoint = [](const Factor& own) { return Factor{own.data, own.column_stride, own.row_stride, -1}; };
    if (result == Result::y) return {samples, out, in, xs, weights, ys};
    if (result == Result::x) return {samples, in, out, ys, adjoint(weights), xs};
    return {in, out, samples, adjoint(xs), ys, weights};
  }

  static void operands(auto& k, auto&& visit) {
    const auto access = [&](Result own, Access writing) { return k.result == own ? writing : Access::read; };
    visit("x", k.x, access(Result::x, Access::write), floats(2 * k.samples * k.in * k.modes));
    visit("weight", k.weight, access(Result::weight, Access::update), floats(2 * k.in * k.out * k.modes));
    visit("y", k.y, access(Result::y, Access::write), floats(2 * k.samples * k.out * k.modes));
  }
  KernelWork work() const { return vector_work(8, samples * in * out * modes); }
  std::string details() const {
    return format_text("{}x{} to {} modes={}", {samples, in, out, modes}) +
           text_if(result == Result::x, " input gradient") + text_if(result == Result::weight, " weight gradient");
  }
  bool operator==(const MixModes&) const = default;
};

}  // namespace tessera::kernels
