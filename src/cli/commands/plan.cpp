#include "../command.hpp"
#include "count_option.hpp"
#include "tessera/analysis/verifier.hpp"
#include "tessera/core/log.hpp"
#include "tessera/execute/start_up_policy.hpp"
#include "tessera/execute/trace.hpp"
#include "tessera/measure/profile.hpp"
#include "tessera/models/model_source.hpp"
#include "tessera/planner/planner.hpp"
#include "tessera/program/print.hpp"
#include "tessera/setup/given_plan.hpp"
#include "tessera/setup/run_data.hpp"
#include "tessera/storage/outputs.hpp"

namespace tessera::cli {
namespace {

constexpr int most_ranks = 1 << 20;

std::optional<int> given_ranks(const Arguments& arguments, const std::string& option) {
  const std::optional<int> ranks = given_count(arguments, option);
  if (ranks > most_ranks) refuse("--{} is {}, and the most is {}", option, *ranks, most_ranks);
  return ranks;
}

ClusterFile machine_of(const RunSetup& setup, int node_ranks) {
  const RunSettings& run = setup.settings.run;
  const auto& path = setup.settings.parallel.cluster;
  if (!path && run.device == DeviceChoice::cuda) {
    refuse(
        "{}: run.device is cuda, and `plan` opens no GPU. Set parallel.cluster to a file that describes them: one "
        "from `tessera profile`, or inputs/clusters/dgx-h100.ini",
        setup.deck.origin("run.device"));
  }
  if (!path) return local_cluster_file(node_ranks, run.threads, std::nullopt);
  ClusterFile file = read_cluster_file(*path, setup.deck.origin("parallel.cluster"));
  if (run.device != DeviceChoice::automatic && (run.device == DeviceChoice::cpu) != (file.kind == DeviceKind::cpu)) {
    refuse("{}: device.kind is {}, which run.device ({}) rules out", file.kind_origin, name_of(file.kind),
           setup.deck.origin("run.device"));
  }
  return file;
}

Resources resources_of(const Arguments& arguments, const RunSetup& setup) {
  const RunSettings& run = setup.settings.run;
  const int ranks = given_ranks(arguments, "ranks").value();
  const std::optional<int> asked = given_ranks(arguments, "ranks-per-node");
  const ClusterFile machine = machine_of(setup, asked.value_or(ranks));
  const int devices = machine.cluster.node_devices;
  if (machine.kind == DeviceKind::cuda && asked > devices)
    refuse("--ranks-per-node is {}, but the cluster file's nodes have {} devices", asked.value_or(0), devices);
  const int node_ranks = std::min(asked.value_or(devices), ranks);
  Resources resources{.target = {machine.kind, run.threads.value_or(machine.threads), run.deterministic},
                      .nodes = {},
                      .device_bytes = machine.device_bytes,
                      .host_bytes = machine.node_host_bytes / asked.value_or(devices)};
  if (machine.kind == DeviceKind::cpu) resources.device_bytes = resources.host_bytes;
  for (int rank = 0; rank < ranks; ++rank) resources.nodes.push_back(rank / node_ranks);
  if (setup.settings.parallel.cluster) resources.cluster = machine.cluster;
  return resources;
}

// The data files are only needed to turn epochs into steps, and a plan is of use without that.
std::optional<int64_t> steps_of(const RunSetup& setup, const Job& job) {
  const TrainSettings& train = setup.settings.train;
  if (!train.epochs) return train.steps;
  try {
    return last_step_of(train, count_training_samples(setup, job));
  } catch (const Error& error) {
    warn(fmt::format("the length of the run is unknown: {}", error.what()));
    return std::nullopt;
  }
}

void require_outputs(const std::map<std::string, std::string>& options) {
  if (options.contains("save")) require_output(options.at("save"), plan_output, "--save");
  if (options.contains("trace")) require_output(options.at("trace"), trace_output, "--trace");
  const auto file = [&](const char* option) { return weakly_canonical(absolute(output_target(options.at(option)))); };
  if (options.contains("save") && options.contains("trace") && file("save") == file("trace")) {
    refuse("--save and --trace both name {}; give each a file of its own", options.at("save"));
  }
}

void print_programs(const JobProgram& step) {
  for (size_t rank = 0; rank < step.programs.size(); ++rank)
    fmt::print("pipeline rank {}\n{}\n", rank, describe(step.programs[rank]));
}

ExitStatus run_plan(const Arguments& arguments) {
  const Job& job = Job::world();
  job.agree([&] {
    if (job.size() > 1) refuse("`plan` runs in one process; start it without mpirun or srun, and give --ranks");
    if (arguments.options.contains("program") && arguments.options.contains("json"))
      refuse("--program and --json each replace the report; give one of them");
    require_outputs(arguments.options);
  });
  RunSetup setup = read_deck(arguments.positional[0], arguments.overrides, false, job);
  if (!setup.deck.has("train.batch_size"))
    refuse("{}: train.batch_size is missing, and a plan depends on it", setup.deck.origin("train.batch_size"));
  choose_start(setup, std::nullopt, job);
  PlanRequest request{setup.deck, setup.settings, model_source(setup.deck, setup.settings, setup.architecture),
                      resources_of(arguments, setup)};
  request.given_plan = [&] { return read_given_plan(setup); };
  request.steps = steps_of(setup, job);
  if (!request.resources.cluster) {
    note(fmt::format("There is no parallel.cluster, so this assumes {} CPU rank(s) on the local host",
                     request.resources.ranks()));
  }

  PlannedModel model = plan_model(request);
  if (worth_measuring(request, model)) {
    const int node_ranks = model.plan.cluster.node_devices;
    allow_for_rates(request, local_cluster_file(node_ranks, setup.settings.run.threads, model.plan.compute).cluster,
                    choice_needs_rates(request, model), model);
  }
  for (const auto& [name, programs] : model.compiled.entry_points) verify(programs);
  for (const std::string& warning : model.warnings) warn(warning);

  const auto& options = arguments.options;
  if (options.contains("save")) write_output(options.at("save"), plan_output, "--save", model.json);
  if (options.contains("trace")) write_simulated_trace(options.at("trace"), model.step(), model.rates);
  if (options.contains("program")) {
    print_programs(model.step());
  } else {
    fmt::print("{}", options.contains("json") ? model.json : plan_report(model.json, options.contains("explain")));
  }
  return ExitStatus::finished;
}

const Registration plan_command({.name = "plan",
                                 .summary = "Print the plan that training would use, with its time and memory.",
                                 .positional = {"DECK"},
                                 .takes_overrides = true,
                                 .options = {{"ranks", "N", "The job's ranks", true},
                                             {"ranks-per-node", "N", "By default, a node's devices"},
                                             json_option,
                                             {"explain", nullptr, "List each op's strategy and cost"},
                                             {"program", nullptr, "List a step's buffers, kernels and instructions"},
                                             {"save", "FILE", "Write the plan, for parallel.plan"},
                                             {"trace", "FILE", "Write a Chrome/Perfetto trace of the simulated step"}},
                                 .parallel = true,
                                 .run = run_plan});

}  // namespace
}  // namespace tessera::cli
