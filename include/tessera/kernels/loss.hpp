#pragma once

#include "tessera/kernels/description.hpp"

namespace tessera::kernels {

// log_sums[r] = logsumexp(logits[r,:]) on a shard that holds the classes from *part * columns on. Those from `classes`
// on are padding and left out, so a shard of nothing else gives -infinity.
struct LogSumExp {
  static constexpr const char* name = "log_sum_exp";
  static constexpr Category category = Category::loss;
  int64_t rows = 0, columns = 0, classes = 0;
  DType type{};
  Ref part, logits, log_sums;

  static void operands(auto& k, auto&& visit) {
    visit("part", k.part, Access::read, shard_position);
    visit("logits", k.logits, Access::read, reals(k.type, k.rows * k.columns));
    visit("log_sums", k.log_sums, Access::write, floats(k.rows));
  }
  KernelWork work() const { return vector_work(25, rows * columns); }
  std::string details() const { return format_text("{}x{} {} classes={}", {rows, columns, type, classes}); }
  bool operator==(const LogSumExp&) const = default;
};

// losses[r] = logsumexp(logits[r,:classes]) - logits[r,targets[r]], or 0 where the target is `unscored`.
// With `step`, the logits are replaced by their gradient, (softmax - one-hot) * target_weight, which is 0 in
// unscored rows and in the padding from `classes` to `columns`.
// With `log_sums`, the logits are a shard as for LogSumExp. Only the shard that holds a row's target gives its loss,
// and the others 0.
struct CrossEntropy {
  static constexpr const char* name = "cross_entropy";
  static constexpr Category category = Category::loss;
  int64_t rows = 0, columns = 0, classes = 0;
  DType type{};
  Ref logits, targets;
  Ref step;  // Optional StepValues.
  Ref losses;
  int64_t parts = 1;
  Ref part;
  Ref log_sums;  // Optional f32 [parts, rows]: what LogSumExp gave on each shard.

  static void operands(auto& k, auto&& visit) {
    visit("logits", k.logits, k.step ? Access::update : Access::read, reals(k.type, k.rows * k.columns));
    visit("targets", k.targets, Access::read, indices(k.rows, k.classes));
    visit("step", k.step, Access::read, step_values);
    visit("part", k.part, Access::read, shard_position);
    visit("log_sums", k.log_sums, Access::read, floats(k.parts * k.rows));
    visit("losses", k.losses, Access::write, floats(k.rows));
  }
  KernelWork work() const { return vector_work((log_sums ? 0 : 25) + (step ? 20 : 0), rows * columns); }
  std::string details() const {
    return format_text("{}x{} {} classes={}", {rows, columns, type, classes}) +
           (log_sums ? format_text(" parts={}", {parts}) : "") + text_if(step, " gradient");
  }
  bool operator==(const CrossEntropy&) const = default;
};

// The terms of the loss, which Sum then squares: errors = predictions - values, or 0
// in a sample whose target is `unscored`.
struct MeanSquaredError {
  static constexpr const char* name = "mean_squared_error";
  static constexpr Category category = Category::loss;
  int64_t samples = 0, width = 0;
  DType type{};
  Ref predictions, values;
  Ref targets;  // i32 [samples]
  Ref errors;
  Ref step, dpredictions;  // Both or neither: StepValues, and 2 * errors * target_weight.

  static void operands(auto& k, auto&& visit) {
    visit("predictions", k.predictions, Access::read, reals(k.type, k.samples * k.width));
    visit("values", k.values, Access::read, floats(k.samples * k.width));
    visit("targets", k.targets, Access::read, indices(k.samples, 1));
    visit("errors", k.errors, Access::write, floats(k.samples * k.width));
    visit("step", k.step, Access::read, step_values);
    visit("dpredictions", k.dpredictions, Access::write, reals(k.type, k.samples * k.width));
  }
  KernelWork work() const { return {}; }
  std::string details() const { return format_text("{}x{} {}", {samples, width, type}) + text_if(step, " gradient"); }
  bool operator==(const MeanSquaredError&) const = default;
};

}  // namespace tessera::kernels
