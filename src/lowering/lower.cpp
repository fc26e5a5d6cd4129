#include <algorithm>
#include <set>
#include <utility>

#include "program_passes.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

using namespace lowering;

// An entry point that runs the graph.
struct Step {
  std::string name;
  Backward backward;
  SymbolicProgram symbolic;
  AccessTrace trace;
};

// One pipeline rank's programs under one choice of placements.
class RankLowering {
 public:
  // The first step is the one that the job repeats, which decides the placements.
  RankLowering(const Context& context, int pipeline_rank, std::vector<Step> steps)
      : context_(context),
        options_(context.sharded.plan.placement),
        pipeline_rank_(pipeline_rank),
        steps_(std::move(steps)),
        used_(Placeholders(context.model).count()) {
    for (const Step& step : steps_) {
      const Touches touches(step.symbolic.program);
      for (const Touch& touch : touches.all()) {
        if (touch.buffer < std::ssize(used_)) used_[touch.buffer] = true;
      }
    }
    keep_states_together();
  }

  StateLayout state;
  std::map<std::string, UnplacedProgram> programs;  // By entry point.
  int64_t placed_instructions = 0;

  // Starts by leaving `gaps` bytes for the arena's gaps, and returns what it has had to leave.
  int64_t place(int64_t gaps = 0) {
    gaps = within(options_.device_bytes, gaps, steps_.front(), [&](const PlacementOptions& options) {
      state = lay_out_state(context_, used_, pipeline_rank_,
                            placement_policy(options.policy)(steps_.front().trace, options));
    });
    count(programs[steps_.front().name]);
    state.at_peak = programs[steps_.front().name].at_peak;
    return gaps;
  }

  // Gives up all that `place` needs. Other entry points make do with the first one's memory if they can.
  void finish(Entries entries) {
    if (steps_.empty()) return;
    if (entries == Entries::all) add_other_programs();
    steps_.clear();
    for (auto& [name, unplaced] : programs) order_streams(unplaced.program);
  }

  void require_offload(size_t chunk) { steps_.front().trace.chunks[chunk].must_offload = true; }

 private:
  void add_other_programs() {
    for (const Step& step : std::span(steps_).subspan(1)) {
      within(state.device_bytes, 0, step, [](const PlacementOptions&) {});
      count(programs[step.name]);
    }
    place_buffers(programs[entry::sync_weights] = build_weight_sync(context_, pipeline_rank_, state));
    count(programs[entry::sync_weights]);
  }

  void count(const UnplacedProgram& unplaced) {
    state.device_bytes = std::max(state.device_bytes, unplaced.program.device_bytes);
    state.host_bytes = std::max(state.host_bytes, unplaced.program.host_bytes);
  }

  // Policies and residencies ignore fragmentation. If that takes the arena past the limit, retries with a smaller one.
  template <class LayOut>
  int64_t within(int64_t limit, int64_t gaps, const Step& step, LayOut lay_out) {
    constexpr int most_attempts = 5;
    PlacementOptions options = options_;
    options.device_bytes = limit - gaps;
    UnplacedProgram& built = programs[step.name];
    Residencies earlier;
    for (int attempt = 0;; ++attempt) {
      heartbeat();
      const std::vector<ChunkPlacement> before = state.placements;
      lay_out(options);
      Residencies residencies = plan_residencies(step.trace, state.placements, options);
      if (attempt == 0 || state.placements != before || residencies.residencies != earlier.residencies) {
        built = build_step(context_, step.symbolic, pipeline_rank_, state, residencies.residencies,
                           step.backward != Backward::none);
        place_buffers(built);
        placed_instructions += built.size();
      }
      const int64_t excess = built.program.device_bytes - limit;
      if (options.device_bytes == 0) return gaps;
      if (excess <= 0) return std::max<int64_t>(limit - options.device_bytes + excess / 2, 0);
      // The last resort does not depend on the limit, so a refusal can name a budget that works.
      const bool hopeless = attempt + 1 == most_attempts || residencies.peak_bytes > limit;
      // Below what the fullest point needs, it still leaves room to prefetch at the others.
      const int64_t less = std::max(excess + excess / 4, limit / 128) << attempt;
      options.device_bytes =
          hopeless ? 0 : std::max<int64_t>(std::min(options.device_bytes, residencies.peak_bytes) - less, 0);
      earlier = std::move(residencies);
    }
  }

  // A job that does not train may touch only some of an op's state, but a checkpoint needs a holder for all of it.
  void keep_states_together() {
    const CompiledModel& model = context_.model;
    const auto port_of = [&](const StateTensor& own) {
      return Placeholders(model).port(model.ports.places.at(own.tensor).buffer);
    };
    std::set<int> sections;
    for (const StateTensor& own : model.graph.states) {
      if (used_[port_of(own)]) sections.insert(model.graph.tensors[own.tensor].section);
    }
    for (const StateTensor& own : model.graph.states)
      used_[port_of(own)] = sections.contains(model.graph.tensors[own.tensor].section);
  }

  const Context& context_;
  const PlacementOptions& options_;
  int pipeline_rank_;
  std::vector<Step> steps_;
  std::vector<bool> used_;  // By placeholder.
};

struct EntryPoint {
  std::string name;
  Backward backward;
  std::function<SymbolicProgram(int)> program_of;
};

std::vector<EntryPoint> entry_points_of(const Context& context, const TimedSchedule& timed, Entries entries) {
  std::vector<EntryPoint> found;
  const auto add = [&](const std::string& name, Backward backward, TimedSchedule actions) {
    found.push_back(
        {name, backward, symbolic_programs(context, outline_of(context.sharded, backward), std::move(actions))});
  };
  if (context.optimizer == nullptr) {
    add(entry::evaluate, Backward::none, timed);
  } else {
    add(entry::train, timed.schedule.splits_backward() ? Backward::split : Backward::whole, timed);
    if (entries == Entries::all) add(entry::evaluate, Backward::none, time_schedule(context.sharded, false));
  }
  return found;
}

// One after another, so that few are held at once. A trial ends with the first that is past the limit.
std::vector<RankLowering> place_each(const Context& context, const TimedSchedule& timed, Entries entries) {
  const std::vector<EntryPoint> entry_points = entry_points_of(context, timed, entries);
  std::vector<RankLowering> pipeline_ranks;
  pipeline_ranks.reserve(timed.times.size());
  int64_t gaps = 0;
  for (int pipeline_rank = 0; pipeline_rank < std::ssize(timed.times); ++pipeline_rank) {
    std::vector<Step> steps;
    for (const auto& [name, backward, program_of] : entry_points) {
      Step& step = steps.emplace_back(name, backward, program_of(pipeline_rank));
      step.trace = trace_accesses(context, step.symbolic, pipeline_rank);
    }
    RankLowering& lowered = pipeline_ranks.emplace_back(context, pipeline_rank, std::move(steps));
    // In a deep pipeline, neighbours have much the same gaps, and finding them afresh would take most of the time.
    gaps = lowered.place(timed.times.size() > 4 ? gaps : 0);
    if (entries == Entries::trial && lowered.state.device_bytes > context.sharded.plan.placement.device_bytes) break;
    const auto shares = [&](const std::vector<int>& holders) {
      return holders.size() > 1 && std::ranges::binary_search(holders, pipeline_rank);
    };
    if (std::ranges::none_of(context.model.chunk_pipeline_ranks, shares)) lowered.finish(entries);
  }
  return pipeline_ranks;
}

// Host and device round differently, so pipeline ranks that share a chunk must all offload its update, or none.
void agree_on_offload(const CompiledModel& model, std::vector<RankLowering>& pipeline_ranks) {
  for (bool changed = true; changed;) {
    std::vector<bool> stale(pipeline_ranks.size());
    for (size_t chunk = 0; chunk < model.chunk_pipeline_ranks.size(); ++chunk) {
      const auto offloads = [&](int pipeline_rank) {
        return pipeline_ranks[pipeline_rank].state.placements[chunk].optimizer == Pool::host;
      };
      if (model.chunk_layout.chunks[chunk].frozen() || model.chunk_pipeline_ranks[chunk].size() == 1 ||
          std::ranges::none_of(model.chunk_pipeline_ranks[chunk], offloads))
        continue;
      for (const int pipeline_rank : model.chunk_pipeline_ranks[chunk]) {
        pipeline_ranks[pipeline_rank].require_offload(chunk);
        if (!offloads(pipeline_rank)) stale[pipeline_rank] = true;
      }
    }
    for (size_t pipeline_rank = 0; pipeline_rank < pipeline_ranks.size(); ++pipeline_rank) {
      if (stale[pipeline_rank]) pipeline_ranks[pipeline_rank].place();
    }
    changed = std::ranges::count(stale, true) > 0;
  }
}

// Several holders would each update a copy with their own microbatches, so the result would depend on the plan.
void require_one_holder_of_states(const CompiledModel& model, const std::vector<RankLowering>& pipeline_ranks) {
  for (const StateTensor& state : model.graph.states) {
    const int buffer = model.ports.places.at(state.tensor).buffer;
    const auto holders = std::ranges::count_if(
        pipeline_ranks, [&](const RankLowering& lowered) { return bool(lowered.state.ports[buffer]); });
    if (holders != 1)
      refuse("{} pipeline ranks would update {}, which needs exactly one", holders,
             model.graph.full_name(state.tensor));
  }
}

int64_t offloaded_bytes(const Program& program, const StateLayout& state) {
  int64_t bytes = 0;
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    const Instruction& instruction = program.instructions[index];
    const auto* copy = std::get_if<Copy>(&instruction.operation);
    if (copy != nullptr && instruction.stream != compute_stream && !state.touches_port(*copy))
      bytes += copy->bytes * program.loop.turns_of(index);
  }
  return bytes;
}

std::vector<int> last_stage_ranks(const TimedSchedule& timed, int microbatches) {
  const Schedule& schedule = timed.schedule;
  std::vector<int> pipeline_ranks(microbatches);
  for (int pipeline_rank = 0; pipeline_rank < std::ssize(schedule.actions); ++pipeline_rank) {
    for (const Action& action : schedule.actions[pipeline_rank]) {
      if (action.stage == schedule.stages - 1) pipeline_ranks[action.microbatch] = pipeline_rank;
    }
  }
  for (int microbatch = schedule.microbatches; microbatch < microbatches; ++microbatch)
    pipeline_ranks[microbatch] = pipeline_ranks[microbatch - timed.shortening.period];
  return pipeline_ranks;
}

}  // namespace

CompiledModel lower(Graph graph, const Plan& plan, const Optimizer* optimizer, Entries entries) {
  CompiledModel model{.graph = std::move(graph)};
  for (Result& result : model.graph.results) {
    if (result.kind == Result::Kind::sum || (optimizer != nullptr && result.kind == Result::Kind::rows)) continue;
    result.host = model.graph.add_tensor(result.name, model.graph.type(result.tensor), Role::result);
  }
  const Gradients gradients = differentiate(model.graph);
  const ShardedGraph sharded = shard_graph(model.graph, gradients, plan);
  const TimedSchedule timed = time_schedule(sharded, optimizer != nullptr);
  if (entries == Entries::all) model.output_pipeline_ranks = last_stage_ranks(timed, plan.microbatches);
  lay_out_chunks(sharded, timed.schedule, optimizer, model);
  model.shardings = sharded.shardings;
  model.ports = lay_out_ports(sharded);

  Communicators communicators(plan.mesh);
  const Context context{sharded, model, optimizer, communicators, entries == Entries::all};
  std::vector<RankLowering> pipeline_ranks = place_each(context, timed, entries);
  if (std::ssize(pipeline_ranks) == plan.mesh.pipeline) {
    agree_on_offload(model, pipeline_ranks);
    require_one_holder_of_states(model, pipeline_ranks);
  }

  for (RankLowering& lowered : pipeline_ranks) {
    lowered.finish(entries);
    for (auto& [name, unplaced] : lowered.programs)
      model.entry_points[name].programs.push_back(std::move(unplaced.program));
    model.placed_instructions += lowered.placed_instructions;
    const StateLayout& state = model.states.emplace_back(std::move(lowered.state));
    model.device_bytes = std::max(model.device_bytes, state.device_bytes);
    model.host_bytes = std::max(model.host_bytes, state.host_bytes);
    model.offload_bytes = std::max(model.offload_bytes, offloaded_bytes(model.step().programs.back(), state));
  }
  for (auto& [name, job] : model.entry_points) {
    for (int rank = 0; rank < plan.mesh.ranks(); ++rank)
      job.program_of_rank.push_back(plan.mesh.pipeline_rank_of(rank));
    job.communicators = communicators.all();
  }
  return model;
}

}  // namespace tessera
