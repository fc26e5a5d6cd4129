#include <numeric>

#include "../column_sums.hpp"
#include "run.hpp"

namespace tessera::cpu {
namespace {

void sum_columns(const kernels::ChannelSum& k) {
  const int64_t columns = k.shape.length;
  const ColumnSums sums(k.workspace, k.shape.outer, columns);
  with_real_type(k.shape.type, [&]<class T>(T) {
    sums.collect([&](int64_t row, float* partial) { add_to(columns, k.in.as<T>() + row * columns, partial); });
  });
  sums.add_into({0, columns}, k.sums.as<float>());
}

void sum_planes(const kernels::ChannelSum& k) {
  const kernels::LineShape& shape = k.shape;
  with_real_type(shape.type, [&]<class T>(T) {
    for_rows(shape.length, shape.lines(), [&](int64_t c) {
      double sum = 0;
      for (int64_t outer = 0; outer < shape.outer; ++outer) {
        const T* in = k.in.as<T>() + (outer * shape.length + c) * shape.inner;
        sum += long_sum(shape.inner, [=](int64_t i) { return float(in[i]); });
      }
      k.sums.as<float>()[c] += static_cast<float>(sum);
    });
  });
}

}  // namespace

void run(const kernels::ChannelSum& k) { k.shape.inner == 1 ? sum_columns(k) : sum_planes(k); }

void run(const kernels::Sum& k) {
  auto* partial = k.workspace.memory.as<double>();
  const int64_t parts = parts_for(k.count);
  for_parts(parts, [&](int64_t part) {
    const Range range = share(k.count, parts, part);
    const auto value = [in = k.in.as<float>() + range.begin](int64_t i) { return double{in[i]}; };
    partial[part] = k.squares ? sum_lanes(range.size(), [=](int64_t i) { return value(i) * value(i); })
                              : sum_lanes(range.size(), value);
  });
  *k.total.as<double>() += std::accumulate(partial, partial + parts, 0.0);
}

}  // namespace tessera::cpu
