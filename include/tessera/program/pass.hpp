#pragma once

#include <cstdint>

namespace tessera {

enum class Pass : uint8_t {
  forward,
  backward,  // Both of the following.
  input_gradient,
  weight_gradient,
};

}  // namespace tessera
