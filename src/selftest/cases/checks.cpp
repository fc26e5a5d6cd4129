#include "checks.hpp"

#include <numeric>

#include <cmath>

namespace tessera::check {

Tolerance usual_tolerance(DType output, double growth) {
  switch (output) {
    case DType::bf16: return {bf16_rounding, 3 * bf16_rounding};
    case DType::f32:
    case DType::f64: return {1e-5 + growth, 16 * (1e-5 + growth)};
    case DType::i32: return {};
    // The few values whose bf16 rounding differs may then round to the next 8-bit one.
    case DType::e4m3: return {1e-2, 0.13};
  }
  unsupported(output);
}

Tolerance sum_tolerance(DType output, int64_t terms, DType factors) {
  const auto count = static_cast<double>(terms);
  // Hopper adds 8-bit products in about 14 bits, and only every few of those sums in fp32.
  if (factors == DType::e4m3) return usual_tolerance(output, 0x1p-11 + f32_rounding * count / 8);
  // Tensor cores truncate their sums, so those errors add up and do not average out.
  return usual_tolerance(output, f32_rounding * (is_bf16(factors) ? count / 8 : std::sqrt(count)));
}

void add(Cases& cases, const Kernel& kernel, double deviation) {
  cases.push_back({.kernel = kernel, .deviation = deviation});
  if (in_place_pair(kernel)) cases.push_back({.kernel = kernel, .in_place = true, .deviation = deviation});
}

void add(Cases& cases, const Kernels& list, double deviation) {
  for (const Kernel& kernel : list) add(cases, kernel, deviation);
}

void add_unaligned(Cases& cases, const Kernel& kernel, int32_t part) {
  for (const Operand& operand : operands_of(kernel))
    cases.push_back({.kernel = kernel, .shifted = operand.name, .part = part});
}

void add_unaligned(Cases& cases, const Kernels& list) {
  for (const Kernel& kernel : list) add_unaligned(cases, kernel);
}

void add_row_cases(Cases& cases, DType type, Kernels (*make)(int64_t, int64_t, DType)) {
  for (const auto& [rows, columns] : {Sizes{1, 1}, {1, 7}, {3, 12}, {5, 64}, {7, 1027}, {67, 520}}) {
    add(cases, make(rows, columns, type));
  }
  add(cases, make(3, 48, type), 50);
  add_unaligned(cases, make(3, 48, type));
}

void add_line_cases(Cases& cases, DType type, Kernels (*make)(const kernels::LineShape&)) {
  for (const kernels::LineShape& shape : {kernels::LineShape{1, 1, 1, type},
                                          {23, 10, 1, type},
                                          {3, 5, 7, type},
                                          {9, 2051, 1, type},
                                          {2, 3, 3000, type},
                                          {2, 130, 3, type}}) {
    add(cases, make(shape));
  }
  add(cases, make({9, 12, 8, type}), 50);
  add_unaligned(cases, make({2, 4, 16, type}));
}

void mark_documents(std::span<int32_t> positions, int64_t sequence) {
  for (int64_t sample = 0; sample < std::ssize(positions) / sequence; ++sample) {
    const std::span<int32_t> row = positions.subspan(sample * sequence, sequence);
    for (int64_t start = 0, document = sample; start < sequence; ++document) {
      const int64_t longest = document % 3 == 2 ? 3 : std::max<int64_t>(sequence * 2 / 3, 1);
      const int64_t length = std::min(1 + row[start] % longest, sequence - start);
      std::iota(row.begin() + start, row.begin() + start + length, 0);
      start += length;
    }
    row.back() = 0;
  }
}

void vary_targets(std::span<int32_t> targets, int64_t classes) {
  targets.front() = static_cast<int32_t>(classes - 1);
  for (size_t r = 1; r < targets.size(); r += 7) targets[r] = unscored;
  if (targets.size() > 3) targets[3] = 0;
}

void round_to_halves(const Ref& bound, const kernels::LineShape& shape) {
  const HostArray array(bound, shape.type);
  for (int64_t i = 0; i < shape.elements(); ++i) array.set(i, std::round(2 * array[i]) / 2);
}

}  // namespace tessera::check
