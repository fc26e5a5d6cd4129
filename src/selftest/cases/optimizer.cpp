#include <cmath>
#include <limits>

#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

OptimizerStep optimizer_step(int64_t count, Optimizer optimizer, float clip_norm, Ref rounded) {
  const bool adam = optimizer == Optimizer::adamw;
  return with_operands(OptimizerStep{.count = count,
                                     .adam = adam,
                                     .beta1 = optimizer == Optimizer::sgd ? 0 : 0.9,
                                     .beta2 = adam ? 0.95 : 0,
                                     .epsilon = 1e-2F,
                                     .weight_decay = 0.1F,
                                     .clip_norm = clip_norm,

                                     .first_moment = present_if(optimizer != Optimizer::sgd),
                                     .second_moment = present_if(adam),
                                     .rounded = rounded});
}

namespace {

void add_optimizers(Cases& cases) {
  constexpr double infinity = std::numeric_limits<double>::infinity(), nan = std::numeric_limits<double>::quiet_NaN();
  for (const Optimizer optimizer : {Optimizer::adamw, Optimizer::momentum, Optimizer::sgd}) {
    for (const Ref rounded : {omitted, present}) {
      for (const int64_t count : {1, 12, 1027, 40000}) add(cases, optimizer_step(count, optimizer, 1, rounded));
      // Clipping off, and on with a limit that the gradient's norm is below.
      for (const float clip_norm : {0.0F, 100.0F}) add(cases, optimizer_step(64, optimizer, clip_norm, rounded));
    }
    for (const StepTotals totals : {StepTotals{nan, 1}, {infinity, 1}, {1, nan}, {1, infinity}}) {
      cases.push_back({.kernel = optimizer_step(67, optimizer), .totals = totals});
    }
  }
  add_unaligned(cases, optimizer_step(96, Optimizer::adamw));
}

void set_optimizer_state(const OptimizerStep& k, Inputs& inputs) {
  inputs.set(k.totals, inputs.test().totals);
  inputs.transform(k.second_moment, [](double moment) { return std::abs(moment); });
}

}  // namespace

Checks<OptimizerStep> checks(const OptimizerStep&) {
  return {
      .add_cases = add_optimizers, .adjust_inputs = set_optimizer_state, .tolerance = update_tolerance<OptimizerStep>};
}

}  // namespace tessera::check
