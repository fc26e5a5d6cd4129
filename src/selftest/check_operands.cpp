#include "check_operands.hpp"

#include <algorithm>
#include <cstring>

#include "cases/checks.hpp"
#include "tessera/core/random.hpp"
#include "tessera/kernels/fp8_scalar.hpp"

namespace tessera::check {
namespace {

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

Bytes random_indices(uint64_t key, const Elements& elements) {
  std::vector<int32_t> values(elements.count);
  for (int64_t i = 0; i < elements.count; ++i)
    values[i] = static_cast<int32_t>(random_words(key, i, 0).word[0] % elements.limit);
  return bytes_of(values);
}

Bytes random_reals(uint64_t key, DType type, int64_t bytes, double deviation) {
  std::vector<float> normals(bytes / size_of(type));
  fill_normal(key, deviation, 0, normals);
  Bytes values(bytes);
  const HostArray array(values.data(), type);
#pragma omp parallel for if (normals.size() > 16384)
  for (int64_t i = 0; i < std::ssize(normals); ++i) array.set(i, normals[i]);
  return values;
}

// Its elements are about 1. One that is cut short has no scales.
Bytes random_fp8(uint64_t key, const Fp8Matrix& matrix, int64_t bytes) {
  std::vector<float> normals(std::min(matrix.rows * matrix.columns, bytes));
  fill_normal(key, 32, 0, normals);
  Bytes values(normals.size());
  std::ranges::transform(normals, values.begin(), [](float value) { return std::byte{scalar::to_e4m3(value)}; });
  if (bytes < matrix.bytes()) return values;
  const Bytes scales = bytes_of(random_fp8_scales(key, (bytes - std::ssize(values)) / size_of(DType::f32)));
  values.insert(values.end(), scales.begin(), scales.end());
  return values;
}

Bytes random_operand(const KernelCase& test, const Operand& operand, int64_t byte_limit) {
  const uint64_t key = random_key(random_key(0, test.name()), operand.name);
  const int64_t bytes = std::min(operand.bytes, byte_limit);
  if (operand.access == Access::write) return poison(operand.ref.slot, bytes);
  switch (operand.elements.content) {
    case Content::index: return random_indices(key, operand.elements);
    case Content::part: return bytes_of<int32_t>({test.part});
    // The learning rate is so large that an error in the update shows in the weights.
    case Content::step_values: return bytes_of<StepValues>({{7, 0.5F, 1.9F, 1.8F, 0.125F, 0.25F}});
    case Content::fp8: return random_fp8(key, operand.elements.matrix, bytes);
    case Content::range: return bytes_of<Fp8Range>({{.scale = 0x1p-5F, .largest = 0.5F}});
    case Content::real:
    case Content::bytes:
    case Content::scalars: break;
  }
  return random_reals(key, operand.elements.type, bytes, test.deviation);
}

}  // namespace

std::vector<float> random_fp8_scales(uint64_t key, int64_t count) {
  std::vector<float> scales(count);
  for (int64_t i = 0; i < count; ++i)
    scales[i] = 0x1p-7F * static_cast<float>(1 << random_words(key, i, 1).word[0] % 4);
  return scales;
}

Kernel with_slots(Kernel kernel, bool in_place) {
  int32_t next = 0;
  rewrite_operands(kernel, [&](const Operand&) { return Ref{.slot = next++}; });
  if (const auto pair = in_place_pair(kernel); pair && in_place) {
    rewrite_operands(kernel, [&](const Operand& o) { return o.ref == pair->second ? pair->first : o.ref; });
  }
  return kernel;
}

Kernel bound_to(Kernel kernel, std::vector<Bytes>& slots) {
  rewrite_operands(kernel, [&](const Operand& operand) { return Ref::at(slots[operand.ref.slot].data()); });
  return kernel;
}

Bytes poison(int slot, int64_t bytes) {
  const auto word = static_cast<uint16_t>(0xff81 + slot);
  Bytes values(bytes + 1);
  for (int64_t i = 0; i < bytes; i += 2) std::memcpy(&values[i], &word, sizeof word);
  values.pop_back();
  return values;
}

Inputs::Inputs(const KernelCase& test, int64_t byte_limit)
    : test_(test), operands_(operands_of(with_slots(test.kernel, test.in_place))), slots_(operands_.size()) {
  for (const Operand& operand : operands_) {
    if (slots_[operand.ref.slot].empty()) slots_[operand.ref.slot] = random_operand(test, operand, byte_limit);
  }
}

std::span<int32_t> Inputs::indices(const Ref& operand) {
  Bytes& bytes = slots_.at(operand.slot);
  return {reinterpret_cast<int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t)};
}

void Inputs::transform(const Ref& operand, double (*function)(double)) {
  if (!operand) return;
  const DType type = operands_.at(operand.slot).elements.type;
  const HostArray array(slots_[operand.slot].data(), type);
  const int64_t count = std::ssize(slots_[operand.slot]) / size_of(type);
#pragma omp parallel for if (count > 16384)
  for (int64_t i = 0; i < count; ++i) array.set(i, function(array[i]));
}

std::vector<Bytes> random_operands(const KernelCase& test, int64_t byte_limit) {
  Inputs inputs(test, byte_limit);
  std::visit(
      [&]<class K>(const K& k) {
        if (const auto adjust = checks_of<K>().adjust_inputs) adjust(k, inputs);
      },
      with_slots(test.kernel, test.in_place));
  return inputs.release();
}

void fill_saved_values(const Kernel& bound) {
  std::visit(
      []<class K>(const K& k) {
        if (const auto fill = checks_of<K>().fill_saved) fill(k);
      },
      bound);
}

}  // namespace tessera::check
