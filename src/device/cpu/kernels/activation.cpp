#include "../column_sums.hpp"
#include "run.hpp"
#include "tessera/kernels/scalar.hpp"

namespace tessera::cpu {

void run(const kernels::Activate& k) {
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function, [&]<class C>(C) {
      for_elements(k.count, [x = k.x.as<T>(), y = k.y.as<T>()](int64_t i) {
        y[i] = T(scalar::activate<C::value>(float(x[i])));
      });
    });
  });
}

void run(const kernels::ActivateBackward& k) {
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function, [&]<class C>(C) {
      const auto differentiate = [saved = k.saved.as<T>(), dy = k.dy.as<T>(), dx = k.dx.as<T>()](int64_t i) {
        const float gradient = scalar::activate_backward<C::value>(float(saved[i]), float(dy[i]));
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
  });
}

void run(const kernels::LeakyRelu& k) {
  with_real_type(k.type, [&]<class T>(T) {
    for_elements(k.count, [x = k.x.as<T>(), in = k.in.as<T>(), out = k.out.as<T>(), slope = k.slope](int64_t i) {
      out[i] = T(float(in[i]) * (float(x[i]) > 0 ? 1.0F : slope));
    });
  });
}

void run(const kernels::SwiGlu& k) {
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function, [&]<class C>(C) {
      for_rows(k.rows, k.width, [&](int64_t row) {
        const T* gate = k.x.as<T>() + 2 * row * k.width;
        const T* up = gate + k.width;
        T* y = k.y.as<T>() + row * k.width;
        for_lanes(k.width, [=](int64_t c) { y[c] = T(scalar::swiglu<C::value>(float(gate[c]), float(up[c]))); });
      });
    });
  });
}

void run(const kernels::SwiGluBackward& k) {
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function, [&]<class C>(C) {
      for_rows(k.rows, k.width, [&](int64_t row) {
        const T* x = k.x.as<T>() + 2 * row * k.width;
        const T* dy = k.dy.as<T>() + row * k.width;
        T* dx = k.dx.as<T>() + 2 * row * k.width;
        for_lanes(k.width, [=, width = k.width](int64_t c) {
          const auto gradient = scalar::swiglu_gradient<C::value>(float(x[c]), float(x[width + c]), float(dy[c]));
          dx[c] = T(gradient.gate);
          dx[width + c] = T(gradient.up);
        });
      });
    });
  });
}

}  // namespace tessera::cpu
