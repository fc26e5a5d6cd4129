#include "../checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels batch_norms(const LineShape& shape, int64_t groups, Fusion fusion) {
  const bool fused = fusion == Fusion::fused;
  const GroupedBatch batch{shape, groups};
  return each_with_operands(
      BatchSums{.batch = batch, .dy = omitted, .statistics = omitted, .dgain = omitted, .dbias = omitted},
      BatchNorm{.batch = batch, .residual = present_if(fused), .rectified = fused}, BatchSums{.batch = batch},
      BatchNormBackward{.batch = batch});
}

namespace {

void add_batch_norms(Cases& cases, DType type) {
  add_line_cases(cases, type, [](const LineShape& shape) { return batch_norms(shape, 1, Fusion::plain); });
  add(cases, batch_norms({9, 5, 40, type}, 4, Fusion::fused));
  add_unaligned(cases, batch_norms({4, 3, 16, type}, 2, Fusion::fused));
  add(cases, with_operands(BatchNormBackward{.batch = {{3, 6, 21, type}, 3}, .pooled = true}));
  const GroupedBatch alone{.shape = {3, 5, 7, type}, .members = omitted};
  add(cases, each_with_operands(BatchNorm{.batch = alone, .residual = omitted}, BatchNormBackward{.batch = alone},
                                BatchSums{.batch = alone, .dgain = omitted}));
}

void add_batch_statistics(Cases& cases) {
  for (const int64_t channels : {1, 300}) {
    add(cases,
        each_with_operands(BatchStatistics{.entries = channels, .epsilon = 1e-2F, .mean = omitted, .variance = omitted},
                           BatchStatistics{.entries = channels, .epsilon = 1e-2F, .sums = omitted},
                           RunningStatistics{.groups = 4, .channels = channels, .momentum = 0.3F}));
  }
}

void add_pools(Cases& cases) {
  add(cases, each_with_operands(PoolSums{3, 6, 2}, PoolSums{2, 300, 150, present, omitted}));
}

template <class K>
void add_padding_sample(const K& k, Inputs& inputs) {
  move_x_off_centre(k, inputs);
  if (k.batch.members && k.batch.shape.outer > 1) inputs.indices(k.batch.members)[1] = unscored;
}

// Turns random numbers into the sums of none, one or several values.
void make_sums_consistent(const Ref& bound, int64_t entries) {
  for (int64_t entry = 0; entry < entries; ++entry) {
    ChannelSums& sums = bound.as<ChannelSums>()[entry];
    const auto count = static_cast<double>((entry + 2) % 7);
    const double mean = sums.first, variance = count > 1 ? sums.second * sums.second : 0;
    sums = {count, count * mean, count * (variance + mean * mean)};
  }
}

void fill_moments(const BatchStatistics& k) {
  if (k.sums) return make_sums_consistent(k.sums, k.entries);
  for (float& variance : std::span(k.variance.as<float>(), k.entries)) variance *= variance;
}

void fill_group_sums(const RunningStatistics& k) { make_sums_consistent(k.sums, k.groups * k.channels); }

}  // namespace

Checks<BatchSums> checks(const BatchSums&) {
  return {.add_cases = in_each_type<add_batch_norms>, .adjust_inputs = add_padding_sample};
}

Checks<PoolSums> checks(const PoolSums&) { return {.add_cases = add_pools}; }

Checks<BatchStatistics> checks(const BatchStatistics&) {
  return {.add_cases = add_batch_statistics, .fill_saved = fill_moments};
}

Checks<RunningStatistics> checks(const RunningStatistics&) {
  return {.add_cases = add_batch_statistics, .fill_saved = fill_group_sums};
}

Checks<BatchNorm> checks(const BatchNorm&) {
  return {.add_cases = in_each_type<add_batch_norms>, .adjust_inputs = add_padding_sample};
}

Checks<BatchNormBackward> checks(const BatchNormBackward&) {
  return {.add_cases = in_each_type<add_batch_norms>, .adjust_inputs = add_padding_sample};
}

}  // namespace tessera::check
