#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "../common.hpp"
#include "loops.hpp"

namespace tessera::ops {
namespace {

// The same numbers in the same order, in another shape or type.
class Reinterpret : public RuledOp {
 public:
  Reinterpret(const std::string& rule, std::string_view type) : RuledOp(rule), type_(type) {}

 private:
  std::string_view type() const override { return type_; }
  Cost cost(std::span<const TensorType> /*inputs*/) const override { return {}; }

  void forward(Emitter& at) const override { alias_or_convert(at, at.output(0), at.input(0)); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) alias_or_convert(at, at.input_gradient(0), at.output_gradient(0));
  }

  std::string_view type_;
};

// Axes that both shapes have at their start or their end can be split, and so can the first one between those.
std::string reshape_rule(const Shape& from, const Shape& to) {
  constexpr std::string_view letters = "bcdefghijk";
  std::vector<std::string> x(from.size(), "_"), y(to.size(), "_");
  const size_t shorter = std::min(from.size(), to.size());
  size_t used = 0;
  for (bool same = true; same && used < shorter; ++used) {
    const int64_t common = std::gcd(from[used], to[used]);
    x[used] = segmented(letters[used], {from[used] / common});
    y[used] = segmented(letters[used], {to[used] / common});
    same = from[used] == to[used];
  }
  for (size_t back = 1; used < shorter && from[from.size() - back] == to[to.size() - back]; ++back)
    x[from.size() - back] = y[to.size() - back] = {letters[used++]};
  return fmt::format("x[{}] -> y[{}]", fmt::join(x, ","), fmt::join(y, ","));
}

}  // namespace

TensorId reshape(Graph& graph, const std::string& name, TensorId x, Shape shape) {
  const TensorType row = graph.row_type(x);
  const std::string asked = describe(shape);
  require_few_axes(shape.size() + 1);
  double known = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0 && axis < row.shape.size()) shape[axis] = row.shape[axis];
    known *= static_cast<double>(std::abs(shape[axis]));
  }
  const auto elements = static_cast<double>(row.elements());
  const auto open = std::ranges::count(shape, -1);
  if (known == 0 || open > 1 || (open == 0 ? known != elements : std::fmod(elements, known) != 0))
    refuse_shape("has shape = {}, but {}, whose {} elements do not fit that", asked, describe_input(graph, x),
                 elements);
  std::ranges::replace(shape, -1, static_cast<int64_t>(elements / known));
  shape.insert(shape.begin(), graph.samples());
  return graph.add_node(name, std::make_shared<Reinterpret>(reshape_rule(graph.type(x).shape, shape), "reshape"), {x},
                        {{shape, row.dtype}});
}

TensorId flatten(Graph& graph, const std::string& name, TensorId x) {
  const kernels::LineShape in = lines_along(graph.type(x), 1);
  const Factors factors = Factors(graph, x).whole_from(2);
  const std::string rule = fmt::format("x[{}] -> y[b,{}]", factors.text(), segmented(factors.letter(1), {in.inner}));
  return graph.add_node(name, std::make_shared<Reinterpret>(rule, "flatten"), {x},
                        {{{in.outer, in.length * in.inner}, in.type}});
}

TensorId cast(Graph& graph, const std::string& name, TensorId x, DType type) {
  return graph.add_node(name, std::make_shared<Reinterpret>(elementwise_rule(Factors(graph, x)), "cast"), {x},
                        {{graph.type(x).shape, type}});
}

}  // namespace tessera::ops
