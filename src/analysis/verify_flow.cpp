#include <algorithm>
#include <array>

#include "interval_map.hpp"
#include "verifier_parts.hpp"

namespace tessera::verifier {
namespace {

constexpr int none = -1;

// A vector clock: for each stream, the latest of its instructions that is known to have finished.
using Clock = std::vector<int>;

struct Contents {
  int holder = none;  // The buffer whose value the bytes are.
  int writer = none;
  std::vector<int> readers;  // Since the write: the latest on each stream.
};

class Flow {
 public:
  Flow(const Program& program, std::span<const GroupPositions> communicators)
      : program_(program), positions_(communicators) {
    const Stream streams = communicator_stream(static_cast<int>(communicators.size()));
    clocks_.assign(streams, Clock(streams, none));
    records_.resize(std::max(program.events, 0));
    for (const Routine& routine : program.routines) {
      located([&] { return "routine " + routine.name; }, [&] { routines_.push_back(check_routine(routine)); });
    }
    for_each_persistent([](int buffer, Contents& contents) { contents.holder = buffer; });
  }

  void follow(int index) {
    const Instruction& instruction = program_.instructions[index];
    entry(clocks_, instruction.stream, "stream");
    advance(clocks_[instruction.stream], index);
    const std::vector<Use> uses = checked_uses(program_, instruction, routines_, positions_);
    for (const Use& use : uses) {
      if (use.reads()) read(use, index);
    }
    for (const Use& use : uses) {
      if (use.writes()) write(use, index);
    }
  }

  void check_end() {
    for_each_persistent([&](int buffer, const Contents& contents) {
      if (contents.holder == buffer) return;
      fail("{}: it leaves scratch in persistent buffer {}", instruction_place(program_, contents.writer), name(buffer));
    });
  }

 private:
  template <class Visit>
  void for_each_persistent(Visit visit) {
    for (int index = 0; index < std::ssize(program_.buffers); ++index) {
      const Buffer& buffer = program_.buffers[index];
      if (!buffer.persistent) continue;
      pools_[static_cast<int>(buffer.pool)].for_each({buffer.offset, buffer.offset + buffer.bytes},
                                                     [&](Range, Contents& contents) { visit(index, contents); });
    }
  }

  void advance(Clock& clock, int index) {
    const Instruction& instruction = program_.instructions[index];
    clock[instruction.stream] = index;
    if (const auto* record = std::get_if<Record>(&instruction.operation)) {
      entry(records_, record->event, "event");
      records_[record->event] = clock;
    } else if (const auto* wait = std::get_if<Wait>(&instruction.operation)) {
      const Clock& recorded = entry(records_, wait->event, "event");
      if (recorded.empty()) fail("no record of event {} comes before it", wait->event);
      std::ranges::transform(clock, recorded, clock.begin(), std::ranges::max);
    }
  }

  void read(const Use& use, int index) {
    pools_[use.space].for_each(use.range, [&](Range range, Contents& contents) {
      if (contents.holder != use.holder) fail_read(use, range, contents);
      check_order(use, index, contents.writer, "writes");
      std::erase_if(contents.readers, [&](int reader) { return stream_of(reader) == stream_of(index); });
      contents.readers.push_back(index);
    });
  }

  void write(const Use& use, int index) {
    pools_[use.space].for_each(use.range, [&](Range, const Contents& contents) {
      check_order(use, index, contents.writer, "writes");
      for (const int reader : contents.readers) check_order(use, index, reader, "reads");
    });
    pools_[use.space].assign(use.range, {.holder = use.access == Access::scratch ? none : use.holder, .writer = index});
  }

  void check_order(const Use& use, int index, int earlier, const char* action) const {
    if (earlier == none || clocks_[stream_of(index)][stream_of(earlier)] >= earlier) return;
    fail("{} in {} races with {}, which {} those bytes on another stream; no event orders the two", use.role,
         name(use.holder), instruction_place(program_, earlier), action);
  }

  [[noreturn]] void fail_read(const Use& use, Range range, const Contents& contents) const {
    const int64_t start = program_.buffers[use.holder].offset;
    const std::string access = fmt::format("{} reads bytes {} to {} of {}", use.role, range.begin - start,
                                           range.end - start, name(use.holder));
    if (contents.writer == none) fail("{} before they are written", access);
    fail("{}, but they hold {} from {}", access, contents.holder == none ? "scratch" : name(contents.holder),
         instruction_place(program_, contents.writer));
  }

  Stream stream_of(int index) const { return program_.instructions[index].stream; }
  const std::string& name(int buffer) const { return program_.buffers[buffer].name; }

  const Program& program_;
  std::span<const GroupPositions> positions_;
  std::vector<RoutineSummary> routines_;
  std::vector<Clock> clocks_;   // By stream.
  std::vector<Clock> records_;  // By event. Empty until it is recorded.
  std::array<IntervalMap<Contents>, 2> pools_;
};

}  // namespace

void check_flow(const Program& program, std::span<const GroupPositions> communicators) {
  Flow flow(program, communicators);
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    located([&] { return instruction_place(program, index); }, [&] { flow.follow(index); });
  }
  flow.check_end();
}

}  // namespace tessera::verifier
