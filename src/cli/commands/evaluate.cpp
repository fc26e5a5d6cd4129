#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "../command.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/units.hpp"
#include "tessera/train/inference.hpp"
#include "tessera/train/watchdog.hpp"
#include "weights_option.hpp"

namespace tessera::cli {
namespace {

std::string list_rmse(const ChannelRecord& record, bool as_json) {
  std::vector<std::string> texts;
  texts.reserve(record.channels.size());
  for (const ChannelError& channel : record.channels) {
    if (channel.rmse) {
      texts.push_back(as_json ? fmt::format("{}", *channel.rmse) : fmt::format("{:.6g}", *channel.rmse));
    } else {
      texts.emplace_back(as_json ? "null" : "none");
    }
  }
  return fmt::format("{}", fmt::join(texts, ", "));
}

std::string as_json(int64_t step, const Assessment& result) {
  std::string text = fmt::format(R"({{"step": {}, "loss": {}, "samples": {}, "scored_targets": {})", step,
                                 result.loss(), result.samples, result.scored_targets);
  if (const auto accuracy = result.metric("accuracy")) text += fmt::format(R"(, "accuracy": {})", *accuracy);
  if (const auto margin = result.metric("margin")) text += fmt::format(R"(, "margin": {})", *margin);
  std::vector<std::string> losses;
  losses.reserve(result.entry_losses.size());
  for (const std::optional<double> loss : result.entry_losses)
    losses.push_back(loss ? fmt::format("{}", *loss) : "null");
  if (!losses.empty()) text += fmt::format(R"(, "entry_losses": [{}])", fmt::join(losses, ", "));
  if (result.channels) text += fmt::format(R"(, "rmse": [{}])", list_rmse(*result.channels, true));
  return text + "}";
}

std::string as_line(int64_t step, const Assessment& result) {
  std::string text =
      fmt::format("step {}  loss {} over {} samples", step, format_loss(result.loss(), 6), result.samples);
  if (const auto margin = result.metric("margin")) text += fmt::format("  margin {:.4g}", *margin);
  if (const auto accuracy = result.metric("accuracy")) text += fmt::format("  accuracy {:.2f}%", 100 * *accuracy);
  if (result.channels) text += "  rmse " + list_rmse(*result.channels, false);
  for (size_t entry = 0; entry < result.entry_losses.size(); ++entry) {
    const std::optional<double> loss = result.entry_losses[entry];
    text += fmt::format("\n  loss {} on {}", loss ? format_loss(*loss, 6) : "none", result.entries[entry]);
  }
  return text;
}

ExitStatus run_evaluate(const Arguments& arguments) {
  const Job& job = Job::world();
  RunSetup setup = read_deck(arguments.positional[0], arguments.overrides, false, job);
  set_stall_timeout(setup.settings.run.stall_timeout);
  job.agree([&] {
    if (setup.settings.data.has_validation()) return;
    refuse("{}: evaluate needs data.validation", setup.deck.origin("data.validation"));
  });
  choose_weights(setup, named_weights(arguments), job);
  const Assessment result = assess(setup, job);
  job.agree([&] {
    if (result.scored_targets > 0) return;
    refuse("{}: every target of the {} validation sample(s) is masked or missing, so there is no loss",
           setup.deck.origin("data.validation"), result.samples);
  });
  if (!std::isfinite(result.loss())) throw SharedError(ExitStatus::diverged, "the validation loss is not finite");
  if (!arguments.options.contains("json")) {
    note(as_line(setup.header.step, result));
  } else if (job.rank() == 0) {
    fmt::print("{}\n", as_json(setup.header.step, result));
  }
  return ExitStatus::finished;
}

const Registration evaluate_command(
    {.name = "evaluate",
     .summary = "Print the loss over all of data.validation, and a network's accuracy or errors.",
     .positional = {"DECK"},
     .takes_overrides = true,
     .options = {weights_option, json_option},
     .parallel = true,
     .run = run_evaluate,
     .before_mpi = start_watchdog});

}  // namespace
}  // namespace tessera::cli
