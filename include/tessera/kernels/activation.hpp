#pragma once

#include <type_traits>
#include <utility>

#include "tessera/core/dtype.hpp"
#include "tessera/kernels/operand.hpp"

namespace tessera::kernels {

enum class ActivationFunction : uint8_t { relu, exact_gelu, silu, tanh };

constexpr const char* function_name(ActivationFunction function) {
  constexpr const char* names[] = {"relu", "gelu", "silu", "tanh"};
  return names[static_cast<int>(function)];
}

// Then the backward pass needs the output, and not the input.
constexpr bool slope_follows_from_output(ActivationFunction function) {
  return function == ActivationFunction::relu || function == ActivationFunction::tanh;
}

// Calls `body` with the curve as a compile-time constant.
template <class Body>
void with_function(ActivationFunction function, Body&& body) {
  switch (function) {
    case ActivationFunction::relu: return body(std::integral_constant<ActivationFunction, ActivationFunction::relu>{});
    case ActivationFunction::exact_gelu:
      return body(std::integral_constant<ActivationFunction, ActivationFunction::exact_gelu>{});
    case ActivationFunction::silu: return body(std::integral_constant<ActivationFunction, ActivationFunction::silu>{});
    case ActivationFunction::tanh: return body(std::integral_constant<ActivationFunction, ActivationFunction::tanh>{});
  }
}

struct Activate {
  static constexpr const char* name = "activate";
  ActivationFunction function{};
  int64_t count = 0;
  DType type{};
  Ref x, y;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, k.count * size_of(k.type));
    visit("y", k.y, Access::write, k.count * size_of(k.type));
  }
  std::pair<Ref, Ref> in_place() const { return {x, y}; }
  bool operator==(const Activate&) const = default;
};

struct ActivateBackward {
  static constexpr const char* name = "activate_backward";
  ActivationFunction function{};
  int64_t count = 0;
  DType type{};
  Ref saved;  // y if the slope follows from the output, otherwise x
  Ref dy, dx;

  static void operands(auto& k, auto&& visit) {
    visit("saved", k.saved, Access::read, k.count * size_of(k.type));
    visit("dy", k.dy, Access::read, k.count * size_of(k.type));
    visit("dx", k.dx, Access::write, k.count * size_of(k.type));
  }
  std::pair<Ref, Ref> in_place() const { return {dy, dx}; }
  bool operator==(const ActivateBackward&) const = default;
};

}  // namespace tessera::kernels
