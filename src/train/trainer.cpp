#include "tessera/train/trainer.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "loss_trend.hpp"
#include "patience.hpp"
#include "provenance.hpp"
#include "references.hpp"
#include "restart.hpp"
#include "run_report.hpp"
#include "save_policy.hpp"
#include "saver.hpp"
#include "step_work.hpp"
#include "stopping/stop_control.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/units.hpp"
#include "tessera/execute/engine.hpp"
#include "tessera/hub/pretrained.hpp"
#include "tessera/optim/learning_rate.hpp"
#include "tessera/rundir/run_claim.hpp"
#include "tessera/rundir/run_files.hpp"
#include "tessera/train/inference.hpp"
#include "tessera/train/watchdog.hpp"

namespace tessera {
namespace {

constexpr const char* divergence_advice = "A lower optimizer.learning_rate or more optimizer.warmup_steps may help";

ValidationMetrics metrics_of(const Validation& found) {
  return {found.loss(), found.metric("accuracy"), found.metric("margin"), found.entry_losses};
}

class Trainer {
 public:
  Trainer(const RunSetup& setup, Start start, RunClaim* claim, std::atomic<int64_t>& steps_done, const Job& job)
      : setup_(setup),
        settings_(setup.settings),
        start_(start),
        claim_(claim),
        steps_done_(steps_done),
        job_(job),
        data_(setup, job),
        last_step_(last_step_of(settings_.train, data_.train().samples(), data_.offset())),
        header_(header_for(setup, start, data_, last_step_, job)),
        saved_step_(start == Start::continued ? header_.step : -1),
        unsaved_(start != Start::continued || !same_value(setup.header.deck, header_.deck, "model.tokenizer")) {
    job.agree([&] {
      policy_ = SavePolicy(settings_, data_.validation(), header_);
      patience_ = Patience(settings_, data_.validation(), header_);
    });
    end_if_out_of_patience();
  }

  ExitStatus run() {
    if (nothing_to_do()) return ExitStatus::finished;
    if (header_.step < last_step_) warn_of_schedule(settings_.optimizer, last_step_, header_.decay_end);
    data_.describe(settings_, last_step_);
    Ending ending;
    try {
      Engine engine(setup_, job_, last_step_);
      header_.plan = engine.model().json;
      if (!engine.restored_moments()) header_.moments_start = header_.step;
      require_room(engine);
      const int64_t saves = job_.minimum(policy_.periodic_saves(header_.step, last_step_, engine.model().step_seconds));
      Saver saver(
          setup_, engine, job_, saves > 0, [&] { require_claim(); }, std::bind_front(&Trainer::saved, this));
      saver_ = &saver;
      open_report(engine);
      account_.end_start_up();
      ending = take_steps(engine);
      conclude(ending);
    } catch (const SharedError& error) {
      report_failure(error, account_.table(job_));
      throw;
    } catch (const Error& error) {  // This rank's alone, so nothing collective may follow.
      report_failure(error, {});
      throw;
    }
    const TimingTable timing = account_.table(job_);
    write([&] { report_->finish(ending, timing, best_step()); });
    return ending.status;
  }

 private:
  // A job that died between its last save and its summary still has the summary to write.
  bool nothing_to_do() const {
    if (unsaved_ || header_.step < last_step_) return false;
    std::array<int64_t, 1> reported = {job_.rank() == 0 && RunReport::says_finished(directory(), header_.step)};
    job_.sum(reported);
    if (header_.step > last_step_) warn(fmt::format("the run is already past step {}, its last", last_step_));
    if (reported[0] != 0) note_finished();
    return reported[0] != 0;
  }

  void note_finished() const {
    note(fmt::format("the run in {} has finished at step {}", directory().string(), header_.step));
  }

  void end_if_out_of_patience() {
    if (header_.step >= last_step_ || !patience_.has_run_out(header_)) return;
    note(fmt::format("the run ends at step {}, after {} validation(s) without a lower loss (train.patience)",
                     header_.step, header_.plateau.value_or(Plateau{}).validations));
    last_step_ = header_.step;
  }

  std::optional<int64_t> best_step() const { return header_.best ? std::optional(header_.best->step) : std::nullopt; }

  const std::filesystem::path& directory() const { return settings_.run.directory; }

  void require_claim() const {
    if (claim_ != nullptr) claim_->require_held();
  }

  // Rank 0 writes to the run directory, after checking that this job still holds its claim.
  void write(const std::function<void()>& change) const {
    job_.on_first_rank([&] {
      require_claim();
      change();
    });
  }

  void require_room(const Engine& engine) const {
    int64_t bytes = checkpoint_bytes(engine.model().compiled.graph, settings_.optimizer);
    for (const auto& [name, contents] : header_.model_files) bytes += std::ssize(contents);
    // Each tensor starts on a page of its own.
    bytes += sysconf(_SC_PAGESIZE) * std::ssize(engine.state().tensors()) * std::ssize(engine.state().slots());
    const bool saves = unsaved_ || header_.step < last_step_;
    const int64_t files =
        policy_.room_needed(header_, checkpoint_steps(directory(), job_), last_step_, engine.model().step_seconds);
    // The frozen base comes first, since the first call chooses the folder's stripes.
    if (const int64_t base = base_bytes(engine.model().compiled.graph); base > 0 && header_.base.empty())
      require_room_for_checkpoints(directory(), 1, base + files * bytes, job_);
    require_room_for_checkpoints(directory(), saves ? files : 0, bytes, job_);
  }

  // Removes the extra checkpoint that was kept in case of a loss blow-up, or reports the blow-up.
  void conclude(Ending& ending) {
    const bool finished = ending.status == ExitStatus::finished;
    if (holds_back_) rotate(policy_.final_retention(header_, finished));
    if (header_.trend.blew_up_at == 0) return;
    const std::string blow_up = fmt::format("{}. {}", describe_blow_up(header_.trend, directory()), divergence_advice);
    if (finished) {
      ending.cause = blow_up;
    } else {
      warn(blow_up);
    }
  }

  void rotate(Retention keep) {
    const CheckpointHeader saved{.step = saved_step_, .best = header_.best, .milestones = header_.milestones};
    rotate_checkpoints(directory(), saved, keep, job_, [&] { require_claim(); });
    holds_back_ = false;
  }

  // A run that is too short for its rates to be measured has none.
  std::optional<double> known_peak_rate(const Engine& engine) const {
    const PlannedModel& model = engine.model();
    if (job_.rank() != 0 || !(model.measured || settings_.parallel.cluster)) return std::nullopt;
    return engine.device().peak_rate(model.plan.compute).value_or(peak_rate(model));
  }

  void open_report(const Engine& engine) {
    const PlannedModel& model = engine.model();
    const bool counts_tokens = task_of(setup_.architecture).counts_tokens();
    work_ = StepWork(model, settings_, counts_tokens);
    const RunReport::Facts facts{
        .first_step = header_.step,
        .keeps_metrics = start_ == Start::continued,
        .branch = !header_.branched_from.empty(),
        .last_step = last_step_,
        .device_bytes = engine.peak_bytes(Pool::device),
        .host_bytes = engine.peak_bytes(Pool::host),
        .offload_bytes = model.compiled.offload_bytes,
        .ranks = job_.size(),
        .predicted_seconds = model.step_seconds,
        .peak_rate = known_peak_rate(engine),
        .positions_per_step = counts_tokens ? settings_.train.batch_size * settings_.row_length() : 0,
        .validation_entries = data_.sources().validation_entries};
    if (facts.peak_rate)
      note(fmt::format("device  the MFU is counted against {:.3g} TFLOP/s a rank", *facts.peak_rate / 1e12));
    write([&] { report_ = std::make_unique<RunReport>(directory(), facts, model.json); });
  }

  // The first error is the one that the user needs, even if the summary cannot be written either.
  void report_failure(const Error& error, const TimingTable& timing) const {
    if (claim_ == nullptr) return;
    try {
      claim_->require_held();
      if (report_) {
        report_->finish({error.status(), error.what()}, timing, best_step());
      } else if (error.status() == ExitStatus::failed) {
        RunReport::report_failure(directory(), header_.step, error.what());
      }
    } catch (const Error& second) {
      if (std::string_view(second.what()) != error.what()) warn(second.what());
    }
  }

  Ending take_steps(Engine& engine) {
    const int64_t validation_batches =
        data_.validation() != nullptr ? ceil_divide(data_.validation()->samples(), settings_.train.batch_size) : 0;
    control_ = std::make_unique<StopControl>(
        settings_, checkpoint_bytes(engine.model().compiled.graph, settings_.optimizer),
        start_ == Start::continued ? earlier_save_seconds(header_.provenance, job_.size()) : std::nullopt,
        validation_batches, job_);
    // At once, so that no save at the end of the job's time takes longer than the adapters do.
    if (header_.base.empty()) save_frozen_base(engine);
    save_other_tensors();
    if (const std::optional<Ending> early = find_references(engine)) return *early;
    data_.start(settings_, engine.batch_layout());
    // The other run may remove the checkpoint that this one branches from.
    if (start_ == Start::branched) save(engine);
    if (start_ == Start::continued && header_.step >= last_step_) {
      complete_last_step(engine);
      return {};
    }
    const int64_t first_step = header_.step;
    try {
      while (header_.step < last_step_) {
        if (const std::optional<Ending> early = obey_orders(engine)) return *early;
        advance(engine);
      }
    } catch (const SharedError& error) {
      rescue(engine, error.status() == ExitStatus::bad_input && header_.step > first_step);
      throw;
    }
    save(engine);
    return {};
  }

  void save_frozen_base(const Engine& engine) {
    const Stopwatch watch;
    const TimeAccount::Charge charge(account_, Activity::checkpoints);
    heartbeat("saving the frozen base");
    header_.base = save_base(directory(), engine.state(), job_, [&] { require_claim(); });
    if (header_.base.empty()) return;
    note(fmt::format("saved {} in {:.2f} s", (directory() / "checkpoints" / header_.base).string(), watch.seconds()));
  }

  // Those of a multimodal model, once a run, so that its export does not need model.init_from.
  void save_other_tensors() {
    const TimeAccount::Charge charge(account_, Activity::checkpoints);
    job_.on_first_rank([&] {
      keep_other_tensors(header_.model_files, settings_.model, setup_.checkpoint, directory() / "checkpoints");
    });
  }

  // A job that must stop meanwhile saves those that it has.
  std::optional<Ending> find_references(Engine& engine) {
    std::optional<Ending> early;
    const auto go_on = [&](double seconds, const std::function<void()>& restore_weights) {
      unsaved_ = true;
      control_->stepped(seconds);
      early = obey_orders(engine, restore_weights);
      return !early;
    };
    const RunData& sources = data_.sources();
    supply_references(setup_, {sources.train.get(), sources.validation.get()}, engine, header_.references, job_, go_on);
    return early;
  }

  // The job that took this step may have failed in its validation, or not have known that it was the last.
  void complete_last_step(Engine& engine) {
    if (data_.validation() != nullptr) {
      const ValidationMetrics found = measure(engine);
      const double loss = found.loss;
      write([&] { report_->add_validation(found); });
      if (!std::isfinite(loss)) {  // The same on every rank.
        throw SharedError(ExitStatus::diverged, fmt::format("the validation loss after step {} is {}. {}", header_.step,
                                                            loss, divergence_advice));
      }
      if (policy_.record_best(header_, loss)) unsaved_ = true;
    }
    save(engine);
    note_finished();
  }

  std::optional<Ending> obey_orders(const Engine& engine, const std::function<void()>& before_saving = {}) {
    while (true) {
      heartbeat("deciding whether to go on");
      advance_save(false);
      const StopControl::Orders orders = control_->poll(validates(header_.step + 1));
      if (!orders.save || (!unsaved_ && (orders.periodic || !saver_->pending()))) {
        control_->answer_save_request();
        return orders.stop;
      }
      if (before_saving) before_saving();
      save(engine, orders.periodic);
    }
  }

  void advance(Engine& engine) {
    StepMetrics row = take_step(engine, header_.step + 1);
    steps_done_ = header_.step = row.step;
    header_.data.position = data_.offset() + row.step * settings_.train.batch_size;
    header_.tokens_seen = row.tokens_seen;
    header_.fp8_maxima = engine.fp8_maxima();
    unsaved_ = true;
    control_->stepped(row.step_seconds);
    if (row.scored_targets > 0) follow_loss(header_.trend, row.step, row.loss, saved_step_);
    if (holds_back_ && !saver_->pending() && header_.trend.good_step == saved_step_) rotate(policy_.retention(header_));
    validate_and_report(engine, row);
    if (row.validation) patience_.record(header_, row.validation->loss);
    if (policy_.wants(header_, row.validation ? std::optional(row.validation->loss) : std::nullopt))
      save(engine, header_.step < last_step_);
    end_if_out_of_patience();
  }

  // A pending save is of sound steps. Bad data is found before it reaches the weights, so the steps up to it are worth
  // keeping too.
  void rescue(const Engine& engine, bool bad_data) {
    try {
      advance_save(true);
      if (bad_data) save(engine);
    } catch (const SharedError& second) {
      warn(second.what());
    }
  }

  ValidationMetrics measure(Engine& engine) {
    const TimeAccount::Charge charge(account_, Activity::validation);
    Validation found = validate(engine, data_.sources(), job_);
    // After a divergence, the last sound record is the more useful one.
    if (found.channels && std::isfinite(found.loss())) {
      found.channels->step = header_.step;
      write([&] { write_channel_record(directory() / channel_record_name, *found.channels); });
    }
    return metrics_of(found);
  }

  Batch read_batch(int64_t step) {
    const TimeAccount::Charge charge(account_, Activity::data_wait);
    heartbeat("reading the batch");
    return data_.batch_of(step);
  }

  // The step is done, so it gets its row whatever validation finds.
  void validate_and_report(Engine& engine, StepMetrics& row) {
    const auto report = [&] { write([&] { report_->add(row); }); };
    try {
      if (validates(row.step)) {
        const Stopwatch watch;
        row.validation = measure(engine);
        control_->validated(watch.seconds());
      }
    } catch (const SharedError&) {
      report();
      throw;
    }
    report();
    if (const double loss = row.validation ? row.validation->loss : 0;
        !std::isfinite(loss)) {  // The same on every rank.
      throw SharedError(ExitStatus::diverged,
                        fmt::format("the validation loss after step {} is {}; no checkpoint took those weights in. {}",
                                    row.step, loss, divergence_advice));
    }
  }

  StepMetrics take_step(Engine& engine, int64_t step) {
    const Stopwatch watch;
    heartbeat_at_step(step);
    const Batch batch = read_batch(step);
    heartbeat("training");
    const BatchCounts counts = engine.counts_of(batch);
    const int64_t scored = counts.scored;
    const double rate = learning_rate(settings_.optimizer, step, header_.decay_end);
    const StepOutcome outcome = engine.train(
        batch,
        step_values(settings_.optimizer, step, header_.moments_start, rate, counts.weight, settings_.train.batch_size),
        counts, account_);

    const double seconds = watch.seconds();
    const double samples_per_second = static_cast<double>(settings_.train.batch_size) / seconds;
    StepMetrics row{.step = step,
                    .loss = outcome.loss(),
                    .grad_norm = outcome.gradient_norm,
                    .learning_rate = rate,
                    .step_seconds = seconds,
                    .samples_per_second = samples_per_second,
                    .scored_targets = scored,
                    .accuracy = outcome.metric("accuracy"),
                    .margin = outcome.metric("margin"),
                    .z_loss = outcome.metric("z_loss"),
                    .balance_loss = outcome.balance_loss,
                    .expert_loads = outcome.expert_loads,
                    .operations = work_.operations(counts)};
    if (header_.tokens_seen) {
      row.tokens_per_second = static_cast<double>(counts.tokens) / seconds;
      row.tokens_seen = *header_.tokens_seen + counts.tokens;
    }
    if (!std::isfinite(row.loss) || !std::isfinite(row.grad_norm)) {  // The same on every rank.
      throw SharedError(
          ExitStatus::diverged,
          fmt::format("step {} diverged (loss {}, gradient norm {}); no weight or checkpoint took it in. {}", step,
                      row.loss, row.grad_norm, divergence_advice));
    }
    if (scored == 0) warn(fmt::format("step {} has no scored target", step));
    return row;
  }

  bool validates(int64_t step) const {
    return data_.validation() != nullptr && (step == last_step_ || is_multiple(step, settings_.train.evaluate_every));
  }

  // First ends a pending save. Does no more if this step is saved already.
  void save(const Engine& engine, bool periodic = false) {
    advance_save(true);
    if (!unsaved_) return;
    const TimeAccount::Charge charge(account_, Activity::checkpoints);
    write([&] { report_->sync(); });
    header_.provenance = provenance(job_.size(), engine.device().description(), control_->save_seconds());
    control_->saving();
    saver_->save(header_, policy_.retention(header_), periodic);
    unsaved_ = false;
    saved_step_ = header_.step;
    holds_back_ = header_.trend.good_step >= 0;
  }

  void advance_save(bool wait) {
    const TimeAccount::Charge charge(account_, Activity::checkpoints);
    saver_->advance(wait);
  }

  void saved(const FinishedSave& save, int64_t snapshot_bytes) {
    control_->saved(save.seconds);
    if (report_) report_->saved(save, snapshot_bytes);
  }

  const RunSetup& setup_;
  const Settings& settings_;
  Start start_;
  RunClaim* claim_;                   // Rank 0's.
  std::atomic<int64_t>& steps_done_;  // For the watchdog's thread.
  const Job& job_;
  TrainingData data_;
  int64_t last_step_;
  CheckpointHeader header_;  // Its step is the last one done.
  int64_t saved_step_;       // The newest in the run directory or on its way there, or -1.
  bool unsaved_;             // Whether the run directory lacks a checkpoint of this step as it now is.
  bool holds_back_ = false;  // Whether the last save may have kept one checkpoint more than checkpoint.keep.
  SavePolicy policy_;
  Patience patience_;
  StepWork work_;
  TimeAccount account_;
  std::unique_ptr<RunReport> report_;
  std::unique_ptr<StopControl> control_;
  Saver* saver_ = nullptr;  // While there is an engine.
};

// A directory that may not be written needs no claim, and may hold a finished run.
std::unique_ptr<RunClaim> claim_directory(const std::filesystem::path& directory, const Job& job) {
  std::unique_ptr<RunClaim> claim;
  job.on_first_rank([&] {
    std::error_code error;
    if (std::filesystem::is_directory(directory, error) && access(directory.c_str(), W_OK) != 0) return;
    claim = std::make_unique<RunClaim>(directory);
    require_run_names(directory);
  });
  return claim;
}

}  // namespace

ExitStatus train(RunSetup setup, const Job& job) {
  const std::unique_ptr<RunClaim> claim = claim_directory(setup.settings.run.directory, job);
  std::atomic<int64_t> steps_done = -1;
  const StallListener summary([&, directory = setup.settings.run.directory](const std::string& cause) {
    if (!claim) return;
    claim->require_held();
    RunReport::report_failure(directory, steps_done, cause);
  });
  const Start start = choose_training_start(setup, job);
  steps_done = setup.header.step;
  return Trainer(setup, start, claim.get(), steps_done, job).run();
}

}  // namespace tessera
