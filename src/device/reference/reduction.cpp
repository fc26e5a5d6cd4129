#include "run.hpp"

namespace tessera::reference {

void run(const kernels::ChannelSum& k) {
  const HostArray in(k.in, k.shape.type), sums(k.sums, DType::f32);
#pragma omp parallel for
  for (int64_t c = 0; c < k.shape.length; ++c) {
    double sum = sums[c];
    for (int64_t line = 0; line < k.shape.lines(); ++line) sum += in[index_in_line(k.shape, line, c)];
    sums.set(c, sum);
  }
}

void run(const kernels::Sum& k) {
  const HostArray in(k.in, DType::f32);
  double sum = 0;
  for (int64_t i = 0; i < k.count; ++i) sum += k.squares ? in[i] * in[i] : in[i];
  *k.total.as<double>() += sum;
}

}  // namespace tessera::reference
