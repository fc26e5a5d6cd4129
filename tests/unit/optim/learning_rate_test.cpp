#include "tessera/optim/learning_rate.hpp"

#include <cmath>

#include "catch.hpp"

using namespace tessera;

TEST_CASE("The learning rate warms up, holds, decays and stays at its minimum", "[optim]") {
  OptimizerSettings optimizer{.learning_rate = 5, .min_learning_rate = 1, .warmup_steps = 4, .decay_start = 10};
  const auto rate = [&](RateSchedule schedule, int64_t step) {
    optimizer.schedule = schedule;
    return learning_rate(optimizer, step, 22);
  };
  CHECK(rate(RateSchedule::cosine, 1) == 1.25);
  CHECK(rate(RateSchedule::cosine, 4) == 5);
  CHECK(rate(RateSchedule::cosine, 10) == 5);
  CHECK(std::abs(rate(RateSchedule::cosine, 14) - 4) < 1e-12);
  CHECK(rate(RateSchedule::linear, 13) == 4);
  CHECK(rate(RateSchedule::cosine, 22) == 1);
  CHECK(rate(RateSchedule::linear, 1000) == 1);
  CHECK(rate(RateSchedule::constant, 1000) == 5);

  optimizer.decay_end = 10;
  CHECK(rate(RateSchedule::linear, 10) == 5);
  CHECK(rate(RateSchedule::linear, 11) == 1);
}
