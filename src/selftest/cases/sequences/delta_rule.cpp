#include "../checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels delta_rules(const DeltaShape& shape, bool packed) {
  const DeltaInputs in{.shape = shape, .positions = present_if(packed)};
  return each_with_operands(DeltaRule{in}, DeltaRuleBackward{in});
}

namespace {

void add_delta_rules(Cases& cases, DType type) {
  const DeltaShape odd{2, 133, 1, 2, 6, 5, type};
  for (const DeltaShape& shape :
       {DeltaShape{1, 3, 1, 1, 2, 1, type}, {3, 17, 2, 3, 3, 18, type}, {1, 64, 1, 1, 40, 33, type}, odd})
    add(cases, delta_rules(shape, false));
  add(cases, delta_rules(odd, true));
  add(cases, delta_rules({1, 260, 2, 1, 4, 4, type}, true));
  add(cases, with_operands(DeltaRule{.in = {.shape = odd, .positions = omitted}, .states = omitted}));
}

// Some heads remember several chunks, and others a few tokens.
template <class K>
void choose_memories(const K& k, Inputs& inputs) {
  inputs.transform(k.in.log_rate, [](double x) { return 1.5 * x - 3; });
  if (k.in.positions) mark_documents(inputs.indices(k.in.positions), k.in.shape.sequence);
}

void save_states(const DeltaRuleBackward& k) {
  Bytes unused(k.in.shape.out().bytes());
  run_reference(DeltaRule{.in = k.in, .out = Ref::at(unused.data()), .states = k.states});
}

// Each result passes through several products over a chunk.
template <class K>
Tolerance chunk_tolerance(const K&, const KernelCase&, DType output) {
  return usual_tolerance(output, DeltaShape::chunk * f32_rounding);
}

}  // namespace

Checks<DeltaRule> checks(const DeltaRule&) {
  return {.add_cases = in_each_type<add_delta_rules>, .adjust_inputs = choose_memories, .tolerance = chunk_tolerance};
}

Checks<DeltaRuleBackward> checks(const DeltaRuleBackward&) {
  return {.add_cases = in_each_type<add_delta_rules>,
          .adjust_inputs = choose_memories,
          .fill_saved = save_states,
          .tolerance = chunk_tolerance};
}

}  // namespace tessera::check
