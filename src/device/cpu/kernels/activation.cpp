#include "../parallel.hpp"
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
      for_elements(k.count, [saved = k.saved.as<T>(), dy = k.dy.as<T>(), dx = k.dx.as<T>()](int64_t i) {
        dx[i] = T(scalar::activate_backward<C::value>(float(saved[i]), float(dy[i])));
      });
    });
  });
}

}  // namespace tessera::cpu
