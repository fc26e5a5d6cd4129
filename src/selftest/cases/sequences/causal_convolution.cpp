#include "../checks.hpp"

namespace tessera::check {

using namespace kernels;

namespace {

Kernels causal_convolutions(const CausalWindow& window, DType type,
                            ActivationFunction function = ActivationFunction::silu) {
  return each_with_operands(CausalConvolution{window, function, type},
                            CausalConvolutionBackward{window, function, type});
}

void add_causal_convolutions(Cases& cases, DType type) {
  const CausalWindow aligned{2, 19, 48, 4};
  for (const CausalWindow& window :
       {CausalWindow{1, 1, 1, 1, omitted}, {3, 2, 5, 4, omitted}, {2, 37, 531, 3, omitted}, {3, 40, 7, 16}, aligned})
    add(cases, causal_convolutions(window, type));
  for (const ActivationFunction function : {ActivationFunction::gelu_tanh, ActivationFunction::sigmoid})
    add(cases, causal_convolutions(aligned, type, function));
  for (const bool input : {true, false}) {
    add(cases, with_operands(CausalConvolutionBackward{.window = aligned,
                                                       .function = ActivationFunction::silu,
                                                       .type = type,
                                                       .dx = present_if(input),
                                                       .dweight = present_if(!input)}));
  }
  add_unaligned(cases, causal_convolutions(aligned, type));
}

template <class K>
void choose_windows(const K& k, Inputs& inputs) {
  if (k.window.positions) mark_documents(inputs.indices(k.window.positions), k.window.sequence);
}

Tolerance weight_tolerance(const CausalConvolutionBackward& k, const KernelCase&, DType output) {
  return sum_tolerance(output, k.window.tokens(), DType::f32);
}

}  // namespace

Checks<CausalConvolution> checks(const CausalConvolution&) {
  return {.add_cases = in_each_type<add_causal_convolutions>, .adjust_inputs = choose_windows};
}

Checks<CausalConvolutionBackward> checks(const CausalConvolutionBackward&) {
  return {.add_cases = in_each_type<add_causal_convolutions>,
          .adjust_inputs = choose_windows,
          .tolerance = weight_tolerance};
}

}  // namespace tessera::check
