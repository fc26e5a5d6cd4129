#include "tessera/rundir/run_claim.hpp"

#include "catch.hpp"
#include "checkpoint/fake_state.hpp"
#include "rundir/job_marker.hpp"

namespace tessera::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Names = std::vector<std::string>;

constexpr ClaimTiming endless{1ms, 1h};

fs::path plant(const fs::path& directory, const JobMarker& marker) {
  return File(directory / marker.name(), File::Mode::create).path();
}

JobMarker elsewhere(char system = '0') { return {std::string(16, system), "77", "5", "node7.example"}; }

TEST_CASE("a claim leaves nothing behind, not even the folders that it made", "[rundir][claim]") {
  const SharedDirectory top;
  {
    const RunClaim claim(top / "runs/a/");
    CHECK(names_in(top / "runs/a") == Names{JobMarker::own().name()});
  }
  CHECK(names_in(top.path()).empty());
}

TEST_CASE("a dead job's marker is removed, and a file that only looks like one is not", "[rundir][claim]") {
  const SharedDirectory run;
  write_file_atomically(run / "running.notes.1.2.txt", "mine");
  ClaimTiming timing = endless;
  JobMarker local = JobMarker::own();
  SECTION("its process is gone") {
    local.process = "999999999";
    plant(run.path(), local);
  }
  SECTION("its process number is in use again") {
    local.start += "1";
    plant(run.path(), local);
  }
  SECTION("it is from another host, and old") {
    fs::last_write_time(plant(run.path(), elsewhere()), fs::file_time_type::clock::now() - 11min);
  }
  SECTION("it is from another host, and stands still") {
    plant(run.path(), elsewhere());
    timing.patience = 50ms;
  }
  const RunClaim claim(run.path(), timing);
  CHECK(names_in(run.path()) == Names{JobMarker::own().name(), "running.notes.1.2.txt"});
}

TEST_CASE("a job on another host is live while it refreshes its marker", "[rundir][claim]") {
  for (const char system : {'0', 'f'}) {
    const SharedDirectory run;
    const fs::path theirs = plant(run.path(), elsewhere(system));
    const std::jthread other([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(5ms)) {
        fs::last_write_time(theirs, fs::file_time_type::clock::now());
      }
    });
    CHECK_ERROR(bad_input, RunClaim(run.path(), endless), "another job is running", "process 77 on node7.example");
    CHECK(names_in(run.path()) == Names{theirs.filename()});
  }
}

TEST_CASE("a claim refreshes its marker without being asked", "[rundir][claim]") {
  const SharedDirectory run;
  const RunClaim claim(run.path(), endless);
  const fs::path marker = run / JobMarker::own().name();
  const auto first = fresh_modification_time(marker);
  for (int tries = 0; tries < 60'000 && fresh_modification_time(marker) == first; ++tries) {
    std::this_thread::sleep_for(1ms);
  }
  CHECK(fresh_modification_time(marker) > first);
}

TEST_CASE("a job whose marker is gone goes on only if no other can have come in", "[rundir][claim]") {
  const SharedDirectory run;
  const fs::path marker = run / JobMarker::own().name();
  const auto remove_and_ask = [&](RunClaim& claim) {
    fs::remove(marker);
    std::this_thread::sleep_for(2 * endless.refresh);
    claim.require_held();
  };
  SECTION("tidied away") {
    RunClaim claim(run.path(), endless);
    remove_and_ask(claim);
    CHECK(fs::exists(marker));
  }
  SECTION("replaced") {
    RunClaim claim(run.path(), endless);
    plant(run.path(), elsewhere());
    CHECK_ERROR(failed, remove_and_ask(claim), "taken the directory over");
  }
  SECTION("silent for longer than another job's patience") {
    RunClaim claim(run.path(), {endless.refresh, 0ms});
    CHECK_ERROR(failed, remove_and_ask(claim), "taken the directory over");
  }
}

}  // namespace
}  // namespace tessera::test
