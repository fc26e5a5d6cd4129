#include "loss_trend.hpp"

#include <algorithm>
#include <cmath>

namespace tessera {
namespace {

// Noise is the smaller of the mean rise and fall, which excludes a trend. `wander` allows for a very small loss.
double loss_bound(const LossTrend& trend, double factor, double noises) {
  const double wander = std::min(trend.first / 100, trend.lowest / 2);
  return factor * trend.lowest + noises * std::min(trend.rise, trend.fall) + wander;
}

double blow_up_bound(const LossTrend& trend) { return loss_bound(trend, 1.5, 6); }

}  // namespace

bool is_usual(const LossTrend& trend) {
  return std::max(trend.last, trend.recent) <= loss_bound(trend, 1.1, 4) && trend.mean <= loss_bound(trend, 1.1, 1);
}

void follow_loss(LossTrend& trend, int64_t step, double loss, int64_t last_saved) {
  if (trend.steps++ == 0) trend.first = trend.last = trend.recent = trend.mean = trend.level = trend.lowest = loss;
  // A running mean that is a plain mean until it has enough steps.
  const auto move = [&](double& mean, double value, double rate) {
    mean = std::lerp(mean, value, std::max(rate, 1 / static_cast<double>(trend.steps)));
  };
  const double bound = blow_up_bound(trend);
  // Clamped, so that the means soon forget one huge spike.
  const double value = std::min(loss, 4 * bound);
  move(trend.recent, value, 0.3);
  move(trend.mean, value, 0.1);
  const bool high = trend.recent > bound || trend.mean > loss_bound(trend, 1.5, 2);
  if (high && trend.blew_up_at == 0) trend.blew_up_at = step;
  if (trend.blew_up_at == 0 && trend.mean <= loss_bound(trend, 1.25, 2)) {
    const double change = std::min(loss, bound) - std::min(trend.last, bound);
    move(trend.rise, std::max(change, 0.0), 0.05);
    move(trend.fall, std::max(-change, 0.0), 0.05);
  }
  // The minimum of a noisy mean drifts down as a run gets longer, so the level averages over more steps.
  if (trend.blew_up_at == 0) move(trend.level, value, std::clamp(10 / static_cast<double>(trend.steps), 0.005, 0.1));
  trend.lowest = std::min(trend.lowest, trend.level);
  trend.last = loss;
  if (!is_usual(trend)) return;
  // After a blow-up, the good checkpoint is only given up for a loss that is as low again.
  if (trend.blew_up_at > 0 && trend.mean > trend.lowest + std::min(trend.rise, trend.fall)) return;
  trend.blew_up_at = 0;
  trend.good_step = last_saved;
}

}  // namespace tessera
