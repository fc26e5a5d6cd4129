#include "job_plan.hpp"

#include <xxhash.h>

#include <set>
#include <utility>

#include "tessera/analysis/verifier.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/units.hpp"
#include "tessera/execute/check.hpp"
#include "tessera/execute/start_up_policy.hpp"
#include "tessera/measure/cluster_survey.hpp"
#include "tessera/measure/job_cluster.hpp"
#include "tessera/models/model_source.hpp"
#include "tessera/setup/given_plan.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

// Coarse, so that two jobs on one kind of machine come to the same plan.
constexpr int64_t library_granule = 256 * MiB;
constexpr int most_rehearsals = 3;

class JobPlanner {
 public:
  JobPlanner(const RunSetup& setup, std::optional<int64_t> last_step, Device& device, Executor& executor,
             const Job& job)
      : device_(device),
        executor_(executor),
        job_(job),
        free_at_start_(device.available_bytes()),
        request_{
            .deck = setup.deck,
            .settings = setup.settings,
            .model = model_source(setup.deck, setup.settings, setup.architecture),
            .resources = {device.target(), job.nodes(), job.minimum(free_at_start_),
                          job.minimum(device.available_host_bytes()), cluster_of_job(setup, device.target().kind, job)},
            .training = setup.training,
            .earlier_plan = setup.header.plan,
            .given_plan = [&setup] { return read_given_plan(setup); },
            .steps = last_step} {}

  PlannedJob run() {
    PlannedModel model = plan();
    const bool measures = worth_rehearsing(request_, model);
    if (measures) revise_by_rehearsal(model);
    log(model);
    check_if_due(model);
    for (const std::string& choice : prepare(model.compiled)) note("kernels " + choice);
    if (const int64_t taken = library_bytes(model.compiled); measures && taken > model.library_bytes) {
      warn(fmt::format("libraries have taken {} outside the arenas, and the plan allows for {}", format_bytes(taken),
                       format_bytes(model.library_bytes)));
    }
    const int64_t room = room_for_snapshot(request_, model);
    return {std::move(model), room};
  }

  // A CPU's rehearsal takes as long as a step of a few layers, and seldom changes the plan.
  CheckReport check_alone() {
    PlannedModel model = plan();
    if (!device_.pools_share_memory() && worth_rehearsing(request_, model)) revise_by_rehearsal(model);
    log(model);
    return check_plan(request_, model, device_, executor_, job_);
  }

 private:
  // NCCL allocates for each communicator and algorithm, so a revised plan with others is rehearsed too.
  void revise_by_rehearsal(PlannedModel& model) {
    int64_t measured = 0;
    for (int round = 0; !model.reused && round < most_rehearsals; ++round) {
      const JobProgram rehearsed = model.step();
      measured = std::max(measured, rehearse(model));
      job_.on_first_rank([&] { allow_for_libraries(request_, measured, model); });
      share(model);
      if (device_.pools_share_memory() || !communicates_otherwise(rehearsed, model.step())) break;
    }
  }

  // On rank 0.
  std::string identity() const {
    std::string all;
    for (const std::string& own : job_.gather_on_first(device_.identity())) all += own;
    job_.on_first_rank([&] { all += read_file("/proc/self/exe"); });
    return fmt::format("{:016x}", XXH3_64bits(all.data(), all.size()));
  }

  void check_if_due(PlannedModel& model) {
    const std::optional<bool>& wanted = request_.settings.run.check;
    if (request_.training && wanted.value_or(device_.target().kind == DeviceKind::cuda)) {
      const std::string here = identity();
      if (first_says([&] { return check_is_due(wanted, model, here); })) {
        const CheckReport report = check_plan(request_, model, device_, executor_, job_);
        if (!report.failure.empty()) throw SharedError(ExitStatus::failed, "the check failed: " + report.failure);
        model.avoided_paths = report.avoided_paths;
        model.checked_on = here;
        job_.on_first_rank([&] { record_check(request_, model); });
      }
    }
    for (const std::string& path : model.avoided_paths)
      note("kernels do without " + path + ", which a check found wrong or slow");
  }

  bool first_says(const std::function<bool()>& question) const {
    return job_.minimum(job_.rank() > 0 || question() ? 1 : 0) == 1;
  }

  PlannedModel plan() {
    PlannedModel model;
    heartbeat("planning");
    job_.on_first_rank([&] {
      if (request_.settings.run.scramble && request_.resources.target.kind != DeviceKind::cpu) {
        refuse("{}: run.scramble needs run.device = cpu", request_.deck.origin("run.scramble"));
      }
      model = plan_model(request_);
    });
    if (first_says([&] { return worth_measuring(request_, model); })) {
      heartbeat("measuring the machine");
      const bool open = first_says([&] { return choice_needs_rates(request_, model); });
      const bool offloads =
          first_says([&] { return model.compiled.offload_bytes > 0 || !model.plan.recomputed.empty(); });
      const bool slow = first_says([&] { return model.step_seconds > negligible_step_seconds; });
      const DType compute = first_says([&] { return is_bf16(model.plan.compute); }) ? DType::bf16 : DType::f32;
      const Cluster rates = measure_cluster(
          device_, job_, {.rates = compute, .links = job_.size() > 1 && (open || slow), .host_link = offloads});
      heartbeat("planning");
      job_.on_first_rank([&] { allow_for_rates(request_, rates, open, model); });
    }
    share(model);
    model.reused = first_says([&] { return model.reused; });
    device_.avoid(model.avoided_paths);
    return model;
  }

  // Rank 0 searches. All ranks then lower the plan from its JSON, so that they get identical programs.
  void share(PlannedModel& model) {
    std::string json = model.json;
    job_.broadcast(json);
    if (job_.size() == 1 || json == std::exchange(shared_, json)) return;
    job_.agree([&] {
      PlannedModel adopted = adopt_plan(request_, json);
      if (job_.rank() > 0) {
        model = std::move(adopted);
      } else {
        model.plan = std::move(adopted.plan);
        model.compiled = std::move(adopted.compiled);
      }
    });
  }

  int own_pipeline_rank(const CompiledModel& model) const { return model.step().program_of_rank[job_.rank()]; }

  std::set<std::string> prepare(const CompiledModel& model) {
    job_.on_first_rank([&] {
      for (const auto& [name, programs] : model.entry_points) {
        heartbeat("verifying the program");
        verify(programs);
      }
    });
    const StateLayout& state = model.states[own_pipeline_rank(model)];
    executor_.resize(state.device_bytes, state.host_bytes);
    executor_.connect(model.step().communicators);
    std::set<std::string> choices;
    for (const auto& [name, programs] : model.entry_points) {
      for (std::string& choice : executor_.prepare(programs.programs[own_pipeline_rank(model)]))
        choices.insert(std::move(choice));
    }
    return choices;
  }

  // The maximum over the ranks.
  int64_t library_bytes(const CompiledModel& model) const {
    const StateLayout& state = model.states[own_pipeline_rank(model)];
    const int64_t arenas = state.device_bytes + (device_.pools_share_memory() ? state.host_bytes : 0);
    return -job_.minimum(device_.available_bytes() + arenas - free_at_start_);
  }

  // Runs on zero tokens and uninitialised weights, since only the memory that libraries take is measured.
  int64_t rehearse(const PlannedModel& model) {
    CompiledModel rehearsal;
    job_.agree([&] { rehearsal = plan_rehearsal(request_, model); });
    prepare(rehearsal);
    executor_.run(rehearsal.step().programs[own_pipeline_rank(rehearsal)]);
    // With some slack, since the real program has more events and its arena other page tables.
    return round_up(std::max<int64_t>(library_bytes(rehearsal), 0) + library_granule / 4, library_granule);
  }

  void log(const PlannedModel& model) const {
    note(fmt::format("model   {} parameters, {} compute{}",
                     format_count(static_cast<double>(model.compiled.graph.parameter_count())),
                     name_of(request_.settings.run.fp8 ? DType::e4m3 : model.plan.compute),
                     request_.settings.run.fp8 == Fp8Scaling::tensor ? " with tensor scales" : ""));
    std::vector<std::string> lines = describe_plan(model);
    if (const auto& file = request_.settings.parallel.plan; file && model.given) {
      lines.front() += fmt::format(" (from {})", file->string());
    } else if (!request_.earlier_plan.empty()) {
      lines.front() += model.reused ? " (the checkpoint's plan)" : " (planned anew)";
    }
    for (const std::string& line : lines) note("plan    " + line);
    if (request_.training) {
      const char* unmeasured = request_.resources.cluster ? "the cluster file's" : "typical";
      note(fmt::format("plan    {:.3g} s a step predicted, at {} rates", model.step_seconds,
                       model.measured ? "measured" : unmeasured));
    }
    for (const std::string& warning : model.warnings) warn(warning);
  }

  Device& device_;
  Executor& executor_;
  const Job& job_;
  int64_t free_at_start_;
  PlanRequest request_;
  std::string shared_;  // The plan that all ranks have.
};

}  // namespace

PlannedJob plan_job(const RunSetup& setup, std::optional<int64_t> last_step, Device& device, Executor& executor,
                    const Job& job) {
  return JobPlanner(setup, last_step, device, executor, job).run();
}

std::unique_ptr<Device> open_device_for(const RunSettings& run, const Job& job) {
  DeviceRequest request{.threads = run.threads, .deterministic = run.deterministic, .share_gpu = run.share_gpu};
  if (run.device != DeviceChoice::automatic)
    request.kind = run.device == DeviceChoice::cpu ? DeviceKind::cpu : DeviceKind::cuda;
  return open_device(request, job);
}

CheckReport check_deck(const RunSetup& setup, const Job& job) {
  const std::unique_ptr<Device> device = open_device_for(setup.settings.run, job);
  Executor executor(*device, job, {}, 0, 0);
  return JobPlanner(setup, setup.settings.train.steps, *device, executor, job).check_alone();
}

}  // namespace tessera
