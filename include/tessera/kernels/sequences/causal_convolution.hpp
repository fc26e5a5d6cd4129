#pragma once

#include "tessera/kernels/activation.hpp"

namespace tessera::kernels {

// Tokens as [samples, sequence, channels]. Each channel has its own taps, of which the last meets the token itself.
struct CausalWindow {
  static constexpr int64_t most_taps = 16;
  int64_t samples = 0, sequence = 0, channels = 0, taps = 0;
  Ref positions;  // Optional i32 [samples, sequence]. A token sees no earlier document.

  TESSERA_SHARED int64_t tokens() const { return samples * sequence; }
  TESSERA_SHARED int64_t elements() const { return tokens() * channels; }
  // How many tokens it sees, itself included.
  TESSERA_SHARED int64_t seen(int64_t token) const {
    int64_t earlier = token % sequence;
    if (positions && positions.as<int32_t>()[token] < earlier) earlier = positions.as<int32_t>()[token];
    return earlier < taps ? earlier + 1 : taps;
  }
  // The weight of the token `back` places earlier.
  TESSERA_SHARED int64_t tap(int64_t channel, int64_t back) const { return channel * taps + taps - 1 - back; }

  std::string details() const {
    return format_text("{}x{}x{} taps={}", {samples, sequence, channels, taps}) + text_if(positions, " packed");
  }
  bool operator==(const CausalWindow&) const = default;
};

void causal_convolution_inputs(auto& k, auto&& visit) {
  visit("positions", k.window.positions, Access::read, indices(k.window.tokens(), k.window.sequence));
  visit("x", k.x, Access::read, reals(k.type, k.window.elements()));
  visit("weight", k.weight, Access::read, floats(k.window.channels * k.window.taps));
}

// y = f(the depthwise convolution of x)
struct CausalConvolution {
  static constexpr const char* name = "causal_convolution";
  static constexpr Category category = Category::convolution;
  CausalWindow window;
  ActivationFunction function{};
  DType type{};
  Ref x, weight, y;

  static void operands(auto& k, auto&& visit) {
    causal_convolution_inputs(k, visit);
    visit("y", k.y, Access::write, reals(k.type, k.window.elements()));
  }
  KernelWork work() const { return vector_work(30 + 4 * window.taps, window.elements()); }
  std::string details() const { return format_text("{} {} {}", {window.details(), function_name(function), type}); }
  bool operator==(const CausalConvolution&) const = default;
};

// It forms the convolution again, so that only x is saved.
struct CausalConvolutionBackward {
  static constexpr const char* name = "causal_convolution_backward";
  static constexpr Category category = Category::convolution;
  CausalWindow window;
  ActivationFunction function{};
  DType type{};
  Ref x, weight, dy;
  Ref dx, dweight;  // Each is optional.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    causal_convolution_inputs(k, visit);
    visit("dy", k.dy, Access::read, reals(k.type, k.window.elements()));
    visit("dx", k.dx, Access::write, reals(k.type, k.window.elements()));
    visit("dweight", k.dweight, Access::update, floats(k.window.channels * k.window.taps));
  }
  KernelWork work() const { return vector_work(35 + 12 * window.taps, window.elements()); }
  std::string details() const {
    return format_text("{} {} {}", {window.details(), function_name(function), type}) + text_if(dx, " input") +
           text_if(dweight, " weight");
  }
  bool operator==(const CausalConvolutionBackward&) const = default;
};

}  // namespace tessera::kernels
