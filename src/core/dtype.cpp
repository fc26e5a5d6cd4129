#include "tessera/core/dtype.hpp"

#include "tessera/core/error.hpp"

namespace tessera {

std::string_view name_of(DType type) {
  switch (type) {
    case DType::f32: return "fp32";
    case DType::bf16: return "bf16";
    case DType::f64: return "fp64";
    case DType::i32: return "int32";
    case DType::e4m3: return "fp8";
  }
  fail("there is no element type number {}", static_cast<int>(type));
}

void unsupported(DType type) { fail("{} values reached code that does not support them", name_of(type)); }

}  // namespace tessera
