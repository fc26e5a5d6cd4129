#include <set>

#include "../common.hpp"
#include "loops.hpp"

namespace tessera::ops {
namespace {

// A rank that holds part of a summed axis gives its part of the result.
class SumOverAxes : public RuledOp {
 public:
  SumOverAxes(const std::string& rule, std::set<int> summed, Reduction reduction, int64_t terms)
      : RuledOp(rule),
        summed_(std::move(summed)),
        reduction_(reduction),
        factor_(reduction == Reduction::mean ? 1 / static_cast<float>(terms) : 1) {}

 private:
  std::string_view type() const override { return reduction_ == Reduction::mean ? "mean" : "sum"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[0], 1, 1); }

  void forward(Emitter& at) const override {
    const View x = at.input(0);
    kernels::Reduce kernel = reduction_to(result_of(x.type.shape), x.type);
    kernel.factor = factor_;
    kernel.a = x.ref;
    kernel.out = at.output(0).ref;
    at.emit(kernel);
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(0)) return;
    const View dx = at.input_gradient(0);
    at.emit(kernels::Broadcast{.loops = loops_over(dx.type.shape, result_of(dx.type.shape)),
                               .type = dx.type.dtype,
                               .factor = factor_,
                               .a = at.output_gradient(0).ref,
                               .out = dx.ref});
  }

  Shape result_of(Shape shape) const {
    for (const int axis : summed_) shape[axis] = 1;
    return shape;
  }

  std::set<int> summed_;
  Reduction reduction_;
  float factor_;
};

}  // namespace

TensorId reduce(Graph& graph, const std::string& name, TensorId x, const Shape& dims, Reduction reduction,
                bool keeps_axes) {
  const TensorType in = graph.type(x);
  require_few_axes(in.shape.size());
  std::set<int> summed;
  for (const int64_t dim : dims) {
    if (!summed.insert(checked_dimension(graph, x, dim)).second)
      refuse_shape("has dims = {}, which names an axis twice", describe(dims));
  }
  TensorType y = in;
  Factors result(graph, x);
  for (auto axis = summed.rbegin(); axis != summed.rend(); ++axis) {
    if (keeps_axes || y.shape.size() == 2) {
      y.shape[*axis] = 1;
      result = result.with(*axis, "_");
    } else {
      y.shape.erase(y.shape.begin() + *axis);
      result = result.without(*axis);
    }
  }
  const std::string rule = fmt::format("x[{}] -> y[{}]", Factors(graph, x).text(), result.text());
  return graph.add_node(name, std::make_shared<SumOverAxes>(rule, summed, reduction, in.elements() / y.elements()), {x},
                        {y});
}

}  // namespace tessera::ops
