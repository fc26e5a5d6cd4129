#pragma once

#include <algorithm>

#include "parallel.hpp"
#include "tessera/kernels/sequences/attention.hpp"

namespace tessera::cpu {

template <class T>
void turn_heads(const kernels::Rope& k, int64_t token) {
  const kernels::AttentionShape& shape = k.shape;
  const int64_t half = k.rotation.width(shape) / 2, turned = (shape.heads + shape.kv_heads) * shape.head_width;
  const float direction = k.inverse ? -1.0F : 1.0F;
  const float* cosines = k.rotation.angles(shape, token, token % shape.sequence);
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
    if (in != out) std::copy(in + head + 2 * half, in + head + shape.head_width, out + head + 2 * half);
  }
  if (in != out) std::copy(in + turned, in + shape.qkv_width(), out + turned);
}

}  // namespace tessera::cpu
