#include "tessera/execute/executor.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "catch.hpp"
#include "device/back_ends.hpp"
#include "execute/distinct_communication.hpp"
#include "execute/run_tracker.hpp"
#include "temporary_folder.hpp"
#include "tessera/execute/trace.hpp"
#include "tessera/storage/files.hpp"

using namespace tessera;

// A system test runs those tagged [ranks] on three ranks too.
namespace {

constexpr Stream line = communicator_stream(0);
constexpr Ref own{0, 0}, received{0, 4}, on_host{1, 0};

Partition everyone(const std::string& name, bool reversed = false) {
  std::vector<int> ranks(Job::world().size());
  std::iota(ranks.begin(), ranks.end(), 0);
  if (reversed) std::ranges::reverse(ranks);
  return {name, {ranks}};
}

// Passes a number to the next position, sums what arrives over all of them, and doubles that on the host.
Program ring_program(int position) {
  const int size = Job::world().size();
  return {.buffers = {{"numbers", Pool::device, 8, true}, {"a \"quoted\"\n\xff name", Pool::host, 8, true}},
          .instructions = {{line, Exchange{0,
                                           {{true, (position + 1) % size, own, 4},
                                            {false, (position + size - 1) % size, received, 4}}}},
                           {line, Collective{CollectiveKind::all_reduce, 0, DType::f32, 1, received, own}},
                           {line, Record{0}},
                           {to_host_stream, Wait{0}},
                           {to_host_stream, Copy{own, on_host, 4}},
                           {to_host_stream, Record{0}},
                           {host_stream, Wait{0}},
                           {host_stream,
                            Launch{kernels::Add{1, DType::f32, DType::f32, on_host, on_host, on_host.advanced(4)}}}},
          .events = 1};
}

void check_ring(Executor& executor, const Program& program) {
  const int rank = Job::world().rank(), size = Job::world().size();
  executor.prepare(program);
  *reinterpret_cast<float*>(executor.address(program.buffers[0])) = static_cast<float>(rank + 1);
  executor.run(program);
  CHECK(reinterpret_cast<float*>(executor.address(program.buffers[1]))[1] == static_cast<float>(size * (size + 1)));
}

// Marks that are passed when the test says so.
struct HeldMarks final : Marks {
  int passed_below = 0;

  void place(int, Stream) override {}
  bool passed(int mark) override { return mark < passed_below; }
  double seconds_between(int, int) const override { return 0; }
};

}  // namespace

TEST_CASE("an executor takes new arenas and communicators, and gives all back", "[execute][ranks]") {
  const Job& job = Job::world();
  const auto device = open_cpu_device({}, job);
  const int64_t before = device->available_bytes();
  const auto taken = [&] { return (before - device->available_bytes() + 8 * MiB) / (16 * MiB) * 16 * MiB; };
  for (int turn = 0; turn < 2; ++turn) {
    Executor executor(*device, job, std::vector{everyone("a"), Partition{"one rank", {{0}}}}, 32 * MiB, 8);
    check_ring(executor, ring_program(job.rank()));
    CHECK(taken() == 32 * MiB);

    executor.resize(8 + job.rank(), 16 * MiB);
    CHECK(taken() == 16 * MiB);
    CHECK(executor.allocated_bytes(Pool::device) == 32 * MiB);
    CHECK(executor.allocated_bytes(Pool::host) == 16 * MiB);
    executor.connect(std::vector{everyone("reversed", true), everyone("a")});
    check_ring(executor, ring_program(job.size() - 1 - job.rank()));
    // In turn, which would hang if a connection were made again.
    for (int rank = 0; rank < job.size(); ++rank) {
      if (job.rank() == rank) executor.connect(std::vector{everyone("b"), everyone("c", true)});
      job.barrier();
    }
    check_ring(executor, ring_program(job.rank()));
  }
  CHECK(taken() == 0);
}

TEST_CASE("the warm-up leaves out repeated collectives and messages, and all else", "[execute]") {
  Program program = ring_program(0);
  const std::vector<Instruction> once = program.instructions;
  program.instructions.insert(program.instructions.end(), once.begin(), once.end());
  CHECK(distinct_communication(program).size() == 2);

  std::get<Exchange>(program.instructions[once.size()].operation).messages[1].bytes = 2;
  std::get<Collective>(program.instructions[once.size() + 1].operation).type = DType::bf16;
  const std::vector<Instruction> distinct = distinct_communication(program);
  REQUIRE(distinct.size() == 4);
  const std::vector<Message>& messages = std::get<Exchange>(distinct[2].operation).messages;
  REQUIRE(messages.size() == 1);
  CHECK(messages[0].bytes == 2);
}

TEST_CASE("progress names the oldest communication that the device has not finished", "[execute]") {
  const Program program = ring_program(0);
  HeldMarks marks;
  RunTracker tracker(program, marks);
  for (int index = 0; index < 4; ++index) {
    tracker.issuing(index);
    tracker.issued(index);
  }
  CHECK(describe_progress().find("in instruction 3 (to_host: wait for event 0), with instruction 0 (comm0: exch") !=
        std::string::npos);
  marks.passed_below = 1;
  tracker.issuing(4);
  CHECK(describe_progress().find("with instruction 1 (comm0: all_reduce") != std::string::npos);
  marks.passed_below = 2;
  tracker.drain();
  CHECK(describe_progress().ends_with("after the last instruction"));
}

TEST_CASE("a trace has each rank's work in order, without its waits", "[execute][ranks]") {
  const Job& job = Job::world();
  const auto device = open_cpu_device({}, job);
  const std::vector communicators = {everyone("ring")};
  const Program program = ring_program(job.rank());
  Executor executor(*device, job, communicators, 8, 8);
  executor.prepare(program);
  const std::vector<TimeSpan> times = executor.run_traced(program);
  double earlier = 0;
  for (const int index : {0, 1, 4, 7}) {
    CHECK(times[index].start >= earlier);
    CHECK(times[index].finish >= times[index].start);
    earlier = times[index].finish;
  }
  CHECK(earlier > 0);

  const test::TemporaryFolder folder;
  CHECK_ERROR(bad_input, write_trace(folder.path("no/trace.json"), program, communicators, times, job), "run.trace");
  write_trace(folder.path("trace.json"), program, communicators, times, job);
  if (job.rank() != 0) return;
  std::vector<std::string> names(job.size());
  const nlohmann::json trace = nlohmann::json::parse(read_file(folder.path("trace.json")));
  for (const nlohmann::json& event : trace["traceEvents"]) {
    if (event["name"] == "process_name") continue;
    names.at(event["pid"]) += (event["ph"] == "X" ? event : event["args"])["name"].get<std::string>() + "|";
  }
  for (int rank = 0; rank < job.size(); ++rank) {
    CHECK(names[rank] == fmt::format("communicator ring|send to peer {}, receive from peer {}|all_reduce|to host|"
                                     "copy to a \"quoted\"\n\uFFFD name|host|add|",
                                     (rank + 1) % job.size(), (rank + job.size() - 1) % job.size()));
  }
}

TEST_CASE("preparing a kernel zeroes its indices, and no other operand", "[execute]") {
  constexpr int64_t tokens = 3, bytes = 4 * tokens;
  const auto at = [](int64_t index) { return Ref{0, index * bytes}; };
  const kernels::EmbedBackward kernel{
      .tokens = tokens, .width = 1, .rows = tokens, .ids = at(0), .order = at(1), .dout = at(2), .dtable = at(3)};
  const Program program{.buffers = {{"operands", Pool::device, 4 * bytes, true}},
                        .instructions = {{compute_stream, Launch{kernel}}}};
  const auto device = open_cpu_device({}, Job::world());
  Executor executor(*device, Job::world(), {}, 4 * bytes, 0);
  const std::span words(reinterpret_cast<int32_t*>(executor.address(program.buffers[0])), 4 * tokens);
  std::ranges::fill(words, 1 << 30);
  executor.prepare(program);
  CHECK(std::ranges::count(words.first(2 * tokens), 0) == 2 * tokens);
  CHECK(std::ranges::count(words.last(2 * tokens), 1 << 30) == 2 * tokens);
}
