#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

Kernels piece_kernels(const Interleaving& shape) {
  return each_with_operands(Regroup{.shape = shape, .to_parts = true}, Regroup{.shape = shape}, Slice{.shape = shape});
}

namespace {

void add_pieces(Cases& cases) {
  const Interleaving aligned{5, 3, {64, 16, 32}};
  for (const Interleaving& shape : {Interleaving{1, 1, {2}},
                                    {1, 3, {20006}},
                                    {7, 2, {6}},
                                    {3, 4, {10, 2, 14, 4}},
                                    {4, 2, {16, 8, 8}},
                                    {2, 3, {32, 0, 16}},
                                    {67, 2, {256, 48, 48, 16}},
                                    aligned}) {
    const auto last = static_cast<int32_t>(shape.parts - 1);
    for (const Kernel& kernel : piece_kernels(shape)) {
      cases.push_back({.kernel = kernel, .part = std::holds_alternative<Slice>(kernel) ? last : 0});
      if (shape == aligned) add_unaligned(cases, kernel);
    }
  }
  add(cases, with_operands(Slice{.shape = aligned, .part = omitted}));
}

void add_joins_and_crops(Cases& cases) {
  const auto crop = [](int64_t rows, int64_t in_bytes, Range kept) {
    return with_operands(CropRows{.rows = rows, .in_bytes = in_bytes, .offset = kept.begin, .out_bytes = kept.size()});
  };
  for (const auto& [left, right] : {Sizes{2, 2}, {6, 20006}, {32, 8}, {48, 16}}) {
    for (const int64_t rows : {1, 5}) {
      add(cases, with_operands(JoinRows{.rows = rows, .left_bytes = left, .right_bytes = right}));
      add(cases, crop(rows, left + right, {0, left}));
      add(cases, crop(rows, left + right, {left, left + right}));
    }
  }
  add(cases, crop(3, 48, {8, 24}));
  add_unaligned(cases, with_operands(JoinRows{.rows = 3, .left_bytes = 32, .right_bytes = 16}));
  add_unaligned(cases, crop(3, 64, {16, 48}));
}

void add_keep_firsts(Cases& cases) {
  for (const int64_t bytes : {2, 14, 64, 2054, 70004}) {
    for (const int32_t part : {0, 2})
      cases.push_back({.kernel = with_operands(KeepFirst{.bytes = bytes}), .part = part});
  }
  add(cases, with_operands(KeepFirst{.bytes = 96, .part = omitted}));
  add_unaligned(cases, with_operands(KeepFirst{.bytes = 96}), 1);
}

}  // namespace

Checks<Regroup> checks(const Regroup&) { return {.add_cases = add_pieces}; }
Checks<Slice> checks(const Slice&) { return {.add_cases = add_pieces}; }
Checks<KeepFirst> checks(const KeepFirst&) { return {.add_cases = add_keep_firsts}; }
Checks<JoinRows> checks(const JoinRows&) { return {.add_cases = add_joins_and_crops}; }
Checks<CropRows> checks(const CropRows&) { return {.add_cases = add_joins_and_crops}; }

}  // namespace tessera::check
