#include "tessera/optim/learning_rate.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <fmt/core.h>

#include "tessera/core/log.hpp"
#include "tessera/optim/optimizer.hpp"

namespace tessera {

double learning_rate(const OptimizerSettings& optimizer, int64_t step, int64_t decay_end) {
  const double peak = optimizer.learning_rate;
  if (step <= optimizer.warmup_steps) {
    return peak * static_cast<double>(step) / static_cast<double>(optimizer.warmup_steps);
  }
  const int64_t start = optimizer.decay_start.value_or(optimizer.warmup_steps);
  const int64_t end = optimizer.decay_end.value_or(decay_end);
  if (optimizer.schedule == RateSchedule::constant || step <= start) return peak;
  const double progress = step >= end ? 1 : static_cast<double>(step - start) / static_cast<double>(end - start);
  const double left =
      optimizer.schedule == RateSchedule::cosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
  return optimizer.min_learning_rate + (peak - optimizer.min_learning_rate) * left;
}

void warn_of_schedule(const OptimizerSettings& optimizer, int64_t last_step, int64_t decay_end) {
  if (last_step <= optimizer.warmup_steps) {
    warn(fmt::format("the run ends at step {}, within its warm-up (optimizer.warmup_steps = {})", last_step,
                     optimizer.warmup_steps));
  }
  const int64_t end = optimizer.decay_end.value_or(decay_end);
  if (last_step > end && optimizer.learning_rate > 0 && learning_rate(optimizer, last_step, decay_end) == 0) {
    warn(
        fmt::format("the learning rate decays to 0 by step {}, so later steps will not change the weights. To go on "
                    "learning, set optimizer.decay_end={} and, on a restart, run.allow_change=optimizer.decay_end",
                    std::max(end, optimizer.decay_start.value_or(optimizer.warmup_steps) + 1), last_step));
  }
}

StepValues step_values(const OptimizerSettings& optimizer, int64_t step, int64_t moments_start, double rate,
                       double total_weight, int64_t samples) {
  StepValues values{.step = step,
                    .learning_rate = static_cast<float>(rate),
                    .target_weight = total_weight > 0 ? static_cast<float>(1 / total_weight) : 0,
                    .sample_weight = 1 / static_cast<float>(samples)};
  make_optimizer(optimizer)->complete(values, step - moments_start);
  return values;
}

}  // namespace tessera
