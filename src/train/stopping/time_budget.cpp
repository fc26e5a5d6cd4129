#include "time_budget.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <string_view>

#include "tessera/core/log.hpp"

namespace tessera {
namespace {

// A shared file system varies more than a step does.
constexpr double step_margin = 1.5;
constexpr double save_margin = 2;
// Until a save has been timed. Guessing low costs one early save, which then replaces the guess.
constexpr double slow_disk_bytes_per_second = 50e6;
constexpr double slow_disk_latency = 2;

// For the launcher's start, and for MPI's end.
double exit_seconds(double limit) { return std::clamp(0.05 * limit, 1.0, 30.0); }

std::optional<double> parse_unix_time(std::string_view text) {
  int64_t seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (error == std::errc() && end == text.data() + text.size() && seconds > 0) return static_cast<double>(seconds);
  warn(fmt::format("SLURM_JOB_END_TIME is '{}', not a time in Unix seconds, and is ignored", text));
  return std::nullopt;
}

}  // namespace

void TimeBudget::measured_step(double seconds) { step_ = std::max(step_, seconds); }
void TimeBudget::measured_validation(double seconds) { validation_ = std::max(validation_.value_or(0), seconds); }
void TimeBudget::measured_save(double seconds) { save_ = std::max(save_.value_or(0), seconds); }

bool TimeBudget::allows_step(double elapsed, bool with_validation, bool pending) const {
  // A forward pass is about a third of a step.
  const double validation = validation_.value_or(static_cast<double>(validation_batches_) * step_ / 2);
  const double save = save_.value_or(
      earlier_save_.value_or(slow_disk_latency + static_cast<double>(checkpoint_bytes_) / slow_disk_bytes_per_second));
  const double needed =
      step_margin * (step_ + (with_validation ? validation : 0)) + (save_margin + (pending ? 1 : 0)) * save;
  return elapsed + needed + exit_seconds(limit_) < limit_;
}

std::optional<double> time_limit_of(std::optional<double> from_deck, const char* slurm_end, double start) {
  if (from_deck == 0.0) return std::nullopt;
  const std::optional<double> end = slurm_end != nullptr ? parse_unix_time(slurm_end) : std::nullopt;
  if (!end) return from_deck;
  const double from_slurm = std::max(*end - start, 0.0);
  return std::min(from_deck.value_or(from_slurm), from_slurm);
}

}  // namespace tessera
