#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels elementwise_kernels(int64_t rows, int64_t columns, DType type) {
  const int64_t count = rows * columns;
  const DType other = is_bf16(type) ? DType::f32 : DType::bf16;
  return each_with_operands(
      Convert{.count = count, .in_type = other, .out_type = type}, Add{.count = count, .type = type, .b_type = type},
      Add{.count = count, .type = other, .b_type = type}, AddChannels{.shape = {rows, columns, 1, type}});
}

Dropout dropout(int64_t samples, int64_t rows, int64_t columns, float rate, DType type) {
  return with_operands(Dropout{.samples = samples,
                               .rows = rows,
                               .columns = columns,
                               .whole_columns = columns,
                               .rate = rate,
                               .type = type,
                               .row_part = omitted,
                               .column_part = omitted});
}

Dropout shard_of(Dropout local, int64_t whole_columns) {
  local.whole_columns = whole_columns;
  local.row_part = local.column_part = present;
  return local;
}

namespace {

void add_zeros(Cases& cases) {
  for (const int64_t bytes : {1, 7, 64, 1027, 70004}) add(cases, with_operands(Zero{.bytes = bytes}));
  add_unaligned(cases, with_operands(Zero{.bytes = 96}));
}

void add_elementwise(Cases& cases, DType type) {
  add_row_cases(cases, type, elementwise_kernels);
  add_row_cases(cases, type, [](int64_t rows, int64_t columns, DType real) {
    return each_with_operands(Convert{.count = rows * columns, .in_type = real, .out_type = real});
  });
  add_line_cases(cases, type, [](const LineShape& shape) { return each_with_operands(AddChannels{.shape = shape}); });
}

void add_dropouts(Cases& cases, DType type) {
  add_row_cases(cases, type, [](int64_t rows, int64_t columns, DType real) {
    return Kernels{dropout(rows, 1, columns, 0.25F, real)};
  });
  for (const float rate : {0.0F, 0.1F, 0.9F}) add(cases, dropout(4, 5, 50, rate, type));
  add_unaligned(cases, dropout(3, 4, 12, 0.5F, type));
  // Rows of a shard start at every place in a quad of random words, and some have several of the CPU's blocks.
  for (const auto& [columns, whole_columns] : {Sizes{1, 3}, {7, 7}, {7, 21}, {8, 8}, {8, 26}, {16, 48}, {515, 1545}}) {
    const Dropout shard = shard_of(dropout(2, 5, columns, 0.25F, type), whole_columns);
    const auto last = static_cast<int32_t>(whole_columns / columns - 1);
    cases.push_back({.kernel = shard, .part = last});
    cases.push_back({.kernel = shard, .in_place = true, .part = last / 2, .row_part = 3});
  }
  // Elements numbered beyond 2^32.
  cases.push_back({.kernel = shard_of(dropout(2, 3, 8, 0.5F, type), 1 << 20), .part = 9, .row_part = 1 << 14});
}

void set_row_part(const Dropout& k, Inputs& inputs) { inputs.set(k.row_part, inputs.test().row_part); }

void add_scales(Cases& cases, DType type) {
  add_row_cases(cases, type, [](int64_t rows, int64_t columns, DType real) {
    return each_with_operands(Scale{.count = rows * columns, .type = real, .factor = -1.7F});
  });
}

}  // namespace

Checks<Scale> checks(const Scale&) { return {.add_cases = in_each_type<add_scales>}; }

Checks<Zero> checks(const Zero&) { return {.add_cases = add_zeros}; }
Checks<Convert> checks(const Convert&) { return {.add_cases = in_each_type<add_elementwise>, .tolerance = exact}; }
Checks<Add> checks(const Add&) { return {.add_cases = in_each_type<add_elementwise>}; }
Checks<AddChannels> checks(const AddChannels&) { return {.add_cases = in_each_type<add_elementwise>}; }

Checks<Dropout> checks(const Dropout&) {
  return {.add_cases = in_each_type<add_dropouts>, .adjust_inputs = set_row_part};
}

}  // namespace tessera::check
