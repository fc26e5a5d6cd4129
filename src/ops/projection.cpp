#include "projection.hpp"

#include <array>
#include <numeric>

#include "common.hpp"

namespace tessera::ops {
namespace {

constexpr int ranges_input = 2, transposed_x_output = 1;

}  // namespace

// A block of 128 is the same block in every layout, since shards hold whole ones.
Projection::Draft Projection::draft(Graph& graph, const std::string& name, TensorId x, TensorId weight,
                                    WeightOrder order, const Segments& segments, FactorType factors) {
  const TensorType input = graph.type(x);
  const int64_t features = matmuls_of(input, graph.type(weight), order).out;
  const bool narrow = factors != FactorType::as_given;
  Draft own{.inputs = {x, weight}, .outputs = {input.with_columns(features)}, .in = "i", .segments = segments};
  own.tokens = Factors(graph, x).without(input.shape.size() - 1).text();
  if (narrow) {
    own.tokens = "b," + segmented(FactorRule::sequence, {fp8_block});
    own.in = segmented('i', {fp8_block});
    if (features % (fp8_block * std::reduce(segments.begin(), segments.end())) != 0) own.out = FactorRule::whole;
    for (int64_t& segment : own.segments) segment *= own.out == FactorRule::whole ? 1 : fp8_block;
  }
  const std::string out = segmented(own.out, own.segments);
  // Rounded parts would not add up to the rounded whole.
  own.operands = fmt::format("{}x[{},{}] w[{}]", narrow ? "" : "+", own.tokens, own.in,
                             order == WeightOrder::out_in ? out + "," + own.in : own.in + "," + out);
  own.results = fmt::format("y[{},{}]", own.tokens, out);
  if (!narrow) return own;
  own.results += " transposed[b,s,i,_]";
  own.outputs.push_back({{input.shape[0], input.shape[1] / fp8_block, input.columns() / fp8_block,
                          Fp8Matrix{fp8_block, fp8_block}.bytes()},
                         DType::e4m3});
  if (factors != FactorType::fp8_tensors) return own;
  own.operands += " ranges[_,_]";
  own.inputs.push_back(graph.add_ranges(name + ".ranges", 3));
  return own;
}

// An evaluation may have no earlier step from which to take a whole tensor's scale.
Fp8Scales Projection::scales_of(const Emitter& at, Factor factor) const {
  if (factors_ == FactorType::fp8_tensors && at.training()) return Fp8Scales::tensor;
  return factor == Factor::weight ? Fp8Scales::tiles : Fp8Scales::strips;
}

Ref Projection::rounded(Emitter& at, Factor factor, bool transposed, Ref copy) const {
  const auto index = static_cast<int>(factor);
  const View wide = factor == Factor::dy ? at.output_gradient(0) : at.input(index);
  kernels::Quantize kernel{.matrix = {wide.type.rows(), wide.type.columns(), scales_of(at, factor)}, .x = wide.ref};
  if (kernel.matrix.scales == Fp8Scales::tensor)
    kernel.range = at.input(ranges_input).ref.advanced(index * kernels::fp8_range.bytes());
  constexpr std::array names = {"x", "w", "dy"};
  if (!copy)
    copy =
        at.temporary(fmt::format("{}.fp8{}", names.at(index), transposed ? ".transposed" : ""), kernel.matrix.bytes());
  (transposed ? kernel.by_columns : kernel.by_rows) = copy;
  at.emit(kernel);
  return copy;
}

// Each 8-bit factor runs along the sum, which is all that Hopper multiplies.
void Projection::forward(Emitter& at) const {
  const LinearMatmuls sizes = matmuls(at);
  if (factors_ == FactorType::as_given)
    return at.emit(sizes.forward(at.input(0).ref, at.input(1).ref, at.output(0).ref));
  const Ref x = rounded(at, Factor::x, false);
  if (at.needs_gradient(1)) rounded(at, Factor::x, true, at.output(transposed_x_output).ref);
  at.emit(kernels::Fp8Matmul{.m = sizes.tokens,
                             .n = sizes.out,
                             .k = sizes.in,
                             .b_scales = scales_of(at, Factor::weight),
                             .a = x,
                             .b = rounded(at, Factor::weight, order_ == WeightOrder::in_out),
                             .c = at.output(0).ref});
}

void Projection::input_gradient(Emitter& at) const {
  if (!at.needs_gradient(0)) return;
  const LinearMatmuls sizes = matmuls(at);
  if (factors_ == FactorType::as_given)
    return at.emit(sizes.input_gradient(at.output_gradient(0).ref, at.input(1).ref, at.input_gradient(0).ref));
  at.emit(kernels::Fp8Matmul{.m = sizes.tokens,
                             .n = sizes.in,
                             .k = sizes.out,
                             .b_scales = scales_of(at, Factor::weight),
                             .a = rounded(at, Factor::dy, false),
                             .b = rounded(at, Factor::weight, order_ == WeightOrder::out_in),
                             .c = at.input_gradient(0).ref});
}

void Projection::weight_gradient(Emitter& at) const {
  if (!at.needs_gradient(1)) return;
  const LinearMatmuls sizes = matmuls(at);
  if (factors_ == FactorType::as_given)
    return at.emit(sizes.weight_gradient(at.input(0).ref, at.output_gradient(0).ref, at.input_gradient(1).ref));
  const Ref x = at.output(transposed_x_output).ref, dy = rounded(at, Factor::dy, true);
  const bool out_in = order_ == WeightOrder::out_in;
  at.emit(kernels::Fp8Matmul{.m = out_in ? sizes.out : sizes.in,
                             .n = out_in ? sizes.in : sizes.out,
                             .k = sizes.tokens,
                             .b_scales = scales_of(at, Factor::x),
                             .accumulate = true,
                             .a = out_in ? dy : x,
                             .b = out_in ? x : dy,
                             .c = at.input_gradient(1).ref});
}

}  // namespace tessera::ops
