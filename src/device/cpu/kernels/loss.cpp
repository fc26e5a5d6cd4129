#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "../parallel.hpp"
#include "run.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cpu {
namespace {

// Passes over a NaN, which the exponentials then meet.
template <class T>
float largest_of(int64_t count, const T* values) {
  constexpr int64_t lanes = 32;
  float largest[lanes];
  std::fill_n(largest, lanes, -std::numeric_limits<float>::infinity());
  for (int64_t first = 0; first < count; first += lanes) {
    for_lanes(std::min(lanes, count - first), [&largest, part = values + first](int64_t i) {
      const auto value = float(part[i]);
      largest[i] = value > largest[i] ? value : largest[i];
    });
  }
  return *std::max_element(largest, largest + lanes);
}

// The denominator of a softmax: the sum of exp(x - largest).
struct Normaliser {
  float largest = -std::numeric_limits<float>::infinity();
  double total = 0;
};

template <class T>
Normaliser measure(int64_t count, const T* logits) {
  const float largest = largest_of(count, logits);
  return {largest, long_sum(count, [=](int64_t c) { return scalar::exp(float(logits[c]) - largest); })};
}

// The same, and leaves each exponential in its logit's place.
Normaliser exponentiate(int64_t count, float* logits) {
  const float largest = largest_of(count, logits);
  return {largest, long_sum(count, [=](int64_t c) { return logits[c] = scalar::exp(logits[c] - largest); })};
}

Normaliser merge_shards(const kernels::CrossEntropy& k, int64_t row) {
  const auto log_sum = [&](int64_t part) { return k.log_sums.as<float>()[part * k.rows + row]; };
  Normaliser merged;
  for (int64_t part = 0; part < k.parts; ++part) merged.largest = std::max(merged.largest, log_sum(part));
  for (int64_t part = 0; part < k.parts; ++part) merged.total += std::exp(double{log_sum(part)} - merged.largest);
  return merged;
}

template <class T>
float score_row(const kernels::CrossEntropy& k, int64_t row) {
  T* logits = k.logits.as<T>() + row * k.columns;
  if (k.z_losses) k.z_losses.as<float>()[row] = 0;
  if (k.targets.as<int32_t>()[row] == unscored) {
    if (k.step) std::fill_n(logits, k.columns, T(0.0F));
    return 0;
  }
  const int64_t classes = scalar::classes_held(k);
  const int64_t target = k.targets.as<int32_t>()[row] - part_number(k.part) * k.columns;
  const bool holds_target = target >= 0 && target < classes;
  const float target_logit = holds_target ? float(logits[target]) : 0;
  // In bf16 the exponentials would be rounded twice.
  const bool reuses = std::is_same_v<T, float> && k.step && !k.log_sums;
  const Normaliser normaliser = [&] {
    if (reuses) return exponentiate(classes, k.logits.as<float>() + row * k.columns);
    return k.log_sums ? merge_shards(k, row) : measure(classes, logits);
  }();
  const float chosen = target_logit - normaliser.largest;
  const float loss = holds_target ? static_cast<float>(std::log(normaliser.total) - chosen) : 0;
  const auto log_sum = static_cast<float>(normaliser.largest + std::log(normaliser.total));
  if (k.z_losses && holds_target) k.z_losses.as<float>()[row] = k.z_weight * log_sum * log_sum;
  if (!k.step) return loss;

  const float weight = k.weight_of(row), factor = k.softmax_factor(log_sum);
  const auto scale = static_cast<float>(weight * factor / normaliser.total);
  if (reuses) {
    for_lanes(classes, [=](int64_t c) { logits[c] = T(float(logits[c]) * scale); });
  } else {
    for_lanes(classes, [=, largest = normaliser.largest](int64_t c) {
      logits[c] = T(scalar::exp(float(logits[c]) - largest) * scale);
    });
  }
  if (holds_target)
    logits[target] = T(static_cast<float>((scalar::exp(chosen) * factor / normaliser.total - 1) * weight));
  std::fill(logits + classes, logits + k.columns, T(0.0F));
  return loss;
}

}  // namespace

void run(const kernels::LogSumExp& k) {
  with_real_type(k.type, [&]<class T>(T) {
    for_rows(k.rows, k.columns, [&](int64_t row) {
      const Normaliser normaliser = measure(scalar::classes_held(k), k.logits.as<T>() + row * k.columns);
      k.log_sums.as<float>()[row] = static_cast<float>(normaliser.largest + std::log(normaliser.total));
    });
  });
}

void run(const kernels::CrossEntropy& k) {
  with_real_type(k.type, [&]<class T>(T) {
    for_rows(k.rows, k.columns, [&](int64_t row) { k.losses.as<float>()[row] = score_row<T>(k, row); });
  });
}

void run(const kernels::ScoredFirst& k) {
  const int32_t* targets = k.targets.as<int32_t>();
  const auto scored_before = [&](int64_t row) { return row - std::count(targets, targets + row, unscored); };
  const int64_t parts = parts_for(k.rows * k.row_bytes), all = scored_before(k.rows);
  for_parts(parts, [&](int64_t part) {
    const Range rows = share(k.rows, parts, part);
    const auto row_of = [&](const Ref& array, int64_t row) { return array.as<std::byte>() + row * k.row_bytes; };
    for (int64_t row = rows.begin, place = scored_before(row); row < rows.end; ++row) {
      const bool scored = targets[row] != unscored;
      if (k.inverse ? !scored : row >= all) std::memset(row_of(k.out, row), k.filler, k.row_bytes);
      if (!scored) continue;
      std::memcpy(row_of(k.out, k.inverse ? row : place), row_of(k.in, k.inverse ? place : row), k.row_bytes);
      ++place;
    }
  });
}

void run(const kernels::PreferenceLoss& k) {
  for_rows(k.pairs, 2 * k.length, [&](int64_t pair) {
    const int64_t start = pair * 2 * k.length;
    const float* chosen = k.token_losses.as<float>() + start;
    double log_ratio = 0;
    for (int64_t t = 0; t < k.length; ++t) log_ratio += double{chosen[k.length + t]} - chosen[t];
    const float weight = k.settle(pair, log_ratio, true);
    if (!k.weights) return;
    std::fill_n(k.weights.as<float>() + start, k.length, weight);
    std::fill_n(k.weights.as<float>() + start + k.length, k.length, -weight);
  });
}

void run(const kernels::RegressionLoss& k) {
  const float scale = k.step ? k.step.as<StepValues>()->target_weight : 0;
  with_real_type(k.type, [&]<class T>(T) {
    for_rows(k.samples, k.width, [&](int64_t sample) {
      const Range row{sample * k.width, (sample + 1) * k.width};
      const bool scored = k.targets.as<int32_t>()[sample] != unscored;
      const auto at = [=](int64_t i) {
        return kernels::RegressionLoss::element(float(k.predictions.as<T>()[i]), k.values.as<float>()[i],
                                                k.weights ? k.weights.as<float>()[i] : 1, scored);
      };
      T* gradient = k.dpredictions.as<T>();
      if (k.measure != kernels::ErrorMeasure::relative) {
        for_lanes(row, [=](int64_t i) { k.terms.as<float>()[i] = k.term(at(i)); });
        if (k.step) for_lanes(row, [=](int64_t i) { gradient[i] = T(k.slope(at(i)) * scale); });
        return;
      }
      double* sums = k.sums.as<double>();
      double errors = k.reads_sums() ? sums[2 * sample] : 0, values = k.reads_sums() ? sums[2 * sample + 1] : 0;
      for (int64_t i = row.begin; !k.reads_sums() && i < row.end; ++i) {
        const auto [error, value, weight] = at(i);
        errors += double{weight} * error * error;
        values += double{weight} * value * value;
      }
      if (k.only_sums) {
        sums[2 * sample] = errors;
        sums[2 * sample + 1] = values;
        return;
      }
      const auto ratio = k.ratio(errors, values);
      k.terms.as<float>()[sample] = ratio.term;
      if (k.step)
        for_lanes(row, [=](int64_t i) { gradient[i] = T(at(i).weight * at(i).error * ratio.factor * scale); });
    });
  });
}

}  // namespace tessera::cpu
