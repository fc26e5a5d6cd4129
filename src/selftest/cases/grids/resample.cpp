#include "../checks.hpp"

namespace tessera::check {

using namespace kernels;

namespace {

void add_resamplings(Cases& cases, DType type) {
  add_line_cases(cases, type, [](const LineShape& shape) {
    const int64_t length = shape.length;
    return each_with_operands(Resample{.shape = shape, .out_length = length / 2 + 1, .taps = 3},
                              Resample{.shape = shape,
                                       .out_length = length + 5,
                                       .taps = 1,
                                       .copied = {2, 2 + length - length / 3},
                                       .first_copied = length / 3,
                                       .fill = 1.5F});
  });
}

void zero_some_weights(const Resample& k, Inputs& inputs) {
  inputs.transform(k.weights, [](double weight) { return weight < -0.5 ? 0 : weight; });
}

}  // namespace

Checks<Resample> checks(const Resample&) {
  return {.add_cases = in_each_type<add_resamplings>, .adjust_inputs = zero_some_weights};
}

}  // namespace tessera::check
