#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels activations(ActivationFunction function, int64_t count, DType type) {
  return each_with_operands(Activate{.function = function, .count = count, .type = type},
                            ActivateBackward{.function = function, .count = count, .type = type, .dx_sums = omitted});
}

Kernels biased_gelus(int64_t rows, int64_t columns, DType type) {
  constexpr auto gelu = ActivationFunction::gelu_tanh;
  return each_with_operands(
      Activate{.function = gelu, .count = rows * columns, .type = type},
      ActivateBackward{.function = gelu, .count = rows * columns, .type = type, .columns = columns});
}

Kernels swiglus(int64_t rows, int64_t width, DType type) {
  return each_with_operands(SwiGlu{.rows = rows, .width = width, .type = type},
                            SwiGluBackward{.rows = rows, .width = width, .type = type});
}

namespace {

void add_activations(Cases& cases, DType type) {
  using enum ActivationFunction;
  for (const ActivationFunction function : {relu, gelu, gelu_tanh, silu, tanh, sigmoid}) {
    for (const int64_t count : {7, 17003}) add(cases, activations(function, count, type));
    for (const double deviation : {1e-3, 50.0}) add(cases, activations(function, 144, type), deviation);
    add(cases, with_operands(ActivateBackward{.function = function, .count = 9 * 48, .type = type, .columns = 48}));
  }
  add_unaligned(cases, activations(silu, 48, type));
  add_row_cases(cases, type, biased_gelus);
  add_row_cases(cases, type, [](int64_t rows, int64_t columns, DType real) {
    return Kernels{activations(gelu_tanh, rows * columns, real).back()};
  });
}

void add_leaky_relus(Cases& cases, DType type) {
  add_row_cases(cases, type, [](int64_t rows, int64_t columns, DType real) {
    return each_with_operands(LeakyRelu{.count = rows * columns, .type = real, .slope = 0.2F});
  });
}

void add_swiglus(Cases& cases, DType type) {
  add_row_cases(cases, type, swiglus);
  using enum ActivationFunction;
  for (const ActivationFunction function : {relu, gelu, gelu_tanh, tanh, sigmoid}) {
    for (const int64_t width : {7, 48}) {
      add(cases, each_with_operands(SwiGlu{.rows = 5, .width = width, .type = type, .function = function},
                                    SwiGluBackward{.rows = 5, .width = width, .type = type, .function = function}));
    }
  }
}

}  // namespace

Checks<Activate> checks(const Activate&) { return {.add_cases = in_each_type<add_activations>}; }
Checks<ActivateBackward> checks(const ActivateBackward&) { return {.add_cases = in_each_type<add_activations>}; }
Checks<LeakyRelu> checks(const LeakyRelu&) { return {.add_cases = in_each_type<add_leaky_relus>}; }
Checks<SwiGlu> checks(const SwiGlu&) { return {.add_cases = in_each_type<add_swiglus>}; }
Checks<SwiGluBackward> checks(const SwiGluBackward&) { return {.add_cases = in_each_type<add_swiglus>}; }

}  // namespace tessera::check
