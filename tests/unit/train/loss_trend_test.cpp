#include "train/loss_trend.hpp"

#include <cmath>
#include <functional>
#include <random>

#include "catch.hpp"

namespace tessera::test {
namespace {

// With a checkpoint after every step. Counts the steps that end in a blow-up.
int64_t follow(LossTrend& trend, int64_t steps, const std::function<double(double)>& loss) {
  int64_t blown = 0;
  for (const int64_t last = trend.steps + steps; trend.steps < last;) {
    const int64_t step = trend.steps + 1;
    follow_loss(trend, step, loss(static_cast<double>(step)), step - 1);
    blown += trend.blew_up_at > 0 ? 1 : 0;
  }
  return blown;
}

double learning_curve(double step) { return 3 + 8 / (1 + step / 10); }

}  // namespace

TEST_CASE("loss trend: noise is no blow-up", "[train]") {
  std::mt19937_64 random(1);
  for (const double spread : {0.01, 0.1, 0.3}) {
    LossTrend trend;
    std::lognormal_distribution<double> noise(0, spread);
    CHECK(follow(trend, 20000, [&](double step) { return learning_curve(step) * noise(random); }) == 0);
    CHECK(trend.good_step > 19900);
  }
}

TEST_CASE("loss trend: a lucky stretch is no standard for the rest", "[train]") {
  LossTrend trend;
  const auto lucky_once = [](double step) {
    return (step > 2000 && step < 2030 ? 0.3 : 1.6) + 0.2 * std::sin(2 * step);
  };
  CHECK(follow(trend, 3000, lucky_once) == 0);
}

TEST_CASE("loss trend: a first loss that is huge hides no blow-up", "[train]") {
  LossTrend trend;
  follow(trend, 3000, [](double step) { return 2.6 + 9e4 * std::exp(-step / 100); });
  CHECK(follow(trend, 500, [](double) { return 289; }) == 500);
  CHECK(trend.good_step == 2999);
}

TEST_CASE("loss trend: a few quiet steps do not end a blow-up", "[train]") {
  LossTrend trend;
  follow(trend, 200, [](double step) { return 3 + 0.5 * std::sin(2 * step); });
  follow(trend, 500, [](double step) { return std::fmod(step, 20) < 13 ? 12 : 3; });
  CHECK((trend.blew_up_at == 202 && trend.good_step == 199));
}

TEST_CASE("loss trend: a blow-up keeps the last good step until the loss is back", "[train]") {
  LossTrend trend;
  follow(trend, 200, learning_curve);
  SECTION("at once") {
    CHECK(follow(trend, 50, [](double) { return 1e30; }) == 50);
    CHECK((trend.blew_up_at == 201 && trend.good_step == 199));
    follow(trend, 500, [](double) { return 4.5; });
    CHECK((trend.blew_up_at == 201 && trend.good_step == 199));
    follow(trend, 40, learning_curve);
    CHECK((trend.blew_up_at == 0 && trend.good_step == 789));
  }
  SECTION("by 1% a step") {
    follow(trend, 100, [](double step) { return learning_curve(200) * std::pow(1.01, step - 200); });
    CHECK(trend.blew_up_at > 0);
    CHECK((trend.good_step >= 199 && trend.good_step < 215));
  }
}

TEST_CASE("loss trend: a run may blow up from its first step", "[train]") {
  LossTrend trend;
  follow(trend, 8, [](double step) { return 3 * std::pow(1.4, step); });
  CHECK((trend.blew_up_at > 0 && trend.good_step == 0));
}

}  // namespace tessera::test
