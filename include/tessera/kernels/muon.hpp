#pragma once

#include "tessera/kernels/description.hpp"

// The parts of torch.optim.Muon other than its products. As with OptimizerStep, weights and momentum stay as they are
// unless both totals are finite.
namespace tessera::kernels {

// Adds the clipped gradient to its running mean, and gives Nesterov's direction: zero in a step that is left out.
struct MuonDirection {
  static constexpr const char* name = "muon_direction";
  static constexpr Category category = Category::optimizer;
  int64_t count = 0;
  DType type{};  // Of the direction.
  float beta = 0;
  float clip_norm = 0;  // 0 is off.
  Ref totals, gradient, momentum, direction;

  static void operands(auto& k, auto&& visit) {
    visit("totals", k.totals, Access::read, scalars<StepTotals>);
    visit("gradient", k.gradient, Access::read, floats(k.count));
    visit("momentum", k.momentum, Access::update, floats(k.count));
    visit("direction", k.direction, Access::write, reals(k.type, k.count));
  }
  KernelWork work() const { return {.vector_operations = 5 * static_cast<double>(count), .never_cached = true}; }
  std::string details() const { return format_text("{} {} clip={}", {count, type, clip_norm}); }
  bool operator==(const MuonDirection&) const = default;
};

// What one Newton-Schulz iteration multiplies a matrix X by: scale * (a I + b A + c A A), for A = X X^T.
// With `normalises`, it is the iteration on X / max(|X|, 1e-7), where |X|^2 is the trace of A.
struct NewtonSchulzFactor {
  static constexpr const char* name = "newton_schulz_factor";
  static constexpr Category category = Category::optimizer;
  static constexpr float a = 3.4445F, b = -4.775F, c = 2.0315F, least_norm = 1e-7F;
  int64_t side = 0;
  DType type{};
  bool normalises = false;
  float scale = 1;
  Ref gram;    // A
  Ref square;  // A A, in f32
  Ref factor;

  static void operands(auto& k, auto&& visit) {
    visit("gram", k.gram, Access::read, reals(k.type, k.side * k.side));
    visit("square", k.square, Access::read, floats(k.side * k.side));
    visit("factor", k.factor, Access::write, reals(k.type, k.side * k.side));
  }
  KernelWork work() const { return vector_work(5, side * side); }
  std::string details() const {
    return format_text("{} {} scale={}", {side, type, scale}) + text_if(normalises, " normalises");
  }
  bool operator==(const NewtonSchulzFactor&) const = default;
};

// weights = (1 - rate * weight_decay) * weights - rate * direction
struct MuonStep {
  static constexpr const char* name = "muon_step";
  static constexpr Category category = Category::optimizer;
  int64_t count = 0;
  DType type{};  // Of the direction.
  float weight_decay = 0;
  Ref step, totals, direction, weights;
  Ref rounded;  // As in OptimizerStep.

  static void operands(auto& k, auto&& visit) {
    visit("step", k.step, Access::read, step_values);
    visit("totals", k.totals, Access::read, scalars<StepTotals>);
    visit("direction", k.direction, Access::read, reals(k.type, k.count));
    visit("weights", k.weights, Access::update, floats(k.count));
    visit("rounded", k.rounded, Access::write, reals(DType::bf16, k.count));
  }
  KernelWork work() const { return {.vector_operations = 3 * static_cast<double>(count), .never_cached = true}; }
  std::string details() const {
    return format_text("{} {} decay={}", {count, type, weight_decay}) + text_if(rounded, " rounded");
  }
  bool operator==(const MuonStep&) const = default;
};

}  // namespace tessera::kernels
