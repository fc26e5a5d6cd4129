#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

// A row of a shard, without its padding.
template <class Logits>
std::vector<double> row_of(const Logits& k, int64_t r) {
  const HostArray logits(k.logits, k.type);
  std::vector<double> row;
  for (int64_t c = 0; c < k.columns && part_number(k.part) * k.columns + c < k.classes; ++c) {
    row.push_back(logits[r * k.columns + c]);
  }
  return row;
}

}  // namespace

double log_sum_exp(std::span<const double> values) {
  if (values.empty()) return -std::numeric_limits<double>::infinity();
  const double largest = *std::ranges::max_element(values);
  double sum = 0;
  for (const double value : values) sum += std::exp(value - largest);
  return largest + std::log(sum);
}

void run(const kernels::LogSumExp& k) {
  const HostArray log_sums(k.log_sums, DType::f32);
#pragma omp parallel for
  for (int64_t r = 0; r < k.rows; ++r) log_sums.set(r, log_sum_exp(row_of(k, r)));
}

void run(const kernels::CrossEntropy& k) {
  const HostArray logits(k.logits, k.type), losses(k.losses, DType::f32), log_sums(k.log_sums, DType::f32);
  const int64_t first_class = part_number(k.part) * k.columns;
#pragma omp parallel for
  for (int64_t r = 0; r < k.rows; ++r) {
    const int32_t target = k.targets.as<int32_t>()[r];
    const std::vector<double> row = row_of(k, r);
    std::vector<double> of_shards;
    for (int64_t part = 0; k.log_sums && part < k.parts; ++part) of_shards.push_back(log_sums[part * k.rows + r]);
    const double normaliser = log_sum_exp(k.log_sums ? of_shards : row);
    const bool ours = target >= first_class && target < first_class + k.columns;
    losses.set(r, ours ? normaliser - row[target - first_class] : 0);
    const double z_weight = k.z_losses ? k.z_weight : 0;
    if (k.z_losses) HostArray(k.z_losses, DType::f32).set(r, ours ? z_weight * normaliser * normaliser : 0);
    if (!k.step) continue;
    const double weight = k.step.as<StepValues>()->target_weight * (k.weights ? k.weights.as<float>()[r] : 1.0);
    for (int64_t c = 0; c < k.columns; ++c) {
      const bool counts = target != unscored && first_class + c < k.classes;
      const double softmax = counts ? std::exp(row[c] - normaliser) : 0;
      const double gradient = softmax * (1 + 2 * z_weight * normaliser) - (first_class + c == target ? 1 : 0);
      logits.set(r * k.columns + c, counts ? gradient * weight : 0);
    }
  }
}

void run(const kernels::ScoredFirst& k) {
  std::fill_n(k.out.as<uint8_t>(), k.rows * k.row_bytes, k.filler);
  int64_t place = 0;
  for (int64_t row = 0; row < k.rows; ++row) {
    if (k.targets.as<int32_t>()[row] == unscored) continue;
    const auto [from, to] = k.inverse ? std::pair(place, row) : std::pair(row, place);
    for (int64_t i = 0; i < k.row_bytes; ++i)
      k.out.as<uint8_t>()[to * k.row_bytes + i] = k.in.as<uint8_t>()[from * k.row_bytes + i];
    ++place;
  }
}

void run(const kernels::PreferenceLoss& k) {
  const HostArray token_losses(k.token_losses, DType::f32), weights(k.weights, DType::f32);
  for (int64_t pair = 0; pair < k.pairs; ++pair) {
    const bool counts = k.scored.as<int32_t>()[pair] != unscored;
    const auto put = [&](const Ref& result, double value) {
      HostArray(result, DType::f32).set(pair, counts ? value : 0);
    };
    const int64_t chosen = pair * 2 * k.length, rejected = chosen + k.length;
    double log_ratio = 0;
    for (int64_t t = 0; t < k.length; ++t) log_ratio += token_losses[rejected + t] - token_losses[chosen + t];
    const double margin = k.beta * (double{static_cast<float>(log_ratio)} - k.references.as<float>()[pair]);
    put(k.log_ratios, log_ratio);
    put(k.losses, log_sum_exp(std::vector{0.0, -margin}));
    put(k.margins, margin);
    put(k.hits, margin > 0 ? 1 : 0);
    for (int64_t t = 0; k.weights && t < k.length; ++t) {
      const double weight = counts ? k.beta / (1 + std::exp(margin)) : 0;
      weights.set(chosen + t, weight);
      weights.set(rejected + t, -weight);
    }
  }
}

void run(const kernels::RegressionLoss& k) {
  const HostArray predictions(k.predictions, k.type), values(k.values, DType::f32), weights(k.weights, DType::f32);
  const HostArray terms(k.terms, DType::f32), dpredictions(k.dpredictions, k.type);
#pragma omp parallel for
  for (int64_t sample = 0; sample < k.samples; ++sample) {
    const auto weight = [&](int64_t i) {
      if (k.targets.as<int32_t>()[sample] == unscored || std::isnan(values[i])) return 0.0;
      return k.weights ? std::abs(weights[i]) : 1.0;
    };
    const int64_t first = sample * k.width, end = first + k.width;
    double errors = 0, size = 0;
    for (int64_t i = first; i < end; ++i) {
      if (weight(i) == 0) continue;
      errors += weight(i) * std::pow(predictions[i] - values[i], 2);
      size += weight(i) * values[i] * values[i];
    }
    if (k.only_sums) {
      k.sums.as<double>()[2 * sample] = errors;
      k.sums.as<double>()[2 * sample + 1] = size;
      continue;
    }
    if (k.parts > 1) {
      errors = k.sums.as<double>()[2 * sample];
      size = k.sums.as<double>()[2 * sample + 1];
    }
    const bool has_ratio = errors != 0 && size != 0;
    if (k.measure == kernels::ErrorMeasure::relative)
      terms.set(sample, has_ratio ? std::sqrt(errors / size) / static_cast<double>(k.parts) : 0);
    for (int64_t i = first; i < end; ++i) {
      const double error = weight(i) == 0 ? 0 : predictions[i] - values[i];
      double slope = has_ratio ? error / std::sqrt(errors * size) : 0;
      if (k.measure == kernels::ErrorMeasure::squared) {
        terms.set(i, std::sqrt(weight(i)) * error);
        slope = 2 * error;
      } else if (k.measure == kernels::ErrorMeasure::absolute) {
        terms.set(i, weight(i) * std::abs(error));
        slope = error == 0 ? 0 : std::copysign(1.0, error);
      }
      if (k.step) dpredictions.set(i, weight(i) * slope * k.step.as<StepValues>()->target_weight);
    }
  }
}

}  // namespace tessera::reference
