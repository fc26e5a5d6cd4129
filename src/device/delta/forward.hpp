#pragma once

#include "block.hpp"

// A back end supplies a machine with three calls:
//   multiply(product)
//   lines(body, count, length)   calls body.line(team, number) for lines of about `length` elements
//   invert(block)                sets each member's T from its N
// A team has `each` and `sum` over indices, and `write` for one number.
namespace tessera::delta {

// A line is a member, for one thread.
template <class T>
struct SumDecays {
  Block b;

  template <class Team>
  TESSERA_SHARED void line(Team /*team*/, int64_t index) const {
    const Block::Member own = b.member(index);
    double sum = 0;
    float first = -1;
    for (int64_t i = 0; i < chunk; ++i) {
      const int64_t token = own.first_token + i;
      const Block::Gates gates = i < own.tokens ? b.gates<T>(token, own.head) : Block::Gates{};
      if (i < own.tokens && b.in.starts_document(token)) first = static_cast<float>(i);
      sum += gates.g;
      const auto high = static_cast<float>(sum);
      b.scalars(index, beta)[i] = gates.beta;
      b.scalars(index, sum_high)[i] = high;
      b.scalars(index, sum_low)[i] = static_cast<float>(sum - high);
      b.scalars(index, first_seen)[i] = first;
      b.scalars(index, from_start)[i] = first < 0 ? scalar::exp(high) : 0;
    }
    const auto last = b.decays(index, chunk - 1);
    for (int64_t j = 0; j < chunk; ++j) b.scalars(index, to_end)[j] = last(j);
  }
};

// A line is a member's token.
template <class T>
struct LoadTokens {
  Block b;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const kernels::DeltaShape& shape = b.in.shape;
    const int64_t index = number / chunk, i = number % chunk;
    const Block::Member own = b.member(index);
    // Padding repeats the first token. Its beta is 0, and so is the gradient of its result.
    const int64_t token = own.first_token + (i < own.tokens ? i : 0);
    const T *query = b.in.qkv.as<T>() + shape.query(token, own.head),
            *key = b.in.qkv.as<T>() + shape.key(token, own.head);
    const auto to_unit = [&](const T* x) {
      const float squares = team.sum(shape.key_width, [=](int64_t d) { return float(x[d]) * float(x[d]); });
      return 1 / sqrtf(squares + kernels::DeltaShape::epsilon);
    };
    const float of_query = to_unit(query) / sqrtf(static_cast<float>(shape.key_width)), of_key = to_unit(key);
    team.write(b.scalars(index, query_scale) + i, of_query);
    team.write(b.scalars(index, key_scale) + i, of_key);
    const float gate = b.scalars(index, beta)[i], e = b.scalars(index, from_start)[i], f = b.scalars(index, to_end)[i];
    const auto scaled = [&](const T* from, const Stack& stack, float factor) {
      team.each(stack.columns, [=, to = b.row(stack, number)](int64_t d) { to[d] = float(from[d]) * factor; });
    };
    scaled(query, b.layout.q, of_query);
    scaled(query, b.layout.q_decayed, of_query * e);
    scaled(key, b.layout.k, of_key);
    scaled(key, b.layout.k_decayed, of_key * f);
    scaled(key, b.layout.k_gated, -of_key * gate * e);
    scaled(b.in.qkv.as<T>() + shape.value(token, own.head), b.layout.v_gated, gate);
  }
};

// Turns K K^T into N, and Q K^T into P. A line is a member's token.
struct DecayScores {
  Block b;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const int64_t index = number / chunk, i = number % chunk;
    float *p = b.row(b.layout.p, number), *n = b.row(b.layout.n, number);
    const float *kk = b.row(b.layout.kk, number), gate = b.scalars(index, beta)[i];
    team.each(chunk, [=, decays = b.decays(index, i)](int64_t j) {
      const float decay = decays(j), term = -gate * kk[j] * decay;
      p[j] *= decay;
      n[j] = static_cast<int>(j) < static_cast<int>(i) ? term : 0.0F;
    });
  }
};

// Hands the carried state to one chunk's members, and decays it. A line is a row of a state.
struct PassState {
  Block b;
  int64_t first_member;
  float* states;  // Optional.

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const kernels::DeltaShape& shape = b.in.shape;
    const int64_t index = first_member + number / shape.key_width, row = number % shape.key_width;
    const Block::Member own = b.member(index);
    float *carry = b.row(b.layout.carry, number), *z = b.row(b.layout.z, index * shape.key_width + row);
    if (own.chunk_number == 0) team.each(shape.value_width, [=](int64_t d) { carry[d] = 0; });
    if (states != nullptr) {
      float* saved = states + shape.state(own.sample, own.chunk_number, own.head) + row * shape.value_width;
      team.each(shape.value_width, [=](int64_t d) { saved[d] = carry[d]; });
    }
    team.each(shape.value_width, [=, decay = b.scalars(index, from_start)[chunk - 1]](int64_t d) {
      z[d] = carry[d];
      carry[d] *= decay;
    });
  }
};

// A line is a member's token.
struct StoreResults {
  Block b;
  Stack results;
  float* out;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const Block::Member own = b.member(number / chunk);
    if (number % chunk >= own.tokens) return;
    float* to = out + ((own.first_token + number % chunk) * b.in.shape.heads() + own.head) * results.columns;
    team.each(results.columns, [=, from = b.row(results, number)](int64_t d) { to[d] = from[d]; });
  }
};

// All that does not depend on the state. U lacks its term W Z.
template <class T, class Machine>
void prepare(Machine& machine, const Block& b) {
  const DeltaLayout& at = b.layout;
  const int64_t members = b.members();
  machine.lines(SumDecays<T>{b}, members, 1);
  machine.lines(LoadTokens<T>{b}, members * chunk, b.in.shape.key_width);
  machine.multiply({members, {b, at.k}, Batch(b, at.k).turned(), {b, at.kk}});
  machine.multiply({members, {b, at.q}, Batch(b, at.k).turned(), {b, at.p}});
  machine.lines(DecayScores{b}, members * chunk, chunk);
  machine.invert(b);
  machine.multiply({members, {b, at.t}, {b, at.k_gated}, {b, at.w}});
  machine.multiply({members, {b, at.t}, {b, at.v_gated}, {b, at.u}});
}

// For the value heads from `first_lane` on that the layout has room for.
template <class T, class Machine>
void run_chunks(Machine& machine, const kernels::DeltaRule& k, const DeltaLayout& at, float* space,
                int64_t first_lane) {
  const kernels::DeltaShape& shape = k.in.shape;
  for (int64_t first = 0; first < shape.chunks(); first += at.chunks) {
    const Block b{k.in, at, space, first_lane, {first, std::min(first + at.chunks, shape.chunks())}};
    prepare<T>(machine, b);
    for (int64_t member = 0; member < b.members(); member += at.lanes) {
      machine.lines(PassState{b, member, k.states.as<float>()}, at.lanes * shape.key_width, shape.value_width);
      machine.multiply({at.lanes, {b, at.w, member}, {b, at.z, member}, {b, at.u, member}, true});
      machine.multiply({at.lanes, Batch(b, at.k_decayed, member).turned(), {b, at.u, member}, {b, at.carry}, true});
    }
    const Stack& results = at.v_gated;  // Which is no longer needed.
    machine.multiply({b.members(), {b, at.q_decayed}, {b, at.z}, {b, results}});
    machine.multiply({b.members(), {b, at.p}, {b, at.u}, {b, results}, true});
    machine.lines(StoreResults{b, results, k.out.as<float>()}, b.members() * chunk, shape.value_width);
  }
}

}  // namespace tessera::delta
