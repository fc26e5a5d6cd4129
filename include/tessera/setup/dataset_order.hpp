#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tessera/data/normalization.hpp"

// A network's channels keep the order of its training, whatever order a later deck lists their datasets in.
namespace tessera {

// For each dataset that the weights were trained on, its place among `names`. Empty unless both name the same ones.
std::vector<size_t> places_by_name(std::span<const ChannelSource> trained, std::span<const std::string> names);

// `names` as the network takes them. Other names are taken as they stand, unless a known one would then feed other
// channels than it did in training. `key` and `weights` are for the message.
std::vector<std::string> in_trained_order(std::span<const ChannelSource> trained, std::vector<std::string> names,
                                          const std::string& key, const std::string& weights);

// Refuses a known name that would feed other channels than in training, as where a dataset before it was split.
void require_trained_channels(std::span<const ChannelSource> trained, std::span<const ChannelSource> found,
                              const std::string& key, const std::string& weights);

// For each output channel in the order of `names`, the network's own. Empty where that is the network's order.
std::vector<int64_t> channels_in_order_of(std::span<const ChannelSource> trained, std::span<const std::string> names);

// "/u, /v"
std::string list_datasets(std::span<const ChannelSource> sources);

}  // namespace tessera
