#include "windows.hpp"

#include <array>
#include <list>

#include "../kernels/grids/pooling.hpp"
#include "../kernels/grids/winograd.hpp"
#include "../kernels/run.hpp"
#include "../parallel.hpp"
#include "primitive_sequence.hpp"
#include "tessera/core/error.hpp"
#include "tessera/machine/cpu_workspace.hpp"
#include "tessera/program/print.hpp"

namespace tessera::cpu {
namespace {

using namespace kernels;
using Argument = PrimitiveSequence::Argument;
using Flow = PrimitiveSequence::Flow;
using Description = dnnl::memory::desc;
using Dimensions = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;

#if DNNL_VERSION_MAJOR >= 3
using ForwardPooling = dnnl::pooling_forward;
using BackwardPooling = dnnl::pooling_backward;
#else
using ForwardPooling = dnnl::pooling_v2_forward;
using BackwardPooling = dnnl::pooling_v2_backward;
#endif

// Each kernel's operands, whether they are values or gradients.
enum Place { x_place, y_place, weight_place, bias_place };
std::array<Ref, 4> placed(const Convolution& k) { return {k.x, k.y, k.weight, k.bias}; }
std::array<Ref, 4> placed(const ConvolutionInputGradient& k) { return {k.dx, k.dy, k.weight}; }
std::array<Ref, 4> placed(const ConvolutionWeightGradient& k) { return {k.x, k.dy, k.dweight, k.dbias}; }
std::array<Ref, 4> placed(const Pooling& k) { return {k.x, k.y}; }
// The values that the maximum was taken of stand in for weights.
std::array<Ref, 4> placed(const PoolingBackward& k) { return {k.dx, k.dy, k.x}; }

Description describe_tensor(const Dimensions& dimensions, DType type, Tag tag) {
  return {dimensions, is_bf16(type) ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32, tag};
}

// Chooses the primitives for slices of one size.
class SliceBuilder {
 public:
  SliceBuilder(const dnnl::engine& engine, const WindowShape& slice, DType factors, int64_t workspace_bytes)
      : sequence(engine, workspace_bytes), engine_(engine), s_(slice), factors_(factors) {
    attributes_.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  }

  void add(const Convolution& k) {
    dnnl::post_ops ending;
#if DNNL_VERSION_MAJOR >= 3
    if (k.rectified) ending.append_eltwise(dnnl::algorithm::eltwise_relu, 0, 0);
#else
    if (k.rectified) ending.append_eltwise(1, dnnl::algorithm::eltwise_relu, 0, 0);
#endif
    attributes_.set_post_ops(ending);
    std::vector<Argument> arguments = {{DNNL_ARG_SRC, x_place, Flow::in, x(s_.type, plain_), true},
                                       {DNNL_ARG_WEIGHTS, weight_place, Flow::in, plain_weight(s_.type), false},
                                       {DNNL_ARG_DST, y_place, Flow::out, y(s_.type, plain_), true}};
    if (k.bias) arguments.push_back({DNNL_ARG_BIAS, bias_place, Flow::in, bias(s_.type), false});
    forward_convolution(adding(arguments), k.bias ? bias(DType::f32) : Description());
  }

  void add(const ConvolutionInputGradient&) {
    choose<dnnl::convolution_backward_data>(
        adding({{DNNL_ARG_DIFF_DST, y_place, Flow::in, y(s_.type, plain_), true},
                {DNNL_ARG_WEIGHTS, weight_place, Flow::in, plain_weight(s_.type), false},
                {DNNL_ARG_DIFF_SRC, x_place, Flow::out, x(s_.type, plain_), true}}),
        std::tuple(forward_convolution(any_will_do, {})), direct, x(DType::f32), weight(factors_), y(factors_),
        strides(), gaps(), padding(), padding());
  }

  void add(const ConvolutionWeightGradient& k) {
    std::vector<Argument> arguments = {
        {DNNL_ARG_SRC, x_place, Flow::in, x(s_.type, plain_), true},
        {DNNL_ARG_DIFF_DST, y_place, Flow::in, y(s_.type, plain_), true},
        {DNNL_ARG_DIFF_WEIGHTS, weight_place, Flow::added, plain_weight(DType::f32), false}};
    if (k.dbias) arguments.push_back({DNNL_ARG_DIFF_BIAS, bias_place, Flow::added, bias(DType::f32), false});
    const Description dbias = k.dbias ? bias(DType::f32) : Description();
    choose<dnnl::convolution_backward_weights>(adding(arguments), std::tuple(forward_convolution(any_will_do, dbias)),
                                               direct, x(factors_), weight(DType::f32), dbias, y(factors_), strides(),
                                               gaps(), padding(), padding());
  }

  void add(const Pooling& k) {
    forward_pooling(adding({{DNNL_ARG_SRC, x_place, Flow::in, x(s_.type, plain_), true},
                            {DNNL_ARG_DST, y_place, Flow::out, y(s_.type, plain_), true}}),
                    dnnl::prop_kind::forward_inference, k.maximum);
  }

  // oneDNN's record of where each maximum was has a layout of its own, so it is made again here and not saved.
  void add(const PoolingBackward& k) {
    const Accept again = adding({{DNNL_ARG_SRC, weight_place, Flow::in, x(s_.type, plain_), true},
                                 {DNNL_ARG_DST, y_place, Flow::dropped, y(s_.type, plain_), true}});
    const auto forward = forward_pooling(k.maximum ? again : any_will_do, dnnl::prop_kind::forward_training, k.maximum);
    choose<BackwardPooling>(adding({{DNNL_ARG_DIFF_DST, y_place, Flow::in, y(s_.type, plain_), true},
                                    {DNNL_ARG_DIFF_SRC, x_place, Flow::out, x(s_.type, plain_), true}}),
                            std::tuple(forward), pooling(k.maximum), x(DType::f32, plain_), y(DType::f32, plain_),
                            strides(), window(), gaps(), padding(), padding());
  }

  PrimitiveSequence sequence;
  bool slow = false;

 private:
  using Accept = std::function<bool(const dnnl::primitive_desc&)>;
  static constexpr dnnl::algorithm direct = dnnl::algorithm::convolution_direct;

  static bool any_will_do(const dnnl::primitive_desc&) { return true; }
  Accept adding(const std::vector<Argument>& arguments) {
    return [this, arguments](const dnnl::primitive_desc& choice) {
      if (!sequence.add(choice, arguments)) return false;
      slow = slow || std::string_view(choice.impl_info_str()).starts_with("ref");
      return true;
    };
  }

  // The first implementation that is accepted. They come fastest first. A backward primitive's hint is its forward one.
  template <class Primitive, class Hint, class... Operation>
  typename Primitive::primitive_desc choose(const Accept& accept, const Hint& hint, const Operation&... operation) {
    using Choice = typename Primitive::primitive_desc;
#if DNNL_VERSION_MAJOR >= 3
    Choice choice = std::apply(
        [&](const auto&... forward) { return Choice(engine_, operation..., forward..., attributes_); }, hint);
#else
    const typename Primitive::desc described(operation...);  // next_impl reads it.
    Choice choice =
        std::apply([&](const auto&... forward) { return Choice(described, attributes_, engine_, forward...); }, hint);
#endif
    while (!accept(choice)) {
      if (!choice.next_impl()) fail("oneDNN has no code for a convolution or pooling that fits its workspace");
    }
    return choice;
  }

  dnnl::convolution_forward::primitive_desc forward_convolution(const Accept& accept, const Description& own_bias) {
    return choose<dnnl::convolution_forward>(accept, std::tuple(), dnnl::prop_kind::forward_training, direct,
                                             x(factors_), weight(factors_), own_bias, y(DType::f32), strides(), gaps(),
                                             padding(), padding());
  }
  ForwardPooling::primitive_desc forward_pooling(const Accept& accept, dnnl::prop_kind purpose, bool maximum) {
    return choose<ForwardPooling>(accept, std::tuple(), purpose, pooling(maximum), x(DType::f32, plain_),
                                  y(DType::f32, plain_), strides(), window(), gaps(), padding(), padding());
  }
  static dnnl::algorithm pooling(bool maximum) {
    return maximum ? dnnl::algorithm::pooling_max : dnnl::algorithm::pooling_avg_include_padding;
  }

  Description x(DType type, Tag tag = Tag::any) const { return describe_tensor(s_.x_sizes(), type, tag); }
  Description y(DType type, Tag tag = Tag::any) const { return describe_tensor(s_.y_sizes(), type, tag); }
  Description weight(DType type, Tag tag = Tag::any) const {
    if (s_.groups == 1) return describe_tensor(s_.weight_sizes(), type, tag);
    return describe_tensor(s_.per_axis(&WindowAxis::kernel, {s_.groups, s_.group_out_channels(), s_.group_channels()}),
                           type, tag);
  }
  Description plain_weight(DType type) const {
    return weight(type, s_.groups == 1 ? plain_ : s_.has_depth() ? Tag::abcdef : Tag::abcde);
  }
  Description bias(DType type) const { return describe_tensor({s_.out_channels}, type, Tag::x); }
  Dimensions window() const { return s_.per_axis(&WindowAxis::kernel); }
  Dimensions strides() const { return s_.per_axis(&WindowAxis::stride); }
  Dimensions padding() const { return s_.per_axis(&WindowAxis::padding); }
  Dimensions gaps() const {
    return s_.per_axis([](const WindowAxis& axis) { return axis.dilation - 1; });
  }

  dnnl::engine engine_;
  WindowShape s_;
  DType factors_;  // What a convolution multiplies in.
  Tag plain_ = s_.has_depth() ? Tag::abcde : Tag::abcd;
  dnnl::primitive_attr attributes_;
};

// Slices of one size.
struct Stretch {
  int64_t first_sample, slices;
  PrimitiveSequence sequence;
};

template <class K>
constexpr bool pools = std::is_same_v<K, Pooling> || std::is_same_v<K, PoolingBackward>;

struct Prepared {
  Kernel unbound;
  std::vector<Stretch> stretches;
  bool slow = false;
};

Kernel without_places(Kernel kernel) {
  rewrite_operands(kernel, [](const Operand&) { return Ref{.slot = 0}; });
  return kernel;
}

}  // namespace

struct Windows::State {
  bool bf16_in_library;
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::list<Prepared> known;

  template <Windowed K>
  Prepared& prepared(const K& k) {
    const Kernel unbound = without_places(k);
    const auto found = std::ranges::find(known, unbound, &Prepared::unbound);
    if (found != known.end()) return *found;
    Prepared fresh{unbound};
    WindowShape slice = k.shape;
    slice.samples = WindowLayout(k.shape, !pools<K>, team_size()).slice_samples;
    for (int64_t done = 0; done < k.shape.samples; slice.samples = k.shape.samples - done) {
      // Many processors have no bf16 convolution in oneDNN, so there the reorders widen its factors.
      SliceBuilder builder(engine, slice, bf16_in_library ? slice.type : DType::f32, k.workspace.bytes);
      builder.add(k);
      builder.sequence.compile();
      const int64_t slices = (k.shape.samples - done) / slice.samples;
      fresh.stretches.push_back({done, slices, std::move(builder.sequence)});
      fresh.slow = fresh.slow || builder.slow;
      done += slices * slice.samples;
    }
    return known.emplace_back(std::move(fresh));
  }

  template <Windowed K>
  bool needs_library(const K& k) const {
    if constexpr (pools<K>) return !is_2x2(k.shape);
    return !has_own_code(k) || (bf16_in_library && is_bf16(k.shape.type));
  }

  template <Windowed K>
  bool uses_library(const K& k) {
    return needs_library(k) && (pools<K> || !has_own_code(k) || !prepared(k).slow);
  }

  template <Windowed K>
  void run(const K& k) {
    if constexpr (pools<K>) {
      if (!uses_library(k)) return pool_2x2(k);
    } else {
      if (!uses_library(k)) return run_kernel(k);
    }
    constexpr bool pools_backward = std::is_same_v<K, PoolingBackward>;
    const int64_t x_bytes = k.shape.x().bytes() / k.shape.samples, y_bytes = k.shape.y().bytes() / k.shape.samples;
    const std::array<int64_t, 4> sample_bytes = {x_bytes, y_bytes, pools_backward ? x_bytes : 0, 0};
    const std::array<Ref, 4> refs = placed(k);
    const TeamFlushesDenormals flush;
    for (Stretch& stretch : prepared(k).stretches) {
      std::array<std::byte*, 4> operands{};
      for (size_t i = 0; i < refs.size(); ++i) {
        if (refs[i]) operands[i] = refs[i].as<std::byte>() + stretch.first_sample * sample_bytes[i];
      }
      stretch.sequence.run(stream, operands, k.workspace.memory.template as<std::byte>(), stretch.slices);
    }
    if constexpr (pools_backward) {
      if (k.rectified) run_kernel(relu_gradient_after(k));
    }
  }
};

Windows::Windows(bool bf16_in_library) : state_(new State{bf16_in_library}) {}
Windows::~Windows() = default;

std::optional<std::string> Windows::prepare(const Kernel& kernel) {
  const auto is_slow = [&]<class K>(const K& k) {
    if constexpr (Windowed<K>) return state_->needs_library(k) && state_->prepared(k).slow;
    return false;
  };
  if (!std::visit(is_slow, kernel)) return std::nullopt;
  return fmt::format("oneDNN has no fast code for {}", describe(kernel));
}

bool Windows::uses_library(const Kernel& kernel) {
  return std::visit(
      [&]<class K>(const K& k) {
        if constexpr (Windowed<K>) return state_->uses_library(k);
        return false;
      },
      kernel);
}

void Windows::run(const Kernel& kernel) {
  std::visit(
      [&]<class K>(const K& k) {
        if constexpr (Windowed<K>) state_->run(k);
      },
      kernel);
}

}  // namespace tessera::cpu
