#pragma once

#include <cstdint>

#include "tessera/deck/settings.hpp"
#include "tessera/kernels/step_values.hpp"

namespace tessera {

// A closed formula of the step, counted from 1. `decay_end` is used where the deck gives none.
double learning_rate(const OptimizerSettings& optimizer, int64_t step, int64_t decay_end);

// Warns of a schedule that is probably a mistake, for a job that has steps to take up to `last_step`.
void warn_of_schedule(const OptimizerSettings& optimizer, int64_t last_step, int64_t decay_end);

// The moments were zero after step `moments_start`, so their bias is corrected from there.
StepValues step_values(const OptimizerSettings& optimizer, int64_t step, int64_t moments_start, double rate,
                       double total_weight, int64_t samples = 1);

}  // namespace tessera
