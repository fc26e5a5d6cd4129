#include "tessera/data/normalization_file.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"

namespace tessera {
namespace {

using nlohmann::json;

constexpr std::array sides{std::pair("inputs", &Normalization::inputs), std::pair("targets", &Normalization::targets)};

constexpr std::array source_sides{std::pair("inputs", &ChannelSources::inputs),
                                  std::pair("targets", &ChannelSources::targets)};

bool is_numbers(const json& list) {
  return list.is_array() && std::all_of(list.begin(), list.end(), [](const json& item) { return item.is_number(); });
}

std::vector<ChannelScale> read_channels(const json& side, const std::string& where) {
  const auto member = [&](const char* key) { return side.contains(key) ? side.at(key) : json(); };
  const json means = member("mean");
  const json deviations = member("deviation");
  if (!is_numbers(means) || !is_numbers(deviations) || means.size() != deviations.size() ||
      std::any_of(deviations.begin(), deviations.end(), [](const json& deviation) { return deviation < 0; })) {
    refuse("{} is {}; it must have two lists of one length, mean and deviation, and no negative deviation", where,
           show(side));
  }
  std::vector<ChannelScale> channels(means.size());
  for (size_t channel = 0; channel < channels.size(); ++channel) {
    channels[channel] = {means[channel].get<double>(), deviations[channel].get<double>()};
  }
  return channels;
}

ChannelSources read_channel_sources(const json& record, const std::string& where) {
  ChannelSources sources;
  try {
    sources.channel_axis = record.at("channel_axis").get<std::string>();
    sources.frames = {record.value("timed_inputs", int64_t{0}), record.value("history", int64_t{1}),
                      record.value("lead", int64_t{1})};
    for (const auto& [side, list] : source_sides) {
      for (const json& source : record.at(side)) {
        const json& channels = source.at("channels");
        (sources.*list)
            .push_back(
                {source.at("name").get<std::string>(), channels.is_number_unsigned() ? channels.get<uint32_t>() : 0});
      }
    }
  } catch (const json::exception&) {
    refuse("{} is {}; it must have a channel_axis, and inputs and targets that each list a name and its channels",
           where, show(record));
  }
  return sources;
}

bool read_normalization_flag(const json& document, const char* key, const std::string& file) {
  const json flag = document.value(key, json(false));
  if (!flag.is_boolean()) refuse("{}: {} is {}; it must be true or false", file, key, show(flag));
  return flag.get<bool>();
}

}  // namespace

std::string normalization_to_json(const Normalization& normalization) {
  json document = json::object();
  for (const auto& [side, channels] : sides) {
    for (const ChannelScale& channel : normalization.*channels) {
      document[side]["mean"].push_back(channel.mean);
      document[side]["deviation"].push_back(channel.deviation);
    }
  }
  if (!normalization.input_means.empty()) document["input_means"] = normalization.input_means;
  if (normalization.scalar_targets) document["scalar_targets"] = true;
  if (const ChannelSources& sources = normalization.sources; sources != ChannelSources{}) {
    document["datasets"]["channel_axis"] = sources.channel_axis;
    if (const auto& [inputs, history, lead] = sources.frames; inputs > 0)
      document["datasets"].update({{"timed_inputs", inputs}, {"history", history}, {"lead", lead}});
    for (const auto& [side, list] : source_sides) {
      json& entries = document["datasets"][side] = json::array();
      for (const auto& [name, channels] : sources.*list) entries.push_back({{"name", name}, {"channels", channels}});
    }
  }
  if (normalization.decoded) document["decoded"] = true;
  return document.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

Normalization normalization_from_json(const std::string& text, const std::string& file) {
  const json document = parse_json_object(text, file);
  Normalization normalization;
  for (const auto& [side, channels] : sides) {
    if (document.contains(side)) normalization.*channels = read_channels(document.at(side), file + ": " + side);
  }
  const json means = document.value("input_means", json::array());
  if (!is_numbers(means)) refuse("{}: input_means is {}; it must be a list of numbers", file, show(means));
  normalization.input_means = means.get<std::vector<double>>();
  normalization.scalar_targets = read_normalization_flag(document, "scalar_targets", file);
  normalization.decoded = read_normalization_flag(document, "decoded", file);
  if (document.contains("datasets")) {
    normalization.sources = read_channel_sources(document.at("datasets"), file + ": datasets");
  }
  return normalization;
}

}  // namespace tessera
