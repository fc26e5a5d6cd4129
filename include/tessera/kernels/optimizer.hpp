#pragma once

#include "tessera/kernels/description.hpp"

namespace tessera::kernels {

// One update of torch.optim's AdamW or SGD on f32 arrays, with the gradient clipped as by clip_grad_norm_.
// Weights and moments stay as they are unless both totals are finite.
struct OptimizerStep {
  static constexpr const char* name = "optimizer_step";
  static constexpr Category category = Category::optimizer;
  int64_t count = 0;
  bool adam = true;
  double beta1 = 0;  // For SGD, the momentum.
  double beta2 = 0;  // Both double, because 1 - beta loses digits in fp32.
  float epsilon = 0, weight_decay = 0;
  float clip_norm = 0;  // 0 is off.
  Ref step, totals, gradient, weights;
  Ref first_moment;   // Absent for SGD without momentum.
  Ref second_moment;  // Absent for SGD.
  Ref rounded;        // Optional: the weights as bf16, whether they changed or not.

  static void operands(auto& k, auto&& visit) {
    visit("step", k.step, Access::read, step_values);
    visit("totals", k.totals, Access::read, scalars<StepTotals>);
    visit("gradient", k.gradient, Access::read, floats(k.count));
    visit("weights", k.weights, Access::update, floats(k.count));
    visit("first_moment", k.first_moment, Access::update, floats(k.count));
    visit("second_moment", k.second_moment, Access::update, floats(k.count));
    visit("rounded", k.rounded, Access::write, reals(DType::bf16, k.count));
  }
  KernelWork work() const {
    return {.vector_operations = (adam ? 10 : 3) * static_cast<double>(count), .never_cached = true};
  }
  std::string details() const {
    return format_text(
               "{} {}{} decay={} clip={}",
               {count, adam ? "adamw" : "sgd", text_if(!adam && first_moment, " momentum"), weight_decay, clip_norm}) +
           text_if(rounded, " rounded");
  }
  bool operator==(const OptimizerStep&) const = default;
};

}  // namespace tessera::kernels
