#include "tessera/execute/engine.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "job_plan.hpp"
#include "step_sampler.hpp"
#include "tessera/comm/number_bytes.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/random.hpp"
#include "tessera/execute/trace.hpp"
#include "tessera/hub/pretrained.hpp"
#include "tessera/models/lora.hpp"
#include "tessera/models/model.hpp"
#include "tessera/rundir/run_files.hpp"

namespace tessera {
namespace {

const Settings& with_trace_checked(const RunSetup& setup, const Job& job) {
  const RunSettings& run = setup.settings.run;
  if (run.trace && !setup.training) warn("run.trace has no effect on an evaluation");
  job.on_first_rank([&] {
    if (!run.trace || !setup.training) return;
    const std::string origin = setup.deck.origin("run.trace") + ": run.trace";
    if (is_run_name(*run.trace, run.directory)) {
      refuse("{}: the run itself needs the name {}; name another file", origin, run.trace->string());
    }
    require_output(*run.trace, trace_output, origin);
  });
  return setup.settings;
}

}  // namespace

Scores::Scores(Sums sums, int64_t scored, double total_weight)
    : means(std::move(sums)), scored_targets(scored), weight(total_weight) {
  for (auto& [name, value] : means) value /= weight > 0 ? weight : 1;
}

std::optional<double> Scores::metric(const std::string& name) const {
  return means.contains(name) ? std::optional(means.at(name)) : std::nullopt;
}

Engine::Engine(const RunSetup& setup, const Job& job, std::optional<int64_t> last_step)
    : settings_(with_trace_checked(setup, job)),
      family_(setup.architecture.family),
      job_(job),
      device_(open_device_for(settings_.run, job)),
      executor_(*device_, job, {}, 0, 0),
      planned_(plan_job(setup, last_step, *device_, executor_, job)),
      state_(model_.compiled, model_.plan.mesh, job.rank(), *device_, executor_),
      ports_(model_.compiled, model_.plan.mesh, job.rank(), executor_),
      scales_(model_.compiled.graph, ports_, job_, setup.header.fp8_maxima),
      weighs_(setup.architecture.family == Family::network && !settings_.data.axes.loss_weights.empty()) {
  load(setup);
  // A scrambled step runs in an order of its own, whose times mean nothing.
  if (!setup.training || settings_.run.scramble) return;
  job.agree([&] {
    sampler_ = std::make_unique<StepSampler>(model_.step(), state_.layout(), model_.plan.mesh, *device_, job_);
  });
}

Engine::~Engine() = default;

void Engine::load(const RunSetup& setup) {
  if (!setup.checkpoint) return load_initial_weights();
  state_.reset();
  note(fmt::format("weights {}", setup.checkpoint->string()));
  restored_ = load_checkpoint(*setup.checkpoint, setup.training ? Restore::everything : Restore::weights, state_, job_);
  run(entry::sync_weights);
}

void Engine::load_initial_weights() {
  const ModelSettings& model = settings_.model;
  state_.reset();
  state_.initialise(settings_.run.seed, [&](const std::string& name) {
    return !model.is_pretrained() || adapted_module(name) || matches_any(model.reinitialize, name);
  });
  const std::string source = model.init_from.value_or("");
  if (model.lacks_weights)
    warn(fmt::format("model.init_from: {} has no weights, so the model starts from random ones", source));
  if (model.is_pretrained()) {
    note(fmt::format("weights {}", source));
    load_pretrained_weights(model, settings_.lora, model_.compiled.graph, family_, state_, job_);
  }
  run(entry::sync_weights);
}

SamplePart Engine::own_part() const {
  const Mesh& mesh = model_.plan.mesh;
  return {model_.compiled.graph.context.grid_dimension - 2, mesh.context(),
          mesh.position(mesh.context_axes(), job_.rank())};
}

SamplePart Engine::output_part(const char* result) const {
  return model_.compiled.graph.result(result).context_dimension ? own_part() : SamplePart{};
}

BatchLayout Engine::batch_layout() const {
  const Plan& plan = model_.plan;
  const Graph& graph = model_.compiled.graph;
  std::optional<SamplePart> part;
  if (graph.context.grid_rank > 0) {
    part = own_part();
    // Class numbers are not streamed, and every rank takes them whole.
    part->of_targets = std::ranges::any_of(
        graph.feeds, [](const Feed& feed) { return !feed.model_input && feed.context_dimension.has_value(); });
  }
  return {.batch_size = settings_.train.batch_size,
          .ranks = plan.mesh.data(),
          .rank = plan.mesh.position(plan.mesh.batch_axes(), job_.rank()),
          .microbatches = plan.microbatches,
          .microbatch_size = plan.microbatch_size,
          .sample_group = plan.sample_group,
          .derive = ports_.derivation(),
          .repeated_in_padding =
              graph.ranges.empty() ? std::vector<std::string>() : std::vector<std::string>{"tokens", "positions"},
          .part = part};
}

Shape Engine::output_shape(const char* result) const {
  const Graph& graph = model_.compiled.graph;
  return graph.row_type(graph.result(result).tensor).shape;
}

StepOutcome Engine::train(const Batch& batch, const StepValues& values, const BatchCounts& counts,
                          TimeAccount& account) {
  {
    const TimeAccount::Charge charge(account, Activity::data_wait);
    ports_.stage(batch, values);
  }
  ++steps_;
  scales_.run([&] { run_step(account); });
  const Sums sums = ports_.sums();
  StepOutcome outcome{{sums, counts.scored, counts.weight}, std::sqrt(ports_.gradient_squares())};
  for (const std::vector<double>& loads : ports_.lists(expert_loads_result)) {
    const double mean = std::reduce(loads.begin(), loads.end()) / static_cast<double>(loads.size());
    outcome.expert_loads.push_back(mean > 0 ? std::ranges::max(loads) / mean : 0);
  }
  if (const int64_t layers = std::ssize(outcome.expert_loads); layers > 0)
    outcome.balance_loss = sums.at(balance_result) / static_cast<double>(settings_.train.batch_size * layers);
  return outcome;
}

void Engine::run_step(TimeAccount& account) {
  const bool sampled = StepSampler::samples(steps_) && sampler_;
  const IssueListener listener = sampled ? sampler_->listener() : IssueListener();
  const Stopwatch watch;
  const auto settle = [&] {
    account.add_step(watch.seconds());
    if (sampled) account.add_sample(sampler_->collect());
  };
  // A job's second step is the typical one; its first is traced too, in case there is no other.
  if (const auto& trace = settings_.run.trace; steps_ <= 2 && trace) {
    const std::vector<TimeSpan> times = executor_.run_traced(own(entry::train), listener);
    settle();
    write_trace(*trace, own(entry::train), model_.step().communicators, times, job_);
  } else {
    run(entry::train, listener);
    settle();
  }
}

// All ranks of a data coordinate read the same samples, or their parts of them.
BatchCounts Engine::counts_of(const Batch& batch) const {
  std::array totals = {batch.scored, batch.tokens, batch.attended};
  job_.sum(totals);
  const int64_t copies =
      job_.size() / model_.plan.mesh.data() / (batch.part && batch.part->of_targets ? batch.part->parts : 1);
  BatchCounts counts{totals[0] / copies, totals[1] / copies, totals[2] / copies};
  if (!weighs_) {
    counts.weight = static_cast<double>(counts.scored);
    return counts;
  }
  for (const std::string& own : job_.gather_all(string_of<double>({&batch.weight, 1})))
    counts.weight += numbers_from<double>(own).front() / static_cast<double>(copies);
  return counts;
}

Scores Engine::evaluate(const DataSource& data, const Evaluation& what) {
  if (steps_ > 0) run(entry::sync_weights);
  const Range samples = intersect(what.samples, {0, data.samples()});
  const int64_t batch_size = settings_.train.batch_size;
  BatchReader reader(data, batch_layout(), {.offset = samples.begin, .end = samples.end});
  Sums sums;
  Batch seen;
  for (int64_t index = 0; index < ceil_divide(samples.size(), batch_size); ++index) {
    Batch batch;
    job_.agree([&] { batch = reader.read(index); });
    seen.part = batch.part;
    seen.scored += batch.scored;
    seen.weight += batch.weight;
    ports_.stage(batch, {});
    run(entry::evaluate);
    for (const auto& [name, value] : ports_.sums()) sums[name] += value;
    for (int microbatch = 0; what.take_outputs && microbatch < model_.plan.microbatches; ++microbatch)
      what.take_outputs(batch, outputs_of(what.result, {samples.begin + index * batch_size, samples.end}, microbatch));
  }
  const BatchCounts counts = counts_of(seen);
  return {sums, counts.scored, counts.weight};
}

// `samples` starts with the global batch.
Outputs Engine::outputs_of(const char* result, Range samples, int microbatch) const {
  const Mesh& mesh = model_.plan.mesh;
  const bool last_stage = model_.compiled.output_pipeline_ranks.at(microbatch) == mesh.pipeline_rank_of(job_.rank());
  const SamplePart part = output_part(result);
  const Axes distinct = mesh.batch_axes() | (part.parts > 1 ? mesh.context_axes() : 0);
  if (!last_stage || mesh.position(~distinct, job_.rank()) != 0) return {.shape = output_shape(result), .part = part};
  const BatchLayout layout = batch_layout();
  const Range own = layout.samples_of(microbatch);
  const Range held = intersect(samples, {samples.begin + own.begin, samples.begin + own.end});
  const int64_t row = microbatch * layout.microbatch_size;
  return {output_shape(result), held.begin, row, ports_.rows(result, {row, row + held.size()}), part};
}

const Program& Engine::own(const std::string& entry_point) const {
  const JobProgram& programs = model_.compiled.entry_points.at(entry_point);
  return programs.programs[programs.program_of_rank[job_.rank()]];
}

void Engine::run(const std::string& entry_point, const IssueListener& listener) {
  if (const std::optional<uint64_t>& seed = settings_.run.scramble) {
    executor_.run_scrambled(own(entry_point), random_key(*seed, fmt::format("{} {}", job_.rank(), runs_++)));
  } else {
    executor_.run(own(entry_point), listener);
  }
}

}  // namespace tessera
