#pragma once

#include <algorithm>
#include <utility>

#include "tessera/core/units.hpp"
#include "tessera/kernels/sequences/delta_rule.hpp"

// How the chunked delta rule divides its workspace, on either back end. Sizes and offsets count floats.
namespace tessera {

// It works on a block of chunks of several value heads at once. Each chunk of each head is a member, and each of its
// matrices lies in a stack with those of the other members.
struct DeltaLayout {
  struct Stack {
    int64_t offset = 0, rows = 0, columns = 0;
    int64_t pitch = 0;  // An odd number of cache lines, so that rows fall into different cache sets.
  };
  static constexpr int64_t numbers = 12;  // For each token.

  // `key_heads` are counted over all samples.
  DeltaLayout(const kernels::DeltaShape& shape, bool backward, int64_t key_heads, int64_t block_chunks)
      : lanes(key_heads * shape.group), chunks(block_chunks) {
    constexpr int64_t tokens = kernels::DeltaShape::chunk;
    const auto add = [&](std::initializer_list<Stack*> stacks, int64_t rows, int64_t columns, int64_t members) {
      const int64_t pitch = round_up(columns, 16) | 16;
      for (Stack* stack : stacks)
        *stack = {std::exchange(floats, floats + members * rows * pitch), rows, columns, pitch};
    };
    const int64_t members = lanes * chunks;
    add({&carry}, shape.key_width, shape.value_width, lanes);
    add({&z}, shape.key_width, shape.value_width, members);
    add({&scalars}, numbers, tokens, members);
    add({&q, &k, &q_decayed, &k_decayed, &k_gated, &w}, tokens, shape.key_width, members);
    add({&v_gated, &u}, tokens, shape.value_width, members);
    add({&kk, &p, &n, &t}, tokens, tokens, members);
    if (!backward) return;
    add({&dz}, shape.key_width, shape.value_width, members);
    add({&state_terms}, 1, shape.key_width, members);
    add({&dout, &du}, tokens, shape.value_width, members);
  }

  // A GPU takes all heads, and as many chunks as fit a fixed budget.
  static DeltaLayout on_gpu(const kernels::DeltaShape& shape, bool backward) {
    const int64_t key_heads = shape.samples * shape.key_heads;
    const int64_t fitting = 64 * MiB / DeltaLayout(shape, backward, key_heads, 1).floats;
    return {shape, backward, key_heads, std::clamp<int64_t>(fitting, 1, shape.chunks())};
  }
  // A CPU thread takes one chunk of one key head, which stays in its cache. It also has room to transpose a factor.
  static DeltaLayout on_thread(const kernels::DeltaShape& shape, bool backward) { return {shape, backward, 1, 1}; }
  int64_t thread_floats() const {
    const int64_t side = round_up(std::max({z.rows, z.columns, kk.rows}), 16) | 16;
    return floats + side * side;
  }

  int64_t lanes = 0, chunks = 0;  // Value heads, and chunks of each.
  int64_t floats = 0;
  Stack carry, z, scalars, q, k, q_decayed, k_decayed, k_gated, w, v_gated, u, kk, p, n, t;
  Stack dz, state_terms, dout, du;
};

}  // namespace tessera
