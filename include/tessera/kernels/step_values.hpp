#pragma once

#include <cstdint>

namespace tessera {

// What changes from step to step. It lives in device memory, so that the program itself never changes.
struct StepValues {
  int64_t step = 0;  // Counted from 1.
  float learning_rate = 0;
  float first_correction = 1;   // 1 / (1 - beta1^step)
  float second_correction = 1;  // 1 / sqrt(1 - beta2^step)
  float target_weight = 0;      // 1 / the global batch's scored targets, or 0 without any.
  float sample_weight = 0;      // 1 / its samples.
};

// What a step adds up over microbatches and ranks. In memory, a graph's other sums follow it.
struct StepTotals {
  double gradient_squares = 0;
  double loss = 0;  // Over scored targets, not yet divided by their number.
};

// The target of a position that is not scored.
inline constexpr int32_t unscored = -1;

}  // namespace tessera
