#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "tessera/core/dtype.hpp"
#include "tessera/kernels/fp8_scalar.hpp"

// All that a kernel asks of the hardware. Under any compiler but nvcc, the tests' emulator supplies it.
//
// A kernel is a functor that states its `most_threads`. Host code hands it to a launcher, which offers:
//   launch(kernel, grid), resident_blocks(kernel, grid), shared_bytes_limit(), zero(address, bytes),
//   multiply(gemm), windows(call)
namespace tessera::cuda {

inline constexpr int warp_size = 32;

struct Grid {
  int64_t blocks = 1;
  int threads = warp_size;  // Whole warps.
  int shared_bytes = 0;     // Only kernels with shared memory may use barriers and shuffles.
};

#ifdef __CUDACC__

#define TESSERA_DEVICE __device__ __forceinline__
#define TESSERA_UNROLL _Pragma("unroll")

TESSERA_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TESSERA_DEVICE int block_size() { return static_cast<int>(blockDim.x); }
TESSERA_DEVICE int64_t block_index() { return blockIdx.x; }
TESSERA_DEVICE int64_t block_count() { return gridDim.x; }
TESSERA_DEVICE void barrier() { __syncthreads(); }

TESSERA_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(16) std::byte memory[];
  return memory;
}

// The value of the lane whose number differs from this one's by the bits of `mask`.
template <class T>
TESSERA_DEVICE T shuffle(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

// One access, which faults unless the address is a multiple of its size.
template <class T>
TESSERA_DEVICE T read_aligned(const void* address) {
  return *static_cast<const T*>(address);
}

// In assembly, because nvcc 13 turns most assignments of a vector into one store for each word.
template <class T>
TESSERA_DEVICE void write_aligned(void* address, const T& value) {
  if constexpr (sizeof(T) == sizeof(uint4)) {
    const auto v = same_bits<uint4>(value);
    asm volatile("st.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
  } else if constexpr (sizeof(T) == sizeof(uint2)) {
    const auto v = same_bits<uint2>(value);
    asm volatile("st.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(v.x), "r"(v.y) : "memory");
  } else {
    *static_cast<T*>(address) = value;
  }
}

// Starts to bring the address into the L2 cache.
TESSERA_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

TESSERA_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Byte i of the result is the one of the eight that the selector's hexadecimal digit i names.
TESSERA_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// For numbers that are not negative. A maximum is the same in any order.
TESSERA_DEVICE void raise_to(float* address, float value) {
  if (value > __ldcg(address)) atomicMax(reinterpret_cast<int*>(address), same_bits<int>(value));
}

#else

#define TESSERA_DEVICE inline
#define TESSERA_UNROLL

int thread_index();
int block_size();
int64_t block_index();
int64_t block_count();
void barrier();
std::byte* shared_memory();
double shuffle_widened(double value, int mask);
void check_access(const void* address, size_t bytes);

template <class T>
T shuffle(T value, int mask) {
  return static_cast<T>(shuffle_widened(value, mask));
}

template <class T>
T read_aligned(const void* address) {
  check_access(address, sizeof(T));
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}
template <class T>
void write_aligned(void* address, const T& value) {
  check_access(address, sizeof(T));
  std::memcpy(address, &value, sizeof value);
}

inline void prefetch(const void* /*address*/) {}

inline uint32_t round_pair(float low, float high) { return uint32_t{BFloat16(high).bits} << 16 | BFloat16(low).bits; }

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline void raise_to(float* address, float value) { *address = std::max(*address, value); }

#endif

// Cards before sm_89 have no instructions for these two.
TESSERA_DEVICE uint32_t round_fp8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return uint32_t{scalar::to_e4m3(high)} << 8 | scalar::to_e4m3(low);
#endif
}

TESSERA_DEVICE void widen_fp8_pair(uint16_t pair, float& low, float& high) {
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {low, high}, both;"
      "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(low), "=f"(high)
      : "h"(pair));
#else
  low = scalar::from_e4m3(static_cast<uint8_t>(pair));
  high = scalar::from_e4m3(static_cast<uint8_t>(pair >> 8));
#endif
}

}  // namespace tessera::cuda
