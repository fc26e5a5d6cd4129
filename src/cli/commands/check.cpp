#include "tessera/execute/check.hpp"

#include <nlohmann/json.hpp>

#include "../command.hpp"
#include "tessera/core/log.hpp"
#include "tessera/train/watchdog.hpp"

namespace tessera::cli {
namespace {

std::string json_of(const CheckReport& report) {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](std::optional<double> error) { return error ? Json(*error) : Json(); };
  return Json{{"passed", report.failure.empty()},
              {"loss_error", or_null(report.loss_error)},
              {"gradient_error", or_null(report.gradient_error)},
              {"failure", report.failure.empty() ? Json() : Json(report.failure)},
              {"avoided_paths", report.avoided_paths},
              {"kernels", report.kernels},
              {"sampled_kernels", report.sampled_kernels},
              {"untried_kernels", report.untried_kernels},
              {"collectives", report.collectives},
              {"seconds", report.seconds}}
      .dump(-1, ' ', false, Json::error_handler_t::replace);
}

ExitStatus run_check(const Arguments& arguments) {
  const Job& job = Job::world();
  RunSetup setup = read_deck(arguments.positional[0], arguments.overrides, false, job);
  set_stall_timeout(setup.settings.run.stall_timeout);
  job.agree([&] {
    if (!setup.deck.has("train.batch_size"))
      refuse("{}: train.batch_size is missing, and a plan depends on it", setup.deck.origin("train.batch_size"));
  });
  choose_start(setup, std::nullopt, job);
  setup.training = true;  // Only now, since a check needs neither the data nor the run's length.
  const CheckReport report = check_deck(setup, job);
  for (const std::string& choice : report.choices) note("kernels " + choice);
  if (arguments.options.contains("json") && job.rank() == 0) fmt::print("{}\n", json_of(report));
  if (!report.failure.empty()) throw SharedError(ExitStatus::failed, "the check failed: " + report.failure);
  return ExitStatus::finished;
}

const Registration check_command(
    {.name = "check",
     .summary = "Compare the deck's kernels, collectives and a miniature's training with the reference.",
     .positional = {"DECK"},
     .takes_overrides = true,
     .options = {json_option},
     .parallel = true,
     .run = run_check,
     .before_mpi = start_watchdog});

}  // namespace
}  // namespace tessera::cli
