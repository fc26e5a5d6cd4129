#pragma once

#include <algorithm>
#include <type_traits>

#include "tessera/kernels/operand.hpp"
#include "thread.hpp"

// Neighbouring elements that a thread moves in one access.
namespace tessera::cuda {

inline constexpr int access_bytes = 16;

// So many elements of the widest of these types fill an access.
template <class... T>
inline constexpr int pack_size = access_bytes / static_cast<int>(std::max({sizeof(T)...}));

// As in memory.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  static constexpr bool paired = std::is_same_v<T, BFloat16> && N > 1;
  std::conditional_t<paired, uint32_t, T> word[paired ? N / 2 : N];
};

// As in arithmetic.
template <int N>
struct Floats {
  float value[N];

  TESSERA_DEVICE float& operator[](int i) { return value[i]; }
  TESSERA_DEVICE float operator[](int i) const { return value[i]; }
};

template <int N, class Element>
TESSERA_DEVICE Floats<N> generate(Element element) {
  Floats<N> result;
  TESSERA_UNROLL
  for (int i = 0; i < N; ++i) result[i] = element(i);
  return result;
}

template <int N>
TESSERA_DEVICE Floats<N> operator+(const Floats<N>& a, const Floats<N>& b) {
  return generate<N>([&](int i) { return a[i] + b[i]; });
}

template <class T, int N>
TESSERA_DEVICE Floats<N> widen(const Pack<T, N>& pack) {
  return generate<N>([&](int i) {
    if constexpr (Pack<T, N>::paired) {
      return same_bits<float>(i % 2 == 0 ? pack.word[i / 2] << 16 : pack.word[i / 2] & 0xffff0000U);
    } else {
      return static_cast<float>(pack.word[i]);
    }
  });
}

template <int N, class T>
TESSERA_DEVICE Pack<T, N> fetch(const T* from) {
  return read_aligned<Pack<T, N>>(from);
}

template <int N, class T>
TESSERA_DEVICE Floats<N> load(const T* from) {
  return widen(fetch<N>(from));
}

template <class T, int N>
TESSERA_DEVICE Pack<T, N> narrowed(const Floats<N>& values) {
  Pack<T, N> pack;
  if constexpr (Pack<T, N>::paired) {
    TESSERA_UNROLL
    for (int i = 0; i < N; i += 2) pack.word[i / 2] = round_pair(values[i], values[i + 1]);
  } else {
    TESSERA_UNROLL
    for (int i = 0; i < N; ++i) pack.word[i] = T(values[i]);
  }
  return pack;
}

template <int N, class T>
TESSERA_DEVICE void store(T* to, const Floats<N>& values) {
  write_aligned(to, narrowed<T>(values));
}

// Whether all of these start where a full access may. An absent operand does.
template <class... Refs>
bool aligned(const Refs&... refs) {
  return ((reinterpret_cast<uintptr_t>(refs.address) % access_bytes == 0) && ...);
}

// Calls `body` with N as a compile-time constant where packs are possible, and otherwise with 1.
template <int N, class Body>
void with_pack_size(bool possible, Body body) {
  if (possible) return body(std::integral_constant<int, N>{});
  body(std::integral_constant<int, 1>{});
}

}  // namespace tessera::cuda
