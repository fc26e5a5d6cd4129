#include "attention_slices.hpp"

#include <fmt/core.h>

#include "../launch/pack.hpp"

namespace tessera::cuda {
namespace {

// The slice of so many groups, each a key head of one sample, if equal ones cover the whole.
std::optional<AttentionSlice> slice_of(AttentionSlice slice, int64_t groups) {
  const kernels::AttentionShape& shape = slice.whole;
  slice.samples = std::max<int64_t>(groups / shape.kv_heads, 1);
  slice.kv_heads = std::min(groups, shape.kv_heads);
  const bool even = shape.samples % slice.samples == 0 && shape.kv_heads % slice.kv_heads == 0;
  if (!even || slice.samples * slice.kv_heads != groups) return std::nullopt;
  return slice;
}

}  // namespace

TensorView view_of(const AttentionSlice& slice, Port port) {
  const kernels::AttentionShape& shape = slice.whole;
  const int64_t query_heads = slice.kv_heads * (shape.heads / shape.kv_heads);
  const int64_t batch = slice.ragged() ? slice.samples * slice.documents.slots : slice.samples;
  const int64_t length = slice.ragged() ? slice.documents.longest : shape.sequence;
  const auto packed = [&](int64_t heads, int64_t token_width) {
    return TensorView{{batch, heads, length, shape.head_width},
                      {length * token_width, shape.head_width, token_width, 1}};
  };
  switch (port) {
    case Port::statistics:
      if (slice.ragged()) return {{batch, query_heads, length, 1}, {length * shape.heads, 1, shape.heads, 1}};
      return {{batch, query_heads, length, 1}, {query_heads * length, length, 1, 1}};
    case Port::out:
    case Port::dout: return packed(query_heads, shape.out_width());
    case Port::query:
    case Port::dquery: return packed(query_heads, shape.qkv_width());
    default: return packed(slice.kv_heads, shape.qkv_width());
  }
}

AttentionOperands operands_of(const kernels::Attention& kernel) {
  return {.shape = kernel.shape,
          .qkv = kernel.qkv,
          .out = kernel.out,
          .statistics = kernel.statistics,
          .workspace = kernel.workspace,
          .form = kernel.form};
}

PortAddresses addresses_of(const AttentionSlice& slice, int64_t index, const AttentionOperands& operands) {
  const kernels::AttentionShape& shape = slice.whole;
  const int64_t per_sample = shape.kv_heads / slice.kv_heads;
  const int64_t sample = slice.first_sample(index);
  const int64_t kv_head = index % per_sample * slice.kv_heads;
  const int64_t query = kv_head * (shape.heads / shape.kv_heads);
  const int64_t key = shape.heads + kv_head;
  const int64_t value = key + shape.kv_heads;
  const auto at = [&](const Ref& tensor, int64_t token_width, int64_t head) -> void* {
    if (!tensor) return nullptr;
    const int64_t element = sample * shape.sequence * token_width + head * shape.head_width;
    return tensor.as<std::byte>() + element * size_of(shape.type);
  };
  const auto in_qkv = [&](const Ref& tensor, int64_t head) { return at(tensor, shape.qkv_width(), head); };
  return {in_qkv(operands.qkv, query),
          in_qkv(operands.qkv, key),
          in_qkv(operands.qkv, value),
          at(operands.out, shape.out_width(), query),
          operands.statistics.as<float>() + operands.geometry().statistic(sample, query, 0),
          at(operands.dout, shape.out_width(), query),
          in_qkv(operands.dqkv, query),
          in_qkv(operands.dqkv, key),
          in_qkv(operands.dqkv, value)};
}

std::string fusion_obstacle(const AttentionOperands& operands) {
  const kernels::AttentionShape& shape = operands.shape;
  if (shape.type != DType::bf16) return "cuDNN fuses attention only in bf16";
  if (shape.head_width % 8 != 0 || shape.head_width > 256) {
    return fmt::format("cuDNN needs a head width that is a multiple of 8 and at most 256, not {}", shape.head_width);
  }
  if (operands.form.kv) return "its keys lie apart from its queries";
  if (operands.form.positions && shape.qkv().count > INT32_MAX) return "its documents' offsets need more than 32 bits";
  if (shape.sequence == 1) return "cuDNN needs more than one position";
  if (!aligned(operands.qkv, operands.out, operands.statistics, operands.dout, operands.dqkv)) {
    return "cuDNN needs operands on 16-byte boundaries";
  }
  return {};
}

std::optional<AttentionSlice> shrink(const AttentionSlice& slice, int64_t needed_bytes, int64_t granted_bytes) {
  const kernels::AttentionShape& shape = slice.whole;
  const int64_t groups = slice.samples * slice.kv_heads;
  const int64_t fitting = std::min(groups - 1, granted_bytes / ((needed_bytes + groups - 1) / groups));
  const int64_t group_statistics = shape.heads / shape.kv_heads * shape.sequence;
  for (int64_t size = fitting; size > 0; --size) {
    // Otherwise some slices' statistics would start off a 16-byte boundary. Ragged ones have their heads side by side.
    const bool by_heads = slice.ragged() && size < shape.kv_heads;
    if (size * (by_heads ? shape.heads / shape.kv_heads : group_statistics) % pack_size<float> != 0) continue;
    if (const auto smaller = slice_of(slice, size)) return smaller;
  }
  return std::nullopt;
}

}  // namespace tessera::cuda
