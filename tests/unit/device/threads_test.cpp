#include "device/threads.hpp"

#include "catch.hpp"

using namespace tessera;

namespace {

std::set<int> cores(int first, int count) {
  std::set<int> numbers;
  for (int core = first; core < first + count; ++core) numbers.insert(core);
  return numbers;
}

void check_choice(std::optional<int> requested, const NodeCores& node, int threads, const std::string& warning = "") {
  const ThreadChoice choice = decide_threads(requested, node);
  INFO(choice.warning);
  CHECK(choice.threads == threads);
  CHECK(choice.warning.empty() == warning.empty());
  CHECK(choice.warning.find(warning) != std::string::npos);
}

}  // namespace

TEST_CASE("unbound ranks share the cores without oversubscribing", "[device]") {
  for (int ranks = 1; ranks <= 50; ++ranks) {
    CAPTURE(ranks);
    check_choice({}, {std::vector(ranks, cores(0, 42)), 42}, std::max(42 / ranks, 1));
  }
}

TEST_CASE("ranks that are bound to all of the allocation get no warning", "[device]") {
  check_choice({}, {{cores(0, 4), cores(4, 4)}, 8}, 4);
  check_choice({}, {{cores(0, 8), cores(8, 8), cores(0, 8), cores(8, 8)}, 16}, 4);
  check_choice({}, {{cores(17, 1)}, 1}, 1);
}

TEST_CASE("a quota counts for more than the cores in sight", "[device]") {
  check_choice({}, {{cores(0, 64), cores(0, 64)}, 6}, 3);
}

TEST_CASE("a narrow binding is named, with its cure", "[device]") {
  check_choice({}, {{cores(0, 1)}, 8}, 1, "to 1 core, but each could use 8");
  check_choice({}, {{cores(0, 1), cores(1, 1)}, 8}, 1, "--map-by slot:PE=4");
  check_choice({}, {{cores(0, 12), cores(12, 12), cores(0, 12)}, 24}, 6, "--bind-to none");
  check_choice(4, {{cores(0, 1)}, 8}, 4, "--bind-to none");
}

TEST_CASE("a requested count stands, with a warning if it oversubscribes", "[device]") {
  check_choice(1, {{cores(0, 1)}, 8}, 1);
  check_choice(2, {{cores(0, 8)}, 8}, 2);
  check_choice(8, {{cores(0, 8), cores(0, 8)}, 8}, 8, "run.threads = 8, but a rank has 4 cores");
}

TEST_CASE("a rank moves near its GPU, unless that would crowd it", "[device]") {
  CHECK(binding_near(cores(0, 64), cores(32, 32), 8, 4) == cores(32, 32));
  CHECK(binding_near(cores(24, 16), cores(32, 32), 8, 1) == cores(32, 8));
  CHECK(binding_near(cores(0, 64), cores(0, 16), 8, 8).empty());
  CHECK(binding_near(cores(0, 8), cores(32, 32), 8, 1).empty());
}
