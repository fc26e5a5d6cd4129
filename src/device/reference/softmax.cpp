#include <algorithm>
#include <cmath>
#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

int64_t place(const kernels::LineShape& shape, int64_t line, int64_t c) {
  return (line / shape.inner * shape.length + c) * shape.inner + line % shape.inner;
}

std::vector<double> line_of(const kernels::LineShape& shape, const Ref& tensor, int64_t line) {
  std::vector<double> values(shape.length);
  for (int64_t c = 0; c < shape.length; ++c) values[c] = HostArray(tensor, shape.type)[place(shape, line, c)];
  return values;
}

}  // namespace

void run(const kernels::AddChannels& k) {
  const HostArray in(k.in, k.shape.type), bias(k.bias, k.shape.type), out(k.out, k.shape.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.shape.elements(); ++i) out.set(i, in[i] + bias[i / k.shape.inner % k.shape.length]);
}

void run(const kernels::ChannelSum& k) {
  const HostArray in(k.in, k.shape.type), sums(k.sums, DType::f32);
#pragma omp parallel for
  for (int64_t c = 0; c < k.shape.length; ++c) {
    double sum = sums[c];
    for (int64_t line = 0; line < k.shape.lines(); ++line) sum += in[place(k.shape, line, c)];
    sums.set(c, sum);
  }
}

void run(const kernels::Softmax& k) {
  const HostArray y(k.y, k.shape.type);
#pragma omp parallel for
  for (int64_t line = 0; line < k.shape.lines(); ++line) {
    const std::vector<double> x = line_of(k.shape, k.x, line);
    const double normaliser = log_sum_exp(x);
    for (int64_t c = 0; c < k.shape.length; ++c) y.set(place(k.shape, line, c), std::exp(x[c] - normaliser));
  }
}

void run(const kernels::SoftmaxBackward& k) {
  const HostArray dx(k.dx, k.shape.type);
#pragma omp parallel for
  for (int64_t line = 0; line < k.shape.lines(); ++line) {
    const std::vector<double> y = line_of(k.shape, k.y, line), dy = line_of(k.shape, k.dy, line);
    double mean = 0;
    for (int64_t c = 0; c < k.shape.length; ++c) mean += y[c] * dy[c];
    for (int64_t c = 0; c < k.shape.length; ++c) dx.set(place(k.shape, line, c), y[c] * (dy[c] - mean));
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
      dlogits.set(place(k.shape, line, c), gradient * k.step.as<StepValues>()->target_weight);
    }
  }
}

}  // namespace tessera::reference
