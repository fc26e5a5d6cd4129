#include "tessera/report/report.hpp"

#include "command.hpp"
#include "tessera/core/log.hpp"
#include "tessera/storage/outputs.hpp"

namespace tessera::cli {
namespace {

ExitStatus write_report(const Arguments& arguments) {
  const std::filesystem::path directory = arguments.positional[0];
  const bool named = arguments.options.contains("output");
  const std::filesystem::path file =
      named ? std::filesystem::path(arguments.options.at("output")) : directory / "report.html";
  const char* origin = named ? "--output" : "without --output";
  // For a run directory that is not there, the page has the better message.
  if (std::error_code ignored; named || is_directory(directory, ignored)) require_output(file, report_output, origin);
  write_output(file, report_output, origin, report_page(directory));
  note(fmt::format("wrote {}", file.string()));
  return ExitStatus::finished;
}

const Registration report_command({
    .name = "report",
    .summary = "Write report.html in a run directory: curves, plan, memory, timing and the pipeline chart.",
    .positional = {"RUN_DIR"},
    .options = {{"output", "FILE", "Write the page there instead"}},
    .run = write_report,
});

}  // namespace
}  // namespace tessera::cli
