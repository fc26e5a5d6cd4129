#include "tessera/sharding/shard.hpp"

#include <algorithm>
#include <numeric>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

std::vector<int64_t> segments_along(const Sharding& sharding, int dimension) {
  for (const Layout& layout : sharding) {
    if (layout.splits(dimension) && !layout.segments.empty()) return layout.segments;
  }
  return {1};
}

int64_t total(const std::vector<int64_t>& segments) { return std::reduce(segments.begin(), segments.end()); }

std::vector<Range> held_indices(const TensorType& whole, const Sharding& sharding, const Mesh& mesh, int dimension,
                                int rank) {
  const Axes axes = axes_splitting(sharding, dimension);
  const std::vector<int64_t> segments = segments_along(sharding, dimension);
  const int64_t unit = whole.shape[dimension] / total(segments);
  std::vector<Range> runs;
  int64_t start = 0;
  for (const int64_t segment : segments) {
    const Range own = share(segment * unit, mesh.size(axes), mesh.position(axes, rank));
    runs.push_back({start + own.begin, start + own.end});
    start += segment * unit;
  }
  return runs;
}

}  // namespace

Axes axes_with(const Sharding& sharding, Layout::Kind kind, const Mesh& mesh) {
  Axes axes = 0;
  for (int axis = 0; axis < most_axes; ++axis) axes |= sharding[axis].kind == kind ? only(axis) : 0;
  return axes & mesh.wide_axes();
}

Axes axes_splitting(const Sharding& sharding, int dimension) {
  Axes axes = 0;
  for (int axis = 0; axis < most_axes; ++axis) axes |= sharding[axis].splits(dimension) ? only(axis) : 0;
  return axes;
}

Sharding rows_sharding(const Mesh& mesh) {
  Sharding sharding;
  for (int axis = 0; axis < mesh.axis_count(); ++axis) {
    if (has_axis(mesh.batch_axes() & mesh.wide_axes(), axis)) sharding[axis] = Layout::split(0);
  }
  return sharding;
}

bool divides(const TensorType& whole, const Sharding& sharding, const Mesh& mesh) {
  for (const Layout& layout : sharding) {
    if (layout.kind != Layout::Kind::split) continue;
    const auto other_segments = [&](const Layout& other) { return other.splits(layout.dimension) && other != layout; };
    if (std::ranges::any_of(sharding, other_segments)) return false;
    const int64_t parts =
        std::max<int64_t>(total(layout.segments), 1) * mesh.size(axes_splitting(sharding, layout.dimension));
    if (whole.shape[layout.dimension] % parts != 0) return false;
  }
  return true;
}

TensorType shard_type(const TensorType& whole, const Sharding& sharding, const Mesh& mesh) {
  TensorType shard = whole;
  for (int axis = 0; axis < most_axes; ++axis) {
    if (sharding[axis].kind == Layout::Kind::split) shard.shape[sharding[axis].dimension] /= mesh.size(only(axis));
  }
  return shard;
}

ShardMap::ShardMap(const TensorType& whole, const Sharding& sharding, const Mesh& mesh, int rank) {
  const TensorType shard = shard_type(whole, sharding, mesh);
  int64_t whole_stride = whole.elements(), shard_stride = shard.elements();
  for (int dimension = 0; dimension == 0 || whole_stride != shard_stride; ++dimension) {
    whole_stride /= whole.shape[dimension];
    shard_stride /= shard.shape[dimension];
    dimensions_.push_back({held_indices(whole, sharding, mesh, dimension, rank), whole_stride, shard_stride});
  }
}

int64_t ShardMap::held_before(int64_t element) const {
  int64_t count = 0;
  for (const auto& [held, whole_stride, shard_stride] : dimensions_) {
    const int64_t index = element / whole_stride;
    bool inside = false;
    for (const Range& run : held) {
      count += intersect(run, {0, index}).size() * shard_stride;
      inside = inside || (run.begin <= index && index < run.end);
    }
    if (!inside) return count;
    element %= whole_stride;
  }
  return count + element;
}

std::vector<Range> ShardMap::runs(Range part) const {
  std::vector<Range> found;
  for (int64_t next = part.begin; next < part.end; next += found.back().size()) {
    Range run;
    int64_t rest = next;
    for (const auto& [held, whole_stride, shard_stride] : dimensions_) {
      int64_t index = rest / shard_stride;
      auto segment = held.begin();
      for (; index >= segment->size(); ++segment) index -= segment->size();
      run = {run.begin + (segment->begin + index) * whole_stride, run.begin + segment->end * whole_stride};
      rest %= shard_stride;
    }
    found.push_back({run.begin + rest, std::min(run.end, run.begin + rest + part.end - next)});
  }
  return found;
}

std::string describe(const Sharding& sharding, const Mesh& mesh) {
  const auto one = [](const Layout& layout) -> std::string {
    if (layout.kind == Layout::Kind::split) return fmt::format("S{}", layout.dimension);
    return layout.kind == Layout::Kind::partial ? "P" : "R";
  };
  std::string text = one(sharding[0]);
  for (int axis = 1; axis < mesh.axis_count(); ++axis) text += " " + one(sharding[axis]);
  return text;
}

}  // namespace tessera
