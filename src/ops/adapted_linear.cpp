#include <numeric>

#include "common.hpp"
#include "dropout_mask.hpp"
#include "projection.hpp"

namespace tessera::ops {
namespace {

// y = x W^T + u B^T, with u = scale * dropout(x) A^T. Each group saves its u. Where ranks split the inputs, u is a
// partial sum as y is, so it needs no reduction of its own.
class AdaptedLinear : public RuledOp {
 public:
  // The fields that are not sizes number the node's inputs and outputs.
  struct Up {
    int weight = 0;
    int64_t first_unit = 0;  // Where its features start, in the units of the segments.
  };
  struct Group {
    int down = 0, u = 0;
    int key = 0, step = 0, sample_indices = 0;
    std::vector<Up> ups;
  };
  enum Input { x, weight };

  AdaptedLinear(const std::string& rule, Projection base, int64_t units, std::vector<Group> groups,
                const Adapters& adapters)
      : RuledOp(rule),
        base_(base),
        units_(units),
        groups_(std::move(groups)),
        scale_(static_cast<float>(adapters.scale)),
        dropout_(static_cast<float>(adapters.dropout)) {}

 private:
  std::string_view type() const override { return "adapted_linear"; }

  Cost cost(std::span<const TensorType> inputs) const override {
    int64_t elements = inputs[weight].elements();
    for (const Group& group : groups_) {
      elements += inputs[group.down].elements();
      for (const Up& up : group.ups) elements += inputs[up.weight].elements();
    }
    return LinearMatmuls{inputs[x].rows(), 1, elements}.cost();
  }
  // A weight's gradient costs what its product does, and that of x as much as all of them.
  double gradient_share(std::span<const TensorType> inputs, size_t input) const override {
    if (input == x) return 0.5;
    return 2 * static_cast<double>(inputs[x].rows() * inputs[input].elements()) / cost(inputs).backward;
  }

  void forward(Emitter& at) const override {
    const View y = at.output(0);
    base_.forward(at);
    for (const Group& group : groups_) {
      const View u = at.output(group.u);
      at.emit(down(at, group).forward(dropped_input(at, group), at.input(group.down).ref, u.ref));
      scale(at, u.type, u.ref);
      for (size_t member = 0; member < group.ups.size(); ++member) {
        const Columns own = columns_of(at, group, member);
        kernels::Matmul product =
            own.matmuls.forward(u.ref.advanced(own.rank_offset), own.weight, y.ref.advanced(own.feature_offset));
        product.accumulate = true;
        product.a_pitch = own.rank_pitch;
        product.c_pitch = own.feature_pitch;
        at.emit(product);
      }
    }
  }

  // The adapters' gradients are formed here too: they are cheap, and share a product with that of x.
  void input_gradient(Emitter& at) const override {
    const Ref dx = gradient_if_needed(at, x);
    base_.input_gradient(at);
    for (const Group& group : groups_) {
      const View u = at.output(group.u);
      add_up_gradients(at, group, u.ref);
      const Ref da = gradient_if_needed(at, group.down);
      const Ref du = da || dx ? rank_gradient(at, group, u.type) : Ref{};
      if (da) at.emit(down(at, group).weight_gradient(dropped_input(at, group), du, da));
      if (dx) add_input_gradient(at, group, du, dx);
    }
  }

  void weight_gradient(Emitter& at) const override { base_.weight_gradient(at); }

  void add_up_gradients(Emitter& at, const Group& group, Ref u) const {
    for (size_t member = 0; member < group.ups.size(); ++member) {
      const Ref db = gradient_if_needed(at, group.ups[member].weight);
      if (!db) continue;
      const Columns own = columns_of(at, group, member);
      kernels::Matmul product = own.matmuls.weight_gradient(u.advanced(own.rank_offset),
                                                            at.output_gradient(0).ref.advanced(own.feature_offset), db);
      product.a_pitch = own.feature_pitch;
      product.b_pitch = own.rank_pitch;
      at.emit(product);
    }
  }

  // That of dropout(x) A^T.
  Ref rank_gradient(Emitter& at, const Group& group, const TensorType& u) const {
    const Ref du = at.temporary("du", u.bytes());
    const bool stacked = group.ups.size() > 1;
    if (stacked) at.emit(kernels::Zero{.bytes = u.bytes(), .out = du});
    for (size_t member = 0; member < group.ups.size(); ++member) {
      const Columns own = columns_of(at, group, member);
      kernels::Matmul product = own.matmuls.input_gradient(at.output_gradient(0).ref.advanced(own.feature_offset),
                                                           own.weight, du.advanced(own.rank_offset));
      product.accumulate = stacked;
      product.a_pitch = own.feature_pitch;
      product.c_pitch = own.rank_pitch;
      at.emit(product);
    }
    scale(at, u, du);
    return du;
  }

  void add_input_gradient(Emitter& at, const Group& group, Ref du, Ref dx) const {
    View term = at.input(x);
    term.ref = drops(at) ? at.temporary("dropped.gradient", term.type.bytes()) : dx;
    kernels::Matmul product = down(at, group).input_gradient(du, at.input(group.down).ref, term.ref);
    product.accumulate = !drops(at);
    at.emit(product);
    if (!drops(at)) return;
    at.emit(mask(at, group).apply(term, term.ref));
    const DType real = term.type.dtype;
    at.emit(
        kernels::Add{.count = term.type.elements(), .type = real, .b_type = real, .a = dx, .b = term.ref, .out = dx});
  }

  // One adapter's columns of u and of y. Offsets are in bytes, and a pitch is 0 where it has all columns.
  struct Columns {
    LinearMatmuls matmuls;
    Ref weight;
    int64_t rank_offset, rank_pitch, feature_offset, feature_pitch;
  };
  Columns columns_of(const Emitter& at, const Group& group, size_t member) const {
    const View up = at.input(group.ups[member].weight);
    const LinearMatmuls whole = base_.matmuls(at);
    const int64_t features = up.type.rows(), rank = up.type.columns(), bytes = size_of(whole.type);
    return {.matmuls = {whole.tokens, rank, features, WeightOrder::out_in, whole.type},
            .weight = up.ref,
            .rank_offset = static_cast<int64_t>(member) * rank * bytes,
            .rank_pitch = group.ups.size() > 1 ? std::ssize(group.ups) * rank : 0,
            .feature_offset = group.ups[member].first_unit * (whole.out / units_) * bytes,
            .feature_pitch = features < whole.out ? whole.out : 0};
  }

  static LinearMatmuls down(const Emitter& at, const Group& group) {
    return matmuls_of(at.input(x).type, at.input(group.down).type, WeightOrder::out_in);
  }

  bool drops(const Emitter& at) const { return dropout_ > 0 && at.training(); }
  DropoutMask mask(const Emitter& at, const Group& group) const {
    return {dropout_, at.input(group.key).ref, at.input(group.step).ref, at.input(group.sample_indices).ref};
  }
  Ref dropped_input(Emitter& at, const Group& group) const {
    if (!drops(at)) return at.input(x).ref;
    const Ref dropped = at.temporary("dropped", at.input(x).type.bytes());
    at.emit(mask(at, group).apply(at.input(x), dropped));
    return dropped;
  }

  void scale(Emitter& at, const TensorType& of, Ref data) const {
    if (scale_ != 1) at.emit(kernels::Scale{.count = of.elements(), .type = of.dtype, .factor = scale_, .data = data});
  }

  Projection base_;
  int64_t units_;
  std::vector<Group> groups_;
  float scale_, dropout_;
};

}  // namespace

TensorId adapted_linear(Graph& graph, const std::string& name, TensorId x, TensorId weight, WeightOrder order,
                        const Segments& segments, const Adapters& adapters, FactorType factors) {
  Projection::Draft node = Projection::draft(graph, name, x, weight, order, segments, factors);
  const auto add_input = [&](TensorId tensor, const char* role, const std::string& dimensions) {
    node.operands += fmt::format(" {}{}[{}]", role, node.inputs.size(), dimensions);
    node.inputs.push_back(tensor);
    return static_cast<int>(node.inputs.size()) - 1;
  };
  AdaptedLinear::Group common;
  if (adapters.dropout > 0) {
    common.step = add_input(graph.step, "step", "_");
    common.sample_indices = add_input(graph.feed(sample_index_feed), "positions", "b");
  }
  const auto units_before = [&](int64_t end) { return std::reduce(segments.begin(), segments.begin() + end); };
  std::vector<AdaptedLinear::Group> groups;
  for (const Adapters::Group& given : adapters.groups) {
    AdaptedLinear::Group& group = groups.emplace_back(common);
    group.down = add_input(given.down, "a", "_," + node.in);
    if (adapters.dropout > 0) group.key = add_input(dropout_key(graph, given.dropout_name, adapters.seed), "key", "_");
    for (const auto& [up, own] : given.ups) {
      const Segments rows(node.segments.begin() + own.begin, node.segments.begin() + own.end);
      group.ups.push_back({add_input(up, "b", segmented(node.out, rows) + ",_"), units_before(own.begin)});
    }
    group.u = static_cast<int>(node.outputs.size());
    node.results += fmt::format(" u{}[{},_]", groups.size(), node.tokens);
    node.outputs.push_back(graph.type(x).with_columns(graph.type(given.down).rows()));
  }
  const auto op = std::make_shared<AdaptedLinear>(node.rule(), Projection(order, factors),
                                                  units_before(std::ssize(segments)), std::move(groups), adapters);
  return graph.add_node(name, op, node.inputs, node.outputs);
}

}  // namespace tessera::ops
