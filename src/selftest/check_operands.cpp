#include "check_operands.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "tessera/core/overloaded.hpp"
#include "tessera/core/random.hpp"
#include "tessera/device/reference.hpp"

namespace tessera::check {
namespace {

using namespace kernels;

bool among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

std::vector<int32_t> random_integers(uint64_t key, int64_t count, int64_t end) {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>(random_words(key, i, 0).word[0] % end);
  return values;
}

// Some belong to other shards, and the first few lie on either side of the shard's edges.
template <class Embedding>
std::vector<int32_t> random_ids(uint64_t key, const Embedding& k, int64_t part) {
  const int64_t first = part * k.rows, end = first + k.rows;
  std::vector<int32_t> ids = random_integers(key, k.tokens, end + 2);
  const std::vector<int64_t> edges = {end - 1, end, first, std::max<int64_t>(first - 1, 0)};
  for (size_t i = 0; i < std::min(ids.size(), edges.size()); ++i) ids[i] = static_cast<int32_t>(edges[i]);
  return ids;
}

std::vector<int32_t> sorted_order(const std::vector<int32_t>& ids) {
  std::vector<int32_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t token) { return ids[token]; });
  return order;
}

std::vector<int32_t> random_targets(uint64_t key, const CrossEntropy& k, int64_t part) {
  std::vector<int32_t> targets = random_integers(key, k.rows, k.classes);
  targets.front() = static_cast<int32_t>(k.classes - 1);
  for (int64_t r = 1; r < k.rows; r += 7) targets[r] = unscored;
  if (k.rows > 3) targets[3] = 0;
  // On either side of the shard's edges.
  const int64_t first = part * k.columns, end = first + k.columns;
  const std::vector<int64_t> edges = {first - 1, first, end - 1, end};
  for (int64_t r = 4; k.log_sums && r < std::min<int64_t>(k.rows, 8); ++r) {
    targets[r] = static_cast<int32_t>(std::clamp<int64_t>(edges[r - 4], 0, k.classes - 1));
  }
  return targets;
}

std::vector<int32_t> integer_input(const KernelCase& test, const Operand& operand, uint64_t key) {
  const Kernel& kernel = test.kernel;
  if (among(operand.name, {"part", "column_part"})) return {test.part};
  if (among(operand.name, {"row_part"})) return {test.row_part};
  if (const auto* k = std::get_if<Embed>(&kernel)) return random_ids(key, *k, test.part);
  if (const auto* k = std::get_if<CrossEntropy>(&kernel)) return random_targets(key, *k, test.part);
  if (const auto* k = std::get_if<SoftmaxCrossEntropy>(&kernel)) {
    return random_targets(key, {.rows = k->shape.lines(), .classes = k->shape.length}, 0);
  }
  if (const auto* k = std::get_if<MeanSquaredError>(&kernel))
    return random_targets(key, {.rows = k->samples, .classes = 1}, 0);
  if (const auto* k = std::get_if<EmbedBackward>(&kernel)) {
    const std::vector<int32_t> ids = random_ids(key, *k, test.part);
    return among(operand.name, {"ids"}) ? ids : sorted_order(ids);
  }
  return random_integers(key, operand.bytes / size_of(DType::i32), 1 << 20);
}

Bytes real_input(const KernelCase& test, std::string_view name, int64_t bytes, uint64_t seed) {
  const DType type = element_type(test.kernel, name);
  std::vector<float> normals(bytes / size_of(type));
  fill_normal(random_key(seed, name), test.deviation, 0, normals);
  // A norm's mean must matter, and a sum that cancels has no meaningful relative error.
  const double mean = name == "x" || std::holds_alternative<Sum>(test.kernel) ? 0.5 : 0;
  const bool positive = name == "second_moment";
  Bytes values(bytes);
  const HostArray array(values.data(), type);
#pragma omp parallel for if (normals.size() > 16384)
  for (int64_t i = 0; i < std::ssize(normals); ++i) array.set(i, positive ? std::abs(normals[i]) : normals[i] + mean);
  return values;
}

Bytes random_operand(const KernelCase& test, const Operand& operand, int64_t byte_limit) {
  const std::string_view name = operand.name;
  const uint64_t seed = random_key(0, test.name());
  const int64_t bytes = std::min(operand.bytes, byte_limit);
  if (operand.access == Access::write) return poison(operand.ref.slot, bytes);
  // The learning rate is so large that an error in the update shows in the weights.
  if (name == "step") return bytes_of<StepValues>({{7, 0.5F, 1.9F, 1.8F, 0.125F}});
  if (name == "totals") return bytes_of<StepTotals>({test.totals});
  if (name == "key") return bytes_of<uint64_t>({seed});
  if (element_type(test.kernel, name) == DType::i32) return bytes_of(integer_input(test, operand, seed));
  return real_input(test, name, bytes, seed);
}

// The other shards' are the random values that are there, moved to where they matter as much as this shard's.
void fill_log_sums(const CrossEntropy& k) {
  std::vector<float> own(k.rows);
  run_reference(LogSumExp{k.rows, k.columns, k.classes, k.type, k.part, k.logits, Ref::at(own.data())});
  for (int64_t part = 0; part < k.parts; ++part) {
    for (int64_t r = 0; r < k.rows; ++r) {
      float& log_sum = k.log_sums.as<float>()[part * k.rows + r];
      if (std::isfinite(own[r])) log_sum += own[r];
      if (part * k.columns >= k.classes) log_sum = -std::numeric_limits<float>::infinity();
      if (part == part_number(k.part)) log_sum = own[r];
    }
  }
}

// So that the largest of several values is often not the only one.
void round_to_halves(const Ref& values, const LineShape& shape) {
  const HostArray array(values, shape.type);
  for (int64_t i = 0; i < shape.elements(); ++i) array.set(i, std::round(2 * array[i]) / 2);
}

void fill_network_values(const Kernel& bound) {
  if (const auto* k = std::get_if<SoftmaxCrossEntropy>(&bound)) round_to_halves(k->logits, k->shape);
  if (const auto* k = std::get_if<PoolingBackward>(&bound); k != nullptr && k->maximum) {
    round_to_halves(k->x, k->shape.x());
    if (k->rectified)
      run_reference(Activate{ActivationFunction::relu, k->shape.x().elements(), k->shape.type, k->x, k->x});
    run_reference(Pooling{k->shape, true, k->x, k->y});
  }
  if (const auto* k = std::get_if<GroupNormBackward>(&bound)) {
    Bytes unused(k->shape.bytes());
    run_reference(GroupNorm{k->shape, k->groups, 1e-5F, k->x, k->gain, k->gain, Ref::at(unused.data()), k->statistics});
  }
  if (const auto* k = std::get_if<HeadNormBackward>(&bound)) {
    Bytes unused(k->shape.qkv_bytes());
    run_reference(HeadNorm{k->shape, 1e-5F, k->x, k->query_gain, k->key_gain, Ref::at(unused.data()), k->statistics});
  }
}

}  // namespace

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

bool moves_bytes(const Kernel& kernel) {
  return std::holds_alternative<Zero>(kernel) || std::holds_alternative<Regroup>(kernel) ||
         std::holds_alternative<Slice>(kernel) || std::holds_alternative<KeepFirst>(kernel) ||
         std::holds_alternative<JoinRows>(kernel) || std::holds_alternative<CropRows>(kernel);
}

DType element_type(const Kernel& kernel, std::string_view operand) {
  if (among(operand, {"ids", "order", "targets", "positions", "part", "row_part", "column_part"})) return DType::i32;
  if (among(operand, {"key", "step", "totals", "total"})) return DType::f64;
  if (among(operand, {"statistics", "sums", "dx_sums", "losses", "log_sums", "hits", "errors", "values"}))
    return DType::f32;
  if (operand.ends_with("gain") || among(operand, {"dweight", "dbias"})) return DType::f32;
  if (moves_bytes(kernel)) return DType::bf16;
  return std::visit(Overloaded{[&](const Convert& k) { return operand == "in" ? k.in_type : k.out_type; },
                               [&](const Add& k) { return operand == "b" ? k.b_type : k.type; },
                               [&](const Matmul& k) {
                                 return among(operand, {"a", "b"}) ? k.in_type : k.out_type;
                               },
                               [&](const Embed& k) { return operand == "table" ? k.table_type : DType::f32; },
                               [&](const Norm& k) {
                                 return among(operand, {"branch", "y"}) ? k.type : DType::f32;
                               },
                               [&](const NormBackward& k) {
                                 return among(operand, {"dbranch", "dy"}) ? k.type : DType::f32;
                               },
                               [&](const GroupNorm& k) { return operand == "bias" ? DType::f32 : k.shape.type; },
                               [&](const OptimizerStep&) { return operand == "rounded" ? DType::bf16 : DType::f32; },
                               [&](const auto& k) {
                                 if constexpr (requires { k.shape.type; })
                                   return operand == "table" ? DType::f32 : k.shape.type;
                                 if constexpr (requires { k.type; }) return k.type;
                                 return DType::f32;
                               }},
                    kernel);
}

Bytes poison(int slot, int64_t bytes) {
  const auto word = static_cast<uint16_t>(0xff81 + slot);
  Bytes values(bytes + 1);
  for (int64_t i = 0; i < bytes; i += 2) std::memcpy(&values[i], &word, sizeof word);
  values.pop_back();
  return values;
}

std::vector<Bytes> random_operands(const KernelCase& test, int64_t byte_limit) {
  const std::vector<Operand> operands = operands_of(with_slots(test.kernel, test.in_place));
  std::vector<Bytes> slots(operands.size());
  for (const Operand& operand : operands) {
    if (slots[operand.ref.slot].empty()) slots[operand.ref.slot] = random_operand(test, operand, byte_limit);
  }
  return slots;
}

void fill_saved_values(const Kernel& bound) {
  fill_network_values(bound);
  if (const auto* k = std::get_if<CrossEntropy>(&bound); k != nullptr && k->log_sums) fill_log_sums(*k);
  if (const auto* k = std::get_if<AttentionBackward>(&bound)) {
    run_reference(Attention{k->shape, k->qkv, k->out, k->statistics});
  }
  if (const auto* k = std::get_if<NormBackward>(&bound)) {
    std::vector<float> unused(k->rows * k->width);
    run_reference(Norm{.rows = k->rows,
                       .width = k->width,
                       .centred = k->centred,
                       .epsilon = 1e-5F,
                       .type = DType::f32,
                       .x = k->x,
                       .gain = k->gain,
                       .y = Ref::at(unused.data()),
                       .statistics = k->statistics});
  }
}

}  // namespace tessera::check
