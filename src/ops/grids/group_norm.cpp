#include "../context/parts.hpp"
#include "../shape_checks.hpp"
#include "tessera/ops/arrays.hpp"

namespace tessera::ops {
namespace {

class GroupNorm : public RuledOp {
 public:
  GroupNorm(const std::string& rule, double epsilon) : RuledOp(rule), epsilon_(static_cast<float>(epsilon)) {}

 private:
  enum Input { x, gain, bias };

  std::string_view type() const override { return "group_norm"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[x], 7, 12); }

  void forward(Emitter& at) const override {
    const View in = at.input(x), statistics = at.output(1);
    at.emit(kernels::GroupNorm{.shape = lines_along(in.type, 1),
                               .groups = statistics.type.shape[1],
                               .epsilon = epsilon_,
                               .x = in.ref,
                               .gain = at.input(gain).ref,
                               .bias = at.input(bias).ref,
                               .y = at.output(0).ref,
                               .statistics = statistics.ref});
  }

  // One kernel forms all three, because dx needs the same sums as dgain and dbias.
  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(x) && !at.needs_gradient(gain) && !at.needs_gradient(bias)) return;
    const View in = at.input(x), statistics = at.output(1);
    at.emit(kernels::GroupNormBackward{.shape = lines_along(in.type, 1),
                                       .groups = statistics.type.shape[1],
                                       .x = in.ref,
                                       .gain = at.input(gain).ref,
                                       .statistics = statistics.ref,
                                       .dy = at.output_gradient(0).ref,
                                       .dx = gradient_if_needed(at, x),
                                       .dgain = gradient_if_needed(at, gain),
                                       .dbias = gradient_if_needed(at, bias)});
  }

  float epsilon_;
};

// For context ranks: batch norm's steps, with each sample a group, and sums pooled over a group's channels.
class SplitGroupNorm : public RuledOp {
 public:
  SplitGroupNorm(const std::string& rule, int64_t pool, double epsilon)
      : RuledOp(rule), pool_(pool), epsilon_(static_cast<float>(epsilon)) {}

 private:
  enum Input { x, gain, bias, samples };

  std::string_view type() const override { return "group_norm"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[x], 7, 12); }

  void forward(Emitter& at) const override {
    const kernels::GroupedBatch batch = batch_of(at);
    const Ref in = at.input(x).ref, statistics = at.output(1).ref;
    at.emit(kernels::BatchStatistics{.entries = batch.planes(),
                                     .epsilon = epsilon_,
                                     .sums = pooled(at, {.batch = batch, .x = in}),
                                     .statistics = statistics});
    at.emit(kernels::BatchNorm{batch, in, statistics, at.input(gain).ref, at.input(bias).ref, at.output(0).ref});
  }

  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(x) && !at.needs_gradient(gain) && !at.needs_gradient(bias)) return;
    const kernels::GroupedBatch batch = batch_of(at);
    const Ref in = at.input(x).ref, dy = at.output_gradient(0).ref, statistics = at.output(1).ref;
    const Ref sums =
        pooled(at, {batch, in, dy, statistics, {}, gradient_if_needed(at, gain), gradient_if_needed(at, bias)});
    if (at.needs_gradient(x))
      at.emit(kernels::BatchNormBackward{batch, in, statistics, at.input(gain).ref, dy, sums, at.input_gradient(x).ref,
                                         true});
  }

  static kernels::GroupedBatch batch_of(const Emitter& at) {
    const kernels::LineShape shape = lines_along(at.input(x).type, 1);
    return {shape, shape.outer, at.input(samples).ref};
  }

  Ref pooled(Emitter& at, kernels::BatchSums kernel) const {
    const Elements sums = kernel.batch.sums();
    kernel.sums = at.temporary("sums", sums.bytes());
    at.emit(kernel);
    const Ref result = at.temporary("pooled", sums.bytes());
    at.emit(kernels::PoolSums{kernel.batch.groups, kernel.batch.shape.length, pool_,
                              sum_over_grid(at, at.input(x), sums, kernel.sums), kernel.dy ? at.input(gain).ref : Ref{},
                              result});
    return result;
  }

  int64_t pool_;
  float epsilon_;
};

}  // namespace

TensorId group_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, TensorId bias, int64_t groups,
                    double epsilon) {
  const TensorType in = graph.type(x);
  if (in.shape.at(1) % groups != 0) {
    refuse_shape("has groups = {}, but {}, and the groups must divide its {} channels", groups,
                 describe_input(graph, x), in.shape[1]);
  }
  const std::string channels = segmented('g', {in.shape.at(1) / groups});
  if (graph.context_dimension(x)) {
    const TensorId samples = table(graph, step_name(name, "samples"), {{in.shape[0]}, DType::i32},
                                   [](int64_t index) { return static_cast<double>(index); });
    const std::string rule = fmt::format("x[{0}] gain[{1}] bias[{1}] samples[b] -> y[{0}] statistics[b,{1},_]",
                                         grid_in_parts(graph, x).with(1, channels).text(), channels);
    return graph.add_node(name, std::make_shared<SplitGroupNorm>(rule, in.shape[1] / groups, epsilon),
                          {x, gain, bias, samples}, {in, {{in.shape[0], in.shape[1], 3}, DType::f32}});
  }
  const std::string rule = fmt::format("x[{0}] gain[{1}] bias[{1}] -> y[{0}] statistics[b,g,_]",
                                       Factors(graph, x).whole_from(2).with(1, channels).text(), channels);
  return graph.add_node(name, std::make_shared<GroupNorm>(rule, epsilon), {x, gain, bias},
                        {in, {{in.shape[0], groups, 2}, DType::f32}});
}

}  // namespace tessera::ops
