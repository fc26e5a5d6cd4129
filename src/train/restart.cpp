#include "restart.hpp"

#include <algorithm>

#include "origin.hpp"
#include "tessera/comm/ask_first_rank.hpp"
#include "tessera/core/log.hpp"
#include "tessera/hub/weights_fingerprint.hpp"
#include "tessera/models/layers.hpp"
#include "tessera/optim/learning_rate.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// The file itself may be long gone.
std::string full_name(const fs::path& file) {
  std::error_code error;
  const fs::path full = fs::weakly_canonical(fs::absolute(file), error);
  return error ? file.string() : full.string();
}

// The same command starts a branch and continues it, so the key may stay in the deck.
void require_same_beginning(const RunSetup& setup, const DeckValues& current) {
  const std::optional<fs::path>& source = setup.settings.checkpoint.restart_from;
  const std::string& began = setup.header.branched_from;
  if (!source || full_name(*source) == began || same_value(setup.header.deck, current, "checkpoint.restart_from"))
    return;
  refuse(
      "{}: checkpoint.restart_from is {}, but the run in {} began {}. To branch, set another run.directory; to "
      "continue this run, leave the key out",
      setup.deck.origin("checkpoint.restart_from"), source->string(), setup.settings.run.directory.string(),
      began.empty() ? "at step 0" : "from " + began);
}

void begin_branch(const RunSetup& setup, int64_t last_step, CheckpointHeader& header) {
  const fs::path source = setup.checkpoint.value_or("");
  if (header.step > last_step) {
    refuse(
        "{}: checkpoint.restart_from: {} holds step {}, past this run's last step, {}. To take only its weights, use "
        "model.init_from",
        setup.deck.origin("checkpoint.restart_from"), source.string(), header.step, last_step);
  }
  header.branched_from = full_name(source);
  // Those files are in the other run's directory.
  header.best.reset();
  header.milestones.clear();
  header.trend = {};
  header.base.clear();
  header.plateau.reset();
}

// The checkpoint's deck, with this job's value wherever one has `auto` and the other the step that it resolves to.
DeckValues respelt(const CheckpointHeader& stored, const CheckpointHeader& current) {
  DeckValues deck = stored.deck;
  const auto respell = [&](const char* key, const auto& meaning_of_auto) {
    const auto step = [&](const CheckpointHeader& header) {
      return header.deck.at(key) == "auto" ? meaning_of_auto(header) : header.deck.at(key);
    };
    if (deck.contains(key) && step(stored) == step(current)) deck[key] = current.deck.at(key);
  };
  if (deck.contains("optimizer.warmup_steps")) {
    respell("optimizer.decay_start", [](const auto& header) { return header.deck.at("optimizer.warmup_steps"); });
  }
  respell("optimizer.decay_end", [](const auto& header) { return std::to_string(header.decay_end); });
  return deck;
}

// Returns the changes, if all are allowed. One refusal names both keys and data, so that its advice is enough.
std::vector<std::string> check_changes(const RunSetup& setup, const CheckpointHeader& header,
                                       const std::optional<std::string>& data) {
  std::vector<std::string> allowed = setup.settings.run.allow_change;
  const DeckValues stored = respelt(setup.header, header);
  if (!data || std::ranges::count(allowed, "data.train") > 0) {
    std::vector<std::string> changes = check_restart(stored, header.deck, allowed, layer_kinds());
    if (data) changes.push_back(*data);
    return changes;
  }
  const std::string fault = fmt::format("{}: {}, so it is not the data of {}", setup.deck.origin("data.train"), *data,
                                        setup.checkpoint.value_or("").string());
  allowed.emplace_back("data.train");
  try {
    check_restart(stored, header.deck, allowed, layer_kinds());
  } catch (const Error& error) {
    refuse("{}. Also, {}", fault, error.what());
  }
  refuse("{}. Use another run.directory, or add data.train to run.allow_change", fault);
}

// A run outlives its model.init_from. But other weights under that name are most likely meant for a new run.
void require_same_initial_weights(const RunSetup& setup, const CheckpointHeader& header) {
  const std::string& before = setup.header.init_fingerprint;
  if (before.empty() || header.init_fingerprint.empty() || header.init_fingerprint == before) return;
  if (std::ranges::count(setup.settings.run.allow_change, "model.init_from") > 0) return;
  refuse(
      "{}: model.init_from: {} now holds other weights than those from which the run of {} began. To train these, set "
      "another run.directory; to continue that run, add run.allow_change=model.init_from",
      setup.deck.origin("model.init_from"), setup.settings.model.init_from.value_or("").string(),
      setup.checkpoint.value_or("").string());
}

// Whether the job before had the key on its command line, and this one has not.
bool drops_override(const RunSetup& setup, const char* key) {
  return std::ranges::count(setup.header.overrides, key) > 0 && !setup.deck.overrides(key);
}

// Only the keys whose origin matters to the next job, so that the file does not depend on how the layout was given.
std::vector<std::string> overrides_of(const RunSetup& setup) {
  std::vector<std::string> keys;
  for (const char* key : {"checkpoint.keep", "train.epochs", "train.steps"}) {
    const bool inherited = setup.checkpoint && setup.deck.origin(key) == setup.checkpoint->string();
    if (inherited ? drops_override(setup, key) : setup.deck.overrides(key)) keys.emplace_back(key);
  }
  return keys;
}

// Where the deck leaves optimizer.decay_end to the run.
void move_decay_end(const RunSetup& setup, int64_t last_step, CheckpointHeader& header) {
  const OptimizerSettings& optimizer = setup.settings.optimizer;
  if (optimizer.decay_end || optimizer.schedule == RateSchedule::constant) return;
  if (header.step >= last_step || header.decay_end == last_step) return;
  const bool other_steps = !same_value(setup.header.deck, header.deck, "train.batch_size") ||
                           !same_value(setup.header.deck, header.deck, "data.sequence_length") ||
                           !same_value(setup.header.deck, header.deck, "data.packing");
  const bool recounted = setup.settings.train.epochs && other_steps && header.step < header.decay_end;
  const bool never_decayed = header.decay_end <= optimizer.decay_start.value_or(optimizer.warmup_steps);
  const bool idle = learning_rate(optimizer, last_step, header.decay_end) == 0;
  const bool after_trial = (drops_override(setup, "train.steps") || drops_override(setup, "train.epochs")) &&
                           header.decay_end < last_step / 2;
  if (!recounted && !(last_step > header.decay_end && (never_decayed || idle || after_trial))) return;
  note(fmt::format("deck    the learning rate now decays until step {}, not {}", last_step, header.decay_end));
  header.decay_end = last_step;
}

// Losses on other samples do not compare.
void forget_loss_trend(CheckpointHeader& header) {
  if (header.trend.blew_up_at > 0 && header.trend.good_step >= 0) header.milestones.insert(header.trend.good_step);
  header.trend = {};
}

// If the deck omits these keys, keep every checkpoint that the previous job would have kept.
void inherit_retention(RunSetup& setup) {
  const DeckValues& stored = setup.header.deck;
  const auto inherit = [&](const char* key) {
    setup.deck.replace_default(key, stored.at(key), setup.checkpoint.value_or("").string());
  };
  const int64_t before = std::stoll(stored.at("checkpoint.keep"));
  if (before == 0 || before > setup.settings.checkpoint.keep) inherit("checkpoint.keep");
  if (setup.header.best && setup.settings.data.has_validation()) inherit("checkpoint.keep_best");
  setup.settings = setup.deck.settings(setup.training);
}

// Dropping a command-line checkpoint.keep must not delete the checkpoints that it kept.
bool falls_back_to_fewer(const RunSetup& setup) {
  const int64_t before = std::stoll(setup.header.deck.at("checkpoint.keep")), now = setup.settings.checkpoint.keep;
  return drops_override(setup, "checkpoint.keep") && now > 0 && (before == 0 || before > now);
}

void check_continuation(const RunSetup& setup, Start start, const TrainingData& data, int64_t last_step,
                        CheckpointHeader& header) {
  if (start == Start::branched) {
    begin_branch(setup, last_step, header);
  } else {
    require_same_beginning(setup, header.deck);
  }
  if (!same_value(setup.header.deck, header.deck, "train.objective")) {
    refuse(
        "{}: train.objective cannot change within a run or in a branch of it. Start a new run with model.init_from = "
        "{}",
        setup.deck.origin("train.objective"), setup.checkpoint.value_or("").string());
  }
  const std::vector<std::string> changes = check_changes(setup, header, data.change());
  require_same_initial_weights(setup, header);
  const auto changed = [&](const char* key) { return !same_value(setup.header.deck, header.deck, key); };
  if (header.init_fingerprint.empty() && !changed("model.init_from")) {
    header.init_fingerprint = setup.header.init_fingerprint;
  }
  for (const std::string& change : changes) note("deck    " + change);
  move_decay_end(setup, last_step, header);
  if (data.change()) header.references.clear();
  if (setup.settings.data.validation_fraction > 0 && header.step > 0 &&
      (data.change() || changed("data.validation_fraction")))
    warn("data.validation_fraction now holds out other data, on some of which this run may already have trained");
  if (data.change() || changed("data.packing") || changed("data.weights") || changed("train.batch_size") ||
      changed("data.sequence_length"))
    forget_loss_trend(header);
}

}  // namespace

Start choose_training_start(RunSetup& setup, const Job& job) {
  const std::optional<fs::path> newest = newest_sound_checkpoint(setup.settings.run.directory, job);
  const std::optional<fs::path> source = setup.settings.checkpoint.restart_from;
  if (newest || !source) {
    choose_start(setup, newest, job);
    if (newest) job.agree([&] { inherit_retention(setup); });
    return newest ? Start::continued : Start::fresh;
  }
  try {
    verify_checkpoint(*source, job);
  } catch (const SharedError& error) {
    throw SharedError(error.status(), fmt::format("{}: checkpoint.restart_from: {}",
                                                  setup.deck.origin("checkpoint.restart_from"), error.what()));
  }
  choose_start(setup, source, job);
  return Start::branched;
}

CheckpointHeader header_for(const RunSetup& setup, Start start, const TrainingData& data, int64_t last_step,
                            const Job& job) {
  CheckpointHeader header = setup.header;
  const ModelSettings& model = setup.settings.model;
  header.init_fingerprint = ask_first_rank(job, [&] { return model.init_from ? weights_fingerprint(model) : ""; });
  const Settings& settings = setup.settings;
  if (start == Start::fresh && (settings.lora.rank > 0 || settings.train.objective == Objective::dpo))
    header.origin = find_origin(setup, job);
  job.agree([&] {
    header.deck = setup.deck.resolved(setup.architecture);
    header.data_fingerprint = data.fingerprint();
    header.data = data.record();
    task_of(setup.architecture).record(data.sources(), header);
    if (header.step == 0) header.decay_end = last_step;
    // Earlier versions kept no count.
    if (!header.tokens_seen && task_of(setup.architecture).counts_tokens())
      header.tokens_seen = header.data.position.value_or(0) * setup.settings.data.sequence_length;
    header.overrides = overrides_of(setup);
    if (start != Start::fresh) check_continuation(setup, start, data, last_step, header);
  });
  if (start == Start::continued && falls_back_to_fewer(setup)) {
    for (const int64_t step : checkpoint_steps(setup.settings.run.directory, job)) {
      if (step <= header.step) header.milestones.insert(step);
    }
    note("deck    the checkpoints that the earlier checkpoint.keep has kept stay for good");
  }
  return header;
}

}  // namespace tessera
