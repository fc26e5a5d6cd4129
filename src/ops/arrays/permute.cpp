#include <algorithm>
#include <numeric>

#include "../common.hpp"
#include "loops.hpp"

namespace tessera::ops {
namespace {

Shape in_order(const Shape& values, const Shape& order) {
  Shape ordered;
  for (const int64_t axis : order) ordered.push_back(values.at(axis));
  return ordered;
}

class Permute : public RuledOp {
 public:
  Permute(const std::string& rule, Shape order) : RuledOp(rule), order_(std::move(order)), inverse_(order_.size()) {
    for (int64_t place = 0; place < std::ssize(order_); ++place) inverse_[order_[place]] = place;
  }

 private:
  std::string_view type() const override { return "permute"; }
  Cost cost(std::span<const TensorType> /*inputs*/) const override { return {}; }

  void forward(Emitter& at) const override { move(at, at.input(0), at.output(0), order_); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) move(at, at.output_gradient(0), at.input_gradient(0), inverse_);
  }

  static void move(Emitter& at, const View& from, const View& to, const Shape& order) {
    const Shape strides = strides_of(from.type.shape);
    kernels::StridedLoops loops;
    for (const int64_t axis : order) loops.push({from.type.shape[axis], strides[axis]});
    if (loops.reads_a_in_order()) return at.alias(to, from);
    at.emit(kernels::Broadcast{.loops = loops, .type = from.type.dtype, .a = from.ref, .out = to.ref});
  }

  Shape order_, inverse_;
};

}  // namespace

TensorId permute(Graph& graph, const std::string& name, TensorId x, const Shape& order) {
  const TensorType in = graph.type(x);
  require_few_axes(in.shape.size());
  Shape axes(in.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (!std::ranges::is_permutation(order, axes) || order.front() != 0) {
    refuse_shape("has order = {}, but {}, so it must be 0, which is the batch, and then 1 to {} in any order",
                 describe(order), describe_input(graph, x), axes.back());
  }
  const Factors factors(graph, x);
  const std::string rule = fmt::format("x[{}] -> y[{}]", factors.text(), factors.permuted(order).text());
  return graph.add_node(name, std::make_shared<Permute>(rule, order), {x}, {{in_order(in.shape, order), in.dtype}});
}

}  // namespace tessera::ops
