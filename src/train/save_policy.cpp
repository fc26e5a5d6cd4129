#include "save_policy.hpp"

#include <algorithm>

#include "loss_trend.hpp"
#include "patience.hpp"
#include "tessera/core/log.hpp"

namespace tessera {
namespace {

int64_t multiples_between(int64_t step, int64_t last_step, int64_t every) {
  return every > 0 ? (last_step - 1) / every - step / every : 0;
}

}  // namespace

SavePolicy::SavePolicy(const Settings& settings, const DataSource* validation, CheckpointHeader& header)
    : settings_(settings.checkpoint) {
  if (!settings_.keep_best || validation == nullptr) return;
  evaluate_every_ = settings.train.evaluate_every;
  validation_fingerprint_ = validation_fingerprint(*validation, settings);
  if (header.best && header.best->data_fingerprint != validation_fingerprint_) {
    warn(
        fmt::format("the validation samples have changed, so checkpoint.keep_best starts again; step {}, the best on "
                    "the old ones, is kept for good",
                    header.best->step));
    header.milestones.insert(header.best->step);
    header.best.reset();
  }
}

bool SavePolicy::record_best(CheckpointHeader& header, std::optional<double> validation_loss) const {
  if (!settings_.keep_best || !validation_loss || (header.best && *validation_loss >= header.best->loss)) return false;
  header.best = {header.step, *validation_loss, validation_fingerprint_};
  return true;
}

bool SavePolicy::wants(CheckpointHeader& header, std::optional<double> validation_loss) const {
  if (record_best(header, validation_loss)) return true;
  return is_multiple(header.step, settings_.every_steps) || is_multiple(header.step, settings_.keep_every);
}

Retention SavePolicy::retention(const CheckpointHeader& header) const {
  return {settings_.keep, settings_.keep_every, header.trend.good_step};
}

Retention SavePolicy::final_retention(const CheckpointHeader& header, bool finished) const {
  const bool in_doubt = header.trend.blew_up_at > 0 || (!finished && !is_usual(header.trend));
  return in_doubt ? retention(header) : Retention{settings_.keep, settings_.keep_every};
}

int64_t SavePolicy::periodic_saves(int64_t step, int64_t last_step, double step_seconds) const {
  const double seconds = static_cast<double>(last_step - step) * step_seconds;
  const auto by_time = static_cast<int64_t>(settings_.every_seconds > 0 ? seconds / settings_.every_seconds : 0);
  return std::max({multiples_between(step, last_step, settings_.every_steps),
                   multiples_between(step, last_step, settings_.keep_every),
                   multiples_between(step, last_step, evaluate_every_), by_time});
}

int64_t SavePolicy::room_needed(const CheckpointHeader& header, const std::vector<int64_t>& present, int64_t last_step,
                                double step_seconds) const {
  const auto multiples = [&](int64_t every) { return multiples_between(header.step, last_step, every); };
  const int64_t validations = multiples(evaluate_every_);
  const int64_t saves = 1 + periodic_saves(header.step, last_step, step_seconds);
  // What is kept for good is the user's to move away as the run goes on, so only the first few must fit.
  if (settings_.keep == 0) return std::min<int64_t>(saves, 3);
  const int64_t rotating = std::ranges::count_if(present, [&](int64_t step) {
    return !header.milestones.contains(step) && !(header.best && header.best->step == step);
  });
  const int64_t lasting = (validations > 0 && !header.best ? 1 : 0) + (multiples(settings_.keep_every) > 0 ? 1 : 0);
  return std::max<int64_t>(std::min(saves, settings_.keep + 1 + lasting - rotating), 1);
}

std::string describe_blow_up(const LossTrend& trend, const std::filesystem::path& run_directory) {
  const std::string what = fmt::format("the loss blew up at step {}, and is now {:.4g} where it had been {:.4g}",
                                       trend.blew_up_at, trend.last, trend.lowest);
  if (trend.good_step < 0) return what + "; no checkpoint is known to be good";
  return fmt::format("{}. Step {}, the last checkpoint from before, is kept as {}", what, trend.good_step,
                     checkpoint_of_step(run_directory, trend.good_step).string());
}

}  // namespace tessera
