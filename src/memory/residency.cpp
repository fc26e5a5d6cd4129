#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "tessera/memory/placement.hpp"

namespace tessera {
namespace {

constexpr int none = -1;
constexpr int farthest_visits = 2;  // Sections by which a transfer may lead or trail its computation.

// A chunk's weights are copy 2 * chunk, and its gradient the next.
std::vector<int64_t> copy_bytes(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements) {
  std::vector<int64_t> bytes;
  for (size_t chunk = 0; chunk < placements.size(); ++chunk) {
    const ChunkFootprint own = footprint(trace.chunks[chunk], placements[chunk]);
    bytes.insert(bytes.end(), {own.weights, own.gradient});
  }
  return bytes;
}

std::vector<int> copies_used(const ProgramPoint& point, const std::vector<ChunkPlacement>& placements) {
  std::vector<int> copies;
  for (const int chunk : point.weights) {
    if (placements[chunk].weights != WeightPlacement::gathered) copies.push_back(2 * chunk);
  }
  for (const int chunk : point.gradients) copies.push_back(2 * chunk + 1);
  return copies;
}

class ResidencyPlanner {
 public:
  ResidencyPlanner(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements,
                   const PlacementOptions& options)
      : trace_(trace),
        points_(trace.points),
        placements_(placements),
        options_(options),
        bytes_(copy_bytes(trace, placements)),
        in_flight_(points_.size()) {
    for (size_t chunk = 0; chunk < placements.size(); ++chunk)
      lasting_ += footprint(trace.chunks[chunk], placements[chunk]).lasting;
  }

  Residencies run() {
    fetch_on_demand(options_.device_bytes - transfer_room(trace_, placements_, options_));
    count_occupancy();
    for (int visits = 1; visits <= farthest_visits; ++visits) {
      for (size_t residency = 0; residency < residencies_.size(); ++residency) {
        start_earlier(residency, visits);
        if (residencies_[residency].gradient) end_later(residencies_[residency], visits);
      }
    }
    // Nothing is gained by reusing the place of a gradient that was going to stay to the end if it could.
    for (size_t copy = 1; copy < latest_.size(); copy += 2) {
      if (latest_[copy] != none && kept_for(copy) != KeepFor::microbatch)
        end_later(residencies_[latest_[copy]], INT32_MAX);
    }
    return {joined_residencies(), occupied_.empty() ? lasting_ : std::ranges::max(occupied_)};
  }

 private:
  static size_t copy_of(const Residency& residency) { return 2 * residency.chunk + (residency.gradient ? 1 : 0); }
  KeepFor kept_for(size_t copy) const {
    return copy % 2 == 0 ? placements_[copy / 2].keep_weights : placements_[copy / 2].keep_gradient;
  }

  bool is_held_between(int copy, int use, int next) const {
    if (kept_for(copy) == KeepFor::action) return points_[use].action == points_[next].action;
    return kept_for(copy) != KeepFor::microbatch || points_[use].microbatch == points_[next].microbatch;
  }

  // Belady's rule. An evicted copy's residency ends at its last use, not at the point of eviction.
  void fetch_on_demand(int64_t limit) {
    std::vector<std::vector<int>> coming_uses(bytes_.size());
    for (int now = static_cast<int>(points_.size()); now-- > 0;) {
      for (const int copy : copies_used(points_[now], placements_)) coming_uses[copy].push_back(now);
    }
    latest_.assign(bytes_.size(), none);
    std::vector<bool> present(bytes_.size());
    std::set<std::pair<int, int>> idle;  // Next use and copy.
    int64_t used = lasting_;
    const auto leave = [&](int copy) {
      present[copy] = false;
      used -= bytes_[copy];
    };
    for (int now = 0; now < std::ssize(points_); ++now) {
      const std::vector<int> copies = copies_used(points_[now], placements_);
      for (const int copy : copies) {
        idle.erase({now, copy});
        if (!present[copy]) {
          present[copy] = true;
          used += bytes_[copy];
          previous_.push_back(std::exchange(latest_[copy], static_cast<int>(residencies_.size())));
          residencies_.push_back({copy / 2, copy % 2 == 1, now, now});
        }
        residencies_[latest_[copy]].last_use = residencies_[latest_[copy]].until = now;
      }
      while (used + points_[now].other_bytes > limit && !idle.empty()) leave(idle.extract(--idle.end()).value().second);
      for (const int copy : copies) {
        coming_uses[copy].pop_back();
        if (coming_uses[copy].empty() || !is_held_between(copy, now, coming_uses[copy].back())) {
          leave(copy);
        } else if (kept_for(copy) != KeepFor::step) {
          idle.insert({coming_uses[copy].back(), copy});
        }
      }
    }
  }

  void count_occupancy() {
    std::vector<int64_t> change(points_.size() + 1);
    for (const Residency& residency : residencies_) {
      change[residency.from] += bytes_[copy_of(residency)];
      change[residency.until + 1] -= bytes_[copy_of(residency)];
    }
    std::partial_sum(change.begin(), change.end(), change.begin());
    for (size_t now = 0; now < points_.size(); ++now)
      occupied_.push_back(lasting_ + change[now] + points_[now].other_bytes);
  }

  bool claim(const Residency& residency, int point) {
    if (occupied_[point] + bytes_[copy_of(residency)] > options_.device_bytes) return false;
    occupied_[point] += bytes_[copy_of(residency)];
    return true;
  }

  void start_earlier(size_t index, int visits) {
    Residency& residency = residencies_[index];
    const int before = previous_[index];
    // Otherwise a gradient starts as zeros.
    if (residency.gradient && (before == none || trace_.chunks[residency.chunk].ranks > 1)) return;
    const int earliest = before == none ? 0 : residencies_[before].last_use + 1;
    for (int point = residency.from - 1; point >= earliest; --point) {
      const bool near = points_[residency.first_use].visit - points_[point].visit <= visits;
      if (!near || in_flight_[point] >= options_.max_prefetch || !claim(residency, point)) return;
      ++in_flight_[point];
      residency.from = point;
    }
  }

  void end_later(Residency& residency, int visits) {
    for (int point = residency.until + 1; point < std::ssize(points_); ++point) {
      if (points_[point].visit - points_[residency.last_use].visit > visits || !claim(residency, point)) return;
      residency.until = point;
    }
  }

  // Merges back-to-back residencies of a copy, except for gradients that are reduced every microbatch.
  std::vector<Residency> joined_residencies() const {
    std::vector<Residency> joined;
    std::vector<size_t> place(residencies_.size());
    for (size_t index = 0; index < residencies_.size(); ++index) {
      const Residency& residency = residencies_[index];
      const int before = previous_[index];
      if (before != none && residency.from <= residencies_[before].until + 1 &&
          kept_for(copy_of(residency)) != KeepFor::microbatch) {
        place[index] = place[before];
        joined[place[index]].last_use = residency.last_use;
        joined[place[index]].until = residency.until;
      } else {
        place[index] = joined.size();
        joined.push_back(residency);
      }
    }
    return joined;
  }

  const AccessTrace& trace_;
  const std::vector<ProgramPoint>& points_;
  const std::vector<ChunkPlacement>& placements_;
  const PlacementOptions& options_;
  std::vector<int64_t> bytes_;  // By copy.
  std::vector<int> latest_;     // By copy: its last residency.
  int64_t lasting_ = 0;
  std::vector<Residency> residencies_;
  std::vector<int> previous_;      // By residency: the one before it of the same copy.
  std::vector<int64_t> occupied_;  // By point.
  std::vector<int> in_flight_;     // By point.
};

}  // namespace

Residencies plan_residencies(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements,
                             const PlacementOptions& options) {
  return ResidencyPlanner(trace, placements, options).run();
}

// Twice the bytes of a typical section (the upper quartile): once for prefetch and once for write-back.
int64_t transfer_room(const AccessTrace& trace, const std::vector<ChunkPlacement>& placements,
                      const PlacementOptions& options) {
  const std::vector<int64_t> bytes = copy_bytes(trace, placements);
  std::vector<int64_t> needs;
  std::vector<int> counted_in(bytes.size(), none);
  int visit = none;
  for (const ProgramPoint& point : trace.points) {
    if (std::exchange(visit, point.visit) != point.visit) needs.push_back(0);
    for (const int copy : copies_used(point, placements)) {
      if (std::exchange(counted_in[copy], visit) != visit) needs.back() += bytes[copy];
    }
  }
  if (needs.empty()) return 0;
  const auto usual = needs.begin() + std::ssize(needs) * 3 / 4;
  std::ranges::nth_element(needs, usual);
  const int64_t chunks = std::min<int64_t>(options.max_prefetch, std::ssize(bytes));
  return 2 * std::min(*usual, chunks * std::ranges::max(bytes));
}

}  // namespace tessera
