#include "tessera/execute/engine.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "job_plan.hpp"
#include "step_sampler.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/random.hpp"
#include "tessera/execute/trace.hpp"
#include "tessera/hub/pretrained.hpp"
#include "tessera/rundir/run_files.hpp"

namespace tessera {
namespace {

DeviceRequest device_request(const RunSettings& run) {
  DeviceRequest request{.threads = run.threads, .deterministic = run.deterministic, .share_gpu = run.share_gpu};
  if (run.device != DeviceChoice::automatic) {
    request.kind = run.device == DeviceChoice::cpu ? DeviceKind::cpu : DeviceKind::cuda;
  }
  return request;
}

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

Engine::Engine(const RunSetup& setup, const Job& job, std::optional<int64_t> last_step)
    : settings_(with_trace_checked(setup, job)),
      classifies_(setup.architecture.family == Family::network &&
                  setup.architecture.network.loss == LossKind::cross_entropy),
      job_(job),
      device_(open_device(device_request(settings_.run), job)),
      executor_(*device_, job, {}, 0, 0),
      model_(plan_job(setup, last_step, *device_, executor_, job)),
      state_(model_.compiled, model_.plan.mesh, job.rank(), *device_, executor_) {
  load(setup);
  // A scrambled step runs in an order of its own, whose times mean nothing.
  if (!setup.training || settings_.run.scramble) return;
  job.agree([&] {
    sampler_ = std::make_unique<StepSampler>(model_.compiled.train, state_.layout(), model_.plan.mesh, *device_, job_);
  });
}

Engine::~Engine() = default;

void Engine::load(const RunSetup& setup) {
  state_.reset();
  if (setup.checkpoint) {
    note(fmt::format("weights {}", setup.checkpoint->string()));
    restored_ =
        load_checkpoint(*setup.checkpoint, setup.training ? Restore::everything : Restore::weights, state_, job_);
  } else if (const auto& source = settings_.model.init_from) {
    note(fmt::format("weights {}", source->string()));
    load_pretrained_weights(*source, state_, job_);
  } else {
    state_.initialise(settings_.run.seed);
  }
  run(model_.compiled.publish);
}

BatchLayout Engine::batch_layout() const {
  const Plan& plan = model_.plan;
  return {settings_.train.batch_size, plan.mesh.data,       plan.mesh.position(only(data_axis), job_.rank()),
          plan.microbatches,          plan.microbatch_size, model_.compiled.feed_layout.sorted_samples};
}

Shape Engine::output_shape() const {
  const Shape rows = model_.compiled.graph.type(model_.compiled.graph.output).shape;
  return {rows.begin() + 1, rows.end()};
}

StepTotals Engine::train(const Batch& batch, const StepValues& values, TimeAccount& account) {
  {
    const TimeAccount::Charge charge(account, Activity::data_wait);
    stage_feeds(batch, values);
  }
  const bool sampled = StepSampler::samples(++steps_) && sampler_;
  const IssueListener listener = sampled ? sampler_->listener() : IssueListener();
  const Stopwatch watch;
  const auto settle = [&] {
    account.add_step(watch.seconds());
    if (sampled) account.add_sample(sampler_->collect());
  };
  const JobProgram& programs = model_.compiled.train;
  // A job's second step is the typical one; its first is traced too, in case there is no other.
  if (const auto& trace = settings_.run.trace; steps_ <= 2 && trace) {
    const std::vector<TimeSpan> times = executor_.run_traced(own(programs), listener);
    settle();
    write_trace(*trace, own(programs), programs.communicators, times, job_);
  } else {
    run(programs, listener);
    settle();
  }
  return totals();
}

// All ranks of a data coordinate read the same samples.
int64_t Engine::sum_over_batch(int64_t count) const {
  std::array<int64_t, 1> total = {count};
  job_.sum(total);
  return total[0] / (job_.size() / model_.plan.mesh.data);
}

Evaluation Engine::evaluate(const DataSource& data, const OutputHandler& take_outputs) {
  if (steps_ > 0) run(model_.compiled.publish);
  BatchReader reader(data, batch_layout(), {});
  double loss = 0, correct = 0;
  int64_t scored = 0;
  for (int64_t index = 0; index < ceil_divide(data.samples(), settings_.train.batch_size); ++index) {
    Batch batch;
    job_.agree([&] { batch = reader.read(index); });
    scored += batch.scored;
    stage_feeds(batch, {});
    run(model_.compiled.evaluate);
    loss += totals().loss;
    correct += totals().correct;
    for (int microbatch = 0; take_outputs && microbatch < model_.plan.microbatches; ++microbatch) {
      take_outputs(batch, outputs_of(index, microbatch, data.samples()));
    }
  }
  scored = sum_over_batch(scored);
  return {scored > 0 ? loss / static_cast<double>(scored) : 0, data.samples(), scored, accuracy(correct, scored)};
}

std::optional<double> Engine::accuracy(double correct, int64_t scored_targets) const {
  if (!classifies_) return std::nullopt;
  return correct / static_cast<double>(std::max<int64_t>(scored_targets, 1));
}

Outputs Engine::outputs_of(int64_t batch, int microbatch, int64_t samples) const {
  const CompiledModel& compiled = model_.compiled;
  const Mesh& mesh = model_.plan.mesh;
  if (compiled.output_devices.at(microbatch) != mesh.device_of(job_.rank())) return {};
  if (mesh.position(only(tensor_axis), job_.rank()) != 0) return {};
  const BatchLayout layout = batch_layout();
  const Range own = share(layout.batch_size, layout.ranks, layout.rank);
  const int64_t start = batch * layout.batch_size + own.begin;
  const int64_t row = microbatch * layout.microbatch_size;
  const Range rows = {row, std::min({row + layout.microbatch_size, own.size(), samples - start})};
  const int64_t elements = element_count(output_shape());
  Outputs outputs{start + row, row, std::vector<float>(rows.size() * elements)};
  const auto widen = [&](const auto* all) {
    for (int64_t index = 0; index < std::ssize(outputs.values); ++index) {
      outputs.values[index] = static_cast<float>(all[row * elements + index]);
    }
  };
  const std::byte* all = address(state_.layout().outputs);
  if (is_bf16(compiled.graph.type(compiled.graph.output).dtype)) {
    widen(reinterpret_cast<const BFloat16*>(all));
  } else {
    widen(reinterpret_cast<const float*>(all));
  }
  return outputs;
}

const Program& Engine::own(const JobProgram& programs) const {
  return programs.programs[programs.program_of_rank[job_.rank()]];
}

void Engine::run(const JobProgram& programs, const IssueListener& listener) {
  if (const std::optional<uint64_t>& seed = settings_.run.scramble) {
    executor_.run_scrambled(own(programs), random_key(*seed, fmt::format("{} {}", job_.rank(), runs_++)));
  } else {
    executor_.run(own(programs), listener);
  }
}

std::byte* Engine::address(const Ref& buffer) const { return executor_.address(state_.layout().buffers[buffer.slot]); }

void Engine::stage_feeds(const Batch& batch, const StepValues& values) {
  const FeedLayout& at = model_.compiled.feed_layout;
  const StateLayout& layout = state_.layout();
  const auto stage = [&](const Ref& buffer, int64_t offset, const auto& feed) {
    if (buffer) std::memcpy(address(buffer) + offset, feed.data(), std::span(feed).size_bytes());
  };
  std::array<int32_t, both_axes + 1> coordinates{};
  for (Axes axes = 0; axes <= both_axes; ++axes) coordinates.at(axes) = model_.plan.mesh.position(axes, job_.rank());
  std::memcpy(address(layout.host_feeds), &values, sizeof values);
  stage(layout.host_feeds, at.coordinates, coordinates);
  const Feeds& feeds = model_.compiled.graph.feeds;
  for (const auto& [feed, rows] :
       {std::pair(feeds.tokens, &batch.tokens), std::pair(feeds.targets, &batch.targets),
        std::pair(feeds.order, &batch.order), std::pair(feeds.positions, &batch.positions)}) {
    if (feed != no_tensor) stage(layout.host_feeds, at.rows.at(feed), *rows);
  }
  stage(layout.inputs, 0, batch.inputs);
  if (!batch.target_values.empty()) stage(layout.target_values, 0, batch.target_values);  // A prediction has none.
}

StepTotals Engine::totals() const {
  StepTotals found;
  std::memcpy(&found, address(state_.layout().host_totals), sizeof found);
  return found;
}

}  // namespace tessera
