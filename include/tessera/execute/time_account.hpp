#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/comm/job.hpp"
#include "tessera/core/stopwatch.hpp"

namespace tessera {

// The rows of the timing table, in its order.
enum class Activity : uint8_t {
  products,
  attention,
  convolution,
  norms,
  embedding,
  loss,
  elementwise,
  optimizer,
  all_reduce,
  reduce_scatter,
  all_gather,
  all_to_all,
  messages,
  pipeline_idle,
  offload_wait,
  data_wait,
  checkpoints,
  validation,
  start_up,
  other,
};
inline constexpr size_t activity_count = static_cast<size_t>(Activity::other) + 1;

struct ActivitySeconds {
  std::array<double, activity_count> values{};

  double& operator[](Activity activity) { return values.at(static_cast<size_t>(activity)); }
  double total() const;
};

struct TimingRow {
  std::string_view group, name;
  double minimum = 0, mean = 0, maximum = 0;  // Seconds, over the ranks.
};

struct TimingTable {
  std::vector<TimingRow> rows;  // One for each activity.
  TimingRow total;
  int64_t sampled_steps = 0;
};

// Without the rows that no rank spent time on.
std::string format_table(const TimingTable& table);

// Where one rank's time has gone since its process began.
class TimeAccount {
 public:
  // Charges its lifetime to an activity.
  class Charge {
   public:
    Charge(TimeAccount& account, Activity activity) : seconds_(account.measured_[activity]) {}
    Charge(const Charge&) = delete;
    Charge& operator=(const Charge&) = delete;
    ~Charge() { seconds_ += watch_.seconds(); }

   private:
    double& seconds_;
    Stopwatch watch_;
  };

  void end_start_up();
  // Every step is timed as a whole, and the total is divided among activities in the sampled steps' proportions.
  void add_step(double seconds) { step_seconds_ += seconds; }
  // The second sample replaces the first, since a job's first step is not typical.
  void add_sample(const ActivitySeconds& sample);

  // Collective. Only rank 0 gets rows.
  TimingTable table(const Job& job) const;

 private:
  ActivitySeconds own_seconds() const;

  ActivitySeconds measured_, sampled_;
  double step_seconds_ = 0;
  int64_t samples_ = 0;
};

}  // namespace tessera
