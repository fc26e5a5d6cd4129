#pragma once

#include "../launch/map.hpp"
#include "tessera/core/random.hpp"

// For trying a GEMM's algorithms against each other.
namespace tessera::cuda {

// Bell-shaped, between -1 and 1.
TESSERA_DEVICE float noise_at(uint64_t key, int64_t index) {
  const RandomWords bits = random_words(key, index, 0);
  float sum = 0;
  for (const uint32_t word : bits.word) sum += static_cast<float>(static_cast<int32_t>(word));
  return sum * 0x1p-33F;
}

template <class T>
struct NoiseBody {
  T* out;
  uint64_t key;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    out[index] = T(noise_at(key, index));
  }
};

struct Fp8NoiseBody {
  Fp8Matrix matrix;
  void* data;
  uint64_t key;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    static_cast<uint8_t*>(data)[index] = scalar::to_e4m3(256 * noise_at(key, index));
    if (index % fp8_block == 0) matrix.scale(data, 0, 0)[index / fp8_block] = 0x1p-8F;
  }
};

template <class Launcher>
void fill_with_noise(Launcher& launcher, void* data, DType type, int64_t count, uint64_t key) {
  with_real_type(type, [&]<class T>(T) {
    map_range<1>(launcher, NoiseBody<T>{static_cast<T*>(data), key}, {0, count});
  });
}

// Lane i hashes the 16-bit words i, i + lanes and so on. Changing any one word changes its lane's hash.
struct DigestBody {
  const uint16_t* words;
  int64_t count;
  uint32_t* digest;
  int64_t lanes;

  template <int N>
  TESSERA_DEVICE void at(int64_t lane) const {
    uint32_t hash = 0;
    for (int64_t index = lane; index < count; index += lanes) hash = hash * 0x9e3779b1U + words[index];
    digest[lane] = hash;
  }
};

}  // namespace tessera::cuda
