#include "tessera/execute/time_account.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "tessera/comm/number_bytes.hpp"

namespace tessera {
namespace {

constexpr std::array<TimingRow, activity_count> empty_rows = {{
    {"compute", "matrix products"},
    {"compute", "attention"},
    {"compute", "convolution"},
    {"compute", "norms"},
    {"compute", "embedding"},
    {"compute", "loss"},
    {"compute", "elementwise"},
    {"compute", "optimizer"},
    {"communication", "all-reduce"},
    {"communication", "reduce-scatter"},
    {"communication", "all-gather"},
    {"communication", "all-to-all"},
    {"communication", "messages"},
    {"waiting", "pipeline idle"},
    {"waiting", "offload wait"},
    {"waiting", "data wait"},
    {"job", "checkpoints"},
    {"job", "validation"},
    {"job", "start-up"},
    {"job", "other"},
}};

template <class Seconds>
TimingRow over_ranks(TimingRow row, const std::vector<ActivitySeconds>& ranks, const Seconds& seconds_of) {
  row.minimum = std::numeric_limits<double>::infinity();
  for (const ActivitySeconds& rank : ranks) {
    const double seconds = seconds_of(rank);
    row.minimum = std::min(row.minimum, seconds);
    row.maximum = std::max(row.maximum, seconds);
    row.mean += seconds;
  }
  row.mean = std::clamp(row.mean / static_cast<double>(ranks.size()), row.minimum, row.maximum);  // Despite rounding.
  return row;
}

}  // namespace

double ActivitySeconds::total() const { return std::accumulate(values.begin(), values.end(), 0.0); }

std::string format_table(const TimingTable& table) {
  std::string text = fmt::format("{:<32}{:>11}{:>11}{:>11}{:>8}", "time over ranks, in seconds", "minimum", "mean",
                                 "maximum", "share");
  std::string_view group;
  const auto add = [&](const TimingRow& row) {
    if (row.maximum == 0) return;
    text += fmt::format("\n  {:<15}{:<15}{:11.3f}{:11.3f}{:11.3f}{:7.1f}%", row.group == group ? "" : row.group,
                        row.name, row.minimum, row.mean, row.maximum, 100 * row.mean / table.total.mean);
    group = row.group;
  };
  std::ranges::for_each(table.rows, add);
  add(table.total);
  return text;
}

void TimeAccount::end_start_up() { measured_[Activity::start_up] = process_age.seconds(); }

void TimeAccount::add_sample(const ActivitySeconds& sample) {
  if (++samples_ == 2) sampled_ = {};
  std::ranges::transform(sampled_.values, sample.values, sampled_.values.begin(), std::plus());
}

ActivitySeconds TimeAccount::own_seconds() const {
  ActivitySeconds seconds = measured_;
  if (const double sampled = sampled_.total(); sampled > 0) {
    std::ranges::transform(seconds.values, sampled_.values, seconds.values.begin(),
                           [&](double measured, double part) { return measured + part / sampled * step_seconds_; });
  }
  seconds[Activity::other] += std::max(process_age.seconds() - seconds.total(), 0.0);
  return seconds;
}

TimingTable TimeAccount::table(const Job& job) const {
  std::vector<ActivitySeconds> ranks;
  for (const std::string& bytes : job.gather_on_first(string_of<double>(own_seconds().values))) {
    std::ranges::copy(numbers_from<double>(bytes), ranks.emplace_back().values.begin());
  }
  if (ranks.empty()) return {};
  TimingTable table{.total = over_ranks({"total", ""}, ranks, [](const ActivitySeconds& rank) { return rank.total(); }),
                    .sampled_steps = samples_ > 1 ? samples_ - 1 : samples_};
  for (size_t index = 0; index < activity_count; ++index) {
    table.rows.push_back(
        over_ranks(empty_rows.at(index), ranks, [&](const ActivitySeconds& rank) { return rank.values.at(index); }));
  }
  return table;
}

}  // namespace tessera
