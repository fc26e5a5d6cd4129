#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels group_norms(const LineShape& shape, int64_t groups) {
  return each_with_operands(GroupNorm{.shape = shape, .groups = groups, .epsilon = 1e-2F},
                            GroupNormBackward{.shape = shape, .groups = groups});
}

Kernels head_norms(const AttentionShape& shape, const Rotation& rotation) {
  return each_with_operands(HeadNorm{.shape = shape, .epsilon = 1e-2F, .rotation = rotation},
                            HeadNormBackward{.shape = shape, .rotation = rotation});
}

namespace {

void add_group_norms(Cases& cases, DType type) {
  const LineShape aligned{3, 6, 16, type};
  for (const auto& [shape, groups] : {std::pair{LineShape{1, 5, 1, type}, 1},
                                      {aligned, 3},
                                      {{2, 4, 7, type}, 4},
                                      {{5, 6, 1027, type}, 2},
                                      {{2, 70, 3, type}, 1}}) {
    add(cases, group_norms(shape, groups));
  }
  for (int bits = 1; bits < 7; ++bits) {
    add(cases, with_operands(GroupNormBackward{.shape = aligned,
                                               .groups = 2,
                                               .dx = present_if((bits & 1) != 0),
                                               .dgain = present_if((bits & 2) != 0),
                                               .dbias = present_if((bits & 4) != 0)}));
  }
  add_unaligned(cases, group_norms(aligned, 2));
}

void add_head_norms(Cases& cases, DType type) {
  constexpr Rotation none = {omitted, omitted};
  const AttentionShape aligned{2, 3, 4, 2, 64, type};
  for (const AttentionShape& shape :
       {AttentionShape{1, 1, 1, 1, 2, type}, {3, 17, 3, 1, 6, type}, {2, 21, 2, 1, 130, type}, aligned}) {
    add(cases, head_norms(shape, none));
    add(cases, head_norms(shape));
  }
  for (int bits = 1; bits < 7; ++bits) {
    add(cases, with_operands(HeadNormBackward{.shape = aligned,
                                              .dx = present_if((bits & 1) != 0),
                                              .dquery_gain = present_if((bits & 2) != 0),
                                              .dkey_gain = present_if((bits & 4) != 0),
                                              .rotation = none}));
  }
  add(cases, head_norms(aligned, {.position_limit = 9}));
  add(cases,
      each_with_operands(HeadNorm{.shape = aligned, .epsilon = 1e-2F, .rotation = none, .gain_offset = 1},
                         HeadNormBackward{.shape = aligned, .rotation = {.positions = omitted}, .gain_offset = 1}));
  add_unaligned(cases, head_norms(aligned));
}

void normalise_groups(const GroupNormBackward& k) {
  Bytes unused(k.shape.bytes());
  run_reference(GroupNorm{.shape = k.shape,
                          .groups = k.groups,
                          .epsilon = 1e-5F,
                          .x = k.x,
                          .gain = k.gain,
                          .bias = k.gain,
                          .y = Ref::at(unused.data()),
                          .statistics = k.statistics});
}

void normalise_heads(const HeadNormBackward& k) {
  Bytes unused(k.shape.qkv().bytes());
  run_reference(HeadNorm{.shape = k.shape,
                         .epsilon = 1e-5F,
                         .x = k.x,
                         .query_gain = k.query_gain,
                         .key_gain = k.key_gain,
                         .y = Ref::at(unused.data()),
                         .statistics = k.statistics});
}

// The turned gradient is rounded before the gains' sums, and a rounding may fall the other way.
Tolerance head_gradient_tolerance(const HeadNormBackward& k, const KernelCase&, DType output) {
  return usual_tolerance(k.rotation.table ? k.shape.type : output);
}

}  // namespace

Checks<GroupNorm> checks(const GroupNorm&) {
  return {.add_cases = in_each_type<add_group_norms>, .adjust_inputs = move_x_off_centre};
}

Checks<GroupNormBackward> checks(const GroupNormBackward&) {
  return {
      .add_cases = in_each_type<add_group_norms>, .adjust_inputs = move_x_off_centre, .fill_saved = normalise_groups};
}

Checks<HeadNorm> checks(const HeadNorm&) {
  return {.add_cases = in_each_type<add_head_norms>, .adjust_inputs = move_x_off_centre};
}

Checks<HeadNormBackward> checks(const HeadNormBackward&) {
  return {.add_cases = in_each_type<add_head_norms>,
          .adjust_inputs = move_x_off_centre,
          .fill_saved = normalise_heads,
          .tolerance = head_gradient_tolerance};
}

}  // namespace tessera::check
