#include <cmath>

#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

namespace {

void add_muon_kernels(Cases& cases, DType type) {
  const auto both = [&](int64_t count, float clip_norm) {
    return each_with_operands(
        MuonDirection{.count = count, .type = type, .beta = 0.9F, .clip_norm = clip_norm},
        MuonStep{.count = count, .type = type, .weight_decay = 0.1F, .rounded = present_if(is_bf16(type))});
  };
  for (const int64_t count : {1, 1027, 40000}) add(cases, both(count, count == 1027 ? 0 : 1));
  add_unaligned(cases, both(96, 1));
  for (const StepTotals totals : {StepTotals{NAN, 1}, {1, INFINITY}}) {
    for (const Kernel& kernel : both(67, 1)) cases.push_back({.kernel = kernel, .totals = totals});
  }
  for (const int64_t side : {1, 7, 40, 259}) {
    for (const bool first : {false, true})
      add(cases, with_operands(NewtonSchulzFactor{.side = side, .type = type, .normalises = first, .scale = 3}));
  }
  // Its norm is below the least.
  add(cases, with_operands(NewtonSchulzFactor{.side = 9, .type = type, .normalises = true}), 1e-17);
}

template <class K>
Checks<K> update_checks() {
  return {.add_cases = in_each_type<add_muon_kernels>,
          .adjust_inputs = [](const K& k, Inputs& inputs) { inputs.set(k.totals, inputs.test().totals); },
          .tolerance = update_tolerance<K>};
}

// As for any X X^T, the diagonal is positive and the square is of the square's size.
void make_gram_like(const NewtonSchulzFactor& k) {
  const HostArray gram(k.gram, k.type), square(k.square, DType::f32);
  for (int64_t i = 0; i < k.side * k.side; ++i) {
    if (i % (k.side + 1) == 0) gram.set(i, std::abs(gram[i]));
    square.set(i, square[i] * gram[i]);
  }
}

}  // namespace

Checks<MuonDirection> checks(const MuonDirection&) { return update_checks<MuonDirection>(); }
Checks<MuonStep> checks(const MuonStep&) { return update_checks<MuonStep>(); }
Checks<NewtonSchulzFactor> checks(const NewtonSchulzFactor&) {
  return {.add_cases = in_each_type<add_muon_kernels>, .fill_saved = make_gram_like};
}

}  // namespace tessera::check
