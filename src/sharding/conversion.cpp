#include "tessera/sharding/conversion.hpp"

#include <algorithm>
#include <bit>

#include "tessera/core/error.hpp"
#include "tessera/program/collective_time.hpp"
#include "tessera/sharding/shard.hpp"

namespace tessera {
namespace {

using enum Layout::Kind;

std::optional<CollectiveKind> collective_between(const Layout& from, const Layout& to) {
  if (from.kind == replicated) return std::nullopt;
  if (from.kind == partial) return to.kind == split ? CollectiveKind::reduce_scatter : CollectiveKind::all_reduce;
  return to.kind == split ? CollectiveKind::all_to_all : CollectiveKind::all_gather;
}

// Earlier axes split a dimension first, so a step cannot change a dimension that a later axis keeps split.
bool cuts_last(const Sharding& start, const ConversionStep& step) {
  for (int axis = std::countr_zero(step.axes); axis < most_axes; ++axis) {
    const Layout& later = start[axis];
    if (has_axis(step.axes, axis) || later.kind != split) continue;
    if (step.from.splits(later.dimension) || step.to.splits(later.dimension)) return false;
  }
  return true;
}

// Dijkstra's search over shardings, of which there are a few dozen on two axes.
class Search {
 public:
  Search(const TensorType& whole, const Sharding& from, const Sharding& to, const Mesh& mesh, const Cluster& cluster)
      : whole_(whole), goal_(to), mesh_(mesh), cluster_(cluster), routes_{{from}} {
    for (int dimension = 0; dimension < std::ssize(whole.shape); ++dimension)
      layouts_.push_back(Layout::split(dimension));
    for (const Sharding* end : {&from, &to}) {
      for (const Layout& layout : *end) {
        if (std::ranges::find(layouts_, layout) == layouts_.end()) layouts_.push_back(layout);
      }
    }
  }

  std::vector<ConversionStep> run() {
    for (size_t settled = 0; settled < routes_.size(); ++settled) {
      const auto open = routes_.begin() + static_cast<ptrdiff_t>(settled);
      std::iter_swap(open, std::ranges::min_element(open, routes_.end(), {}, &Route::seconds));
      const Route route = *open;
      if (route.end == goal_) return route.steps;
      for (Axes axes = 1; axes <= mesh_.wide_axes(); ++axes) {
        for (const Layout& layout : layouts_) {
          if (const auto step = step_from(route.end, axes, layout)) offer(route, *step);
        }
      }
    }
    fail("nothing converts a tensor of {} to {}", describe(whole_.shape), describe(goal_, mesh_));
  }

 private:
  struct Route {
    Sharding end;
    std::vector<ConversionStep> steps;
    double seconds = 0;
  };

  void offer(Route route, const ConversionStep& step) {
    route.end = step.result;
    route.steps.push_back(step);
    route.seconds += step.seconds;
    const auto known = std::ranges::find(routes_, route.end, &Route::end);
    if (known == routes_.end()) {
      routes_.push_back(std::move(route));
    } else if (route.seconds < known->seconds) {
      *known = std::move(route);
    }
  }

  std::optional<ConversionStep> step_from(const Sharding& start, Axes axes, const Layout& to) const {
    const Layout& from = start[std::countr_zero(axes)];
    if ((axes & mesh_.wide_axes()) != axes || from == to) return std::nullopt;
    ConversionStep step{axes, from, to, start, collective_between(from, to)};
    for (int axis = 0; axis < most_axes; ++axis) {
      if (!has_axis(axes, axis)) continue;
      if (start[axis] != from || (to.kind == partial && (from.kind != replicated || goal_[axis] != to)))
        return std::nullopt;
      step.result[axis] = to;
    }
    if (to.kind == split && from.splits(to.dimension)) return std::nullopt;
    if (!cuts_last(start, step) || !divides(whole_, step.result, mesh_)) return std::nullopt;
    step.seconds = cluster_.device.launch_seconds + seconds_of(step, start);
    return step;
  }

  double seconds_of(const ConversionStep& step, const Sharding& start) const {
    const int64_t before = shard_type(whole_, start, mesh_).bytes();
    const int64_t after = shard_type(whole_, step.result, mesh_).bytes();
    if (!step.collective) return pass_seconds(after);
    double seconds = seconds_along(step.axes, *step.collective, std::max(before, after), mesh_, cluster_);
    for (const Layout& side : {step.from, step.to}) {
      const bool regroups = side.kind == split && (side.dimension > 0 || !side.segments.empty());
      if (regroups) seconds += pass_seconds(std::max(before, after));
    }
    return seconds;
  }

  double pass_seconds(int64_t bytes) const { return 2 * static_cast<double>(bytes) / cluster_.device.memory_bandwidth; }

  const TensorType& whole_;
  const Sharding& goal_;
  const Mesh& mesh_;
  const Cluster& cluster_;
  std::vector<Layout> layouts_ = {Layout::replicated()};
  std::vector<Route> routes_;  // The settled ones first.
};

}  // namespace

double seconds_along(Axes axes, CollectiveKind kind, int64_t bytes, const Mesh& mesh, const Cluster& cluster) {
  return collective_seconds(kind, bytes, mesh.size(axes), mesh.stride(axes), cluster);
}

std::vector<ConversionStep> cheapest_conversion(const TensorType& whole, const Sharding& from, const Sharding& to,
                                                const Mesh& mesh, const Cluster& cluster) {
  if (from == to) return {};
  return Search(whole, from, to, mesh, cluster).run();
}

}  // namespace tessera
