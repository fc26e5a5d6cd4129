#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "../run.hpp"

namespace tessera::reference {

void run(const kernels::Route& k) {
  const HostArray logits(k.logits, DType::f32), probabilities(k.probabilities, DType::f32),
      weights(k.weights, DType::f32);
  for (int64_t start = 0; start < k.tokens * k.experts; start += k.experts) {
    std::vector<double> z(k.experts);
    for (int64_t e = 0; e < k.experts; ++e) z[e] = logits[start + e];
    std::vector<int64_t> order(k.experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int64_t e) { return z[e]; });
    const double log_sum = log_sum_exp(z);
    double kept = 0;
    for (int64_t place = 0; place < k.active; ++place) kept += std::exp(z[order[place]] - log_sum);
    for (int64_t place = 0; place < k.experts; ++place) {
      const double p = std::exp(z[order[place]] - log_sum);
      probabilities.set(start + order[place], p);
      weights.set(start + order[place], place >= k.active ? 0 : k.normalizes ? p / kept : p);
    }
  }
}

void run(const kernels::Balance& k) {
  const HostArray probabilities(k.probabilities, DType::f32), weights(k.weights, DType::f32);
  for (int64_t index = 0; index < k.samples * k.experts; ++index) {
    const int64_t first = index / k.experts * k.sequence, e = index % k.experts;
    double tokens = 0, chose = 0, likely = 0;
    for (int64_t t = first; t < first + k.sequence; ++t) {
      if (k.real.as<int32_t>()[t] == 0) continue;
      ++tokens;
      chose += weights[t * k.experts + e] != 0 ? 1 : 0;
      likely += probabilities[t * k.experts + e];
    }
    const HostArray counts(k.counts, DType::f32);
    if (k.counts && !k.slopes) {
      counts.set(2 * index, chose);
      counts.set(2 * index + 1, tokens);
      continue;
    }
    if (k.counts) std::tie(chose, tokens) = std::pair(counts[2 * index], counts[2 * index + 1]);
    const double slope = tokens > 0 ? static_cast<double>(k.experts) * chose / (tokens * tokens) : 0;
    if (k.loads) {
      k.loads.as<double>()[e] += chose;
      continue;
    }
    HostArray(k.slopes, DType::f32).set(index, slope);
    HostArray(k.terms, DType::f32).set(index, slope * likely);
  }
}

// By the Jacobians of the two softmaxes.
void run(const kernels::RouteBackward& k) {
  const HostArray p(k.probabilities, DType::f32), w(k.weights, DType::f32), dw(k.dweights, DType::f32);
  const HostArray slopes(k.slopes, DType::f32), dlogits(k.dlogits, k.type);
  for (int64_t own = 0; own < k.samples * k.sequence * k.experts; ++own) {
    const int64_t token = own / k.experts;
    const double factor = k.real.as<int32_t>()[token] != 0 ? k.factor * k.step.as<StepValues>()->sample_weight : 0;
    double sum = 0;
    for (int64_t e = 0; e < k.experts; ++e) {
      const int64_t other = token * k.experts + e;
      const double same = other == own ? 1 : 0;
      sum += dw[other] * w[other] * (same - (k.normalizes ? w[own] : p[own]));
      sum += factor * slopes[token / k.sequence * k.experts + e] * p[other] * (same - p[own]);
    }
    dlogits.set(own, sum);
  }
}

void run(const kernels::SortChoices& k) {
  const kernels::Dispatch& d = k.dispatch;
  std::vector<std::vector<int64_t>> places(d.experts);  // Each expert's, in `rows`.
  for (int64_t token = 0; token < d.tokens; ++token) {
    for (int64_t expert = 0, slot = 0; expert < d.experts && slot < d.slots; ++expert) {
      if (k.weights.as<float>()[token * d.experts + expert] != 0) places[expert].push_back(token * d.slots + slot++);
    }
  }
  std::fill_n(d.rows.as<int32_t>(), d.room(), -1);
  std::fill_n(d.choices.as<int32_t>(), d.room(), 0);
  int32_t row = 0;
  for (int64_t expert = 0; expert < d.experts; ++expert) {
    d.offsets.as<int32_t>()[expert] = row;
    for (const int64_t place : places[expert]) {
      d.choices.as<int32_t>()[row] = static_cast<int32_t>(place / d.slots * d.experts + expert);
      d.rows.as<int32_t>()[place] = row++;
    }
  }
  d.offsets.as<int32_t>()[d.experts] = row;
}

void run(const kernels::SpreadTokens& k) {
  const HostArray by_token(k.by_token, k.type), by_row(k.by_row, k.type);
  std::vector<double> sums(k.inverse ? k.dispatch.tokens * k.width : 0);
  for (int64_t i = 0; i < k.dispatch.used() * k.width; ++i) {
    const int64_t own = k.dispatch.choices.as<int32_t>()[i / k.width] / k.dispatch.experts * k.width + i % k.width;
    if (k.inverse) {
      sums[own] += by_row[i];
    } else {
      by_row.set(i, by_token[own]);
    }
  }
  for (int64_t i = 0; i < std::ssize(sums); ++i) by_token.set(i, sums[i]);
}

void run(const kernels::GroupedMatmul& k) {
  for (int64_t expert = 0; expert < k.dispatch.experts; ++expert) {
    if (const kernels::Matmul product = k.member(expert); product.m > 0 && product.k > 0) run_reference(product);
  }
}

void run(const kernels::ExpertGate& k) {
  const HostArray x(k.x, k.type), y(k.y, k.type), dy(k.dy, k.type), dx(k.dx, k.type);
  for (int64_t row = 0; row < k.dispatch.used(); ++row) {
    const int64_t choice = k.dispatch.choices.as<int32_t>()[row];
    const double weight = k.weights.as<float>()[choice];
    double dweight = 0;
    for (int64_t c = 0; c < k.width; ++c) {
      const int64_t gate = 2 * row * k.width + c, up = gate + k.width;
      const double open = activated(k.function, x[gate]);
      y.set(row * k.width + c, weight * open * x[up]);
      if (!k.dy) continue;
      const double given = dy[row * k.width + c];
      dweight += given * open * x[up];
      dx.set(gate, given * weight * x[up] * slope_at(k.function, x[gate]));
      dx.set(up, given * weight * open);
    }
    if (k.dy) HostArray(k.dweights, DType::f32).set(choice, dweight);
  }
}

}  // namespace tessera::reference
