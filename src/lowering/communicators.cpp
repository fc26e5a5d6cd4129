#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "program_passes.hpp"

namespace tessera::lowering {

int Communicators::along(Axes axes, std::vector<int> pipeline_ranks, const std::string& purpose) {
  const auto [asked, is_new] = asked_.try_emplace({axes, pipeline_ranks, purpose});
  if (!is_new) return asked->second;
  std::vector<std::string> axis_names;
  for (int axis = 0; axis < mesh_.axis_count(); ++axis) {
    if (has_axis(axes & mesh_.wide_axes(), axis)) axis_names.push_back(mesh_.axes[axis].name);
  }
  if (pipeline_ranks.size() == 1) pipeline_ranks.clear();
  std::vector<std::string> words = {fmt::format("{}", fmt::join(axis_names, "+")), "", purpose};
  if (!pipeline_ranks.empty()) {
    words[1] = std::ssize(pipeline_ranks) == mesh_.pipeline
                   ? "pipeline"
                   : fmt::format("pipeline ranks {}", fmt::join(pipeline_ranks, ","));
  }
  std::erase(words, "");
  const std::string name = fmt::format("{}", fmt::join(words, " "));
  const auto index = static_cast<int>(std::ranges::find(partitions_, name, &Partition::name) - partitions_.begin());
  if (index == std::ssize(partitions_)) partitions_.push_back({name, mesh_.groups(axes, pipeline_ranks)});
  return asked->second = index;
}

int Communicators::across_pipeline(Axes axes, const std::string& purpose) {
  std::vector<int> pipeline_ranks(mesh_.pipeline);
  std::iota(pipeline_ranks.begin(), pipeline_ranks.end(), 0);
  return along(axes, pipeline_ranks, purpose);
}

int Communicators::links(bool odd) {
  const int index = across_pipeline(0, odd ? "odd links" : "even links");
  partitions_[index].use = CommunicatorUse::pipeline_messages;
  return index;
}

}  // namespace tessera::lowering
