#include <algorithm>
#include <cstring>

#include "../column_sums.hpp"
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

void run(const kernels::AddRow& k) {
  with_real_type(k.type, [&]<class T>(T) {
    for_rows(k.rows, k.columns, [&](int64_t r) {
      const T* in = k.in.as<T>() + r * k.columns;
      const T* row = k.row.as<T>();
      T* out = k.out.as<T>() + r * k.columns;
      for_lanes(k.columns, [=](int64_t c) { out[c] = T(float(in[c]) + float(row[c])); });
    });
  });
}

void run(const kernels::Gelu& k) {
  with_real_type(k.type, [&]<class T>(T) {
    for_elements(k.count, [x = k.x.as<T>(), y = k.y.as<T>()](int64_t i) { y[i] = T(scalar::gelu(float(x[i]))); });
  });
}

void run(const kernels::GeluBackward& k) {
  with_real_type(k.type, [&]<class T>(T) {
    const auto differentiate = [x = k.x.as<T>(), dy = k.dy.as<T>(), dx = k.dx.as<T>()](int64_t i) {
      const float gradient = float(dy[i]) * scalar::gelu_derivative(float(x[i]));
      dx[i] = T(gradient);
      return gradient;
    };
    if (!k.dx_sums) return for_elements(k.count, differentiate);
    const ColumnSums sums(k.workspace, k.count / k.columns, k.columns);
    sums.collect([&](int64_t row, float* partial) {
      for_lanes(k.columns, [=, start = row * k.columns](int64_t c) { partial[c] += differentiate(start + c); });
    });
    sums.add_into({0, k.columns}, k.dx_sums.as<float>());
  });
}

void run(const kernels::SwiGlu& k) {
  with_real_type(k.type, [&]<class T>(T) {
    for_rows(k.rows, k.width, [&](int64_t row) {
      const T* gate = k.x.as<T>() + 2 * row * k.width;
      const T* up = gate + k.width;
      T* y = k.y.as<T>() + row * k.width;
      for_lanes(k.width, [=](int64_t c) { y[c] = T(scalar::swiglu(float(gate[c]), float(up[c]))); });
    });
  });
}

void run(const kernels::SwiGluBackward& k) {
  with_real_type(k.type, [&]<class T>(T) {
    for_rows(k.rows, k.width, [&](int64_t row) {
      const T* x = k.x.as<T>() + 2 * row * k.width;
      const T* dy = k.dy.as<T>() + row * k.width;
      T* dx = k.dx.as<T>() + 2 * row * k.width;
      for_lanes(k.width, [=, width = k.width](int64_t c) {
        const auto gradient = scalar::swiglu_gradient(float(x[c]), float(x[width + c]), float(dy[c]));
        dx[c] = T(gradient.gate);
        dx[width + c] = T(gradient.up);
      });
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

void run(const kernels::Rope& k) {
  const kernels::AttentionShape& shape = k.shape;
  const int64_t half = shape.head_width / 2;
  const int64_t turned = (shape.heads + shape.kv_heads) * shape.head_width;
  const float direction = k.inverse ? -1.0F : 1.0F;
  with_real_type(shape.type, [&]<class T>(T) {
    for_rows(shape.tokens(), shape.qkv_width(), [&](int64_t token) {
      const float* cosines = k.table.as<float>() + token % shape.sequence * shape.head_width;
      const T* in = k.in.as<T>() + token * shape.qkv_width();
      T* out = k.out.as<T>() + token * shape.qkv_width();
      for (int64_t head = 0; head < turned; head += shape.head_width) {
        for_lanes(half, [=](int64_t j) {
          const float sine = direction * cosines[half + j];
          const auto low = float(in[head + j]);
          const auto high = float(in[head + half + j]);
          const float cosine = cosines[j];
          out[head + j] = T(low * cosine - high * sine);
          out[head + half + j] = T(high * cosine + low * sine);
        });
      }
      if (in != out) std::copy(in + turned, in + shape.qkv_width(), out + turned);
    });
  });
}

}  // namespace tessera::cpu
