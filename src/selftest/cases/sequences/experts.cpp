#include "../checks.hpp"
#include "tessera/core/random.hpp"

namespace tessera::check {

using namespace kernels;

Kernels expert_kernels(const Dispatch& dispatch, int64_t width, int64_t hidden, DType type) {
  Kernels list = each_with_operands(SortChoices{dispatch}, SpreadTokens{dispatch, false, width, type},
                                    SpreadTokens{dispatch, true, width, type},
                                    ExpertGate{.dispatch = dispatch,
                                               .function = ActivationFunction::silu,
                                               .width = hidden,
                                               .type = type,
                                               .dy = omitted,
                                               .dx = omitted,
                                               .dweights = omitted},
                                    ExpertGate{dispatch, ActivationFunction::silu, hidden, type});
  for (const auto result : {GroupedMatmul::Result::y, GroupedMatmul::Result::x, GroupedMatmul::Result::weight})
    list.emplace_back(with_operands(GroupedMatmul{dispatch, result, width, hidden, type}));
  return list;
}

namespace {

void add_routes(Cases& cases, DType type) {
  for (const auto& [experts, active] : {Sizes{1, 1}, {5, 2}, {40, 7}}) {
    for (const bool normalizes : {false, true}) {
      if (type == DType::f32) add(cases, with_operands(Route{19, experts, active, normalizes}));
      add(cases, with_operands(RouteBackward{3, 7, experts, normalizes, 0.5F, type}));
    }
    if (type != DType::f32) continue;
    for (const auto& [slopes, loads, counts] : {std::array{present, omitted, omitted},
                                                {omitted, present, omitted},
                                                {omitted, omitted, present},
                                                {present, omitted, present}})
      add(cases,
          with_operands(Balance{3, 9 * active, experts, present, present, present, slopes, slopes, loads, counts}));
  }
}

void add_experts(Cases& cases, DType type) {
  add(cases, expert_kernels({1, 1, 1, 1}, 3, 2, type));
  add(cases, expert_kernels({37, 5, 2, 74}, 7, 35, type));
  add(cases, expert_kernels({150, 4, 3, 300}, 40, 24, type));
  add(cases, with_operands(SortChoices{{700, 9, 4, 1400}}));
  add(cases, with_operands(SpreadTokens{{3, 2, 2, 6}, true, 300, type}));
  add(cases, with_operands(ExpertGate{{9, 3, 2, 18}, ActivationFunction::gelu_tanh, 48, type}));
}

void make_ties(const Route& k, Inputs& inputs) {
  inputs.transform(k.logits, [](double x) { return std::round(2 * x) / 2; });
}

template <class K>
void choose_some(const K& k, Inputs& inputs) {
  inputs.transform(k.weights, [](double x) { return x > 0.2 ? x : 0; });
}

void choose_and_count(const Balance& k, Inputs& inputs) {
  choose_some(k, inputs);
  if (k.counts && k.slopes) inputs.transform(k.counts, [](double x) { return std::round(9 * std::abs(x)); });
}

// The second expert gets no token, and the first gets most.
void route_unevenly(const Dispatch& dispatch) {
  std::vector<float> weights(dispatch.tokens * dispatch.experts);
  fill_normal(1, 1, 0, weights);
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    const int64_t expert = i % dispatch.experts;
    if (expert == 1 || weights[i] < (expert == 0 ? -1.5F : 0.0F)) weights[i] = 0;
  }
  run_reference(SortChoices{dispatch, Ref::at(weights.data())});
}

// The rows that the routing leaves unused keep these zeros.
template <class K>
void route_and_clear(const K& k) {
  route_unevenly(k.dispatch);
  K::operands(k, [](const char*, const Ref& ref, Access access, const Elements& elements) {
    if (ref && access == Access::write) std::memset(ref.address, 0, elements.bytes());
  });
}

Tolerance grouped_tolerance(const GroupedMatmul& k, const KernelCase&, DType output) {
  return sum_tolerance(output, k.sizes(k.dispatch.tokens).k, k.type);
}

}  // namespace

Checks<Route> checks(const Route&) { return {.add_cases = in_each_type<add_routes>, .adjust_inputs = make_ties}; }
Checks<Balance> checks(const Balance&) {
  return {.add_cases = in_each_type<add_routes>,
          .adjust_inputs = choose_and_count,
          .tolerance = [](const Balance&, const KernelCase&, DType) { return usual_tolerance(DType::f32); }};
}
Checks<RouteBackward> checks(const RouteBackward&) {
  return {.add_cases = in_each_type<add_routes>, .adjust_inputs = choose_some};
}
Checks<SortChoices> checks(const SortChoices&) {
  return {.add_cases = in_each_type<add_experts>, .adjust_inputs = choose_some, .tolerance = exact};
}
Checks<SpreadTokens> checks(const SpreadTokens&) {
  return {.add_cases = in_each_type<add_experts>, .fill_saved = route_and_clear};
}
Checks<GroupedMatmul> checks(const GroupedMatmul&) {
  return {.add_cases = in_each_type<add_experts>, .fill_saved = route_and_clear, .tolerance = grouped_tolerance};
}
Checks<ExpertGate> checks(const ExpertGate&) {
  return {.add_cases = in_each_type<add_experts>, .fill_saved = route_and_clear};
}

}  // namespace tessera::check
