#include "tessera/execute/executor.hpp"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "distinct_communication.hpp"
#include "run_tracker.hpp"
#include "stream_order.hpp"
#include "tessera/core/overloaded.hpp"
#include "tessera/program/loop.hpp"
#include "tessera/program/print.hpp"
#include "tessera/program/touches.hpp"

namespace tessera {
namespace {

template <class Locate>
Kernel bound(Kernel kernel, const Locate& locate) {
  rewrite_operands(kernel, [&locate](const Operand& operand) {
    return Ref{operand.ref.slot, operand.ref.offset, locate(operand.ref)};
  });
  return kernel;
}

// All that a device's set-up for a bound kernel can depend on.
Kernel with_alignments_only(Kernel kernel) {
  rewrite_operands(kernel, [](const Operand& operand) {
    return Ref{.slot = 0, .offset = reinterpret_cast<intptr_t>(operand.ref.address) % buffer_alignment};
  });
  return kernel;
}

bool takes_time(const Instruction& instruction) {
  return !std::holds_alternative<Record>(instruction.operation) && !std::holds_alternative<Wait>(instruction.operation);
}

bool has_kernels(const Instruction& instruction) {
  return std::holds_alternative<Call>(instruction.operation) || std::holds_alternative<Launch>(instruction.operation);
}

// A traced run's marks.
constexpr int origin_mark = 0;
int start_mark(int64_t issued) { return static_cast<int>(2 * issued + 1); }
int finish_mark(int64_t issued) { return start_mark(issued) + 1; }

// A device may run a kernel to prepare it. Index operands that a collective would fill are still uninitialised then,
// and would cause out-of-bounds accesses.
void zero_indices(const Kernel& kernel, Device& device) {
  for (const Operand& operand : operands_of(kernel)) {
    if (operand.elements.content == Content::index)
      device.launch(kernels::Zero{.bytes = operand.bytes, .out = operand.ref}, compute_stream);
  }
}

}  // namespace

Executor::Executor(Device& device, const Job& job, std::span<const Partition> communicators, int64_t device_bytes,
                   int64_t host_bytes)
    : device_(device), job_(job), marks_(device.make_marks(RunTracker::marks_needed, false)) {
  resize(device_bytes, host_bytes);
  connect(communicators);
}

void Executor::resize(int64_t device_bytes, int64_t host_bytes) {
  heartbeat("allocating memory");
  device_arena_.reset();
  host_arena_.reset();
  job_.barrier();  // Ranks may share memory, so all free before any allocates.
  job_.agree([&] {
    device_arena_ = device_.allocate(Pool::device, device_bytes);
    heartbeat();
    host_arena_ = device_.allocate(Pool::host, host_bytes);
  });
  device_allocated_ = std::max(device_allocated_, device_bytes);
  host_allocated_ = std::max(host_allocated_, host_bytes);
}

void Executor::connect(std::span<const Partition> communicators) {
  heartbeat("connecting the ranks");
  std::vector<Connection> earlier = std::exchange(connections_, std::vector<Connection>(communicators.size()));
  for (size_t index = 0; index < communicators.size(); ++index) {
    const auto same = std::ranges::find_if(earlier, [&](const Connection& own) {
      return own.groups == communicators[index].groups && own.use == communicators[index].use;
    });
    if (same != earlier.end()) std::swap(connections_[index], *same);
  }
  earlier.clear();  // Their memory is free before the new ones take theirs.
  for (size_t index = 0; index < communicators.size(); ++index) {
    const Partition& partition = communicators[index];
    if (connections_[index].groups == partition.groups) continue;
    const std::optional<Membership> member = membership(partition, job_.rank());
    const Job group = member ? job_.split(member->group, member->position) : job_.split(-1, 0);
    connections_[index] = {partition.groups, partition.use, group,
                           member ? device_.connect(group, partition.use) : nullptr, member.value_or(Membership{})};
    heartbeat();
  }
}

std::byte* Executor::address(const Buffer& buffer) const {
  return (buffer.pool == Pool::device ? device_arena_ : host_arena_).get() + buffer.offset;
}

std::byte* Executor::address(const Program& program, const Ref& ref) const {
  const Ref moved = turns_over_ > 0 ? program.loop.moved(ref, turns_over_) : ref;
  return address(program.buffers[moved.slot]) + moved.offset;
}

template <class Visit>
void Executor::for_each_kernel(const Program& program, const Instruction& instruction, Visit visit) {
  if (const auto* launch = std::get_if<Launch>(&instruction.operation)) {
    visit(bound(launch->kernel(), [&](const Ref& ref) { return address(program, ref); }));
  } else if (const auto* call = std::get_if<Call>(&instruction.operation)) {
    const Routine& routine = program.routines[call->routine];
    const auto locate = [&](const Ref& ref) { return slots_[ref.slot] + ref.offset; };
    slots_.clear();
    for (const Slot& slot : routine.slots) {
      slots_.push_back(slot.within ? locate(slot.within) : address(program, call->bindings[slots_.size()]));
    }
    for (const Kernel& kernel : routine.kernels) visit(bound(kernel, locate));
  }
}

void Executor::issue(const Program& program, const Instruction& instruction, const IssueListener& listener, int index) {
  const Stream stream = instruction.stream;
  if (listener && !has_kernels(instruction)) listener(index, nullptr);
  std::visit(Overloaded{[&](const Copy& copy) {
                          device_.copy(address(program, copy.to), address(program, copy.from), copy.bytes, stream);
                        },
                        [&](const Collective& collective) {
                          const Connection& connection = connections_[collective.communicator];
                          const CollectiveSides sides = sides_of(collective, connection.member);
                          connection.communicator->collective(collective.kind, collective.type, collective.count,
                                                              address(program, sides.in), address(program, sides.out),
                                                              stream);
                        },
                        [&](const Exchange& exchange) {
                          messages_.assign(exchange.messages.begin(), exchange.messages.end());
                          for (Message& message : messages_) message.data.address = address(program, message.data);
                          connections_[exchange.communicator].communicator->exchange(messages_, stream);
                        },
                        [&](const Record& record) { device_.record(record.event, stream); },
                        [&](const Wait& wait) { device_.wait(wait.event, stream); },
                        [&](const auto& /*call_or_launch*/) {
                          for_each_kernel(program, instruction, [&](const Kernel& kernel) {
                            if (listener) listener(index, &kernel);
                            device_.launch(kernel, stream);
                            heartbeat();
                          });
                        }},
             instruction.operation);
}

std::vector<std::string> Executor::prepare_kernels(const Program& program) {
  std::vector<std::string> choices;
  std::set<int> routines_seen;
  std::vector<Kernel> kernels_seen;
  for (const Instruction& instruction : program.instructions) {
    const auto* call = std::get_if<Call>(&instruction.operation);
    if (instruction.stream == host_stream || (call != nullptr && !routines_seen.insert(call->routine).second)) continue;
    for_each_kernel(program, instruction, [&](const Kernel& kernel) {
      const Kernel form = with_alignments_only(kernel);
      if (std::ranges::find(kernels_seen, form) != kernels_seen.end()) return;
      kernels_seen.push_back(form);
      try {
        zero_indices(kernel, device_);
        if (auto choice = device_.prepare(kernel)) choices.push_back(std::move(*choice));
      } catch (const Error& error) {
        throw Error(error.status(), fmt::format("preparing {}: {}", describe(kernel), error.what()));
      }
      heartbeat();
    });
  }
  device_.synchronize();
  return choices;
}

std::vector<std::string> Executor::prepare(const Program& program) {
  heartbeat("preparing kernels");
  std::vector<std::string> choices;
  job_.agree([&] {
    device_.reserve(communicator_stream(static_cast<int>(connections_.size())), program.events);
    choices = prepare_kernels(program);
  });
  // NCCL connects on the first use of each algorithm and peer, and blocks the host while it does.
  for (const Instruction& instruction : distinct_communication(program)) {
    heartbeat("warming up the connections");
    const ProgressDetail detail([&] { return fmt::format("in {}", describe(program, instruction)); });
    issue(program, instruction);
    device_.synchronize();
  }
  heartbeat("starting");
  return choices;
}

void Executor::issue_all(const Program& program, Marks* times, const IssueListener& listener) {
  RunTracker tracker(program, *marks_);
  int64_t issued = 0;
  for_each_issued(program, program.loop.turns, [&](int index, int turns_over) {
    const Instruction& instruction = program.instructions[index];
    const bool timed = times != nullptr && takes_time(instruction);
    turns_over_ = turns_over;
    tracker.issuing(index);
    if (timed) times->place(start_mark(issued), instruction.stream);
    issue(program, instruction, listener, index);
    if (timed) times->place(finish_mark(issued), instruction.stream);
    tracker.issued(index);
    ++issued;
  });
  turns_over_ = 0;
  if (listener) listener(static_cast<int>(program.instructions.size()), nullptr);
  tracker.drain();
  device_.synchronize();
}

void Executor::run(const Program& program, const IssueListener& listener) { issue_all(program, nullptr, listener); }

std::vector<TimeSpan> Executor::run_traced(const Program& program, const IssueListener& listener) {
  const std::unique_ptr<Marks> times = device_.make_marks(start_mark(issued_instructions(program)), true);
  job_.barrier();  // Gives the ranks' clocks a common origin.
  times->place(origin_mark, compute_stream);
  device_.synchronize();
  issue_all(program, times.get(), listener);
  std::vector<TimeSpan> spans;
  for_each_issued(program, program.loop.turns, [&](int index, int /*turns_over*/) {
    const auto at = [&](int mark) { return times->seconds_between(origin_mark, mark); };
    const int64_t issued = std::ssize(spans);
    const bool timed = takes_time(program.instructions[index]);
    spans.push_back(timed ? TimeSpan{at(start_mark(issued)), at(finish_mark(issued))} : TimeSpan{});
  });
  return spans;
}

void Executor::run_scrambled(const Program& program, uint64_t seed) {
  if (program.loop.turns > 1) return run_scrambled(unrolled(program), seed);
  const auto poison = [&](const Buffer& buffer) {
    if (!buffer.persistent) std::memset(address(buffer), 0xff, buffer.bytes);
  };
  const Touches touches(program);
  std::vector<int> touches_left(program.buffers.size());
  for (const Touch& touch : touches.all()) ++touches_left[touch.buffer];
  std::ranges::for_each(program.buffers, poison);
  RunTracker tracker(program, *marks_);
  for (const int index : random_legal_order(program, seed)) {
    tracker.issuing(index);
    issue(program, program.instructions[index]);
    device_.synchronize();
    for (const Touch& touch : touches[index]) {
      if (--touches_left[touch.buffer] == 0) poison(program.buffers[touch.buffer]);
    }
  }
}

}  // namespace tessera
