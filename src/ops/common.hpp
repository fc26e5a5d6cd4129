#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tessera/ops/grids.hpp"

namespace tessera::ops {

inline const TensorType sum_type = {{}, DType::f64};

inline Cost per_element(const TensorType& type, double forward, double backward) {
  const auto elements = static_cast<double>(type.elements());
  return {forward * elements, backward * elements};
}

// A dimension in a factor rule.
inline std::string segmented(char factor, const Segments& segments) {
  if (segments == Segments{1}) return {factor};
  return fmt::format("{}*{}", factor, fmt::join(segments, "+"));
}

// A tensor's dimensions in a factor rule.
class Factors {
 public:
  // All of them split: b,s,c in a language model, and b,c or b,c,w or b,c,h,w and so on in a network.
  Factors(const Graph& graph, TensorId tensor) {
    const Tensor& own = graph.tensors.at(tensor);
    const size_t rank = own.type.shape.size();
    const std::string space = std::string(rank, FactorRule::whole) + "tuxyzdhw";
    const auto letter_of = [&](size_t index) {
      switch (own.dimension(index)) {
        case Dimension::sample: return FactorRule::sample;
        case Dimension::sequence: return FactorRule::sequence;
        case Dimension::feature: return 'c';
        case Dimension::space: break;
      }
      return space[space.size() - rank + index];
    };
    for (size_t index = 0; index < rank; ++index) dimensions_.push_back({letter_of(index)});
  }

  char letter(size_t dimension) const { return dimensions_.at(dimension).front(); }
  char last_letter() const { return letter(dimensions_.size() - 1); }

  Factors with(size_t dimension, const std::string& factor) const {
    Factors changed = *this;
    changed.dimensions_.at(dimension) = factor;
    return changed;
  }
  Factors with_last(const std::string& factor) const { return with(dimensions_.size() - 1, factor); }
  Factors whole_from(size_t first) const {
    Factors changed = *this;
    for (size_t dimension = first; dimension < dimensions_.size(); ++dimension) changed.dimensions_[dimension] = "_";
    return changed;
  }
  Factors permuted(const Shape& order) const {
    Factors changed = *this;
    for (size_t place = 0; place < order.size(); ++place) changed.dimensions_.at(place) = dimensions_.at(order[place]);
    return changed;
  }
  Factors without(size_t dimension) const {
    Factors changed = *this;
    changed.dimensions_.erase(changed.dimensions_.begin() + static_cast<ptrdiff_t>(dimension));
    return changed;
  }

  std::string text() const { return fmt::format("{}", fmt::join(dimensions_, ",")); }

 private:
  std::vector<std::string> dimensions_;
};

// An op whose rule depends on its operands' ranks or sizes.
class RuledOp : public Op {
 public:
  explicit RuledOp(std::string rule) : rule_(std::move(rule)) {}

 private:
  std::string rule() const final { return rule_; }

  std::string rule_;
};

// For a node that comes before the one with this name.
inline std::string step_name(const std::string& name, const std::string& step) {
  return name.empty() ? step : name + "." + step;
}

inline std::string elementwise_rule(const Factors& factors) { return fmt::format("x[{0}] -> y[{0}]", factors.text()); }

// Absent where the input needs none.
inline Ref gradient_if_needed(Emitter& at, int index) {
  return at.needs_gradient(index) ? at.input_gradient(index).ref : Ref{};
}

inline void alias_or_convert(Emitter& at, const View& result, const View& source) {
  if (result.type.dtype == source.type.dtype) return at.alias(result, source);
  at.emit(kernels::Convert{.count = source.type.elements(),
                           .in_type = source.type.dtype,
                           .out_type = result.type.dtype,
                           .in = source.ref,
                           .out = result.ref});
}

inline kernels::LineShape lines_along(const TensorType& type, int dimension) {
  const int64_t outer = element_count(Shape(type.shape.begin(), type.shape.begin() + dimension));
  return {outer, type.shape[dimension], type.elements() / outer / type.shape[dimension], type.dtype};
}

// That of a packed qkv tensor, with k counting the key and value heads.
inline std::string qkv_dimension(Heads heads) {
  return segmented('k', {heads.group * heads.width, heads.width, heads.width});
}

inline kernels::AttentionShape attention_shape(const TensorType& qkv, Heads heads) {
  const int64_t kv_heads = qkv.columns() / ((heads.group + 2) * heads.width);
  return {qkv.shape[0], qkv.shape[1], kv_heads * heads.group, kv_heads, heads.width, qkv.dtype};
}

}  // namespace tessera::ops
