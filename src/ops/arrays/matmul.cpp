#include "../common.hpp"
#include "../shape_checks.hpp"
#include "broadcast.hpp"

namespace tessera::ops {
namespace {

class BatchedProduct : public RuledOp {
 public:
  using RuledOp::RuledOp;

 private:
  std::string_view type() const override { return "matmul"; }
  Cost cost(std::span<const TensorType> inputs) const override {
    const auto columns = static_cast<double>(inputs[1].columns());
    return per_element(inputs[0], 2 * columns, 4 * columns);
  }

  void forward(Emitter& at) const override { multiply(at, at.input(0), false, at.input(1), false, at.output(0)); }
  void input_gradient(Emitter& at) const override {
    if (at.needs_gradient(0)) multiply(at, at.output_gradient(0), false, at.input(1), true, at.input_gradient(0));
    if (at.needs_gradient(1)) multiply(at, at.input(0), true, at.output_gradient(0), false, at.input_gradient(1));
  }

  static void multiply(Emitter& at, const View& a, bool a_transposed, const View& b, bool b_transposed, const View& c) {
    const int64_t m = c.type.shape.rbegin()[1], batch = c.type.rows() / m;
    at.emit(kernels::BatchedMatmul{.batch = batch,
                                   .m = m,
                                   .n = c.type.columns(),
                                   .k = a.type.elements() / batch / m,
                                   .a_transposed = a_transposed,
                                   .b_transposed = b_transposed,
                                   .type = c.type.dtype,
                                   .a = a.ref,
                                   .b = b.ref,
                                   .c = c.ref});
  }
};

}  // namespace

TensorId matmul(Graph& graph, const std::string& name, TensorId a, TensorId b) {
  const Shape left = graph.row_type(a).shape, right = graph.row_type(b).shape;
  if (left.size() < 2 || right.size() < 2 || left.back() != right.rbegin()[1]) {
    refuse_shape("takes samples of shapes [..., m, k] and [..., k, n], but {} and {}", describe_input(graph, a),
                 describe_input(graph, b));
  }
  const Broadcasting both = align_axes(graph, name, a, b, 2);
  const auto repeated = [&](TensorId x, const Shape& own, const char* step) {
    Shape shape(both.shape.begin() + 1, both.shape.end());
    shape.insert(shape.end(), own.end() - 2, own.end());
    return graph.row_type(x).shape == shape ? x : expand(graph, step_name(name, step), x, shape);
  };
  a = repeated(both.a, left, "left");
  b = repeated(both.b, right, "right");
  const size_t rows = both.shape.size();
  const std::string rule =
      fmt::format("x1[{0},m,k] x2[{0},k,n] -> y[{0},m,n]", Factors(graph, a).without(rows).without(rows).text());
  return graph.add_node(name, std::make_shared<BatchedProduct>(rule), {a, b},
                        {graph.type(a).with_columns(right.back())});
}

}  // namespace tessera::ops
