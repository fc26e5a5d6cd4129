#include "train/stopping/time_budget.hpp"

#include "catch.hpp"

namespace tessera::test {

TEST_CASE("a job keeps time in hand for its longest step, validation and save", "[train][time]") {
  TimeBudget budget(3600, 0, 1);
  for (const double seconds : {20, 10}) {
    budget.measured_step(seconds);
    budget.measured_validation(10 * seconds);
    budget.measured_save(5 * seconds);
  }
  // 1.5 steps, 2 saves and 30 s to exit.
  CHECK(budget.allows_step(3339, false));
  CHECK(!budget.allows_step(3341, false));
  CHECK(budget.allows_step(3039, true));
  CHECK(!budget.allows_step(3041, true));
}

TEST_CASE("what has not been timed is guessed from its size, until it has", "[train][time]") {
  TimeBudget budget(3600, 50'000'000'000, 1000);
  budget.measured_step(1);
  CHECK(budget.allows_step(1500, false));
  CHECK(!budget.allows_step(1600, false));
  budget.measured_save(30);
  CHECK(budget.allows_step(3500, false));
  CHECK(!budget.allows_step(3000, true));
  budget.measured_validation(100);
  CHECK(budget.allows_step(3000, true));
}

TEST_CASE("an earlier job's save stands in for the guess, and a pending save needs time too", "[train][time]") {
  TimeBudget budget(3600, 50'000'000'000, 0, 100);
  CHECK(budget.allows_step(3369, false));
  CHECK(!budget.allows_step(3371, false));
  CHECK(!budget.allows_step(3271, false, true));
  budget.measured_save(10);
  CHECK(budget.allows_step(3549, false));
}

TEST_CASE("the sooner of the deck's time limit and Slurm's counts", "[train][time]") {
  CHECK(!time_limit_of({}, nullptr, 1000));
  CHECK(time_limit_of(60, nullptr, 1000) == 60);
  CHECK(time_limit_of({}, "1090", 1000) == 90);
  CHECK(time_limit_of(60, "1090", 1000) == 60);
  CHECK(time_limit_of(120, "1090", 1000) == 90);
  CHECK(time_limit_of({}, "900", 1000) == 0);
  CHECK(!time_limit_of(0, "1090", 1000));
  for (const char* text : {"", "N/A", "2026-01-01T00:00:00", "0"}) CHECK(!time_limit_of({}, text, 1000));
}

}  // namespace tessera::test
