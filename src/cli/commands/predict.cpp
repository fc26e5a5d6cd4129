#include "../command.hpp"
#include "count_option.hpp"
#include "tessera/core/log.hpp"
#include "tessera/train/inference.hpp"
#include "tessera/train/watchdog.hpp"
#include "weights_option.hpp"

namespace tessera::cli {
namespace {

ExitStatus run_predict(const Arguments& arguments) {
  const Job& job = Job::world();
  const std::optional<int> rollout = given_count(arguments, "rollout");
  RunSetup setup = read_deck(arguments.positional[0], arguments.overrides, false, job);
  set_stall_timeout(setup.settings.run.stall_timeout);
  choose_weights(setup, named_weights(arguments), job, arguments.options.at("input"));
  const std::string& output = arguments.options.at("output");
  const int64_t samples = predict(setup, arguments.options.at("input"), output, rollout, job);
  note(fmt::format("wrote /predictions for {} samples to {}", samples, output));
  return ExitStatus::finished;
}

const Registration predict_command(
    {.name = "predict",
     .summary = "Write a network's outputs for the samples of an HDF5 file.",
     .positional = {"DECK"},
     .takes_overrides = true,
     .options = {weights_option,
                 {"input", "H5", "Holds the datasets that data.inputs names", true},
                 {"output", "H5", "Gets /predictions, in the targets' units and axis order", true},
                 {"rollout", "N", "Feed the outputs back, and write N frames for each sample"}},
     .parallel = true,
     .run = run_predict,
     .before_mpi = start_watchdog});

}  // namespace
}  // namespace tessera::cli
