#pragma once

#include <cmath>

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
// With `z_losses`, those get z_weight * logsumexp^2 in the same rows, and the gradient is that of both terms.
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
  Ref weights;   // Optional f32 [rows]: a further factor on each row's gradient.
  float z_weight = 0;
  Ref z_losses;

  TESSERA_SHARED float weight_of(int64_t row) const {
    return step.as<StepValues>()->target_weight * (weights ? weights.as<float>()[row] : 1.0F);
  }
  // The factor on the softmax in the gradient.
  TESSERA_SHARED float softmax_factor(float log_sum) const { return z_losses ? 1 + 2 * z_weight * log_sum : 1; }

  static void operands(auto& k, auto&& visit) {
    visit("logits", k.logits, k.step ? Access::update : Access::read, reals(k.type, k.rows * k.columns));
    visit("targets", k.targets, Access::read, indices(k.rows, k.classes));
    visit("step", k.step, Access::read, step_values);
    visit("part", k.part, Access::read, shard_position);
    visit("log_sums", k.log_sums, Access::read, floats(k.parts * k.rows));
    visit("weights", k.weights, Access::read, floats(k.rows));
    visit("losses", k.losses, Access::write, floats(k.rows));
    visit("z_losses", k.z_losses, Access::write, floats(k.rows));
  }
  KernelWork work() const { return vector_work((log_sums ? 0 : 25) + (step ? 20 : 0), rows * columns); }
  std::string details() const {
    return format_text("{}x{} {} classes={}", {rows, columns, type, classes}) +
           (log_sums ? format_text(" parts={}", {parts}) : "") + text_if(step, " gradient") +
           text_if(weights, " weighted") + (z_losses ? format_text(" z={}", {z_weight}) : "");
  }
  bool operator==(const CrossEntropy&) const = default;
};

// Moves the rows of scored tokens to the front, in order, and fills the others with `filler` bytes. The inverse moves
// them back, and fills the rows of the other tokens.
struct ScoredFirst {
  static constexpr const char* name = "scored_first";
  static constexpr Category category = Category::loss;
  int64_t rows = 0, row_bytes = 0;
  bool inverse = false;
  uint8_t filler = 0;
  Ref targets, in, out;

  static void operands(auto& k, auto&& visit) {
    visit("targets", k.targets, Access::read, indices(k.rows, 1));
    visit("in", k.in, Access::read, raw_bytes(k.rows * k.row_bytes));
    visit("out", k.out, Access::write, raw_bytes(k.rows * k.row_bytes));
  }
  KernelWork work() const { return {}; }
  std::string details() const {
    return format_text("{}x{} bytes filler={}", {rows, row_bytes, int64_t{filler}}) + text_if(inverse, " inverse");
  }
  bool operator==(const ScoredFirst&) const = default;
};

// DPO. A pair's row of `token_losses` has the cross-entropies of its chosen reply, and then those of the rejected one.
// log_ratio = log p(chosen) - log p(rejected), margin = beta * (log_ratio - reference), loss = -log sigmoid(margin).
// All results are 0 for a pair whose `scored` is `unscored`.
struct PreferenceLoss {
  static constexpr const char* name = "preference_loss";
  static constexpr Category category = Category::loss;
  int64_t pairs = 0, length = 0;  // Of one reply's half of a row.
  float beta = 0;
  Ref token_losses, scored, references;
  Ref log_ratios, losses, margins;
  Ref hits;     // 1 where the margin is above 0.
  Ref weights;  // Optional: the loss's derivative by each of `token_losses`.

  static void operands(auto& k, auto&& visit) {
    visit("token_losses", k.token_losses, Access::read, floats(k.pairs * 2 * k.length));
    visit("scored", k.scored, Access::read, indices(k.pairs, 1));
    visit("references", k.references, Access::read, floats(k.pairs));
    visit("log_ratios", k.log_ratios, Access::write, floats(k.pairs));
    visit("losses", k.losses, Access::write, floats(k.pairs));
    visit("margins", k.margins, Access::write, floats(k.pairs));
    visit("hits", k.hits, Access::write, floats(k.pairs));
    visit("weights", k.weights, Access::write, floats(k.pairs * 2 * k.length));
  }

  // Stores a pair's results if asked to, and returns the weight of its chosen tokens. The others' is the opposite.
  TESSERA_SHARED float settle(int64_t pair, double sum, bool store) const {
    const bool counts = scored.as<int32_t>()[pair] != unscored;
    // Rounded as the reference was, so that an unchanged model has no margin at all.
    const float log_ratio = counts ? static_cast<float>(sum) : 0;
    const float margin = counts ? beta * (log_ratio - references.as<float>()[pair]) : 0;
    const float small = expf(-fabsf(margin));
    if (store) {
      log_ratios.as<float>()[pair] = log_ratio;
      losses.as<float>()[pair] = counts ? log1pf(small) + (margin < 0 ? -margin : 0) : 0;
      margins.as<float>()[pair] = margin;
      hits.as<float>()[pair] = margin > 0 ? 1 : 0;
    }
    return counts ? beta * (margin > 0 ? small : 1) / (1 + small) : 0;
  }

  KernelWork work() const { return {}; }
  std::string details() const {
    return format_text("{}x2x{} beta={}", {pairs, length, beta}) + text_if(weights, " gradient");
  }
  bool operator==(const PreferenceLoss&) const = default;
};

enum class ErrorMeasure : uint8_t { squared, absolute, relative };

// An element's error is its prediction minus its value. Its weight is 0 if the value is NaN, or if the sample's target
// is `unscored`.
struct RegressionLoss {
  static constexpr const char* name = "regression_loss";
  static constexpr Category category = Category::loss;
  int64_t samples = 0, width = 0;
  DType type{};
  ErrorMeasure measure{};
  Ref predictions, values;
  Ref weights;  // Optional. Only their magnitudes count.
  Ref targets;  // i32 [samples]
  // Squared: sqrt(weight) * error, which Sum then squares. Absolute: weight * |error|. Relative: for each sample, the
  // weighted norm of its errors over that of its values, or 0 if either is 0.
  Ref terms;
  Ref step, dpredictions;  // Both or neither: StepValues, and the loss's slope times target_weight.
  // For a relative error of which several ranks hold parts. A first call only writes `sums`: each sample's weighted
  // squares of errors and of values, in f64. A second reads their totals, and gives its share of the terms.
  int64_t parts = 1;
  bool only_sums = false;
  Ref sums;

  TESSERA_SHARED bool reads_sums() const { return parts > 1 && !only_sums; }
  int64_t term_count() const { return measure == ErrorMeasure::relative ? samples : samples * width; }

  struct Element {
    float error, value, weight;
  };
  TESSERA_SHARED static Element element(float prediction, float value, float weight, bool scored) {
    const bool counts = scored && !std::isnan(value) && weight != 0;
    return {counts ? prediction - value : 0, counts ? value : 0, counts ? std::abs(weight) : 0};
  }
  // These two are for the measures that go element by element.
  TESSERA_SHARED float term(Element at) const {
    return measure == ErrorMeasure::squared ? std::sqrt(at.weight) * at.error : at.weight * std::abs(at.error);
  }
  TESSERA_SHARED float slope(Element at) const {
    if (measure == ErrorMeasure::squared) return 2 * at.weight * at.error;
    return at.error > 0 ? at.weight : at.error < 0 ? -at.weight : 0;
  }
  // From a sample's weighted sums of squares. An element's slope is `factor` times its weight and its error.
  struct Ratio {
    float term, factor;
  };
  TESSERA_SHARED Ratio ratio(double errors, double size) const {
    if (errors == 0 || size == 0) return {0, 0};
    return {static_cast<float>(std::sqrt(errors / size) / static_cast<double>(parts)),
            static_cast<float>(1 / std::sqrt(errors * size))};
  }

  static void operands(auto& k, auto&& visit) {
    visit("predictions", k.predictions, Access::read, reals(k.type, k.samples * k.width));
    visit("values", k.values, Access::read, floats(k.samples * k.width));
    visit("weights", k.weights, Access::read, floats(k.samples * k.width));
    visit("targets", k.targets, Access::read, indices(k.samples, 1));
    if (k.parts > 1)
      visit("sums", k.sums, k.only_sums ? Access::write : Access::read, reals(DType::f64, 2 * k.samples));
    if (k.only_sums) return;
    visit("terms", k.terms, Access::write, floats(k.term_count()));
    visit("step", k.step, Access::read, step_values);
    visit("dpredictions", k.dpredictions, Access::write, reals(k.type, k.samples * k.width));
  }
  KernelWork work() const { return {}; }
  std::string details() const {
    return format_text("{}x{} {}", {samples, width, type}) + text_if(measure == ErrorMeasure::absolute, " absolute") +
           text_if(measure == ErrorMeasure::relative, " relative") + text_if(weights, " weighted") +
           text_if(parts > 1, only_sums ? " sums" : " part") + text_if(step, " gradient");
  }
  bool operator==(const RegressionLoss&) const = default;
};

}  // namespace tessera::kernels
