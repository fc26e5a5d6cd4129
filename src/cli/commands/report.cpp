#include "tessera/report/report.hpp"

#include "../command.hpp"
#include "tessera/core/log.hpp"
#include "tessera/storage/outputs.hpp"

namespace tessera::cli {
namespace {

ExitStatus write_report(const Arguments& arguments) {
  const std::vector<std::filesystem::path> directories(arguments.positional.begin(), arguments.positional.end());
  const bool several = directories.size() > 1, named = arguments.options.contains("output");
  // A comparison belongs to none of its runs.
  std::filesystem::path file = several ? "comparison.html" : directories.front() / "report.html";
  if (named) file = arguments.options.at("output");
  const char* origin = named ? "--output" : "without --output";
  // For a run directory that is not there, the page has the better message.
  if (std::error_code ignored; named || is_directory(directories.front(), ignored)) {
    require_output(file, report_output, origin);
  }
  const bool pictures = !arguments.options.contains("no-pictures");
  write_output(file, report_output, origin,
               several ? comparison_page(directories, pictures) : report_page(directories.front(), pictures));
  note(fmt::format("wrote {}", file.string()));
  return ExitStatus::finished;
}

const Registration report_command({
    .name = "report",
    .summary = "Write one HTML page about a run (curves, plan, timing and deck), or one that compares several.",
    .positional = {"RUN_DIR..."},
    .options = {{"output", "FILE", "Write it there, and not to RUN_DIR/report.html or, for several, comparison.html"},
                {"no-pictures", nullptr, "Leave out the pictures of validation samples, which show your data"}},
    .run = write_report,
});

}  // namespace
}  // namespace tessera::cli
