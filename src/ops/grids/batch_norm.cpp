#include "../context/parts.hpp"

namespace tessera::ops {
namespace {

class BatchNorm : public RuledOp {
 public:
  BatchNorm(const std::string& rule, const RunningStatistics& running, double epsilon, int64_t group_size)
      : RuledOp(rule),
        tracks_(running.updates != no_tensor),
        momentum_(static_cast<float>(running.momentum)),
        epsilon_(static_cast<float>(epsilon)),
        group_size_(group_size) {}

 private:
  enum Input { x, gain, bias, mean, variance, updates, members };

  std::string_view type() const override { return "batch_norm"; }
  Cost cost(std::span<const TensorType> inputs) const override { return per_element(inputs[x], 7, 9); }

  void forward(Emitter& at) const override {
    const kernels::GroupedBatch batch = batch_of(at);
    const Ref statistics = at.output(1).ref;
    kernels::BatchStatistics moments{
        .entries = batch.groups * batch.shape.length, .epsilon = epsilon_, .statistics = statistics};
    if (batch.members) {
      moments.sums = group_sums(at, {.batch = batch, .x = at.input(x).ref});
      update_running_statistics(at, batch, moments.sums);
    } else {
      moments.mean = at.input(mean).ref;
      moments.variance = at.input(variance).ref;
    }
    at.emit(moments);
    at.emit(kernels::BatchNorm{batch, at.input(x).ref, statistics, at.input(gain).ref, at.input(bias).ref,
                               at.output(0).ref});
  }

  // The sums that dx needs are the gain's and the bias's gradients too.
  void input_gradient(Emitter& at) const override {
    if (!at.needs_gradient(x) && !at.needs_gradient(gain) && !at.needs_gradient(bias)) return;
    const kernels::GroupedBatch batch = batch_of(at);
    const Ref dy = at.output_gradient(0).ref, statistics = at.output(1).ref;
    const Ref sums = group_sums(at, {.batch = batch,
                                     .x = at.input(x).ref,
                                     .dy = dy,
                                     .statistics = statistics,
                                     .dgain = gradient_if_needed(at, gain),
                                     .dbias = gradient_if_needed(at, bias)});
    if (!at.needs_gradient(x)) return;
    at.emit(kernels::BatchNormBackward{batch, at.input(x).ref, statistics, at.input(gain).ref, dy, sums,
                                       at.input_gradient(x).ref});
  }

  // Whether each rank that splits the samples holds whole groups, and so needs no other's sums.
  bool holds_whole_groups(const Emitter& at) const {
    return group_size_ > 0 && at.input(x).type.shape[0] % group_size_ == 0;
  }

  kernels::GroupedBatch batch_of(const Emitter& at) const {
    const kernels::LineShape shape = lines_along(at.input(x).type, 1);
    if (!tracks_ || !at.training()) return {shape};
    return {shape, holds_whole_groups(at) ? shape.outer / group_size_ : at.output(1).type.shape[0],
            at.input(members).ref};
  }

  Ref group_sums(Emitter& at, kernels::BatchSums kernel) const {
    const Elements sums = kernel.batch.sums();
    kernel.sums = at.temporary("sums", sums.bytes());
    at.emit(kernel);
    if (!kernel.batch.members) return kernel.sums;
    const Ref own = sum_over_grid(at, at.input(x), sums, kernel.sums);
    return holds_whole_groups(at)
               ? own
               : at.collective(CollectiveKind::all_reduce, sums.type, sums.count, own, at.input(x).splits[0]);
  }

  // Every rank takes in all groups, in their order, so that the replicas stay equal.
  void update_running_statistics(Emitter& at, const kernels::GroupedBatch& batch, Ref sums) const {
    if (holds_whole_groups(at))
      sums = at.collective(CollectiveKind::all_gather, DType::f64, batch.sums().count, sums, at.input(x).splits[0]);
    at.emit(kernels::RunningStatistics{at.output(1).type.shape[0], batch.shape.length, momentum_, sums,
                                       at.input(mean).ref, at.input(variance).ref, at.input(updates).ref});
  }

  bool tracks_;
  float momentum_, epsilon_;
  int64_t group_size_;
};

}  // namespace

TensorId batch_norm(Graph& graph, const std::string& name, TensorId x, TensorId gain, TensorId bias,
                    const RunningStatistics& running, double epsilon, int64_t group_size) {
  const TensorType in = graph.type(x);
  const bool tracks = running.updates != no_tensor;
  std::vector<TensorId> inputs{x, gain, bias, running.mean, running.variance};
  if (tracks) inputs.insert(inputs.end(), {running.updates, graph.add_feed(sample_group_feed, {{}, DType::i32})});
  const int64_t groups = tracks && group_size > 0 ? std::max<int64_t>(graph.samples() / group_size, 1) : 1;
  const std::string rule = fmt::format("x[{0}] gain[c] bias[c] mean[c] variance[c] {1}-> y[{0}] statistics[_,c,_]",
                                       grid_in_parts(graph, x).text(), tracks ? "updates[_] groups[b] " : "");
  return graph.add_node(name, std::make_shared<BatchNorm>(rule, running, epsilon, group_size), inputs,
                        {in, {{groups, in.shape.at(1), 3}, DType::f32}});
}

}  // namespace tessera::ops
