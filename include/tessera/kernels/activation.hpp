#pragma once

#include <type_traits>

#include "tessera/kernels/description.hpp"

namespace tessera::kernels {

enum class ActivationFunction : uint8_t { relu, gelu, gelu_tanh, silu, tanh, sigmoid };

constexpr const char* function_name(ActivationFunction function) {
  switch (function) {
    case ActivationFunction::relu: return "relu";
    case ActivationFunction::gelu: return "gelu";
    case ActivationFunction::gelu_tanh: return "gelu_tanh";
    case ActivationFunction::silu: return "silu";
    case ActivationFunction::tanh: return "tanh";
    case ActivationFunction::sigmoid: return "sigmoid";
  }
  return "";
}

// Then the backward pass needs the output, and not the input.
constexpr bool slope_follows_from_output(ActivationFunction function) {
  return function == ActivationFunction::relu || function == ActivationFunction::tanh ||
         function == ActivationFunction::sigmoid;
}

// Calls `body` with the function as a compile-time constant.
template <class Body>
void with_function(ActivationFunction function, Body&& body) {
  using F = ActivationFunction;
  switch (function) {
    case F::relu: return body(std::integral_constant<F, F::relu>{});
    case F::gelu: return body(std::integral_constant<F, F::gelu>{});
    case F::gelu_tanh: return body(std::integral_constant<F, F::gelu_tanh>{});
    case F::silu: return body(std::integral_constant<F, F::silu>{});
    case F::tanh: return body(std::integral_constant<F, F::tanh>{});
    case F::sigmoid: return body(std::integral_constant<F, F::sigmoid>{});
  }
}

struct Activate {
  static constexpr const char* name = "activate";
  static constexpr Category category = Category::elementwise;
  ActivationFunction function{};
  int64_t count = 0;
  DType type{};
  Ref x, y;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.type, k.count));
    visit("y", k.y, Access::write, reals(k.type, k.count));
  }
  std::pair<Ref, Ref> in_place() const { return {x, y}; }
  KernelWork work() const { return vector_work(function == ActivationFunction::relu ? 2 : 30, count); }
  std::string details() const { return format_text("{} {} {}", {function_name(function), count, type}); }
  bool operator==(const Activate&) const = default;
};

struct ActivateBackward {
  static constexpr const char* name = "activate_backward";
  static constexpr Category category = Category::elementwise;
  ActivationFunction function{};
  int64_t count = 0;
  DType type{};
  Ref saved;  // y if the slope follows from the output, otherwise x
  Ref dy, dx;
  // Optional f32, added to: the column sums of dx before it is rounded, which are the gradient of a bias on x.
  Ref dx_sums;
  int64_t columns = 0;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("saved", k.saved, Access::read, reals(k.type, k.count));
    visit("dy", k.dy, Access::read, reals(k.type, k.count));
    visit("dx", k.dx, Access::write, reals(k.type, k.count));
    visit("dx_sums", k.dx_sums, Access::update, floats(k.columns));
  }
  std::pair<Ref, Ref> in_place() const { return {dy, dx}; }
  KernelWork work() const {
    if (function == ActivationFunction::gelu_tanh) return vector_work(35, count);
    return vector_work(function == ActivationFunction::relu ? 2 : 30, count);
  }
  std::string details() const {
    return format_text("{} {} {}", {function_name(function), count, type}) + text_if(dx_sums, " sums");
  }
  bool operator==(const ActivateBackward&) const = default;
};

struct LeakyRelu {
  static constexpr const char* name = "leaky_relu";
  static constexpr Category category = Category::elementwise;
  int64_t count = 0;
  DType type{};
  float slope = 0;
  Ref x;
  Ref in, out;  // out = x > 0 ? in : slope * in. With in = x that is the function, and with in = dy its gradient.

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.type, k.count));
    visit("in", k.in, Access::read, reals(k.type, k.count));
    visit("out", k.out, Access::write, reals(k.type, k.count));
  }
  std::pair<Ref, Ref> in_place() const { return {in, out}; }
  KernelWork work() const { return vector_work(3, count); }
  std::string details() const { return format_text("{} {} slope={}", {count, type, slope}); }
  bool operator==(const LeakyRelu&) const = default;
};

inline std::string unless_silu(ActivationFunction function) {
  return function == ActivationFunction::silu ? "" : format_text(" {}", {function_name(function)});
}

// y[r,c] = f(x[r,c]) * x[r,width+c]. Another f than SiLU gives SwiGLU's relatives, such as GeGLU.
struct SwiGlu {
  static constexpr const char* name = "swiglu";
  static constexpr Category category = Category::elementwise;
  int64_t rows = 0, width = 0;
  DType type{};
  Ref x, y;
  ActivationFunction function = ActivationFunction::silu;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.type, 2 * k.rows * k.width));
    visit("y", k.y, Access::write, reals(k.type, k.rows * k.width));
  }
  KernelWork work() const { return vector_work(35, rows * width); }
  std::string details() const { return format_text("{}x{} {}", {rows, width, type}) + unless_silu(function); }
  bool operator==(const SwiGlu&) const = default;
};

struct SwiGluBackward {
  static constexpr const char* name = "swiglu_backward";
  static constexpr Category category = Category::elementwise;
  int64_t rows = 0, width = 0;
  DType type{};
  Ref x, dy, dx;
  ActivationFunction function = ActivationFunction::silu;

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.type, 2 * k.rows * k.width));
    visit("dy", k.dy, Access::read, reals(k.type, k.rows * k.width));
    visit("dx", k.dx, Access::write, reals(k.type, 2 * k.rows * k.width));
  }
  std::pair<Ref, Ref> in_place() const { return {x, dx}; }
  KernelWork work() const { return vector_work(35, rows * width); }
  std::string details() const { return format_text("{}x{} {}", {rows, width, type}) + unless_silu(function); }
  bool operator==(const SwiGluBackward&) const = default;
};

}  // namespace tessera::kernels
