#include "op_harness.hpp"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <utility>

#include "catch.hpp"
#include "device/back_ends.hpp"
#include "tessera/device/reference.hpp"
#include "tessera/sharding/shard.hpp"
#include "tessera/sharding/strategy.hpp"

namespace tessera::test {
namespace {

// What each rank gave to each collective. Ranks run one after another, so an op runs again for each of its collectives.
using Gathered = std::map<size_t, std::map<int, Values>>;

struct RankContext {
  Device& device;
  const Mesh& mesh;
  int rank;
  Gathered& gathered;
  unsigned wanted;  // A bit for each input that needs a gradient.
};

Values decode(const void* data, const TensorType& type) {
  const HostArray array(const_cast<void*>(data), type.dtype);
  Values values(type.elements());
  for (int64_t index = 0; index < type.elements(); ++index) values[index] = array[index];
  return values;
}

// Runs each kernel as it is emitted. Slots are inputs, outputs, the inputs' gradients, the output's, then temporaries.
class ImmediateEmitter : public Emitter {
 public:
  ImmediateEmitter(const RankContext& context, size_t inputs, size_t outputs)
      : context_(context), inputs_(inputs), outputs_(outputs) {}

  void add(const TensorType& whole, const Sharding& sharding, const Values& values) {
    View view{.type = shard_type(whole, sharding, context_.mesh), .run_samples = 1};
    for (int dimension = 0; dimension < std::ssize(whole.shape); ++dimension) {
      const Axes axes = axes_splitting(sharding, dimension);
      view.splits.push_back({axes, context_.mesh.size(axes), temporary("", sizeof(int32_t))});
      *reinterpret_cast<int32_t*>(memory_.back().data()) = context_.mesh.position(axes, context_.rank);
    }
    view.ref = temporary("", view.type.bytes());
    const HostArray data(memory_.back().data(), view.type.dtype);
    for (int64_t index = 0; view.type.dtype != DType::f64 && index < std::ssize(values); ++index)
      data.set(index, values[index]);
    views_.push_back(view);
  }
  Values read(const View& view) const { return decode(memory_[view.ref.slot].data(), view.type); }

  bool training() const override { return true; }
  View input(int index) const override { return views_[index]; }
  View output(int index) const override { return views_[inputs_ + index]; }
  View input_gradient(int index) override {
    REQUIRE(needs_gradient(index));
    return views_[inputs_ + outputs_ + index];
  }
  View output_gradient(int /*index*/) const override {
    REQUIRE(context_.wanted != 0);
    return views_.back();
  }
  bool needs_gradient(int index) const override { return (context_.wanted >> index & 1) != 0; }

  void communicate(const Collective& collective, const CollectiveSides& sides, Axes axes) override {
    const auto values_in = [&](int64_t bytes) { return bytes / size_of(collective.type); };
    std::map<int, Values>& given = context_.gathered[collectives_++];
    given[context_.rank] =
        decode(memory_[sides.in.slot].data() + sides.in.offset, {{values_in(sides.in_bytes)}, collective.type});
    const Mesh& mesh = context_.mesh;
    const std::vector<int> group = mesh.groups(axes)[mesh.position(~axes, context_.rank)];
    const int64_t members = std::ssize(group), own = mesh.position(axes, context_.rank), count = collective.count;
    const auto from = [&](int64_t member, int64_t index) {
      const auto found = given.find(group[(member + members) % members]);
      return found == given.end() ? 0 : found->second[index];
    };
    const auto element = [&](int64_t i) {
      switch (collective.kind) {
        case CollectiveKind::all_reduce: return sum(members, [&](int64_t member) { return from(member, i); });
        case CollectiveKind::reduce_scatter:
          return sum(members, [&](int64_t member) { return from(member, own * count + i); });
        case CollectiveKind::all_gather: return from(i / count, i % count);
        case CollectiveKind::all_to_all: return from(i / count, own * count + i % count);
        case CollectiveKind::shift_up: return from(own - 1, i);
        case CollectiveKind::shift_down: break;
      }
      return from(own + 1, i);
    };
    const HostArray out(memory_[sides.out.slot].data(), collective.type);
    for (int64_t i = 0; i < values_in(sides.out_bytes); ++i) out.set(i, element(i));
  }

  Ref temporary(const std::string& /*name*/, int64_t bytes) override {
    memory_.emplace_back(bytes);
    return {.slot = static_cast<int32_t>(memory_.size()) - 1};
  }
  void alias(const View& result, const View& source) override { memory_[result.ref.slot] = memory_[source.ref.slot]; }

  void emit(Kernel kernel) override {
    rewrite_operands(kernel, [&](const Operand& operand) {
      if (operand.ref.offset + operand.bytes > std::ssize(memory_[operand.ref.slot]))
        FAIL(operand.name << " is out of bounds");
      return Ref::at(memory_[operand.ref.slot].data() + operand.ref.offset);
    });
    const int64_t bytes = workspace_grant(kernel, context_.device.target());
    const Allocation workspace = context_.device.allocate(Pool::device, bytes + 1);
    if (bytes > 0) *workspace_of(kernel) = {Ref::at(workspace.get()), bytes};
    context_.device.launch(kernel, compute_stream);
  }

 private:
  RankContext context_;
  size_t inputs_, outputs_, collectives_ = 0;
  std::vector<View> views_;
  std::deque<std::vector<std::byte>> memory_;
};

double relative_error(const Values& actual, const Values& expected) {
  REQUIRE(actual.size() == expected.size());
  double error = 0;
  for (size_t index = 0; index < actual.size(); ++index) error += std::pow(actual[index] - expected[index], 2);
  return std::sqrt(error / std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0));
}

class OpCheck {
 public:
  explicit OpCheck(const Graph& graph) : graph_(graph), node_(graph.nodes.back()) {
    for (const TensorId input : node_.inputs) inputs_.push_back(values_for(input));
    output_gradient_ = is_sum(0) ? Values{step.target_weight} : noise(graph.type(node_.outputs[0]).elements());
    if (is_sum(0)) output_gradient_.resize(node_.outputs.size());
    for (size_t input = 0; input < inputs_.size(); ++input) all_gradients_ |= has_gradient(input) ? 1U << input : 0;
    for (const Tensor& tensor : graph.tensors) {
      if (tensor.type.dtype == DType::bf16) tolerance_ = 1e-2;
    }
  }

  void run(const PlainLoop& plain_loop) {
    const Result whole = run_split({}, {}, all_gradients_);
    CHECK(relative_error(whole.output, plain_loop(inputs_)) < tolerance_);
    for (size_t input = 0; input < inputs_.size(); ++input) {
      if (has_gradient(input)) check_finite_differences(plain_loop, input, whole.gradients[input]);
    }
    for (unsigned wanted = 0; wanted < all_gradients_; ++wanted) {
      if ((wanted & ~all_gradients_) == 0) check_agreement({}, {}, wanted, whole);
    }
    const Mesh cube = Mesh(1, 2, 2).with({"third", 2});
    for (const Mesh& mesh : {Mesh{1, 1, 2}, Mesh{1, 2, 1}, Mesh{1, 2, 2}, Mesh{1, 1, 3}, cube}) {
      const std::vector<Strategy> strategies = strategies_of(graph_, node_, mesh);
      REQUIRE(std::ssize(strategies) == strategy_count(mesh));
      for (const Strategy& strategy : strategies) check_agreement(strategy, mesh, all_gradients_, whole);
    }
  }

 private:
  struct Result {
    Values output;
    std::vector<Values> gradients;
  };

  // Each axis has a free choice, except that eight ranks cannot split every factor.
  int64_t strategy_count(const Mesh& mesh) const {
    const auto extents = node_.rule.extents(graph_.types(node_.inputs), graph_.types(node_.outputs), "");
    const bool linear = std::ranges::any_of(node_.rule.inputs, &FactorRule::Operand::linear);
    const int64_t choices = std::ssize(extents) + (linear ? 2 : 1);
    if (mesh.ranks() < 8) return mesh.ranks() == 4 ? choices * choices : choices;
    return choices * choices * choices -
           std::ranges::count_if(extents, [](const auto& one) { return one.second % 8 != 0; });
  }

  void check_agreement(const Strategy& strategy, const Mesh& mesh, unsigned wanted, const Result& whole) const {
    CAPTURE(mesh.data(), mesh.tensor(), strategy.name(mesh), wanted);
    const Result split = run_split(strategy, mesh, wanted);
    CHECK(relative_error(split.output, whole.output) < tolerance_);
    for (size_t input = 0; input < inputs_.size(); ++input) {
      if ((wanted >> input & 1) != 0)
        CHECK(relative_error(split.gradients[input], whole.gradients[input]) < tolerance_);
    }
  }

  bool is_sum(size_t output) const { return graph_.tensors[node_.outputs[output]].role == Role::result; }
  Role role(size_t input) const { return graph_.tensors[node_.inputs[input]].role; }
  bool has_gradient(size_t input) const { return role(input) == Role::activation || role(input) == Role::parameter; }

  Values noise(int64_t count) {
    Values values(count);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random_); });
    return values;
  }

  Values values_for(TensorId tensor) {
    const TensorType type = graph_.type(tensor);
    if (tensor == graph_.step) return decode(&step, type);
    for (const Constant& constant : graph_.constants) {
      if (constant.tensor == tensor) return decode(constant.compute().data(), type);
    }
    if (type.dtype != DType::i32) return noise(type.elements());
    Values ids(type.elements());
    const std::string& name = graph_.tensors[tensor].name;
    const int lowest = name == "targets" || name == "scored" ? unscored : 0;
    std::ranges::generate(ids, [&] { return std::uniform_int_distribution<int>(lowest, classes - 1)(random_); });
    // About every fourth token starts a document.
    for (int64_t index = 0; name == "positions" && index < std::ssize(ids); ++index)
      ids[index] = index % type.columns() == 0 || ids[index] < 3 ? 0 : ids[index - 1] + 1;
    return ids;
  }

  void check_finite_differences(const PlainLoop& plain_loop, size_t input, const Values& gradient) {
    CAPTURE(input);
    constexpr double distance = 1e-7;  // So short that no input crosses a kink.
    Values measured;
    Values predicted;
    for (int trial = 0; trial < 6; ++trial) {
      const Values direction = noise(std::ssize(gradient));
      const auto objective_at = [&](double along) {
        std::vector<Values> moved = inputs_;
        for (size_t index = 0; index < direction.size(); ++index) moved[input][index] += along * direction[index];
        const Values output = plain_loop(moved);
        return std::inner_product(output.begin(), output.end(), output_gradient_.begin(), 0.0);
      };
      measured.push_back((objective_at(distance) - objective_at(-distance)) / (2 * distance));
      predicted.push_back(std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0));
    }
    CHECK(relative_error(predicted, measured) < tolerance_);
  }

  Result run_split(const Strategy& strategy, const Mesh& mesh, unsigned wanted) const {
    Gathered gathered;
    Result result = run_ranks(strategy, mesh, gathered, wanted);
    for (size_t round = 0; round < gathered.size(); ++round) result = run_ranks(strategy, mesh, gathered, wanted);
    return result;
  }

  // Split parts are put in their places, partial ones are summed and copies averaged: one addition does all three.
  Result run_ranks(const Strategy& strategy, const Mesh& mesh, Gathered& gathered, unsigned wanted) const {
    Result result{.output = Values(output_gradient_.size())};
    for (const Values& input : inputs_) result.gradients.emplace_back(input.size());
    for (int rank = 0; rank < mesh.ranks(); ++rank) {
      ImmediateEmitter at = load_shards(strategy, {*device_, mesh, rank, gathered, wanted});
      node_.op->forward(at);
      node_.op->weight_gradient(at);
      node_.op->input_gradient(at);
      const auto collect = [&](const View& view, TensorId tensor, const Sharding& sharding, double start,
                               std::span<double> whole) {
        const Values part = at.read(view);
        const std::vector<int64_t> places = held_elements(graph_.type(tensor), sharding, mesh, rank);
        const int copies = mesh.size(axes_with(sharding, Layout::Kind::replicated, mesh));
        for (size_t index = 0; index < part.size(); ++index) whole[places[index]] += (part[index] - start) / copies;
      };
      for (int output = 0; output < std::ssize(node_.outputs) && (output == 0 || is_sum(output)); ++output) {
        collect(at.output(output), node_.outputs[output], strategy.output(node_, output), 0,
                std::span(result.output).subspan(output));
      }
      for (int input = 0; input < std::ssize(inputs_); ++input) {
        if (!at.needs_gradient(input)) continue;
        collect(at.input_gradient(input), node_.inputs[input], strategy.gradient(strategy.input(node_, input)),
                role(input) == Role::parameter ? 1 : 0, result.gradients[input]);
      }
    }
    return result;
  }

  // Gradients start at 1: a parameter's must be added to, and an activation's overwritten.
  ImmediateEmitter load_shards(const Strategy& strategy, const RankContext& context) const {
    ImmediateEmitter at(context, inputs_.size(), node_.outputs.size());
    const auto add = [&](TensorId tensor, const Sharding& sharding, const Values* whole, bool sums = false) {
      Values part;
      for (const int64_t element : held_elements(graph_.type(tensor), sharding, context.mesh, context.rank)) {
        part.push_back(whole == nullptr ? 1 : (*whole)[element]);
      }
      // The terms of a partial sum add up to the value.
      const Axes summed = whole == nullptr ? 0 : axes_with(sharding, Layout::Kind::partial, context.mesh);
      const int term = context.mesh.position(summed, context.rank);
      for (double& value : part) value *= term > 0 ? -0.25 : 0.75 + 0.25 * context.mesh.size(summed);
      const auto length =
          graph_.tensors[tensor].name.ends_with(".order") ? static_cast<size_t>(graph_.type(tensor).columns()) : 0;
      for (size_t first = 0; length > 0 && first < part.size(); first += length) {
        const Values ids = at.read(at.input(0));
        const std::span sample = std::span(part).subspan(first, length);
        std::iota(sample.begin(), sample.end(), 0);
        std::ranges::stable_sort(sample, {}, [&](double token) { return ids[first + static_cast<size_t>(token)]; });
      }
      at.add({graph_.type(tensor).shape, sums ? DType::f32 : graph_.type(tensor).dtype}, sharding, part);
    };
    for (size_t input = 0; input < inputs_.size(); ++input)
      add(node_.inputs[input], strategy.input(node_, input), &inputs_[input]);
    for (size_t output = 0; output < node_.outputs.size(); ++output)
      add(node_.outputs[output], strategy.output(node_, output), nullptr);
    for (size_t input = 0; input < inputs_.size(); ++input)
      add(node_.inputs[input], strategy.input(node_, input), nullptr, role(input) == Role::parameter);
    add(node_.outputs[0], strategy.gradient(strategy.output(node_, 0)), &output_gradient_);
    return at;
  }

  std::unique_ptr<Device> device_ = open_cpu_device({}, Job::world());
  const Graph& graph_;
  const Node& node_;
  std::mt19937 random_{7};
  std::vector<Values> inputs_;
  Values output_gradient_;
  unsigned all_gradients_ = 0;
  double tolerance_ = 1e-5;
};

}  // namespace

std::vector<int64_t> held_elements(const TensorType& type, const Sharding& sharding, const Mesh& mesh, int rank) {
  std::vector<int64_t> elements(type.elements());
  std::iota(elements.begin(), elements.end(), 0);
  Shape shape = type.shape;
  for (int axis = 0; axis < most_axes; ++axis) {
    const Layout& layout = sharding[axis];
    if (layout.kind != Layout::Kind::split) continue;
    const int ranks = mesh.size(only(axis)), own = mesh.position(only(axis), rank);
    const int64_t size = std::exchange(shape[layout.dimension], shape[layout.dimension] / ranks);
    const int64_t inner = element_count(Shape(shape.begin() + layout.dimension + 1, shape.end()));
    const std::vector<int64_t> segments = layout.segments.empty() ? std::vector<int64_t>{1} : layout.segments;
    const int64_t unit = size / std::accumulate(segments.begin(), segments.end(), int64_t{0});
    std::vector<int> owner;
    for (const int64_t segment : segments) {
      for (int part = 0; part < ranks; ++part) owner.insert(owner.end(), segment * unit / ranks, part);
    }
    int64_t next = 0;
    for (const int64_t element : std::exchange(elements, {})) {
      if (owner[next++ / inner % size] == own) elements.push_back(element);
    }
  }
  return elements;
}

TensorId OneOp::images(Shape sample, DType type) {
  sample.insert(sample.begin(), samples());
  return add_tensor("x", {sample, type}, Role::activation);
}

TensorId OneOp::activation(int64_t width) {
  const TensorId x = add_tensor("x", {{samples(), sequence, width}, DType::f32}, Role::activation);
  tensors[x].leading = {Dimension::sample, Dimension::sequence};
  return x;
}

TensorId OneOp::weight(const Shape& shape) { return add_parameter("w", {shape, DType::f32}, {}); }

Values matrix(int64_t rows, int64_t columns, const std::function<double(int64_t, int64_t)>& element) {
  Values values(rows * columns);
  for (int64_t index = 0; index < rows * columns; ++index) values[index] = element(index / columns, index % columns);
  return values;
}

double sum(int64_t count, const std::function<double(int64_t)>& term) {
  double total = 0;
  for (int64_t index = 0; index < count; ++index) total += term(index);
  return total;
}

void check_op(const Graph& graph, const PlainLoop& plain_loop) { OpCheck(graph).run(plain_loop); }

}  // namespace tessera::test
