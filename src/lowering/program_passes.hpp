#pragma once

#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "microbatch/kernel_list.hpp"
#include "tessera/lowering/lower.hpp"
#include "tessera/memory/arena.hpp"
#include "tessera/pipeline/timeline.hpp"
#include "tessera/program/touches.hpp"

// The passes that turn a microbatch's code into each pipeline rank's programs, in the order in which they run.
namespace tessera::lowering {

// Makes each of the job's communicators when it is first asked for.
class Communicators {
 public:
  explicit Communicators(const Mesh& mesh) : mesh_(mesh) {}

  // As for Mesh::groups. Another `purpose` gives the same groups a stream of their own.
  int along(Axes axes, std::vector<int> pipeline_ranks = {}, const std::string& purpose = "");
  int across_pipeline(Axes axes, const std::string& purpose = "");
  int links(bool odd);
  const std::vector<Partition>& all() const { return partitions_; }

 private:
  const Mesh& mesh_;
  std::vector<Partition> partitions_;
  std::map<std::tuple<Axes, std::vector<int>, std::string>, int> asked_;
};

// What the programs of all pipeline ranks are built from.
struct Context {
  const ShardedGraph& sharded;
  const CompiledModel& model;  // With its chunks and ports laid out.
  const Optimizer* optimizer;
  Communicators& communicators;
  bool names = true;  // Whether activations get any.
};

void lay_out_chunks(const ShardedGraph& sharded, const Schedule& schedule, const Optimizer* optimizer,
                    CompiledModel& model);
PortLayout lay_out_ports(const ShardedGraph& sharded);

// What a transient buffer holds. A buffer at the end of a loop takes over from the like one at its beginning.
struct Holding {
  enum Part : uint8_t { other, value, whole, arriving, gradient, gradient_shard, earlier_sum };

  Part part = other;
  int of = 0, microbatch = 0;  // A value and its microbatch, or a chunk.
  auto operator<=>(const Holding&) const = default;
};

// A program without events, whose transient buffers have no place yet.
struct UnplacedProgram {
  Program program;
  // By buffer whose last use is on a side stream: the instruction through which it stays live.
  std::map<int, int> held_until;
  std::vector<Holding> holdings;     // By buffer.
  bool is_even = false;              // Its schedule treats each microbatch like the one before.
  std::array<MemoryUse, 2> at_peak;  // Once it is placed.

  int size() const { return static_cast<int>(program.instructions.size()); }
  Ref add_buffer(std::string name, int64_t bytes, BufferUse use, Pool pool = Pool::device, Holding holding = {}) {
    program.buffers.push_back({.name = std::move(name), .pool = pool, .bytes = bytes, .use = use});
    holdings.resize(program.buffers.size());
    holdings.back() = holding;
    return {.slot = static_cast<int32_t>(program.buffers.size()) - 1};
  }
};

// A pipeline rank's actions and messages, as if all model state were always whole on its device. The first buffers are
// placeholders for that state, numbered as in Placeholders.
struct SymbolicProgram : UnplacedProgram {
  std::vector<ProgramPoint> points;  // One for each instruction, until trace_accesses takes them.
};

struct Placeholders {
  explicit Placeholders(const CompiledModel& model)
      : chunks(static_cast<int>(model.chunk_layout.chunks.size())),
        ports(static_cast<int>(model.ports.buffers.size())) {}

  static int weights(int chunk) { return 2 * chunk; }
  static int gradient(int chunk) { return 2 * chunk + 1; }
  int port(int buffer) const { return 2 * chunks + buffer; }
  int count() const { return port(ports); }

  int chunks, ports;
};

// The actions that a step's programs have, and when each is expected to run.
struct TimedSchedule {
  Schedule schedule;
  std::vector<std::vector<Span>> times;
  Shortening shortening;
  Span loop;  // With several turns, the actions that finish after its start and by its finish are repeated.
};
TimedSchedule time_schedule(const ShardedGraph& sharded, bool training);

// Gives any pipeline rank's. Both ends of a message order it by the one timeline, so they always match.
std::function<SymbolicProgram(int pipeline_rank)> symbolic_programs(const Context& context, OutlinedCode outline,
                                                                    TimedSchedule timed);
AccessTrace trace_accesses(const Context& context, SymbolicProgram& symbolic, int pipeline_rank);

// `used` says of each placeholder whether any of the rank's symbolic programs touches it.
StateLayout lay_out_state(const Context& context, const std::vector<bool>& used, int pipeline_rank,
                          std::vector<ChunkPlacement> placements);
// Adds the instructions that move, reduce and update model state. Without training, a step only sums the loss.
UnplacedProgram build_step(const Context& context, const SymbolicProgram& symbolic, int pipeline_rank,
                           const StateLayout& state, const std::vector<Residency>& residencies, bool training);
UnplacedProgram build_weight_sync(const Context& context, int pipeline_rank, const StateLayout& state);

std::vector<Lifetime> lifetimes_of(const UnplacedProgram& unplaced, const Touches& touches);
// Ties the places of the buffers that are live at the two ends of the loop.
void close_loop(UnplacedProgram& unplaced, const Touches& touches, std::vector<Lifetime>& lifetimes);
void place_buffers(UnplacedProgram& unplaced);
// Adds the records and waits that make the streams behave as if the instructions ran one after another.
void order_streams(Program& program);

// In which a matrix rule works on the parameter: only a stack of experts stays split.
Sharding with_whole_matrices(const Parameter& parameter, Sharding sharding);
// Those of a rank, in such a sharding.
std::vector<Shape> matrices_in(const Parameter& parameter, const Sharding& sharding, const Mesh& mesh);

}  // namespace tessera::lowering
