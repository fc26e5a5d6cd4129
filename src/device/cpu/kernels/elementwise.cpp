#include <algorithm>
#include <cstring>

#include "../matrix.hpp"
#include "run.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cpu {

void run(const kernels::Zero& k) {
  for_shares(k.bytes, 1, [&](Range range) { std::memset(k.out.as<std::byte>() + range.begin, 0, range.size()); });
}

void run(const kernels::Convert& k) {
  with_real_type(k.in_type, [&]<class In>(In) {
    with_real_type(k.out_type, [&]<class Out>(Out) {
      for_elements(k.count, [in = k.in.as<In>(), out = k.out.as<Out>()](int64_t i) { out[i] = Out(float(in[i])); });
    });
  });
}

void run(const kernels::Add& k) {
  with_real_type(k.type, [&]<class T>(T) {
    with_real_type(k.b_type, [&]<class B>(B) {
      for_elements(k.count, [a = k.a.as<T>(), b = k.b.as<B>(), out = k.out.as<T>()](int64_t i) {
        out[i] = T(float(a[i]) + float(b[i]));
      });
    });
  });
}

void run(const kernels::Scale& k) {
  with_real_type(k.type, [&]<class T>(T) {
    for_elements(k.count,
                 [data = k.data.as<T>(), factor = k.factor](int64_t i) { data[i] = T(float(data[i]) * factor); });
  });
}

void run(const kernels::AddChannels& k) {
  const kernels::LineShape& shape = k.shape;
  with_real_type(shape.type, [&]<class T>(T) {
    // Vectors run along the last dimension, which may be that of the channels.
    if (shape.inner == 1) {
      return for_rows(shape.outer, shape.length, [&](int64_t row) {
        const T* in = k.in.as<T>() + row * shape.length;
        const T* bias = k.bias.as<T>();
        T* out = k.out.as<T>() + row * shape.length;
        for_lanes(shape.length, [=](int64_t c) { out[c] = T(float(in[c]) + float(bias[c])); });
      });
    }
    for_rows(shape.outer * shape.length, shape.inner, [&](int64_t plane) {
      const T* in = k.in.as<T>() + plane * shape.inner;
      T* out = k.out.as<T>() + plane * shape.inner;
      const auto bias = float(k.bias.as<T>()[plane % shape.length]);
      for_lanes(shape.inner, [=](int64_t i) { out[i] = T(float(in[i]) + bias); });
    });
  });
}

void run(const kernels::Dropout& kernel) {
  const kernels::Dropout k = kernel.with_longest_rows();
  // Drawing a block's words before using any lets both loops vectorise.
  constexpr int64_t block = 256;
  const int64_t blocks = ceil_divide(k.columns, block);
  const scalar::DropoutRule rule(k.rate);
  const uint64_t key = *k.key.as<uint64_t>();
  const int64_t step = k.step.as<StepValues>()->step;
  with_real_type(k.type, [&]<class T>(T) {
    for_rows(k.samples * k.rows * blocks, block, [&](int64_t item) {
      const int64_t row = item / blocks;
      const int64_t column = item % blocks * block;
      const int64_t count = std::min(block, k.columns - column);
      const int64_t first = scalar::dropout_row_start(k, row % k.rows) + column;
      const int32_t position = k.positions.as<int32_t>()[row / k.rows];
      uint32_t words[block + 4];  // The block may start inside a quad.
      for_lanes(ceil_divide(first % 4 + count, 4), [=, &words](int64_t quad) {
        const RandomWords drawn = scalar::dropout_words(key, step, position, first / 4 + quad);
#pragma GCC unroll 4
        for (int word = 0; word < 4; ++word) words[4 * quad + word] = drawn.word[word];
      });
      const T* in = k.in.as<T>() + row * k.columns + column;
      T* out = k.out.as<T>() + row * k.columns + column;
      for_lanes(count, [=, own = words + first % 4](int64_t i) { out[i] = T(rule.apply(float(in[i]), own[i])); });
    });
  });
}

}  // namespace tessera::cpu
