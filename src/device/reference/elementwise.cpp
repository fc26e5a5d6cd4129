#include <cmath>
#include <cstring>

#include "run.hpp"
#include "tessera/core/random.hpp"

namespace tessera::reference {

void run(const kernels::Zero& k) { std::memset(k.out.address, 0, k.bytes); }

void run(const kernels::Convert& k) {
  const HostArray in(k.in, k.in_type), out(k.out, k.out_type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) out.set(i, in[i]);
}

void run(const kernels::Add& k) {
  const HostArray a(k.a, k.type), b(k.b, k.b_type), out(k.out, k.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.count; ++i) out.set(i, a[i] + b[i]);
}

void run(const kernels::Dropout& k) {
  const HostArray in(k.in, k.type), out(k.out, k.type);
  const double rate = k.rate, threshold = std::floor(rate * 0x1p32);
  const auto step = static_cast<uint64_t>(k.step.as<StepValues>()->step);
#pragma omp parallel for
  for (int64_t i = 0; i < k.samples * k.rows * k.columns; ++i) {
    const int64_t row = part_number(k.row_part) * k.rows + i / k.columns % k.rows;
    const int64_t column = part_number(k.column_part) * k.columns + i % k.columns;
    const int64_t e = row * k.whole_columns + column;
    const auto position = static_cast<uint32_t>(k.positions.as<int32_t>()[i / k.columns / k.rows]);
    const uint32_t word = random_words(*k.key.as<uint64_t>(), e / 4, step << 32 | position).word[e % 4];
    out.set(i, word >= threshold ? in[i] / (1 - rate) : 0);
  }
}

void run(const kernels::Scale& k) {
  const HostArray data(k.data, k.type);
  for (int64_t i = 0; i < k.count; ++i) data.set(i, data[i] * k.factor);
}

void run(const kernels::AddChannels& k) {
  const HostArray in(k.in, k.shape.type), bias(k.bias, k.shape.type), out(k.out, k.shape.type);
#pragma omp parallel for
  for (int64_t i = 0; i < k.shape.elements(); ++i) out.set(i, in[i] + bias[i / k.shape.inner % k.shape.length]);
}

}  // namespace tessera::reference
