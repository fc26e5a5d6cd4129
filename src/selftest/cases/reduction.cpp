#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

namespace {

void add_channel_sums(Cases& cases, DType type) {
  for (const auto& [rows, columns] : {Sizes{1, 3}, {7, 5}, {33, 12}, {1031, 64}, {70, 1027}, {3, 4104}}) {
    add(cases, with_operands(ChannelSum{.shape = {rows, columns, 1, type}}));
  }
  add_unaligned(cases, with_operands(ChannelSum{.shape = {9, 48, 1, type}}));
  add_line_cases(cases, type, [](const LineShape& shape) { return each_with_operands(ChannelSum{.shape = shape}); });
}

void add_sums(Cases& cases) {
  for (const int64_t count : {1, 7, 64, 1027, 70004}) {
    add(cases, each_with_operands(Sum{.count = count}, Sum{.count = count, .squares = true}));
  }
  add_unaligned(cases, with_operands(Sum{.count = 96, .squares = true}));
}

// A sum that cancels has no meaningful relative error.
void move_terms_off_centre(const Sum& k, Inputs& inputs) {
  for (const Ref& terms : {k.in, k.total}) inputs.transform(terms, [](double term) { return term + 0.5; });
}

}  // namespace

Checks<ChannelSum> checks(const ChannelSum&) { return {.add_cases = in_each_type<add_channel_sums>}; }
Checks<Sum> checks(const Sum&) { return {.add_cases = add_sums, .adjust_inputs = move_terms_off_centre}; }

}  // namespace tessera::check
