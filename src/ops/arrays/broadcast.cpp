#include "broadcast.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "../common.hpp"
#include "loops.hpp"

namespace tessera::ops {
namespace {

// Those of `own`, which is whole along the axes where it is repeated to fill `whole`.
Factors repeated_factors(const Graph& graph, TensorId own, const Shape& whole) {
  Factors factors(graph, own);
  for (size_t axis = 0; axis < whole.size(); ++axis) {
    if (graph.type(own).shape[axis] != whole[axis]) factors = factors.with(axis, "_");
  }
  return factors;
}

// The gradient of an input that was repeated: that of the output, times `other` if there is one, summed down.
void sum_gradient(Emitter& at, int input, const std::optional<View>& other = {}) {
  if (!at.needs_gradient(input)) return;
  const View dy = at.output_gradient(0), dx = at.input_gradient(input);
  const Shape other_shape = other ? other->type.shape : Shape{};
  if (dx.type.shape != dy.type.shape) {
    kernels::Reduce kernel = reduction_to(dx.type.shape, dy.type, other_shape);
    kernel.a = dy.ref;
    kernel.b = other ? other->ref : Ref{};
    kernel.out = dx.ref;
    return at.emit(kernel);
  }
  if (!other) return at.alias(dx, dy);
  at.emit(kernels::Broadcast{.loops = loops_over(dy.type.shape, dy.type.shape, other_shape),
                             .type = dy.type.dtype,
                             .multiplies = true,
                             .a = dy.ref,
                             .b = other->ref,
                             .out = dx.ref});
}

class Combine : public RuledOp {
 public:
  Combine(const std::string& rule, bool multiplies) : RuledOp(rule), multiplies_(multiplies) {}

 private:
  std::string_view type() const override { return multiplies_ ? "multiply" : "broadcast_add"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    return per_element(inputs[inputs[0].elements() < inputs[1].elements() ? 1 : 0], 1, multiplies_ ? 3 : 1);
  }

  void forward(Emitter& at) const override {
    View a = at.input(0), b = at.input(1);
    // The kernel is quickest, and can work in place, with the larger one first.
    if (a.type.elements() < b.type.elements()) std::swap(a, b);
    const View y = at.output(0);
    at.emit(kernels::Broadcast{.loops = loops_over(y.type.shape, a.type.shape, b.type.shape),
                               .type = y.type.dtype,
                               .multiplies = multiplies_,
                               .a = a.ref,
                               .b = b.ref,
                               .out = y.ref});
  }

  // The larger gradient comes last, so that it can replace the output's.
  void input_gradient(Emitter& at) const override {
    const int smaller = at.input(0).type.elements() < at.input(1).type.elements() ? 0 : 1;
    for (const int input : {smaller, 1 - smaller})
      sum_gradient(at, input, multiplies_ ? std::optional(at.input(1 - input)) : std::nullopt);
  }

  bool multiplies_;
};

class Expand : public RuledOp {
 public:
  using RuledOp::RuledOp;

 private:
  std::string_view type() const override { return "expand"; }
  Cost cost(std::span<const TensorType> /*inputs*/) const override { return {}; }

  void forward(Emitter& at) const override {
    const View x = at.input(0), y = at.output(0);
    at.emit(kernels::Broadcast{
        .loops = loops_over(y.type.shape, x.type.shape), .type = y.type.dtype, .a = x.ref, .out = y.ref});
  }
  void input_gradient(Emitter& at) const override { sum_gradient(at, 0); }
};

class ForEachSample : public RuledOp {
 public:
  using RuledOp::RuledOp;

 private:
  std::string_view type() const override { return "for_each_sample"; }
  Cost cost(std::span<const TensorType> /*inputs*/) const override { return {}; }

  void forward(Emitter& at) const override {
    const View values = at.input(0), y = at.output(0);
    const int64_t count = values.type.elements();
    at.emit(kernels::Broadcast{.loops = loops_over({y.type.shape[0], count}, {1, count}),
                               .type = y.type.dtype,
                               .a = values.ref,
                               .out = y.ref});
  }
  void weight_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const View dy = at.output_gradient(0);
    at.emit(kernels::ChannelSum{.shape = {dy.type.shape[0], at.input(0).type.elements(), 1, dy.type.dtype},
                                .in = dy.ref,
                                .sums = at.input_gradient(0).ref});
  }
};

TensorId combine(Graph& graph, const std::string& name, TensorId a, TensorId b, bool multiplies) {
  const Broadcasting both = align_axes(graph, name, a, b, 0);
  if (!multiplies && graph.type(both.a) == graph.type(both.b)) return add(graph, name, both.a, both.b);
  const std::string rule =
      fmt::format("x1[{}] x2[{}] -> y[{}]", repeated_factors(graph, both.a, both.shape).text(),
                  repeated_factors(graph, both.b, both.shape).text(), Factors(graph, both.a).text());
  return graph.add_node(name, std::make_shared<Combine>(rule, multiplies), {both.a, both.b},
                        {{both.shape, graph.type(a).dtype}});
}

TensorId combine_all(Graph& graph, const std::string& name, std::span<const TensorId> inputs, bool multiplies) {
  TensorId total = inputs.front();
  for (size_t next = 1; next < inputs.size(); ++next) {
    const std::string own = next + 1 == inputs.size() ? name : step_name(name, fmt::format("partial.{}", next));
    total = combine(graph, own, total, inputs[next], multiplies);
  }
  return total;
}

}  // namespace

Broadcasting align_axes(Graph& graph, const std::string& name, TensorId a, TensorId b, size_t own_axes) {
  std::array shapes{graph.row_type(a).shape, graph.row_type(b).shape};
  const size_t rank = std::max(shapes[0].size(), shapes[1].size());
  for (Shape& shape : shapes) shape.insert(shape.begin(), rank - shape.size(), 1);
  Shape common{graph.samples()};
  for (size_t axis = 0; axis + own_axes < rank; ++axis) {
    const auto [least, most] = std::minmax(shapes[0][axis], shapes[1][axis]);
    if (least != 1 && least != most) {
      refuse_shape("takes inputs of one shape, or of shapes that broadcast, but {} and {}", describe_input(graph, a),
                   describe_input(graph, b));
    }
    common.push_back(most);
  }
  if (shapes[0] != shapes[1]) require_few_axes(rank + 1);
  const auto aligned = [&](TensorId x, const Shape& shape) {
    return graph.row_type(x).shape == shape ? x : reshape(graph, step_name(name, "aligned"), x, shape);
  };
  return {aligned(a, shapes[0]), aligned(b, shapes[1]), common};
}

TensorId sum(Graph& graph, const std::string& name, std::span<const TensorId> terms) {
  return combine_all(graph, name, terms, false);
}

TensorId product(Graph& graph, const std::string& name, std::span<const TensorId> factors) {
  return combine_all(graph, name, factors, true);
}

TensorId expand(Graph& graph, const std::string& name, TensorId x, Shape shape) {
  const TensorType row = graph.row_type(x);
  const auto reaches = [](int64_t size, int64_t wanted) {
    return wanted == -1 || wanted == size || (size == 1 && wanted > 0);
  };
  if (!std::ranges::equal(row.shape, shape, reaches)) {
    refuse_shape("has shape = {}, but {}; it needs as many axes, and only those of size 1 can grow", describe(shape),
                 describe_input(graph, x));
  }
  require_few_axes(shape.size() + 1);
  std::ranges::transform(shape, row.shape, shape.begin(), [](int64_t a, int64_t b) { return std::max(a, b); });
  shape.insert(shape.begin(), graph.samples());
  const std::string rule =
      fmt::format("x[{}] -> y[{}]", repeated_factors(graph, x, shape).text(), Factors(graph, x).text());
  return graph.add_node(name, std::make_shared<Expand>(rule), {x}, {{shape, row.dtype}});
}

TensorId for_each_sample(Graph& graph, const std::string& name, TensorId values) {
  TensorType y = graph.type(values);
  require_few_axes(y.shape.size() + 1);
  const std::string_view letters = std::string_view("cdefghi").substr(0, y.shape.size());
  y.shape.insert(y.shape.begin(), graph.samples());
  const std::string rule = fmt::format("values[{0}] -> y[b,{0}]", fmt::join(letters, ","));
  return graph.add_node(name, std::make_shared<ForEachSample>(rule), {values}, {y});
}

TensorId table(Graph& graph, const std::string& name, const TensorType& type, std::function<double(int64_t)> value) {
  return graph.add_constant(name, type, [type, at = std::move(value)] {
    std::vector<std::byte> bytes;
    const auto fill = [&]<class T>(T) {
      using Exact = std::conditional_t<std::is_integral_v<T>, double, float>;
      std::vector<T> values(type.elements());
      for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = T(static_cast<Exact>(at(i)));
      bytes = constant_bytes<T>(values);
    };
    type.dtype == DType::i32 ? fill(int32_t{}) : with_real_type(type.dtype, fill);
    return bytes;
  });
}

}  // namespace tessera::ops
