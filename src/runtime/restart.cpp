#include "restart.hpp"

#include <algorithm>

#include "tessera/core/log.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// The file itself may be long gone.
std::string full_name(const fs::path& file) {
  std::error_code error;
  const fs::path full = fs::weakly_canonical(fs::absolute(file), error);
  return error ? file.string() : full.string();
}

// The same line starts a branch and continues it, so the key may stay in the deck.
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
}

std::optional<std::string> change_of_data(const RunSetup& setup, const std::string& fingerprint) {
  const std::string& stored = setup.header.data_fingerprint;
  if (fingerprint == stored) return std::nullopt;
  const bool network = setup.architecture.family == Family::network;
  const auto length = [](const std::string& text) { return text.substr(0, text.find('-')); };
  if (length(fingerprint) != length(stored)) {
    return fmt::format("data.train holds {} {}, and held {} before", length(fingerprint),
                       network ? "samples" : "tokens", length(stored));
  }
  return network ? "data.train holds as many samples as before, but other ones"
                 : "data.train holds other tokens or another loss mask than before, at the same length";
}

// The checkpoint's deck, in this job's spelling where one has `auto` and the other the step that it stands for.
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
std::vector<std::string> check_changes(const RunSetup& setup, const CheckpointHeader& header) {
  std::vector<std::string> allowed = setup.settings.run.allow_change;
  const DeckValues stored = respelt(setup.header, header);
  const auto data = change_of_data(setup, header.data_fingerprint);
  if (!data || std::ranges::count(allowed, "data.train") > 0) {
    std::vector<std::string> changes = check_restart(stored, header.deck, allowed);
    if (data) changes.push_back(*data);
    return changes;
  }
  const std::string fault = fmt::format("{}: {}, so it is not the data of {}", setup.deck.origin("data.train"), *data,
                                        setup.checkpoint.value_or("").string());
  allowed.emplace_back("data.train");
  try {
    check_restart(stored, header.deck, allowed);
  } catch (const Error& error) {
    refuse("{}. Also, {}", fault, error.what());
  }
  refuse("{}. Use another run.directory, or add data.train to run.allow_change", fault);
}

}  // namespace

Start choose_training_start(RunSetup& setup, const Job& job) {
  const std::optional<fs::path> newest = newest_sound_checkpoint(setup.settings.run.directory, job);
  const std::optional<fs::path> source = setup.settings.checkpoint.restart_from;
  if (newest || !source) {
    choose_start(setup, newest, job);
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

CheckpointHeader header_for(const RunSetup& setup, Start start, const RunData& data, int64_t last_step) {
  const Settings& settings = setup.settings;
  CheckpointHeader header = setup.header;
  header.deck = setup.deck.resolved(setup.architecture);
  header.data_fingerprint = data.train->fingerprint();
  if (setup.architecture.family == Family::network) header.normalization = to_text(data.normalization);
  if (header.step == 0) header.decay_end = last_step;
  header.model_files = data.model_files;
  if (start == Start::fresh) return header;
  if (start == Start::branched) {
    begin_branch(setup, last_step, header);
  } else {
    require_same_beginning(setup, header.deck);
  }
  const std::vector<std::string> changes = check_changes(setup, header);
  if (header.step > 0 && !same_value(setup.header.deck, header.deck, "train.batch_size")) {
    warn(
        fmt::format("the new train.batch_size moves the position in the data: step {} starts after {} samples, as if "
                    "all steps had been of this size, so some samples are repeated or left out",
                    header.step + 1, header.step * settings.train.batch_size));
  }
  if (start == Start::continued && header.step >= last_step &&
      !same_value(setup.header.deck, header.deck, "model.tokenizer")) {
    warn("no step is left, so no checkpoint will get the new model.tokenizer");
  }
  for (const std::string& change : changes) note("deck    " + change);
  return header;
}

}  // namespace tessera
