#include "tessera/setup/dataset_order.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "tessera/core/ascii.hpp"
#include "tessera/core/error.hpp"
#include "tessera/deck/settings.hpp"

namespace tessera {
namespace {

using Spelling = std::string (*)(const std::string&);

// /test/U stands for /train/u.
std::string short_dataset_name(const std::string& name) { return lower_case(name.substr(name.rfind('/') + 1)); }

// For each trained dataset, the place of its name among `names`, or names.size(). Full names are paired first.
std::vector<size_t> pair_names(std::span<const ChannelSource> trained, std::span<const std::string> names) {
  std::vector<size_t> places(trained.size(), names.size());
  std::vector<bool> taken(names.size());
  for (const Spelling spell : {full_dataset_name, short_dataset_name}) {
    for (size_t own = 0; own < trained.size(); ++own) {
      // From its own place on, so that of equal names each stays where it is.
      for (size_t step = 0; step < names.size() && places[own] == names.size(); ++step) {
        const size_t place = (own + step) % names.size();
        if (taken[place] || spell(names[place]) != spell(trained[own].dataset)) continue;
        places[own] = place;
        taken[place] = true;
      }
    }
  }
  return places;
}

}  // namespace

std::vector<size_t> places_by_name(std::span<const ChannelSource> trained, std::span<const std::string> names) {
  const std::vector<size_t> places = pair_names(trained, names);
  return trained.size() == names.size() && std::ranges::count(places, names.size()) == 0 ? places
                                                                                         : std::vector<size_t>();
}

std::vector<std::string> in_trained_order(std::span<const ChannelSource> trained, std::vector<std::string> names,
                                          const std::string& key, const std::string& weights) {
  if (const std::vector<size_t> places = places_by_name(trained, names); !places.empty()) {
    std::vector<std::string> ordered;
    ordered.reserve(places.size());
    for (const size_t place : places) ordered.push_back(names[place]);
    return ordered;
  }
  const std::vector<size_t> places = pair_names(trained, names);
  for (size_t own = 0; own < trained.size(); ++own) {
    // Where datasets were joined or split, a name may keep its place counted from the end.
    if (places[own] == names.size() || places[own] == own || names.size() - places[own] == trained.size() - own)
      continue;
    refuse(
        "{} is {}, but {} was trained with {}, where {} has another place. List them in that order, each new name in "
        "the place of the one that it replaces",
        key, fmt::join(names, ", "), weights, list_datasets(trained), names[places[own]]);
  }
  return names;
}

void require_trained_channels(std::span<const ChannelSource> trained, std::span<const ChannelSource> found,
                              const std::string& key, const std::string& weights) {
  if (std::ranges::count(trained, 0, &ChannelSource::channels) > 0) return;
  std::vector<std::string> names;
  for (const ChannelSource& source : found) names.push_back(source.dataset);
  const auto first_channel = [](std::span<const ChannelSource> sources, size_t place) {
    int64_t channel = 0;
    for (const ChannelSource& source : sources.first(place)) channel += source.channels;
    return channel;
  };
  const std::vector<size_t> places = pair_names(trained, names);
  for (size_t own = 0; own < trained.size(); ++own) {
    if (places[own] == names.size() || first_channel(found, places[own]) == first_channel(trained, own)) continue;
    refuse("{} puts {} at channel {}, but {} was trained with {}, where it is at channel {}. List them in that order",
           key, names[places[own]], first_channel(found, places[own]), weights, list_datasets(trained),
           first_channel(trained, own));
  }
}

std::vector<int64_t> channels_in_order_of(std::span<const ChannelSource> trained, std::span<const std::string> names) {
  const std::vector<size_t> places = places_by_name(trained, names);
  if (std::ranges::is_sorted(places)) return {};
  std::vector<int64_t> channels;
  for (size_t place = 0; place < places.size(); ++place) {
    int64_t first = 0;
    for (size_t own = 0; own < trained.size(); first += trained[own++].channels) {
      if (trained[own].channels == 0) {
        refuse(
            "data.targets is {}, but the weights do not record which channels each has; list them as in training: {}",
            fmt::join(names, ", "), list_datasets(trained));
      }
      for (int64_t channel = 0; places[own] == place && channel < trained[own].channels; ++channel) {
        channels.push_back(first + channel);
      }
    }
  }
  return channels;
}

std::string list_datasets(std::span<const ChannelSource> sources) {
  std::string list;
  for (const ChannelSource& source : sources) list += (list.empty() ? "" : ", ") + source.dataset;
  return list;
}

}  // namespace tessera
