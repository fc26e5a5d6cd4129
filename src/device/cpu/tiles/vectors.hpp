#pragma once

#include <cstdint>

#include "../matrix.hpp"

// Explicit vectors, for the few loops whose use of registers the compiler cannot be left to choose.
namespace tessera::cpu {

// NOLINTBEGIN(modernize-use-using): in a template, g++ drops an alias's attributes.
template <int lanes>
struct Lanes {
  typedef float Floats __attribute__((vector_size(4 * lanes)));
  typedef float Unaligned __attribute__((vector_size(4 * lanes), aligned(4), may_alias));

  // No vector is passed by value, because that would tie a function to one instruction set.
  template <class Row>
  static void load(Row from, Floats& to) {
    if constexpr (std::is_convertible_v<Row, const float*>) {
      to = *reinterpret_cast<const Unaligned*>(from);
    } else {
      float wide[lanes];
      convert(lanes, from, wide);
      load(wide, to);
    }
  }
  static void store(const Floats& from, float* to) { *reinterpret_cast<Unaligned*>(to) = from; }
};
// NOLINTEND(modernize-use-using)

constexpr int lanes_of(VectorLevel level) { return 4 << static_cast<int>(level); }

}  // namespace tessera::cpu
