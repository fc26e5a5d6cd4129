#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

namespace {

void add_formulas(Cases& cases, DType type) {
  using Kind = Formula::Kind;
  for (const Formula& formula : {Formula{Kind::affine, -1.5F, 0.25F},
                                 {Kind::power, 3},
                                 {Kind::power, -0.5F},
                                 {Kind::power, 0},
                                 {Kind::clamp, -0.5F, 1},
                                 {Kind::elu, 0.7F},
                                 {Kind::softplus, 9},
                                 {Kind::exp},
                                 {Kind::log},
                                 {Kind::abs},
                                 {Kind::sin},
                                 {Kind::cos}}) {
    for (const Ref& dy : {omitted, present})
      add(cases, with_operands(
                     Pointwise{.formula = formula, .count = 1027, .type = type, .dy = dy, .sample_groups = omitted}));
  }
  add(cases, with_operands(Pointwise{.formula = {Kind::log}, .count = 5 * 37, .type = type, .samples = 5}));
}

void keep_within_domain(const Pointwise& k, Inputs& inputs) {
  if (k.sample_groups) inputs.indices(k.sample_groups).back() = unscored;
  const auto [kind, p, q] = k.formula;
  if (kind == Formula::Kind::log || (kind == Formula::Kind::power && (p < 0 || p != std::round(p))))
    inputs.transform(k.x, [](double x) { return std::abs(x) + 0.25; });
}

}  // namespace

Checks<Pointwise> checks(const Pointwise&) {
  return {.add_cases = in_each_type<add_formulas>, .adjust_inputs = keep_within_domain};
}

}  // namespace tessera::check
