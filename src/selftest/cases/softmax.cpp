#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels softmaxes(const LineShape& shape) {
  return each_with_operands(Softmax{.shape = shape}, SoftmaxBackward{.shape = shape},
                            SoftmaxCrossEntropy{.shape = shape, .step = omitted, .dlogits = omitted},
                            SoftmaxCrossEntropy{.shape = shape});
}

namespace {

void add_softmaxes(Cases& cases, DType type) { add_line_cases(cases, type, softmaxes); }

void choose_classes(const SoftmaxCrossEntropy& k, Inputs& inputs) {
  vary_targets(inputs.indices(k.targets), k.shape.length);
}

void make_ties(const SoftmaxCrossEntropy& k) { round_to_halves(k.logits, k.shape); }

}  // namespace

Checks<Softmax> checks(const Softmax&) { return {.add_cases = in_each_type<add_softmaxes>}; }
Checks<SoftmaxBackward> checks(const SoftmaxBackward&) { return {.add_cases = in_each_type<add_softmaxes>}; }

Checks<SoftmaxCrossEntropy> checks(const SoftmaxCrossEntropy&) {
  return {.add_cases = in_each_type<add_softmaxes>, .adjust_inputs = choose_classes, .fill_saved = make_ties};
}

}  // namespace tessera::check
