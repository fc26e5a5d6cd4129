#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "tessera/storage/outputs.hpp"

// jobs.csv, which has a row for each job of a run.
namespace tessera {

struct JobStart {
  int64_t after_step = 0;
  std::string started, ranks;
};

struct JobList {
  std::vector<JobStart> jobs;
  int64_t damaged_lines = 0;
  bool has_other_text = false;  // Such as titles, notes and other columns.
};

extern const OutputKind job_list_output;

// An absent file has no jobs.
JobList read_job_list(const std::filesystem::path& file);

// If the file holds more than jobs, a copy of it is kept, with a warning.
void add_to_job_list(const std::filesystem::path& file, const JobStart& job);

}  // namespace tessera
