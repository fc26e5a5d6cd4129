#pragma once

#include "tessera/kernels/scalar.hpp"
#include "tessera/machine/delta_layout.hpp"

// The delta rule in chunks, written once for both back ends. With G the running sum of g within a chunk, and with
// D[i,j] = exp(G[i] - G[j]) for j <= i in one document, e = the decay of the chunk's first state Z, and f = D[last,:]:
//   N = -strictly_lower(beta K K^T * D)     T = (I - N)^-1      P = Q K^T * D
//   U = T (beta V) + W Z, with W = T (-beta e K)
//   out = (e Q) Z + P U                     next Z = e[last] Z + (f K)^T U
// Only U and the next Z wait for the chunk before.
namespace tessera::delta {

inline constexpr int64_t chunk = kernels::DeltaShape::chunk;
using Stack = DeltaLayout::Stack;

// A member's row of one number for each token.
enum Scalar : uint8_t {
  beta,
  sum_high,  // G, in two parts: it can reach thousands, and its differences must stay exact.
  sum_low,
  first_seen,  // The token at which the document starts, or -1 if that is in an earlier chunk.
  from_start,  // e
  to_end,      // f
  query_scale,
  key_scale,
  dbeta,
  dsum,        // The gradient of G through e and D,
  dsum_after,  // and that of every later g through f.
  scalar_count
};
static_assert(scalar_count <= DeltaLayout::numbers);

// Some chunks of some value heads, and their workspace. Members go by chunk, and within it by head.
struct Block {
  kernels::DeltaInputs in;
  DeltaLayout layout;
  float* space;
  int64_t first_lane;  // Value heads are counted over all samples.
  Range chunks;

  struct Member {
    int64_t sample, head, chunk_number;
    int64_t first_token, tokens;  // The last chunk is padded with tokens that change nothing.
  };
  TESSERA_SHARED Member member(int64_t index) const {
    const int64_t lane = first_lane + index % layout.lanes, number = chunks.begin + index / layout.lanes;
    const int64_t sample = lane / in.shape.heads(), left = in.shape.sequence - number * chunk;
    return {sample, lane % in.shape.heads(), number, sample * in.shape.sequence + number * chunk,
            left < chunk ? left : chunk};
  }
  int64_t members() const { return chunks.size() * layout.lanes; }

  // Rows are counted over all members.
  TESSERA_SHARED float* row(const Stack& stack, int64_t line) const {
    return space + stack.offset + line * stack.pitch;
  }
  TESSERA_SHARED float* scalars(int64_t index, Scalar which) const {
    return row(layout.scalars, index * DeltaLayout::numbers + which);
  }

  // Row i of a member's D.
  TESSERA_SHARED auto decays(int64_t index, int64_t i) const {
    const float *high = scalars(index, sum_high), *low = scalars(index, sum_low);
    const auto first = static_cast<int>(scalars(index, first_seen)[i]), last = static_cast<int>(i);
    return [=, own_high = high[i], own_low = low[i]](int64_t j) {
      const float decay = scalar::exp((own_high - high[j]) + (own_low - low[j]));
      return static_cast<int>(j) >= first && static_cast<int>(j) <= last ? decay : 0.0F;
    };
  }

  // A token's gates.
  struct Gates {
    float beta, g;
    float slope;  // Of g by a.
  };
  template <class T>
  TESSERA_SHARED Gates gates(int64_t token, int64_t head) const {
    const T* own = in.gates.as<T>() + 2 * token * in.shape.heads() + head;
    const float a = static_cast<float>(own[in.shape.heads()]) + in.step_bias.as<float>()[head];
    const float rate = -expf(in.log_rate.as<float>()[head]);
    return {scalar::sigmoid(static_cast<float>(own[0])), rate * (a > 20 ? a : log1pf(expf(a))),
            rate * scalar::sigmoid(a)};
  }
};

// A stack as a factor or result of a batched product, from one member on.
struct Batch {
  float* data;
  int64_t rows, columns, pitch;  // As stored.
  bool transposed = false;

  Batch(const Block& block, const Stack& stack, int64_t first_member = 0)
      : data(block.row(stack, first_member * stack.rows)),
        rows(stack.rows),
        columns(stack.columns),
        pitch(stack.pitch) {}
  Batch turned() const {
    Batch other = *this;
    other.transposed = true;
    return other;
  }
  int64_t stride() const { return rows * pitch; }
};

// c = a b for each of `count` members, or c += a b.
struct Product {
  int64_t count;
  Batch a, b, c;
  bool accumulate = false;

  int64_t terms() const { return a.transposed ? a.rows : a.columns; }
};

}  // namespace tessera::delta
