#include <algorithm>
#include <cmath>
#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

std::vector<double> line_of(const kernels::LineShape& shape, const Ref& tensor, int64_t line) {
  std::vector<double> values(shape.length);
  for (int64_t c = 0; c < shape.length; ++c) values[c] = HostArray(tensor, shape.type)[index_in_line(shape, line, c)];
  return values;
}

}  // namespace

void run(const kernels::Softmax& k) {
  const HostArray y(k.y, k.shape.type);
#pragma omp parallel for
  for (int64_t line = 0; line < k.shape.lines(); ++line) {
    const std::vector<double> x = line_of(k.shape, k.x, line);
    const double normaliser = log_sum_exp(x);
    for (int64_t c = 0; c < k.shape.length; ++c) y.set(index_in_line(k.shape, line, c), std::exp(x[c] - normaliser));
  }
}

void run(const kernels::SoftmaxBackward& k) {
  const HostArray dx(k.dx, k.shape.type);
#pragma omp parallel for
  for (int64_t line = 0; line < k.shape.lines(); ++line) {
    const std::vector<double> y = line_of(k.shape, k.y, line), dy = line_of(k.shape, k.dy, line);
    double mean = 0;
    for (int64_t c = 0; c < k.shape.length; ++c) mean += y[c] * dy[c];
    for (int64_t c = 0; c < k.shape.length; ++c) dx.set(index_in_line(k.shape, line, c), y[c] * (dy[c] - mean));
  }
}

void run(const kernels::SoftmaxCrossEntropy& k) {
  const HostArray losses(k.losses, DType::f32), hits(k.hits, DType::f32), dlogits(k.dlogits, k.shape.type);
#pragma omp parallel for
  for (int64_t line = 0; line < k.shape.lines(); ++line) {
    const std::vector<double> logits = line_of(k.shape, k.logits, line);
    const double normaliser = log_sum_exp(logits);
    const int32_t target = k.targets.as<int32_t>()[line];
    losses.set(line, target == unscored ? 0 : normaliser - logits[target]);
    hits.set(line, std::ranges::max_element(logits) - logits.begin() == target ? 1 : 0);
    for (int64_t c = 0; k.step && c < k.shape.length; ++c) {
      const double gradient = target == unscored ? 0 : std::exp(logits[c] - normaliser) - (c == target ? 1 : 0);
      dlogits.set(index_in_line(k.shape, line, c), gradient * k.step.as<StepValues>()->target_weight);
    }
  }
}

}  // namespace tessera::reference
