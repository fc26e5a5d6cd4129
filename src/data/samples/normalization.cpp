#include "tessera/data/normalization.hpp"

#include <iomanip>
#include <sstream>

#include "tessera/core/error.hpp"

// One line a channel, such as "input 0.5 0.25", with the fewest digits that give the same doubles back.
namespace tessera {

std::string to_text(const Normalization& normalization) {
  std::string text = normalization.scalar_targets ? "scalar_targets\n" : "";
  for (const auto& [mean, deviation] : normalization.inputs) text += fmt::format("input {} {}\n", mean, deviation);
  for (const auto& [mean, deviation] : normalization.targets) text += fmt::format("target {} {}\n", mean, deviation);
  for (const double mean : normalization.input_means) text += fmt::format("input_mean {}\n", mean);
  std::ostringstream record;
  const ChannelSources& sources = normalization.sources;
  for (const auto& [name, count] : sources.inputs)
    record << "input_dataset " << std::quoted(name) << ' ' << count << '\n';
  for (const auto& [name, count] : sources.targets)
    record << "target_dataset " << std::quoted(name) << ' ' << count << '\n';
  if (!sources.channel_axis.empty()) record << "channel_axis " << sources.channel_axis << '\n';
  if (const auto& [inputs, history, lead] = sources.frames; inputs > 0)
    record << fmt::format("frames {} {} {}\n", inputs, history, lead);
  if (normalization.decoded) record << "decoded\n";
  return text + record.str();
}

Normalization parse_normalization(std::string_view text, const std::string& where) {
  Normalization result;
  std::istringstream words{std::string(text)};
  for (std::string word; words >> word;) {
    ChannelScale scale;
    ChannelSource source;
    if (word == "scalar_targets") {
      result.scalar_targets = true;
    } else if (word == "decoded") {
      result.decoded = true;
    } else if (word == "input_mean" && words >> scale.mean) {
      result.input_means.push_back(scale.mean);
    } else if (word == "frames") {
      words >> result.sources.frames.inputs >> result.sources.frames.history >> result.sources.frames.lead;
    } else if (word == "channel_axis") {
      words >> result.sources.channel_axis;
    } else if ((word == "input_dataset" || word == "target_dataset") &&
               words >> std::quoted(source.dataset) >> source.channels && source.channels >= 0) {
      (word == "input_dataset" ? result.sources.inputs : result.sources.targets).push_back(source);
    } else if ((word == "input" || word == "target") && words >> scale.mean >> scale.deviation &&
               scale.deviation >= 0) {
      (word == "input" ? result.inputs : result.targets).push_back(scale);
    } else {
      refuse("{}: the normalisation is damaged after {} channels", where, result.inputs.size() + result.targets.size());
    }
  }
  return result;
}

}  // namespace tessera
