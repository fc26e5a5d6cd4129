#pragma once

#include "tessera/kernels/description.hpp"

// A shard of a table holds `rows` rows from first_row = *part * rows on. Other ids belong to other shards.
namespace tessera::kernels {

// A lookup touches at most one row of the table for each token.
template <class K>
KernelWork lookup_work(K k) {
  if (k.tokens < k.rows) k.rows = k.tokens;
  return {.traffic = operand_traffic(k)};
}

// out[t,:] = table[ids[t] - first_row,:], or zeros for another shard's id.
struct Embed {
  static constexpr const char* name = "embed";
  static constexpr Category category = Category::embedding;
  int64_t tokens = 0, width = 0, rows = 0;
  Ref part;
  DType table_type{};
  Ref ids, table, out;

  static void operands(auto& k, auto&& visit) {
    visit("part", k.part, Access::read, shard_position);
    visit("ids", k.ids, Access::read, indices(k.tokens));
    visit("table", k.table, Access::read, reals(k.table_type, k.rows * k.width));
    visit("out", k.out, Access::write, floats(k.tokens * k.width));
  }
  KernelWork work() const { return lookup_work(*this); }
  std::string details() const {
    return format_text("{} of {}x{} {}", {tokens, rows, width, table_type}) + text_if(part, " shard");
  }
  bool operator==(const Embed&) const = default;
};

// dtable[ids[t] - first_row,:] += dout[t,:], all in f32.
struct EmbedBackward {
  static constexpr const char* name = "embed_backward";
  static constexpr Category category = Category::embedding;
  int64_t tokens = 0, width = 0, rows = 0;
  Ref part, ids;
  Ref order;  // i32: 0 to tokens - 1, stably sorted by id, so that each row has one writer and one order of sums.
  Ref dout, dtable;
  int64_t padding_id = -1;  // Its row gets no gradient.

  static void operands(auto& k, auto&& visit) {
    visit("part", k.part, Access::read, shard_position);
    visit("ids", k.ids, Access::read, indices(k.tokens));
    visit("order", k.order, Access::read, indices(k.tokens, k.tokens));
    visit("dout", k.dout, Access::read, floats(k.tokens * k.width));
    visit("dtable", k.dtable, Access::update, floats(k.rows * k.width));
  }
  KernelWork work() const { return lookup_work(*this); }
  std::string details() const {
    return format_text("{} of {}x{} fp32", {tokens, rows, width}) + text_if(part, " shard");
  }
  bool operator==(const EmbedBackward&) const = default;
};

}  // namespace tessera::kernels
