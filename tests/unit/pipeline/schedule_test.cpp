#include "tessera/pipeline/schedule.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "catch.hpp"
#include "tessera/pipeline/chart.hpp"
#include "tessera/pipeline/timeline.hpp"

using namespace tessera;

namespace {

using Peaks = std::vector<double>;

ScheduleFigures figures(const std::string& name, int ranks, int microbatches, std::optional<int> virtual_stages = {}) {
  return figures_of(make_schedule({name, ranks, microbatches, virtual_stages}));
}

// Judges the timeline too, so it takes nothing from it on trust. Empty if all is well.
std::string first_flaw(const Schedule& schedule, size_t passes) {
  const auto uneven = [](const Action& action) { return int64_t{1} + (action.stage * 7 + action.microbatch * 3) % 5; };
  const std::vector<std::vector<Span>> spans = timeline(schedule, uneven);
  std::map<Action, Span> times;
  for (size_t rank = 0; rank < spans.size(); ++rank) {
    std::map<std::pair<Pass, int>, int> next_microbatch;
    for (size_t index = 0; index < spans[rank].size(); ++index) {
      const Action& action = schedule.actions[rank][index];
      if (!times.emplace(action, spans[rank][index]).second) return describe(action) + " is repeated";
      if (index > 0 && spans[rank][index].start < spans[rank][index - 1].finish) return "a rank does two things";
      int& next = next_microbatch[{action.pass, action.stage}];
      if (action.microbatch < next) return describe(action) + " follows a later microbatch";
      next = action.microbatch + 1;
    }
  }
  if (times.size() != passes * schedule.stages * schedule.microbatches) return "actions are missing";
  for (const auto& [action, span] : times) {
    const auto early = [&, at = action, start = span.start](Pass pass, int offset) {
      const int stage = at.stage + offset;
      return stage >= 0 && stage < schedule.stages && start < times.at({pass, stage, at.microbatch}).finish;
    };
    if (action.pass == Pass::forward           ? early(Pass::forward, -1)
        : action.pass == Pass::weight_gradient ? early(Pass::input_gradient, 0)
                                               : early(Pass::forward, 0) || early(action.pass, 1)) {
      return describe(action) + " starts too early";
    }
  }
  return "";
}

void check_sound(const ScheduleRequest& request) {
  CAPTURE(request.name, request.ranks, request.microbatches, request.virtual_stages.value_or(0));
  const Schedule schedule = make_schedule(request);
  CHECK((schedule.stages == stage_count(request) && schedule.microbatches == request.microbatches));
  CHECK(std::ssize(schedule.actions) == request.ranks);
  CHECK(schedule.splits_backward() == request.name.starts_with("zb"));
  CHECK(first_flaw(schedule, schedule.splits_backward() ? 3 : 2) == "");
  CHECK(first_flaw(forward_only(schedule), 1) == "");
}

std::set<int> stages_on(const Schedule& schedule, int rank) {
  std::set<int> stages;
  for (const Action& action : schedule.actions[rank]) stages.insert(action.stage);
  return stages;
}

}  // namespace

TEST_CASE("On four ranks the schedules take their worked times", "[pipeline]") {
  const std::map<std::string, std::pair<double, double>> makespans = {
      {"fill_drain", {21, 33}}, {"1f1b", {21, 33}},  {"interleaved", {16.5, 28.5}},
      {"chimera", {16, 30}},    {"zb_h1", {15, 27}}, {"zb_v", {15, 25.5}}};
  for (const std::string& name : schedule_names()) {
    CAPTURE(name);
    CHECK(figures(name, 4, 4).makespan == makespans.at(name).first);
    CHECK(figures(name, 4, 8).makespan == makespans.at(name).second);
    CHECK(figures(name, 4, 8).bubble == (makespans.at(name).second - 24) / makespans.at(name).second);
  }
}

TEST_CASE("On four ranks the schedules hold their worked activations", "[pipeline]") {
  CHECK(figures("fill_drain", 4, 8).peak_activations == Peaks{8, 8, 8, 8});
  CHECK(figures("1f1b", 4, 4).peak_activations == Peaks{4, 3, 2, 1});
  CHECK(figures("1f1b", 4, 8).peak_activations == Peaks{4, 3, 2, 1});
  CHECK(figures("interleaved", 4, 8).peak_activations == Peaks{5.5, 4.5, 3.5, 2.5});
  for (const int microbatches : {8, 9, 64}) {
    CHECK(figures("chimera", 4, microbatches).peak_activations == Peaks{3, 4, 4, 3});
    CHECK(figures("zb_h1", 4, microbatches).peak_activations == Peaks{4, 4, 4, 4});
    CHECK(figures("zb_v", 4, microbatches).peak_activations == Peaks{4, 4, 4, 4});
  }
}

TEST_CASE("Idle times and activations follow their formulas", "[pipeline]") {
  for (int p = 1; p <= 8; ++p) {
    for (int m = p; m <= 32; ++m) {
      CAPTURE(p, m);
      const auto check = [&](const ScheduleFigures& found, double idle, double activations) {
        CHECK(found.makespan - 3 * m == idle);
        CHECK(std::ranges::max(found.peak_activations) <= activations);
      };
      check(figures("1f1b", p, m), 3 * (p - 1), p);
      check(figures("zb_h1", p, m), p - 1, p);
      if (m >= 2 * p - 1) check(figures("zb_v", p, m), (p - 1) / 2.0, p);
      if (p % 2 == 0 && m % p == 0) check(figures("chimera", p, m), (m + p) * (p - 2.0) / p, p);
      for (const int v : {1, 2, 4}) {
        const double rest = (p - 1.0) / v;
        check(figures("fill_drain", p, m, v), 3 * rest, m);
        check(figures("interleaved", p, m, v), 3 * rest, m % p == 0 ? p + rest : 2 * p);
      }
    }
  }
}

TEST_CASE("Every schedule is sound, or refused with counts that work", "[pipeline]") {
  for (const std::string& name : schedule_names()) {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      for (int microbatches = 1; microbatches <= 32; ++microbatches) {
        const ScheduleRequest request{name, ranks, microbatches};
        if (name == "chimera" && ranks % 2 == 1) {
          const int enough = std::max(microbatches, 2);
          const std::string advice =
              ranks == 1 ? "use 2 ranks" : fmt::format("use {} or {} ranks", ranks - 1, ranks + 1);
          CHECK_ERROR(bad_input, make_schedule(request), advice + (microbatches == 1 ? " and 2 microbatches" : ""));
          CHECK_ERROR(bad_input, usable_microbatches(request), advice);
          check_sound({name, ranks + 1, enough});
          if (ranks > 1) check_sound({name, ranks - 1, enough});
        } else if (name == "chimera" && microbatches == 1) {
          CHECK_ERROR(bad_input, make_schedule(request), "use 2 or more");
          check_sound({name, ranks, usable_microbatches(request)});
          CHECK(usable_microbatches(request) == 2);
        } else {
          check_sound(request);
          CHECK(usable_microbatches(request) == microbatches);
        }
      }
    }
  }
}

TEST_CASE("Any number of virtual stages is sound", "[pipeline]") {
  for (const char* name : {"fill_drain", "interleaved"}) {
    for (const int virtual_stages : {1, 2, 3, 5}) {
      for (const int ranks : {1, 2, 3, 5}) {
        for (int microbatches = 1; microbatches <= 16; ++microbatches)
          check_sound({name, ranks, microbatches, virtual_stages});
      }
    }
  }
}

TEST_CASE("Stages lie on their ranks, with or without the backward passes", "[pipeline]") {
  const std::map<std::string, std::set<int>> on_second = {{"fill_drain", {1}}, {"1f1b", {1}},  {"interleaved", {1, 5}},
                                                          {"chimera", {1, 2}}, {"zb_h1", {1}}, {"zb_v", {1, 6}}};
  for (const auto& [name, stages] : on_second) {
    CAPTURE(name);
    const Schedule schedule = make_schedule({name, 4, 2});
    CHECK(stages_on(schedule, 1) == stages);
    CHECK(stages_on(forward_only(schedule), 1) == stages);
  }
}

TEST_CASE("Requests that no schedule can meet are refused", "[pipeline]") {
  CHECK_ERROR(bad_input, make_schedule({"gpipe"}), "'gpipe'", "fill_drain, 1f1b, interleaved, chimera, zb_h1, zb_v");
  for (const char* name : {"1f1b", "chimera", "zb_h1"}) {
    CHECK_ERROR(bad_input, stage_count({name, 2, 4, 2}), name, "2 virtual stages; use 1");
    CHECK(stage_count({name, 2, 4, 1}) == 2);
  }
  CHECK_ERROR(bad_input, make_schedule({"zb_v", 2, 4, 1}), "use 2");
  CHECK_ERROR(bad_input, make_schedule({"interleaved", 2, 4, 0}), "at least 1 virtual stage");
  CHECK_ERROR(bad_input, make_schedule({"1f1b", 0, 4}), "at least 1 rank");
  CHECK_ERROR(bad_input, make_schedule({"1f1b", 2, 0}), "use 1 or more");
  CHECK_ERROR(bad_input, make_schedule({"interleaved", 1 << 20, 1, 1 << 20}), "limit of 8192");
  CHECK_ERROR(bad_input, make_schedule({"1f1b", 1024, 1 << 30}), "at most 4096 microbatches");
}

TEST_CASE("Long pipelines are generated and played", "[pipeline]") {
  for (const std::string& name : schedule_names()) {
    CAPTURE(name);
    CHECK(figures(name, 64, 1024).bubble < (name == "chimera" ? 0.26 : 0.06));
  }
}

TEST_CASE("A timeline starts each action as early as it can", "[pipeline]") {
  const auto slow_second = [](const Action& action) { return nominal_ticks(action) * (action.stage == 1 ? 10 : 1); };
  std::vector<int64_t> starts;
  for (const std::vector<Span>& own : timeline(make_schedule({"1f1b", 2, 2}), slow_second)) {
    for (const Span& span : own) starts.push_back(span.start);
  }
  CHECK(starts == std::vector<int64_t>{0, 1, 31, 61, 1, 11, 31, 41});
}

TEST_CASE("A timeline names the flaw in a damaged schedule", "[pipeline]") {
  Schedule schedule = make_schedule({"1f1b", 2, 2});
  std::vector<Action>&first = schedule.actions[0], &second = schedule.actions[1];
  const auto play = [&] { return timeline(schedule, nominal_ticks); };
  SECTION("missing") {
    second.pop_back();
    CHECK_ERROR(failed, play(), "B1 of stage 1 is missing", "rank 0: B1 of stage 0 waits for B1 of stage 1");
  }
  SECTION("missing, though nothing waits for it") {
    first.pop_back();
    CHECK_ERROR(failed, play(), "B1 of stage 0 is missing");
  }
  SECTION("repeated") {
    second.push_back(first.front());
    CHECK_ERROR(failed, play(), "F0 of stage 0 is repeated");
  }
  SECTION("deadlock") {
    std::swap(first[1], first[2]);
    std::swap(second[1], second[2]);
    CHECK_ERROR(failed, play(), "deadlocks", "rank 0: B0 of stage 0 waits for B0 of stage 1",
                "rank 1: F1 of stage 1 waits for F1 of stage 0");
  }
  SECTION("away from its activations") {
    second.push_back(first.back());
    first.pop_back();
    CHECK_ERROR(failed, play(), "B1 of stage 0 is on rank 1");
  }
  SECTION("out of range") {
    first.back().microbatch = 2;
    CHECK_ERROR(failed, play(), "B2 of stage 0", "2 microbatches");
  }
  SECTION("partly split") {
    second.back().pass = Pass::input_gradient;
    CHECK_ERROR(failed, play(), "I1 of stage 1", "every backward pass or none");
  }
  SECTION("no time") {
    CHECK_ERROR(failed, timeline(schedule, [](const Action&) { return 0; }), "0 ticks");
  }
}

TEST_CASE("A chart has a row for each stage of a rank, and wraps", "[pipeline]") {
  CHECK(draw_chart(make_schedule({"1f1b", 2, 2}), 120) ==
        "time 0 to 9\n"
        "rank 0 stage 0 | F0 F1 .  .  B0--- .  B1---\n"
        "rank 1 stage 1 | .  F0 B0--- F1 B1--- .  .\n");
  CHECK(draw_chart(make_schedule({"zb_v", 1, 1}), 31) ==
        "time 0 to 2\n"
        "rank 0 stage 0 | F0\n"
        "       stage 1 |    F0 I0 W0\n"
        "\n"
        "time 2 to 3\n"
        "rank 0 stage 0 | I0 W0\n"
        "       stage 1 |\n");
}
