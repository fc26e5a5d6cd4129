#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "tessera/core/portable.hpp"

namespace tessera {

enum class DType : uint8_t { f32, bf16, f64, i32, e4m3 };

// Ends each switch over the types. None has a default, so that the compiler lists them all when a type is added.
[[noreturn]] void unsupported(DType type);

constexpr int64_t size_of(DType type) {
  switch (type) {
    case DType::e4m3: return 1;
    case DType::bf16: return 2;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f64: return 8;
  }
  unsupported(type);
}

std::string_view name_of(DType type);

template <class To, class From>
TESSERA_SHARED To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// The upper half of an fp32 number. Conversion rounds to nearest even and keeps a NaN a NaN.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  TESSERA_SHARED explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = same_bits<uint32_t>(value);
    const uint32_t rounded = wide + 0x7fffU + ((wide >> 16) & 1U);
    bits = static_cast<uint16_t>(((wide & 0x7fffffffU) > 0x7f800000U ? 0x7fff0000U : rounded) >> 16);
#endif
  }
  TESSERA_SHARED explicit operator float() const { return same_bits<float>(static_cast<uint32_t>(bits) << 16); }
};

// For code that handles only bf16 and f32. Unlike a comparison, it fails on any other type.
inline bool is_bf16(DType type) {
  switch (type) {
    case DType::bf16: return true;
    case DType::f32: return false;
    case DType::f64:
    case DType::i32:
    case DType::e4m3: break;
  }
  unsupported(type);
}

// Calls `body` with a value of the C++ type behind f32 or bf16.
template <class Body>
decltype(auto) with_real_type(DType type, Body&& body) {
  if (is_bf16(type)) return body(BFloat16{});
  return body(float{});
}

}  // namespace tessera
