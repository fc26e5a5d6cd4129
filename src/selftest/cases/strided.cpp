#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

namespace {

StridedLoops nest_of(std::initializer_list<StridedLoops::Loop> loops) {
  StridedLoops nest;
  for (const StridedLoops::Loop& loop : loops) nest.push(loop);
  return nest;
}

void add_broadcasts(Cases& cases, DType type) {
  const StridedLoops by_channel = nest_of({{3, 80, 0}, {5, 16, 1}, {16, 1, 0}});
  for (const StridedLoops& loops : {nest_of({}), by_channel, nest_of({{7, 33, 0}, {33, 1, 1}}), nest_of({{9001, 1, 0}}),
                                    nest_of({{5, 1, 0}, {3, 0, 7}, {7, 0, 1}})}) {
    add(cases, each_with_operands(Broadcast{.loops = loops, .type = type},
                                  Broadcast{.loops = loops, .type = type, .multiplies = true, .factor = 0.5F}));
  }
  // Repetitions, transposes and a permutation of eight axes.
  for (const StridedLoops& loops :
       {nest_of({{6, 1}, {40, 0}}), nest_of({{2, 70 * 19}, {70, 1}, {19, 70}}), nest_of({{3, 1}, {2, 3}}),
        nest_of({{2, 1}, {2, 4}, {2, 16}, {2, 64}, {2, 2}, {2, 8}, {2, 32}, {3, 128}})}) {
    for (const float factor : {1.0F, 0.25F})
      add(cases, with_operands(Broadcast{.loops = loops, .type = type, .factor = factor, .b = omitted}));
  }
  add_unaligned(cases, with_operands(Broadcast{.loops = by_channel, .type = type}));
}

void add_reductions(Cases& cases, DType type) {
  using Loops = std::pair<StridedLoops, StridedLoops>;
  for (const auto& [kept, summed] : {Loops{nest_of({{5, 1, 1}}), nest_of({})},
                                     {nest_of({{6, 49, 49}}), nest_of({{49, 1, 1}})},
                                     {nest_of({{3, 2050, 1}}), nest_of({{2, 6150, 0}, {2050, 1, 0}})},
                                     {nest_of({{2, 2100, 0}, {300, 1, 1}}), nest_of({{7, 300, 300}})},
                                     {nest_of({{3, 1, 0}}), nest_of({{400, 3, 1}})}}) {
    add(cases, each_with_operands(Reduce{.kept = kept, .summed = summed, .type = type},
                                  Reduce{.kept = kept, .summed = summed, .type = type, .factor = 0.1F, .b = omitted}));
  }
}

// A sum that cancels has no meaningful relative error.
void move_factors_off_centre(const Reduce& k, Inputs& inputs) {
  for (const Ref& factors : {k.a, k.b}) inputs.transform(factors, [](double factor) { return factor + 0.5; });
}

}  // namespace

Checks<Broadcast> checks(const Broadcast&) { return {.add_cases = in_each_type<add_broadcasts>}; }
Checks<Reduce> checks(const Reduce&) {
  return {.add_cases = in_each_type<add_reductions>, .adjust_inputs = move_factors_off_centre};
}

}  // namespace tessera::check
