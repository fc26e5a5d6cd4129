#include <algorithm>
#include <numeric>

#include "checks.hpp"

namespace tessera::check {

using namespace kernels;

namespace {

Kernels lookups(int64_t tokens, int64_t width, int64_t rows, int64_t padding_id, Ref part = present) {
  return each_with_operands(
      Embed{.tokens = tokens, .width = width, .rows = rows, .part = part, .table_type = DType::f32},
      Embed{.tokens = tokens, .width = width, .rows = rows, .part = part, .table_type = DType::bf16},
      EmbedBackward{.tokens = tokens, .width = width, .rows = rows, .part = part},
      EmbedBackward{.tokens = tokens, .width = width, .rows = rows, .part = part, .padding_id = padding_id});
}

void add_embeddings(Cases& cases) {
  for (const auto& [tokens, width] : {Sizes{1, 1}, {13, 5}, {40, 12}, {300, 64}, {9, 1027}, {6, 4104}}) {
    for (const auto& [rows, part] : {std::pair{3, 0}, {37, 2}}) {
      for (const Kernel& kernel : lookups(tokens, width, rows, int64_t{part} * rows))
        cases.push_back({.kernel = kernel, .part = part});
    }
  }
  for (const Kernel& kernel : lookups(9, 48, 7, 0)) add_unaligned(cases, kernel, 1);
  add(cases, lookups(9, 48, 7, 0, omitted));
}

// Some belong to other shards, and the first few lie on either side of the shard's edges.
template <class K>
void choose_ids(const K& k, Inputs& inputs) {
  const int64_t first = inputs.test().part * k.rows, end = first + k.rows;
  const std::vector<int64_t> edges = {end - 1, end, first, std::max<int64_t>(first - 1, 0)};
  const std::span<int32_t> ids = inputs.indices(k.ids);
  for (size_t i = 0; i < ids.size(); ++i)
    ids[i] = static_cast<int32_t>(i < edges.size() ? edges[i] : ids[i] % (end + 2));
}

void choose_ids_and_order(const EmbedBackward& k, Inputs& inputs) {
  choose_ids(k, inputs);
  const std::span<int32_t> ids = inputs.indices(k.ids), order = inputs.indices(k.order);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t token) { return ids[token]; });
}

}  // namespace

Checks<Embed> checks(const Embed&) {
  return {.add_cases = add_embeddings, .adjust_inputs = choose_ids, .tolerance = exact};
}

Checks<EmbedBackward> checks(const EmbedBackward&) {
  return {.add_cases = add_embeddings, .adjust_inputs = choose_ids_and_order};
}

}  // namespace tessera::check
