#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/kernel.hpp"
#include "tessera/program/pass.hpp"

namespace tessera {

// Inside a routine, a Ref's slot is an index into Routine::slots.
struct Slot {
  std::string name;
  int64_t bytes = 0;
  // Absent: the call binds it. Otherwise a place in a bound slot, which values that are not live together share.
  Ref within;
};

// Kernels that run in order on one stream. A block is compiled once and called for every layer and microbatch.
struct Routine {
  std::string name;
  std::vector<Slot> slots;  // The bound ones come first.
  std::vector<Kernel> kernels;
};

enum class Pool : uint8_t { device, host };

// For reports of memory.
enum class BufferUse : uint8_t {
  weights,
  gradients,
  optimizer,
  activations,  // With their gradients.
  scratch,      // What one routine or kernel has to itself.
  data,         // A step's samples and results, tables and state that is not trained.
};

// In an instruction, a Ref's slot is an index into Program::buffers.
struct Buffer {
  std::string name;
  Pool pool = Pool::device;
  int64_t bytes = 0;
  // Holds data when the program starts and must hold it at the end. Other buffers start unwritten, and share
  // their place with those that are not live at the same time.
  bool persistent = false;
  int64_t offset = 0;  // In its pool's arena.
  BufferUse use = BufferUse::scratch;
};

// One section of the model (the embedding, a block, the head) doing one pass for one microbatch. A whole backward
// pass counts as its two halves.
struct Work {
  Pass pass = Pass::forward;
  int section = 0;
  int microbatch = 0;
  auto operator<=>(const Work&) const = default;
};

struct Call {
  int routine = 0;
  std::vector<Ref> bindings;  // One for each bound slot.
  std::vector<Work> performs;
};

// A kernel is several times as large as any other instruction, so it is held apart.
class Launch {
 public:
  explicit Launch(const Kernel& kernel) : kernel_(std::make_shared<const Kernel>(kernel)) {}
  const Kernel& kernel() const { return *kernel_; }

 private:
  std::shared_ptr<const Kernel> kernel_;
};

struct Copy {
  Ref from, to;
  int64_t bytes = 0;
};

enum class CollectiveKind : uint8_t { all_reduce, reduce_scatter, all_gather, all_to_all, shift_up, shift_down };
constexpr bool is_shift(CollectiveKind kind) {
  return kind == CollectiveKind::shift_up || kind == CollectiveKind::shift_down;
}
constexpr bool is_reduction(CollectiveKind kind) {
  return kind == CollectiveKind::all_reduce || kind == CollectiveKind::reduce_scatter;
}

// Reductions are sums of bf16, f32 or f64. `count` is the elements of the smaller side; the larger side holds the
// members' parts in order. In place, the smaller side is this member's part of the larger one; otherwise they are
// disjoint. An all-to-all is never in place: both sides hold `count` elements for each member, and part j of member
// i's input becomes part i of member j's output. Nor is a shift, which gives each member's input to the next member
// (up) or the previous one (down), in a ring.
struct Collective {
  CollectiveKind kind = CollectiveKind::all_reduce;
  int communicator = 0;
  DType type{};
  int64_t count = 0;
  Ref in, out;  // For the smaller side of a scatter or gather, an absent Ref means in place.
};

struct Message {
  bool send = false;
  int peer = 0;  // Position in the communicator's group.
  Ref data;
  int64_t bytes = 0;
};

// Sends and receives that advance together. They are blocking and untagged, and match in order between two ranks.
struct Exchange {
  int communicator = 0;
  std::vector<Message> messages;
};

struct Record {
  int event = 0;
};

// Waits for the latest record of the event that precedes it in the program.
struct Wait {
  int event = 0;
};

using Stream = int;
inline constexpr Stream compute_stream = 0;
inline constexpr Stream to_device_stream = 1;
inline constexpr Stream to_host_stream = 2;
// Launches on it run on the host's cores, with their operands in the host pool. Those on any other run on the device.
inline constexpr Stream host_stream = 3;
constexpr Stream communicator_stream(int communicator) { return 4 + communicator; }

struct Instruction {
  Stream stream = compute_stream;
  std::variant<Call, Launch, Copy, Collective, Exchange, Record, Wait> operation;
};

// Instructions that run several times over, so that a program's length does not follow the number of microbatches.
// The program is written for one turn. Each turn that is over moves all later instructions on by `microbatches`.
struct Loop {
  // The part of a buffer that has a row for each microbatch, and the bytes by which a turn moves references to it.
  struct Rows {
    int buffer = 0;
    Range bytes;
    int64_t stride = 0;
  };

  // One value's buffers, by microbatch, which take `slots` neighbouring places in turn. It serves where a turn's
  // microbatches are no multiple of those that are live together, and carrying them would leave places empty.
  struct Ring {
    std::vector<int> buffers;
    int slots = 1;
  };

  int begin = 0, end = 0;
  int turns = 1, microbatches = 0;
  std::vector<Rows> rows;
  // Pairs of buffers in one place. The first is live where a turn begins, and the second takes its role at the end.
  std::vector<std::pair<int, int>> carried;
  std::vector<Ring> rings;
  std::vector<std::pair<int, int>> ring_places;  // By buffer, if there are rings: its ring or -1, and its microbatch.

  int turns_of(int instruction) const { return begin <= instruction && instruction < end ? turns : 1; }
  // The same bytes for the microbatch that is so many turns later. In a ring, they may be named by another buffer.
  Ref moved(const Ref& ref, int turns_over) const;
};

// One rank's step. The host issues the instructions in order, and waits for every stream at the end.
struct Program {
  std::vector<Buffer> buffers;
  std::vector<Routine> routines;
  std::vector<Instruction> instructions;
  std::vector<Work> work;  // What the calls must perform, each exactly once.
  int events = 0;
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  Loop loop;
};

// A pipeline's receives are posted long before their data comes.
enum class CommunicatorUse : uint8_t { collectives, pipeline_messages };

// Disjoint groups of ranks. A communicator connects each rank to the others in its group.
struct Partition {
  std::string name;
  std::vector<std::vector<int>> groups;
  CommunicatorUse use = CommunicatorUse::collectives;
};

// A step of the whole job. Ranks that are alike share one program.
struct JobProgram {
  std::vector<Program> programs;
  std::vector<int> program_of_rank;
  std::vector<Partition> communicators;
};

// A rank's place in one communicator.
struct Membership {
  int group = 0;
  int position = 0;
  int size = 1;
};

// Empty if the rank is in none of the groups.
std::optional<Membership> membership(const Partition& partition, int rank);

// Both sides of a collective, with an in-place side worked out for this member.
struct CollectiveSides {
  Ref in, out;
  int64_t in_bytes = 0, out_bytes = 0;
};
CollectiveSides sides_of(const Collective& collective, const Membership& member);

// An all-to-all or a shift between these addresses, as bound messages.
std::vector<Message> messages_of(CollectiveKind kind, int64_t part_bytes, const Membership& member, const void* in,
                                 void* out);

}  // namespace tessera
