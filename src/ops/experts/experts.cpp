#include "../common.hpp"

// A rank that has all experts has exactly `active` rows for each token, and saves their hidden values. One that has
// only some must be ready for every token to choose just those. It works in rounds, and forms the hidden values again.
namespace tessera::ops {
namespace {

using Product = kernels::GroupedMatmul::Result;

struct ExpertOperands {
  enum Input { x, weights, up, down };
  static constexpr int hidden_output = 1;
};

// One pass over a rank's tokens.
class Rounds : ExpertOperands {
 public:
  Rounds(Emitter& at, int64_t active, ActivationFunction function, int64_t round_bytes)
      : at_(at), active_(active), function_(function), length_(round_length(round_bytes)) {}

  void forward() {
    const Ref rows = buffer("rows", width_),
              hidden = saves() ? at_.output(hidden_output).ref : buffer("hidden", 2 * hidden_);
    const Ref gated = buffer("gated", hidden_);
    for_each([&] {
      spread(at_.input(x).ref, rows);
      multiply(Product::y, rows, at_.input(up).ref, hidden, width_, 2 * hidden_);
      at_.emit(gate(hidden, gated));
      multiply(Product::y, gated, at_.input(down).ref, rows, hidden_, width_);
      spread(at_.output(0).ref, rows, true);
    });
  }

  void backward() {
    const Ref rows = buffer("rows", width_),
              hidden = saves() ? at_.output(hidden_output).ref : buffer("hidden", 2 * hidden_);
    const Ref drows = buffer("drows", width_), gated = buffer("gated", hidden_), dgated = buffer("dgated", hidden_);
    const Ref dhidden = buffer("dhidden", 2 * hidden_);
    const int64_t weight_bytes = at_.input(weights).type.bytes();
    const Ref dweights =
        at_.needs_gradient(weights) ? at_.input_gradient(weights).ref : at_.temporary("dweights", weight_bytes);
    at_.emit(kernels::Zero{.bytes = weight_bytes, .out = dweights});
    for_each([&] {
      if (!saves() || at_.needs_gradient(up)) spread(at_.input(x).ref, rows);
      if (!saves()) multiply(Product::y, rows, at_.input(up).ref, hidden, width_, 2 * hidden_);
      spread(at_.output_gradient(0).ref, drows);
      multiply(Product::x, dgated, at_.input(down).ref, drows, hidden_, width_);
      kernels::ExpertGate kernel = gate(hidden, gated);
      kernel.dy = dgated;
      kernel.dx = dhidden;
      kernel.dweights = own_weights(dweights);
      at_.emit(kernel);
      if (at_.needs_gradient(down))
        multiply(Product::weight, gated, at_.input_gradient(down).ref, drows, hidden_, width_);
      if (at_.needs_gradient(up))
        multiply(Product::weight, rows, at_.input_gradient(up).ref, dhidden, width_, 2 * hidden_);
      if (!at_.needs_gradient(x)) return;
      multiply(Product::x, drows, at_.input(up).ref, dhidden, width_, 2 * hidden_);
      spread(at_.input_gradient(x).ref, drows, true);
    });
  }

 private:
  bool saves() const { return parts_ == 1; }

  // Never shorter than one rank's own tokens, whose rows it would need in any case.
  int64_t round_length(int64_t round_bytes) const {
    if (tokens_ * experts_ > INT32_MAX)
      refuse("a microbatch of {} tokens is too large for {} experts", tokens_, experts_);
    const int64_t token_bytes = slots_ * (2 * width_ + 6 * hidden_) * size_of(type_);
    return ceil_divide(tokens_,
                       std::min(ceil_divide(tokens_ * token_bytes, std::max<int64_t>(round_bytes, 1)), parts_));
  }

  Ref buffer(const char* name, int64_t columns) {
    return at_.temporary(name, length_ * slots_ * columns * size_of(type_));
  }

  template <class Round>
  void for_each(const Round& round) {
    const auto indices = [&](const char* name, int64_t count) {
      return at_.temporary(name, count * size_of(DType::i32));
    };
    dispatch_ = {.experts = experts_,
                 .slots = slots_,
                 .offsets = indices("offsets", experts_ + 1),
                 .choices = indices("choices", length_ * slots_),
                 .rows = indices("places", length_ * slots_)};
    for (first_ = 0; first_ < tokens_; first_ += length_) {
      dispatch_.tokens = std::min(length_, tokens_ - first_);
      dispatch_.usual_rows = ceil_divide(dispatch_.tokens * active_, parts_);
      at_.emit(kernels::SortChoices{dispatch_, own_weights(at_.input(weights).ref)});
      round();
    }
  }

  Ref own_weights(Ref all) const { return all.advanced(first_ * experts_ * size_of(DType::f32)); }
  void spread(Ref by_token, Ref by_row, bool inverse = false) {
    at_.emit(kernels::SpreadTokens{dispatch_, inverse, width_, type_,
                                   by_token.advanced(first_ * width_ * size_of(type_)), by_row});
  }
  void multiply(Product result, Ref inputs, Ref matrices, Ref outputs, int64_t in, int64_t out) {
    at_.emit(kernels::GroupedMatmul{dispatch_, result, in, out, type_, inputs, matrices, outputs});
  }
  kernels::ExpertGate gate(Ref hidden, Ref gated) const {
    return {dispatch_, function_, hidden_, type_, own_weights(at_.input(weights).ref), hidden, gated};
  }

  Emitter& at_;
  int64_t active_;
  ActivationFunction function_;
  DType type_ = at_.input(x).type.dtype;
  int64_t tokens_ = at_.input(x).type.rows(), width_ = at_.input(x).type.columns();
  int64_t experts_ = at_.input(down).type.shape[0], hidden_ = at_.input(down).type.columns();
  int64_t parts_ = at_.input(down).splits[0].parts, slots_ = std::min(active_, experts_);
  int64_t length_, first_ = 0;
  kernels::Dispatch dispatch_;
};

class Experts : public Op, ExpertOperands {
 public:
  Experts(int64_t active, ActivationFunction function, int64_t round_bytes)
      : active_(active), function_(function), round_bytes_(round_bytes) {}

 private:
  std::string_view type() const override { return "experts"; }
  std::string rule() const override {
    return fmt::format("x[b,s,_] weights[b,s,{0}] up[{0},f*1+1,_] down[{0},_,f] -> y[b,s,_] hidden[b,s,_,f*1+1]",
                       FactorRule::expert);
  }
  Cost cost(std::span<const TensorType> inputs) const override {
    const auto each = static_cast<double>(active_ * inputs[down].columns());
    return per_element(inputs[x], 6 * each, 12 * each);
  }
  double gradient_share(std::span<const TensorType> /*inputs*/, size_t input) const override {
    return std::array{1.0 / 3, 1.0 / 6, 1.0 / 3, 1.0 / 6}.at(input);
  }

  void forward(Emitter& at) const override { Rounds(at, active_, function_, round_bytes_).forward(); }
  // The weights' gradients are formed here too, or the sorted rows would have to wait for them.
  void input_gradient(Emitter& at) const override { Rounds(at, active_, function_, round_bytes_).backward(); }

  int64_t active_;
  ActivationFunction function_;
  int64_t round_bytes_;
};

}  // namespace

TensorId experts(Graph& graph, const std::string& name, TensorId x, TensorId weights, TensorId up, TensorId down,
                 int64_t active, ActivationFunction function, int64_t round_bytes) {
  const TensorType y = graph.type(x);
  return graph.add_node(name, std::make_shared<Experts>(active, function, round_bytes), {x, weights, up, down},
                        {y, {{y.shape[0], y.shape[1], active, graph.type(up).shape[1]}, y.dtype}});
}

}  // namespace tessera::ops
