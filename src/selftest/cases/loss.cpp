#include <algorithm>
#include <cmath>
#include <limits>

#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

CrossEntropy cross_entropy(int64_t rows, int64_t columns, int64_t classes, DType type, Ref step) {
  return with_operands(CrossEntropy{.rows = rows,
                                    .columns = columns,
                                    .classes = classes,
                                    .type = type,
                                    .step = step,
                                    .part = omitted,
                                    .log_sums = omitted,
                                    .weights = omitted,
                                    .z_losses = omitted});
}

CrossEntropy shard_of(CrossEntropy local, int64_t parts) {
  local.parts = parts;
  local.part = local.log_sums = present;
  return local;
}

LogSumExp log_sum_exp(const CrossEntropy& shard) {
  return with_operands(LogSumExp{.rows = shard.rows,
                                 .columns = shard.columns,
                                 .classes = shard.classes,
                                 .type = shard.type,
                                 .part = present_if(bool(shard.part))});
}

namespace {

// Shards that are full, that end in padding and that hold nothing else.
void add_logit_shards(Cases& cases, DType type) {
  const auto add_shard = [&](CrossEntropy shard, int32_t part, double deviation) {
    cases.push_back({.kernel = log_sum_exp(shard), .deviation = deviation, .part = part});
    for (const bool gradient : {false, true}) {
      shard.step = gradient ? present : Ref{};
      cases.push_back({.kernel = shard, .deviation = deviation, .part = part});
    }
  };
  for (const auto& [columns, classes] : {Sizes{1, 3}, {7, 9}, {32, 64}, {1027, 3001}, {4160, 4099}}) {
    const CrossEntropy shard = shard_of(cross_entropy(9, columns, classes, type), 3);
    for (const int32_t part : {0, 1, 2}) add_shard(shard, part, 1);
  }
  add_shard(shard_of(cross_entropy(3, 25152, 50257, type), 2), 1, 1);
  add_shard(shard_of(cross_entropy(23, 160, 301, type), 2), 1, 50);
  add_shard(shard_of(cross_entropy(9, 8, 301, type), 40), 35, 1);
  const CrossEntropy aligned = shard_of(cross_entropy(5, 48, 91, type), 2);
  add_unaligned(cases, aligned, 1);
  add_unaligned(cases, log_sum_exp(aligned), 1);
  add(cases, log_sum_exp(cross_entropy(5, 48, 43, type)));
}

void add_cross_entropies(Cases& cases, DType type) {
  for (const Ref step : {omitted, present}) {
    add(cases, cross_entropy(1, 7, 7, type, step));
    for (const auto& [columns, classes] :
         {Sizes{1, 1}, {12, 9}, {128, 3}, {256, 256}, {1027, 1027}, {4160, 4099}, {50304, 50257}}) {
      add(cases, cross_entropy(columns > 5000 ? 3 : 11, columns, classes, type, step));
    }
    add(cases, cross_entropy(23, 320, 301, type, step), 50);
  }
  add_unaligned(cases, cross_entropy(5, 48, 43, type));
  add_logit_shards(cases, type);
  const CrossEntropy whole = cross_entropy(11, 320, 301, type);
  for (const CrossEntropy& plain : {whole, shard_of(cross_entropy(11, 160, 301, type), 2)}) {
    CrossEntropy weighted = plain, with_z = plain;
    weighted.weights = with_z.z_losses = present;
    with_z.z_weight = 0.03F;
    for (const CrossEntropy& kernel : {weighted, with_z})
      cases.push_back({.kernel = kernel, .part = plain.part ? 1 : 0});
  }
}

void add_preference_losses(Cases& cases) {
  for (const Ref weights : {omitted, present}) {
    for (const int64_t length : {1, 7, 1500})
      add(cases, with_operands(PreferenceLoss{.pairs = 9, .length = length, .beta = 0.1F, .weights = weights}));
  }
  add(cases, with_operands(PreferenceLoss{.pairs = 9, .length = 40, .beta = 1}), 20);  // Past the range of exp.
}

void add_scored_firsts(Cases& cases) {
  for (const auto& [rows, bytes] : {Sizes{1, 4}, {9, 6}, {300, 1000}}) {
    add(cases, each_with_operands(ScoredFirst{.rows = rows, .row_bytes = bytes, .filler = 0x11},
                                  ScoredFirst{.rows = rows, .row_bytes = bytes, .inverse = true}));
  }
}

void choose_scored_rows(const ScoredFirst& k, Inputs& inputs) { vary_targets(inputs.indices(k.targets), 1); }
void choose_scored_pairs(const PreferenceLoss& k, Inputs& inputs) { vary_targets(inputs.indices(k.scored), 1); }

void add_regressions(Cases& cases, DType type) {
  for (const ErrorMeasure measure : {ErrorMeasure::squared, ErrorMeasure::absolute, ErrorMeasure::relative}) {
    for (const Ref step : {omitted, present}) {
      for (const int64_t width : {1, 7, 48, 2051}) {
        add(cases, with_operands(RegressionLoss{.samples = 9,
                                                .width = width,
                                                .type = type,
                                                .measure = measure,
                                                .weights = present_if(width < 48),
                                                .step = step,
                                                .dpredictions = step}));
      }
    }
  }
  for (const bool only_sums : {true, false}) {
    for (const int64_t width : {1, 2051}) {
      add(cases, with_operands(RegressionLoss{.samples = 9,
                                              .width = width,
                                              .type = type,
                                              .measure = ErrorMeasure::relative,
                                              .parts = 3,
                                              .only_sums = only_sums}));
    }
  }
  add_unaligned(cases, with_operands(RegressionLoss{.samples = 3, .width = 48, .type = type}));
}

void choose_targets(const CrossEntropy& k, Inputs& inputs) {
  const std::span<int32_t> targets = inputs.indices(k.targets);
  vary_targets(targets, k.classes);
  // On either side of the shard's edges.
  const int64_t first = inputs.test().part * k.columns, end = first + k.columns;
  const std::vector<int64_t> edges = {first - 1, first, end - 1, end};
  for (int64_t r = 4; k.log_sums && r < std::min<int64_t>(k.rows, 8); ++r) {
    targets[r] = static_cast<int32_t>(std::clamp<int64_t>(edges[r - 4], 0, k.classes - 1));
  }
}

void choose_scored_samples(const RegressionLoss& k, Inputs& inputs) {
  vary_targets(inputs.indices(k.targets), 1);
  inputs.transform(k.values, [](double value) { return value > 1.5 ? NAN : value; });
  if (k.weights) inputs.transform(k.weights, [](double weight) { return weight > 1 ? 0 : weight; });
  if (k.reads_sums()) inputs.transform(k.sums, [](double sum) { return 0.5 + sum * sum; });
}

// The other shards' log-sums are this shard's plus a random value, so that all of them matter.
void fill_log_sums(const CrossEntropy& k) {
  if (!k.log_sums) return;
  std::vector<float> own(k.rows);
  run_reference(LogSumExp{.rows = k.rows,
                          .columns = k.columns,
                          .classes = k.classes,
                          .type = k.type,
                          .part = k.part,
                          .logits = k.logits,
                          .log_sums = Ref::at(own.data())});
  for (int64_t part = 0; part < k.parts; ++part) {
    for (int64_t r = 0; r < k.rows; ++r) {
      float& log_sum = k.log_sums.as<float>()[part * k.rows + r];
      if (std::isfinite(own[r])) log_sum += own[r];
      if (part * k.columns >= k.classes) log_sum = -std::numeric_limits<float>::infinity();
      if (part == part_number(k.part)) log_sum = own[r];
    }
  }
}

// Exponents reach about four deviations.
Tolerance cross_entropy_tolerance(const CrossEntropy&, const KernelCase& test, DType output) {
  return usual_tolerance(output, f32_rounding * 4 * test.deviation);
}

}  // namespace

Checks<LogSumExp> checks(const LogSumExp&) { return {.add_cases = in_each_type<add_logit_shards>}; }

Checks<CrossEntropy> checks(const CrossEntropy&) {
  return {.add_cases = in_each_type<add_cross_entropies>,
          .adjust_inputs = choose_targets,
          .fill_saved = fill_log_sums,
          .tolerance = cross_entropy_tolerance};
}

Checks<ScoredFirst> checks(const ScoredFirst&) {
  return {.add_cases = add_scored_firsts, .adjust_inputs = choose_scored_rows};
}

Checks<PreferenceLoss> checks(const PreferenceLoss&) {
  return {.add_cases = add_preference_losses, .adjust_inputs = choose_scored_pairs};
}

Checks<RegressionLoss> checks(const RegressionLoss&) {
  return {.add_cases = in_each_type<add_regressions>, .adjust_inputs = choose_scored_samples};
}

}  // namespace tessera::check
