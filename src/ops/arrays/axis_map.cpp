#include "axis_map.hpp"

#include <algorithm>

#include "../context/halos.hpp"
#include "../shape_checks.hpp"

namespace tessera::ops {
namespace {

constexpr int64_t longest_mapped_axis = int64_t{1} << 24;

struct MapTerm {
  int32_t output, source;
  float weight;
};

// The kernel's sizes and tables for a list of terms.
struct MapTables {
  // With `in_parts`, every output has its rows, so that context ranks can split the tables.
  MapTables(const std::vector<MapTerm>& terms, int64_t length, double fill, bool in_parts) {
    std::vector<int32_t> counts(length), copy_of(length, -1);
    for (const auto& [output, source, weight] : terms)
      copy_of[output] = counts[output]++ == 0 && weight == 1 ? source : -1;
    kernel = {.out_length = length, .taps = std::max(std::ranges::max(counts), 1), .fill = static_cast<float>(fill)};
    for (int64_t end = 1, start = 0; !in_parts && end <= length; ++end) {
      if (end < length && copy_of[end - 1] >= 0 && copy_of[end] == copy_of[end - 1] + 1) continue;
      if (copy_of[start] >= 0 && end - start > kernel.copied.size()) {
        kernel.copied = {start, end};
        kernel.first_copied = copy_of[start];
      }
      start = end;
    }
    sources.resize(kernel.table_size());
    weights.resize(kernel.table_size());
    std::ranges::fill(counts, 0);
    for (const auto& [output, source, weight] : terms) {
      if (output >= kernel.copied.begin && output < kernel.copied.end) continue;
      const int64_t place = kernel.first_term(output) + counts[output]++;
      sources[place] = source;
      weights[place] = weight;
    }
  }

  kernels::Resample kernel;
  std::vector<int32_t> sources;
  std::vector<float> weights;
};

// One direction of a map, on one rank.
struct RankMap {
  kernels::Resample kernel;
  HaloSizes halos;
};

// Counts the sources from the start of the halo of each output's rank. Nothing if they reach past its neighbours.
std::optional<HaloSizes> localize(std::vector<MapTerm>& terms, size_t dimension, int64_t sources, int64_t outputs) {
  HaloSizes halos{.dimension = dimension, .periodic = true};  // No term names what wraps around.
  for (MapTerm& term : terms) {
    term.source -= static_cast<int32_t>(term.output / outputs * sources);
    halos.before = std::max<int64_t>(halos.before, -term.source);
    halos.after = std::max(halos.after, term.source + 1 - sources);
  }
  for (MapTerm& term : terms) term.source += static_cast<int32_t>(halos.before);
  return std::max(halos.before, halos.after) <= sources ? std::optional(halos) : std::nullopt;
}

// Its gradient is the transposed map.
class MapAxis : public RuledOp {
 public:
  MapAxis(const std::string& rule, std::string_view type, int dimension, const RankMap& forward,
          const RankMap& backward)
      : RuledOp(rule), type_(type), dimension_(dimension), forward_(forward), backward_(backward) {}

 private:
  enum Input { x, forward_tables, backward_tables = forward_tables + 2 };

  std::string_view type() const override { return type_; }
  Cost cost(std::span<const TensorType> inputs) const override {
    const auto terms = static_cast<double>(lines_along(inputs[x], dimension_).lines() * forward_.kernel.table_size());
    return {2 * terms, 2 * terms};
  }

  void forward(Emitter& at) const override { apply(at, forward_, forward_tables, at.input(x), at.output(0).ref); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(x)) apply(at, backward_, backward_tables, at.output_gradient(0), at.input_gradient(x).ref);
  }

  void apply(Emitter& at, const RankMap& map, int tables, const View& in, Ref out) const {
    kernels::Resample kernel = map.kernel;
    kernel.shape = lines_along(in.type, dimension_);
    kernel.shape.length += map.halos.before + map.halos.after;
    kernel.out_length /= in.splits[dimension_].parts;
    kernel.sources = at.input(tables).ref;
    kernel.weights = at.input(tables + 1).ref;
    kernel.in = Halos(at, in, map.halos).extend(in.ref);
    kernel.out = out;
    at.emit(kernel);
  }

  std::string_view type_;
  int dimension_;
  RankMap forward_, backward_;
};

TensorId map_axis(Graph& graph, const std::string& name, const char* type, TensorId x, const AxisMap& map) {
  TensorType y = graph.type(x);
  const int64_t length = std::exchange(y.shape.at(map.dimension), map.length);
  if (std::max(length, map.length) > longest_mapped_axis) {
    refuse_shape("takes an axis from {} to {} elements, and the limit is {}", length, map.length, longest_mapped_axis);
  }
  std::vector<MapTerm> terms;
  for (int32_t output = 0; output < map.length; ++output) {
    map.terms(output, [&](int64_t source, double weight) {
      const auto narrow = static_cast<float>(weight);
      if (narrow != 0) terms.push_back({output, static_cast<int32_t>(source), narrow});
    });
  }
  std::vector<TensorId> inputs{x};
  const auto add_tables = [&](const char* direction, MapTables tables) {
    const auto add = [&]<class T>(const char* role, DType dtype, std::vector<T> values) {
      const TensorType own{{std::ssize(values)}, dtype};
      inputs.push_back(graph.add_constant(step_name(name, fmt::format("{}{}", direction, role)), own,
                                          [kept = std::move(values)] { return constant_bytes<T>(kept); }));
    };
    add("sources", DType::i32, std::move(tables.sources));
    add("weights", DType::f32, std::move(tables.weights));
    return tables.kernel;
  };
  std::vector<MapTerm> back = terms;
  for (MapTerm& term : back) std::swap(term.output, term.source);
  RankMap forward, backward;
  bool split = false;
  if (const int64_t parts = graph.context.parts;
      graph.context_dimension(x) == map.dimension && map.length % parts == 0) {
    std::vector<MapTerm> own = terms, own_back = back;
    const auto halos = localize(own, map.dimension, length / parts, map.length / parts);
    const auto back_halos = localize(own_back, map.dimension, map.length / parts, length / parts);
    split = halos && back_halos;
    if (split) std::tie(terms, back, forward.halos, backward.halos) = std::tie(own, own_back, *halos, *back_halos);
  }
  forward.kernel = add_tables("", {terms, map.length, map.fill, split});
  backward.kernel = add_tables("back_", {back, length, 0, split});
  const auto along = [&](int64_t size) { return split ? in_parts(graph, size) : "_"; };
  const Factors factors(graph, x);
  const std::string rule =
      fmt::format("x[{0}] sources[{1}] weights[{1}] back_sources[{2}] back_weights[{2}] -> y[{3}]",
                  factors.with(map.dimension, along(length)).text(), along(forward.kernel.table_size()),
                  along(backward.kernel.table_size()), factors.with(map.dimension, along(map.length)).text());
  return graph.add_node(name, std::make_shared<MapAxis>(rule, type, static_cast<int>(map.dimension), forward, backward),
                        inputs, {y});
}

}  // namespace

TensorId repeat_key_heads(Graph& graph, const std::string& name, TensorId qkv, Heads heads, int64_t times) {
  const kernels::AttentionShape shape = attention_shape(graph.type(qkv), heads);
  const int64_t queries = shape.out_width(), width = heads.width;
  const auto terms = [=](int64_t output, const AxisMap::AddTerm& add) {
    add(output < queries ? output : queries + (output - queries) / width / times * width + output % width, 1);
  };
  return map_axis(graph, name, "repeat_key_heads", qkv, {2, queries + 2 * shape.kv_heads * times * width, terms});
}

TensorId map_axes(Graph& graph, const std::string& name, const char* type, TensorId x, std::span<const AxisMap> maps) {
  if (maps.empty()) return cast(graph, name, x, graph.type(x).dtype);
  for (const AxisMap& map : maps) {
    const std::string own = &map == &maps.back() ? name : step_name(name, fmt::format("axis{}", map.dimension));
    x = map_axis(graph, own, type, x, map);
  }
  return x;
}

}  // namespace tessera::ops
