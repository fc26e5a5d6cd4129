#include "tessera/machine/link_survey.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "tessera/deck/figures.hpp"

namespace tessera {
namespace {

constexpr int most_rounds_within = 7, most_rounds_between = 3;
// Bandwidths that differ by more than these factors differ by more than noise.
constexpr double uneven_ratio = 1.5, faster_ratio = 1.1;

// One round of a round-robin tournament, by the circle method: opposite places of an odd circle pair up, and the odd
// one meets the player outside the circle, if there is one.
std::vector<RankPair> tournament_round(int players, int round) {
  const int circle = players % 2 == 1 ? players : players - 1;
  std::vector<RankPair> pairs;
  if (round >= circle) return pairs;
  for (int place = 0; place < circle; ++place) {
    const int opposite = (round - place + circle) % circle;
    if (place < opposite) pairs.push_back({place, opposite});
    if (place == opposite && circle < players) pairs.push_back({place, circle});
  }
  return pairs;
}

std::vector<std::vector<int>> ranks_by_node(const std::vector<int>& nodes) {
  std::map<int, size_t> positions;
  std::vector<std::vector<int>> members;
  for (int rank = 0; rank < std::ssize(nodes); ++rank) {
    const auto [entry, is_new] = positions.try_emplace(nodes[rank], members.size());
    if (is_new) members.emplace_back();
    members[entry->second].push_back(rank);
  }
  return members;
}

double median_of(std::vector<PairLink> links, double Link::*figure) {
  std::ranges::sort(links, {}, [&](const PairLink& measured) { return measured.link.*figure; });
  return (links[(links.size() - 1) / 2].link.*figure + links[links.size() / 2].link.*figure) / 2;
}

std::string describe(const PairLink& measured) {
  return fmt::format("{} for ranks {} and {}", format_figure(measured.link.bandwidth, Dimension::bandwidth),
                     measured.pair.low, measured.pair.high);
}

std::optional<LinkClass> class_of(const std::vector<PairLink>& links, const char* where,
                                  std::vector<std::string>& warnings) {
  if (links.empty()) return std::nullopt;
  const auto [slowest, fastest] =
      std::ranges::minmax(links, {}, [](const PairLink& any) { return any.link.bandwidth; });
  if (fastest.link.bandwidth > uneven_ratio * slowest.link.bandwidth) {
    warnings.push_back(fmt::format("the links {} are not uniform: {}, but {}. The file holds their median", where,
                                   describe(slowest), describe(fastest)));
  }
  return LinkClass{static_cast<int>(links.size()),
                   {median_of(links, &Link::latency), median_of(links, &Link::bandwidth)},
                   slowest,
                   fastest};
}

}  // namespace

std::vector<std::vector<RankPair>> pairing_rounds(const std::vector<int>& nodes, bool thorough) {
  const std::vector<std::vector<int>> members = ranks_by_node(nodes);
  std::vector<std::vector<RankPair>> rounds(most_rounds_within + most_rounds_between);
  for (int round = 0; round < (thorough ? most_rounds_within : 1); ++round) {
    for (const std::vector<int>& ranks : members) {
      for (const auto [low, high] : tournament_round(static_cast<int>(ranks.size()), round))
        rounds[round].push_back({ranks[low], ranks[high]});
    }
  }
  for (int round = 0; round < (thorough ? most_rounds_between : 1); ++round) {
    for (const auto [first, second] : tournament_round(static_cast<int>(members.size()), round)) {
      for (size_t place = 0; place < std::min(members[first].size(), members[second].size()); ++place) {
        const auto [low, high] = std::minmax(members[first][place], members[second][place]);
        rounds[most_rounds_within + round].push_back({low, high});
      }
    }
  }
  std::erase_if(rounds, [](const std::vector<RankPair>& pairs) { return pairs.empty(); });
  return rounds;
}

// With absolute errors, the noise of the largest message would swamp the latency.
Link fit_link(std::span<const TransferTime> times) {
  double w = 0, wx = 0, wxx = 0, wy = 0, wxy = 0;
  for (const TransferTime& time : times) {
    const double x = static_cast<double>(time.bytes), y = time.seconds, weight = 1 / (y * y);
    w += weight;
    wx += weight * x;
    wxx += weight * x * x;
    wy += weight * y;
    wxy += weight * x * y;
  }
  const double slope = (w * wxy - wx * wy) / (w * wxx - wx * wx), latency = (wy - slope * wx) / w;
  if (latency < 0) return {0, wxx / wxy};
  // If noise hides the slope, the largest message still gives a lower bound on the bandwidth.
  const TransferTime largest = std::ranges::max(times, {}, &TransferTime::bytes);
  const auto bytes = static_cast<double>(largest.bytes);
  if (slope * bytes < 0.01 * largest.seconds) return {wy / w, bytes / largest.seconds};
  return {latency, 1 / slope};
}

LinkClasses classify_links(std::span<const PairLink> links, const std::vector<int>& nodes) {
  std::vector<PairLink> within, between;
  for (const PairLink& measured : links)
    (nodes[measured.pair.low] == nodes[measured.pair.high] ? within : between).push_back(measured);
  LinkClasses classes;
  classes.within_node = class_of(within, "within a node", classes.warnings);
  classes.between_nodes = class_of(between, "between nodes", classes.warnings);
  if (classes.within_node && classes.between_nodes &&
      classes.between_nodes->median.bandwidth > faster_ratio * classes.within_node->median.bandwidth) {
    classes.warnings.emplace_back(
        "the link between nodes is faster than that within one, yet plans keep the busiest groups within nodes. Check "
        "that ranks on one node use shared memory or NVLink");
  }
  return classes;
}

}  // namespace tessera
