#include "axis_map.hpp"

#include <algorithm>

#include "../common.hpp"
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
  MapTables(const std::vector<MapTerm>& terms, int64_t length, double fill) {
    std::vector<int32_t> counts(length), copy_of(length, -1);
    for (const auto& [output, source, weight] : terms)
      copy_of[output] = counts[output]++ == 0 && weight == 1 ? source : -1;
    kernel = {.out_length = length, .taps = std::max(std::ranges::max(counts), 1), .fill = static_cast<float>(fill)};
    for (int64_t end = 1, start = 0; end <= length; ++end) {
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

// Its gradient is the transposed map.
class MapAxis : public RuledOp {
 public:
  MapAxis(const std::string& rule, std::string_view type, int dimension, const kernels::Resample& forward,
          const kernels::Resample& backward)
      : RuledOp(rule), type_(type), dimension_(dimension), forward_(forward), backward_(backward) {}

 private:
  enum Input { x, forward_tables, backward_tables = forward_tables + 2 };

  std::string_view type() const override { return type_; }
  Cost cost(std::span<const TensorType> inputs) const override {
    const auto terms = static_cast<double>(lines_along(inputs[x], dimension_).lines() * forward_.table_size());
    return {2 * terms, 2 * terms};
  }

  void forward(Emitter& at) const override { apply(at, forward_, forward_tables, at.input(x), at.output(0).ref); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(x)) apply(at, backward_, backward_tables, at.output_gradient(0), at.input_gradient(x).ref);
  }

  void apply(Emitter& at, kernels::Resample kernel, int tables, const View& in, Ref out) const {
    kernel.shape = lines_along(in.type, dimension_);
    kernel.sources = at.input(tables).ref;
    kernel.weights = at.input(tables + 1).ref;
    kernel.in = in.ref;
    kernel.out = out;
    at.emit(kernel);
  }

  std::string_view type_;
  int dimension_;
  kernels::Resample forward_, backward_;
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
  const kernels::Resample forward = add_tables("", {terms, map.length, map.fill});
  for (MapTerm& term : terms) std::swap(term.output, term.source);
  const kernels::Resample backward = add_tables("back_", {terms, length, 0});
  const std::string rule = fmt::format("x[{0}] sources[_] weights[_] back_sources[_] back_weights[_] -> y[{0}]",
                                       Factors(graph, x).with(map.dimension, "_").text());
  return graph.add_node(name, std::make_shared<MapAxis>(rule, type, static_cast<int>(map.dimension), forward, backward),
                        inputs, {y});
}

}  // namespace

TensorId map_axes(Graph& graph, const std::string& name, const char* type, TensorId x, std::span<const AxisMap> maps) {
  if (maps.empty()) return cast(graph, name, x, graph.type(x).dtype);
  for (const AxisMap& map : maps) {
    const std::string own = &map == &maps.back() ? name : step_name(name, fmt::format("axis{}", map.dimension));
    x = map_axis(graph, own, type, x, map);
  }
  return x;
}

}  // namespace tessera::ops
