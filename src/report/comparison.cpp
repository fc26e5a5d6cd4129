#include <algorithm>

#include "curves.hpp"
#include "deck_cards.hpp"
#include "results.hpp"
#include "tessera/core/log.hpp"
#include "tessera/report/report.hpp"

namespace tessera::report {
namespace {

namespace fs = std::filesystem;

std::vector<size_t> runs_with_a_shared_name(const std::vector<Run>& runs) {
  std::vector<size_t> found;
  for (size_t index = 0; index < runs.size(); ++index) {
    if (std::ranges::count(runs, runs[index].name, &Run::name) > 1) found.push_back(index);
  }
  return found;
}

// Such runs go by the paths that were typed, as far as Privacy shows those, and else by their place among the runs.
void tell_apart(std::vector<Run>& runs, std::span<const fs::path> directories, const Privacy& privacy) {
  for (const size_t index : runs_with_a_shared_name(runs)) {
    const fs::path typed = (directories[index] / "").lexically_normal().parent_path();
    if (typed.has_parent_path()) runs[index].name = privacy.cleaned_path(typed);
  }
  for (const size_t index : runs_with_a_shared_name(runs)) {
    runs[index].name += fmt::format(" ({})", index + 1);
    note(fmt::format("the page calls {} '{}'", directories[index].string(), runs[index].name));
  }
}

}  // namespace
}  // namespace tessera::report

std::string tessera::comparison_page(std::span<const std::filesystem::path> directories, bool pictures) {
  using namespace report;
  std::vector<fs::path> distinct, full_paths;
  for (const fs::path& directory : directories) {
    // A pattern may match both a run and a link to it.
    fs::path full = full_path_of_run(directory);
    if (std::ranges::count(full_paths, full) > 0) {
      warn(fmt::format("{}: this run is named more than once; the page shows it once", directory.string()));
      continue;
    }
    distinct.push_back(directory);
    full_paths.push_back(std::move(full));
  }
  if (distinct.size() == 1) return report_page(distinct.front(), pictures);
  const Privacy privacy(full_paths);
  std::vector<Run> runs;
  runs.reserve(distinct.size());
  for (const fs::path& directory : distinct) runs.push_back(read_run(directory, privacy));
  tell_apart(runs, distinct, privacy);
  const std::string title = fmt::format("{} runs", runs.size());
  const Markup body(
      "<header><h1>{}</h1><p class='remark'>Point at a run's name to pick out its curves.</p></header>\n"
      "<main><div class='cards'>\n{}{}{}</div></main>",
      title, results_card(runs), overlaid_cards(runs), differences_card(runs));
  return page(title, body, runs.size()).html();
}
