#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "tessera/rundir/job_list.hpp"

namespace tessera::report {

struct Point {
  double step = 0, value = 0;
};
// In ascending steps, and finite.
using Series = std::vector<Point>;

// What metrics.csv and jobs.csv say of a run.
struct History {
  int64_t first_step = 0, last_step = 0;  // 0 without rows.
  Series loss, validation_loss, accuracy, validation_accuracy, grad_norm, learning_rate;
  Series samples_per_second, tokens_per_second;
  Series tokens_seen, margin, validation_margin, z_loss, balance_loss, expert_load;
  std::vector<Series> validation_losses;  // One for each entry of data.validation, if it has several.
  std::vector<JobStart> jobs;
  int64_t damaged_lines = 0;  // Of metrics.csv. A last row that is still being written does not count.
  int64_t damaged_jobs = 0;   // Lines of jobs.csv.
};

// Either file may be absent. Lines that are torn or damaged are skipped.
History read_history(const std::filesystem::path& directory);

}  // namespace tessera::report
