#include <cstdlib>

#include "build_description.hpp"
#include "command.hpp"
#include "crash_report.hpp"
#include "tessera/comm/job.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/standard_streams.hpp"
#include "tessera/train/watchdog.hpp"

namespace tessera::cli {
namespace {

const Command& find_command(const std::vector<std::string>& words) {
  if (words.empty()) refuse("no command given\n{}", overview());
  const auto found = commands().find(words.front());
  if (found == commands().end()) refuse("unknown command '{}'\n{}", words.front(), overview());
  return found->second;
}

// Without a process manager that MPI understands, each of Slurm's tasks takes itself for the whole job.
void check_launch(const Job& job) {
  const char* variable = std::getenv("SLURM_STEP_NUM_TASKS");
  const int64_t tasks = variable != nullptr ? std::strtol(variable, nullptr, 10) : 0;
  if (tasks <= 1 || job.size() > 1) return;
  refuse(
      "Slurm started {} tasks, but MPI did not join them, so each would run alone on the same files. Start them with "
      "`srun --mpi=pmix` for Open MPI, with --mpi=pmi2 for MPICH and for Intel MPI with I_MPI_PMI_LIBRARY, with "
      "--mpi=cray_shasta for Cray MPICH, or with mpirun. `srun --mpi=list` shows the choices, and job scripts read "
      "SLURM_MPI_TYPE. If one rank is what you mean, unset SLURM_STEP_NUM_TASKS",
      tasks);
}

ExitStatus dispatch(const std::vector<std::string>& words, const Job& job) {
  const std::string first = words.empty() ? "" : words.front();
  if (first == "--help" || first == "-h" || first == "help" || first == "--version") {
    note(first == "--version" ? describe_build() : overview());
    return ExitStatus::finished;
  }
  const Command* command = nullptr;
  Arguments arguments;
  job.agree([&] {
    command = &find_command(words);
    arguments = parse_arguments(*command, std::span(words).subspan(1));
  });
  if (arguments.options.contains("help")) {
    note(help(*command));
    return ExitStatus::finished;
  }
  check_launch(job);
  if (arguments.options.contains("json")) log_to_standard_error();
  if (command->parallel) return command->run(arguments);
  ExitStatus status = ExitStatus::finished;
  job.on_first_rank([&] { status = command->run(arguments); });
  return status;
}

void print_error(std::string_view place, std::string_view message) {
  write_to_stream(StandardStream::error, fmt::format("error{}: {}\n", place, message));
}

// The other ranks may be waiting for this one, so nothing collective can follow.
[[noreturn]] void fail_alone(const Job& job, const std::exception& error) {
  print_error(job.size() > 1 ? " on " + job.rank_and_host() : "", error.what());
  flush_streams();
  const auto* known = dynamic_cast<const Error*>(&error);
  const ExitStatus status = known != nullptr ? known->status() : ExitStatus::failed;
  settle_exit_status(status);
  Job::abort(status);
}

ExitStatus run(const std::vector<std::string>& words) {
  occupy_closed_streams();
  const auto named = commands().find(words.empty() ? "" : words.front());
  if (named != commands().end() && named->second.before_mpi != nullptr) named->second.before_mpi();
  const Job& job = Job::world();
  if (job.rank() != 0) silence_log();
  report_crashes(job);
  ExitStatus status = ExitStatus::finished;
  try {
    status = dispatch(words, job);
  } catch (const SharedError& error) {
    if (job.rank() == 0) print_error("", error.what());
    status = error.status();
  } catch (const std::exception& error) {
    fail_alone(job, error);
  }
  settle_exit_status(status);
  // A launcher kills the other ranks as soon as one exits with an error, so all output must be out by then.
  if (!flush_streams()) {
    print_error("", "standard output could not be written");
    if (status == ExitStatus::finished) status = ExitStatus::failed;
    settle_exit_status(status);
  }
  job.barrier();
  Job::finish();
  return status;
}

}  // namespace
}  // namespace tessera::cli

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only a failure to start MPI escapes
  return static_cast<int>(tessera::cli::run({argv + 1, argv + argc}));
}
