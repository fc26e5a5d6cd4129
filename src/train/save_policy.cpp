#include "save_policy.hpp"

#include <algorithm>

#include "loss_trend.hpp"
#include "patience.hpp"
#include "tessera/core/log.hpp"

namespace tessera {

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

int64_t SavePolicy::room_needed(const CheckpointHeader& header, const std::vector<int64_t>& present, int64_t last_step,
                                double step_seconds) const {
  const auto multiples = [&](int64_t every) { return every > 0 ? (last_step - 1) / every - header.step / every : 0; };
  const double seconds = static_cast<double>(last_step - header.step) * step_seconds;
  const auto by_time = static_cast<int64_t>(settings_.every_seconds > 0 ? seconds / settings_.every_seconds : 0);
  const int64_t validations = settings_.keep_best ? multiples(evaluate_every_) : 0;
  const int64_t saves =
      1 + std::max({multiples(settings_.every_steps), multiples(settings_.keep_every), by_time, validations});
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
  if (trend.good_step < 0) return what + "; no checkpoint was saved before that";
  return fmt::format("{}. Step {}, the last checkpoint from before, is kept as {}", what, trend.good_step,
                     checkpoint_of_step(run_directory, trend.good_step).string());
}

}  // namespace tessera
