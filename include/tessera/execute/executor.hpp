#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tessera/device/device.hpp"
#include "tessera/program/program.hpp"
#include "tessera/program/time_span.hpp"

namespace tessera {

// Called just before each kernel is issued, and with a null kernel for each instruction that has none. Called last with
// the index past the end, before the host waits for the streams.
using IssueListener = std::function<void(int instruction, const Kernel* kernel)>;

// Owns a rank's arenas and communicators, and issues its programs. It knows nothing of models or schedules.
class Executor {
 public:
  // Collective: `resize`, then `connect`.
  Executor(Device& device, const Job& job, std::span<const Partition> communicators, int64_t device_bytes,
           int64_t host_bytes);

  // Collective. All ranks free their arenas, and then allocate zeroed ones, each of its own sizes.
  void resize(int64_t device_bytes, int64_t host_bytes);
  // Collective. Replaces the communicators, keeping the connections of those whose groups are the same.
  void connect(std::span<const Partition> communicators);

  // Collective. Sets up every kernel and connection that the program uses, so that a step does neither. It overwrites
  // the arenas, so call it before any state is loaded. Returns the choices that the device reports.
  std::vector<std::string> prepare(const Program& program);

  // Returns when all streams have finished.
  void run(const Program& program, const IssueListener& listener = {});

  // Collective. The same, and says when each instruction of the unrolled program ran. Its span begins once its stream
  // has nothing else to do or wait for; those of records and waits are empty. See trace.hpp.
  std::vector<TimeSpan> run_traced(const Program& program, const IssueListener& listener = {});

  // A test mode for the CPU: runs the streams in a seeded random order that the events allow, and fills dead buffers
  // with NaN, so that a missing wait or a wrong lifetime changes the result. Every exchange blocks.
  void run_scrambled(const Program& program, uint64_t seed);

  std::byte* address(const Buffer& buffer) const;
  // The most that this rank has held at one time.
  int64_t allocated_bytes(Pool pool) const { return pool == Pool::device ? device_allocated_ : host_allocated_; }

  struct Connection {
    std::vector<std::vector<int>> groups;
    CommunicatorUse use{};
    Job group = Job::world();
    std::unique_ptr<Communicator> communicator;  // Null if this rank is in none of them.
    Membership member;
  };
  const Connection& connection(int communicator) const { return connections_.at(communicator); }

 private:
  std::byte* address(const Program& program, const Ref& ref) const;
  template <class Visit>
  void for_each_kernel(const Program& program, const Instruction& instruction, Visit visit);
  void issue(const Program& program, const Instruction& instruction, const IssueListener& listener = {}, int index = 0);
  std::vector<std::string> prepare_kernels(const Program& program);
  void issue_all(const Program& program, Marks* times, const IssueListener& listener);

  Device& device_;
  Job job_;
  int64_t device_allocated_ = 0, host_allocated_ = 0;
  Allocation device_arena_, host_arena_;
  std::vector<Connection> connections_;
  std::unique_ptr<Marks> marks_;
  int turns_over_ = 0;             // Of the current program's loop.
  std::vector<std::byte*> slots_;  // Of the current routine.
  std::vector<Message> messages_;  // Of the current exchange.
};

}  // namespace tessera
