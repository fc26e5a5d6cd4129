#include <algorithm>
#include <utility>

#include "program_passes.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/program/touches.hpp"

namespace tessera {
namespace {

using namespace lowering;

OutlinedCode outline_of(const ShardedGraph& sharded, Backward backward) {
  KernelList list = emit_kernels(sharded, backward);
  if (!sharded.plan.recomputed.empty()) recompute_sections(list, sharded.plan.recomputed);
  fuse_kernels(list, sharded.stage_of);
  cut_stages(list, sharded.stage_of);
  work_in_place(list);
  grant_workspaces(list, sharded.plan.target);
  return outline_routines(std::move(list), sharded.graph);
}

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
  // The steps are evaluation and, if there is an optimizer, training. The last decides the placements.
  RankLowering(const Context& context, int pipeline_rank, std::vector<Step> steps)
      : context_(context),
        pipeline_rank_(pipeline_rank),
        steps_(std::move(steps)),
        used_(Placeholders(context.model).count()) {
    for (const Step& step : steps_) {
      for (const std::vector<Touch>& touches : touches_of(step.symbolic.program)) {
        for (const Touch& touch : touches) {
          if (touch.buffer < std::ssize(used_)) used_[touch.buffer] = true;
        }
      }
    }
  }

  StateLayout state;
  std::map<std::string, UnplacedProgram> programs;  // By entry point.

  // The policy ignores fragmentation. If that takes the arena past the limit, retry with a smaller budget.
  void place() {
    constexpr int most_attempts = 8;
    const int64_t limit = context_.sharded.plan.placement.device_bytes;
    PlacementOptions options = context_.sharded.plan.placement;
    for (int attempt = 0; attempt < most_attempts; ++attempt) {
      const int64_t counted = place_within(options);
      if (state.device_bytes <= limit) return;
      if (counted > options.device_bytes) break;
      options.device_bytes = counted - std::max(state.device_bytes - limit, limit / 256 << attempt);
    }
    // The policy's minimum does not depend on the limit, so a refusal can name a budget that works.
    options.device_bytes = 0;
    place_within(options);
  }

  void require_offload(size_t chunk) { steps_.back().trace.chunks[chunk].must_offload = true; }

 private:
  int64_t place_within(const PlacementOptions& options) {
    heartbeat();
    state =
        lay_out_state(context_, used_, pipeline_rank_, placement_policy(options.policy)(steps_.back().trace, options));
    programs.clear();
    int64_t counted = 0;
    for (const Step& step : steps_) {
      const Residencies residencies = plan_residencies(step.trace, state.placements, options);
      programs[step.name] = build_step(context_, step.symbolic, pipeline_rank_, state, residencies.residencies,
                                       step.backward != Backward::none);
      counted = std::max(counted, residencies.peak_bytes);
    }
    programs[entry::sync_weights] = build_weight_sync(context_, pipeline_rank_, state);
    for (auto& [name, unplaced] : programs) {
      place_buffers(unplaced);
      state.device_bytes = std::max(state.device_bytes, unplaced.program.device_bytes);
      state.host_bytes = std::max(state.host_bytes, unplaced.program.host_bytes);
    }
    return counted;
  }

  const Context& context_;
  int pipeline_rank_;
  std::vector<Step> steps_;
  std::vector<bool> used_;  // By placeholder.
};

std::vector<RankLowering> write_all(const Context& context, const Schedule& schedule) {
  std::vector<std::vector<Step>> steps(schedule.actions.size());
  const auto add = [&](const std::string& name, Backward backward, const Schedule& actions) {
    std::vector<SymbolicProgram> programs =
        write_symbolic_programs(context, outline_of(context.sharded, backward), actions);
    for (int pipeline_rank = 0; pipeline_rank < std::ssize(steps); ++pipeline_rank) {
      AccessTrace trace = trace_accesses(context, programs[pipeline_rank], pipeline_rank);
      steps[pipeline_rank].push_back({name, backward, std::move(programs[pipeline_rank]), std::move(trace)});
    }
  };
  add(entry::evaluate, Backward::none, forward_only(schedule));
  if (context.optimizer != nullptr)
    add(entry::train, schedule.splits_backward() ? Backward::split : Backward::whole, schedule);
  std::vector<RankLowering> pipeline_ranks;
  pipeline_ranks.reserve(steps.size());
  for (int pipeline_rank = 0; pipeline_rank < std::ssize(steps); ++pipeline_rank)
    pipeline_ranks.emplace_back(context, pipeline_rank, std::move(steps[pipeline_rank]));
  return pipeline_ranks;
}

// Host and device round differently, so pipeline ranks that share a chunk must all offload its update, or none.
void place_all(const CompiledModel& model, std::vector<RankLowering>& pipeline_ranks) {
  for (std::vector<bool> stale(pipeline_ranks.size(), true); std::ranges::count(stale, true) > 0;) {
    for (size_t pipeline_rank = 0; pipeline_rank < pipeline_ranks.size(); ++pipeline_rank) {
      if (stale[pipeline_rank]) pipeline_ranks[pipeline_rank].place();
    }
    stale.assign(pipeline_ranks.size(), false);
    for (size_t chunk = 0; chunk < model.chunk_pipeline_ranks.size(); ++chunk) {
      const auto offloads = [&](int pipeline_rank) {
        return pipeline_ranks[pipeline_rank].state.placements[chunk].optimizer == Pool::host;
      };
      if (model.chunk_layout.chunks[chunk].frozen() ||
          std::ranges::none_of(model.chunk_pipeline_ranks[chunk], offloads))
        continue;
      for (const int pipeline_rank : model.chunk_pipeline_ranks[chunk]) {
        pipeline_ranks[pipeline_rank].require_offload(chunk);
        if (!offloads(pipeline_rank)) stale[pipeline_rank] = true;
      }
    }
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
  for (const Instruction& instruction : program.instructions) {
    const auto* copy = std::get_if<Copy>(&instruction.operation);
    if (copy != nullptr && instruction.stream != compute_stream && !state.touches_port(*copy)) bytes += copy->bytes;
  }
  return bytes;
}

std::vector<int> last_stage_ranks(const Schedule& schedule) {
  std::vector<int> pipeline_ranks(schedule.microbatches);
  for (int pipeline_rank = 0; pipeline_rank < std::ssize(schedule.actions); ++pipeline_rank) {
    for (const Action& action : schedule.actions[pipeline_rank]) {
      if (action.stage == schedule.stages - 1) pipeline_ranks[action.microbatch] = pipeline_rank;
    }
  }
  return pipeline_ranks;
}

}  // namespace

CompiledModel lower(Graph graph, const Plan& plan, const Optimizer* optimizer) {
  CompiledModel model{.graph = std::move(graph)};
  const Schedule schedule = make_schedule(plan.schedule_request());
  for (Result& result : model.graph.results) {
    if (result.kind == Result::Kind::sum || (optimizer != nullptr && result.kind == Result::Kind::rows)) continue;
    result.host = model.graph.add_tensor(result.name, model.graph.type(result.tensor), Role::result);
  }
  model.output_pipeline_ranks = last_stage_ranks(schedule);
  const Gradients gradients = differentiate(model.graph);
  const ShardedGraph sharded = shard_graph(model.graph, gradients, plan);
  lay_out_chunks(sharded, schedule, optimizer, model);
  model.shardings = sharded.shardings;
  model.ports = lay_out_ports(sharded);

  Communicators communicators(plan.mesh);
  const Context context{sharded, model, optimizer, communicators};
  std::vector<RankLowering> pipeline_ranks = write_all(context, schedule);
  place_all(model, pipeline_ranks);
  require_one_holder_of_states(model, pipeline_ranks);

  for (RankLowering& lowered : pipeline_ranks) {
    for (auto& [name, unplaced] : lowered.programs)
      order_streams(model.entry_points[name].programs.emplace_back(std::move(unplaced.program)));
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
