#pragma once

#include "forward.hpp"

// The backward pass takes the chunks from the last one, and forms each one's matrices again from its saved state.
namespace tessera::delta {

// Gradients that take the stacks of matrices which are no longer needed.
struct Gradients {
  Stack dr;  // Of beta V - beta e K Z.
  Stack dq, dk, dk_gated;
  Stack dn, dp;
  Stack shares;  // What each element of D adds to the gradient of G[i] - G[j].

  explicit Gradients(const DeltaLayout& at)
      : dr(at.v_gated), dq(at.q_decayed), dk(at.k_decayed), dk_gated(at.w), dn(at.n), dp(at.t), shares(at.p) {}
};

// A line is a row of a member's state.
struct LoadStates {
  Block b;
  const float* states;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const kernels::DeltaShape& shape = b.in.shape;
    const Block::Member own = b.member(number / shape.key_width);
    const float* saved =
        states + shape.state(own.sample, own.chunk_number, own.head) + number % shape.key_width * shape.value_width;
    team.each(shape.value_width, [=, z = b.row(b.layout.z, number)](int64_t d) { z[d] = saved[d]; });
  }
};

// A line is a member's token.
struct LoadResultGradients {
  Block b;
  const float* dout;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const Block::Member own = b.member(number / chunk);
    const int64_t width = b.in.shape.value_width;
    float* to = b.row(b.layout.dout, number);
    if (number % chunk >= own.tokens) return team.each(width, [=](int64_t d) { to[d] = 0; });
    const float* from = dout + ((own.first_token + number % chunk) * b.in.shape.heads() + own.head) * width;
    team.each(width, [=](int64_t d) { to[d] = from[d]; });
  }
};

// dz arrives with the gradient of a chunk's first state through its results, and leaves with that of its last state.
// A line is a row of a state.
struct PassStateGradient {
  Block b;
  int64_t first_member;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const kernels::DeltaShape& shape = b.in.shape;
    const int64_t index = first_member + number / shape.key_width, row = number % shape.key_width;
    float *carry = b.row(b.layout.carry, number), *dz = b.row(b.layout.dz, index * shape.key_width + row);
    const float* z = b.row(b.layout.z, index * shape.key_width + row);
    if (b.member(index).chunk_number + 1 == shape.chunks())
      team.each(shape.value_width, [=](int64_t d) { carry[d] = 0; });
    team.write(b.row(b.layout.state_terms, index) + row,
               team.sum(shape.value_width, [=](int64_t d) { return z[d] * carry[d]; }));
    team.each(shape.value_width, [=, decay = b.scalars(index, from_start)[chunk - 1]](int64_t d) {
      const float later = carry[d];
      carry[d] = decay * later + dz[d];
      dz[d] = later;
    });
  }
};

// From the gradients of N and P to those of K K^T and Q K^T. A line is a member's token.
struct DifferentiateScores {
  Block b;
  Gradients at;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const int64_t index = number / chunk, i = number % chunk;
    float *dn = b.row(at.dn, number), *dp = b.row(at.dp, number), *p = b.row(at.shares, number);
    float* kk = b.row(b.layout.kk, number);
    const float gate = b.scalars(index, beta)[i];
    team.each(chunk, [=, decays = b.decays(index, i)](int64_t j) {
      const bool before = static_cast<int>(j) < static_cast<int>(i);
      const float decay = decays(j), decayed = -dn[j] * (before ? decay : 0.0F), through_p = dp[j] * p[j];
      kk[j] *= decayed;
      p[j] = (before ? through_p : 0.0F) + gate * kk[j];
      dn[j] = gate * decayed;
      dp[j] *= decay;
    });
    team.write(b.scalars(index, dbeta) + i, team.sum(chunk, [=](int64_t j) { return kk[j]; }));
  }
};

// Through the factors on a token's query, key and value. A line is a member's token.
template <class T>
struct DifferentiateTokens {
  Block b;
  Gradients at;
  T* dqkv;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const kernels::DeltaShape& shape = b.in.shape;
    const int64_t index = number / chunk, i = number % chunk;
    const Block::Member own = b.member(index);
    if (i >= own.tokens) return;
    const float gate = b.scalars(index, beta)[i], e = b.scalars(index, from_start)[i], f = b.scalars(index, to_end)[i];
    float *dq = b.row(at.dq, number), *dk = b.row(at.dk, number);
    const float *dk_gated = b.row(at.dk_gated, number), *dr = b.row(at.dr, number), *k = b.row(b.layout.k, number);
    const auto dot = [&](const float* one, const float* other) {
      return team.sum(shape.key_width, [=](int64_t d) { return one[d] * other[d]; });
    };
    const float *across = b.row(at.shares, number), *down = b.row(at.shares, index * chunk) + i;
    const float shares =
        team.sum(chunk, [=, pitch = at.shares.pitch](int64_t j) { return across[j] - down[j * pitch]; });
    const float along_gated = -e * dot(dk_gated, k);
    team.write(b.scalars(index, dsum) + i, e * dot(dq, b.row(b.layout.q, number)) + gate * along_gated + shares);
    team.write(b.scalars(index, dsum_after) + i, f * dot(dk, k));
    const int64_t value = shape.value(own.first_token + i, own.head);
    const float before = b.scalars(index, dbeta)[i];
    const float along_value =
        team.sum(shape.value_width, [=, v = b.in.qkv.as<T>() + value](int64_t d) { return dr[d] * float(v[d]); });
    team.write(b.scalars(index, dbeta) + i, before + along_gated + along_value);
    team.each(shape.value_width, [=, dv = dqkv + value](int64_t d) { dv[d] = T(gate * dr[d]); });
    team.each(shape.key_width, [=](int64_t d) {
      dq[d] *= e;
      dk[d] = f * dk[d] - gate * e * dk_gated[d];
    });
  }
};

// A line is a member, for one thread.
template <class T>
struct DifferentiateGates {
  Block b;
  T* dgates;
  float *rate_terms, *bias_terms;

  template <class Team>
  TESSERA_SHARED void line(Team /*team*/, int64_t index) const {
    const Block::Member own = b.member(index);
    const int64_t heads = b.in.shape.heads();
    double dg = 0;
    for (int64_t row = 0; row < b.in.shape.key_width; ++row) dg += b.row(b.layout.state_terms, index)[row];
    dg *= b.scalars(index, from_start)[chunk - 1];
    for (int64_t i = 0; i < own.tokens; ++i) dg += b.scalars(index, dsum)[i];
    for (int64_t i = 0; i < own.tokens; ++i) {
      const int64_t token = own.first_token + i;
      const Block::Gates gates = b.gates<T>(token, own.head);
      // A document's first token has no state to decay.
      const float kept = b.in.starts_document(token) || own.chunk_number + i == 0 ? 0 : static_cast<float>(dg);
      dgates[2 * token * heads + own.head] = T(b.scalars(index, dbeta)[i] * gates.beta * (1 - gates.beta));
      dgates[(2 * token + 1) * heads + own.head] = T(kept * gates.slope);
      bias_terms[token * heads + own.head] = kept * gates.slope;
      rate_terms[token * heads + own.head] = kept * gates.g;
      dg += static_cast<double>(b.scalars(index, dsum_after)[i]) - b.scalars(index, dsum)[i];
    }
  }
};

// Sums over the value heads of a key head, and goes back through the scaling to unit length.
// A line is a token of a key head's chunk.
template <class T>
struct StoreKeyGradients {
  Block b;
  Gradients at;
  T* dqkv;

  template <class Team>
  TESSERA_SHARED void line(Team team, int64_t number) const {
    const kernels::DeltaShape& shape = b.in.shape;
    const int64_t index = number / chunk * shape.group, i = number % chunk, line = index * chunk + i;
    const Block::Member own = b.member(index);
    if (i >= own.tokens) return;
    const auto store = [&](const Stack& gradients, const float* scaled, float scale, float inverse_square, T* to) {
      float* sum = b.row(gradients, line);
      for (int64_t other = 1; other < shape.group; ++other)
        team.each(shape.key_width,
                  [=, term = b.row(gradients, line + other * chunk)](int64_t d) { sum[d] += term[d]; });
      const float along = inverse_square * team.sum(shape.key_width, [=](int64_t d) { return sum[d] * scaled[d]; });
      team.each(shape.key_width, [=](int64_t d) { to[d] = T(scale * (sum[d] - along * scaled[d])); });
    };
    store(at.dq, b.row(b.layout.q, line), b.scalars(index, query_scale)[i], static_cast<float>(shape.key_width),
          dqkv + shape.query(own.first_token + i, own.head));
    store(at.dk, b.row(b.layout.k, line), b.scalars(index, key_scale)[i], 1,
          dqkv + shape.key(own.first_token + i, own.head));
  }
};

// Leaves U, and the gradients of U and of each chunk's last state.
template <class Machine>
void differentiate_states(Machine& machine, const kernels::DeltaRuleBackward& k, const Block& b) {
  const kernels::DeltaShape& shape = k.in.shape;
  const DeltaLayout& at = b.layout;
  const int64_t members = b.members();
  machine.lines(LoadStates{b, k.states.as<float>()}, members * shape.key_width, shape.value_width);
  machine.lines(LoadResultGradients{b, k.dout.as<float>()}, members * chunk, shape.value_width);
  machine.multiply({members, {b, at.w}, {b, at.z}, {b, at.u}, true});
  machine.multiply({members, Batch(b, at.p).turned(), {b, at.dout}, {b, at.du}});
  machine.multiply({members, Batch(b, at.q_decayed).turned(), {b, at.dout}, {b, at.dz}});
  for (int64_t member = members - at.lanes; member >= 0; member -= at.lanes) {
    machine.lines(PassStateGradient{b, member}, at.lanes * shape.key_width, shape.value_width);
    machine.multiply({at.lanes, {b, at.k_decayed, member}, {b, at.dz, member}, {b, at.du, member}, true});
    machine.multiply({at.lanes, Batch(b, at.w, member).turned(), {b, at.du, member}, {b, at.carry}, true});
  }
}

template <class T, class Machine>
void differentiate_tokens(Machine& machine, const kernels::DeltaRuleBackward& k, const Block& b) {
  const DeltaLayout& at = b.layout;
  const Gradients d(at);
  const int64_t members = b.members(), width = k.in.shape.key_width;
  const auto turned = [&](const Stack& stack) { return Batch(b, stack).turned(); };
  machine.multiply({members, turned(at.t), {b, at.du}, {b, d.dr}});
  machine.multiply({members, {b, d.dr}, turned(at.u), {b, d.dn}});
  machine.multiply({members, {b, at.dout}, turned(at.u), {b, d.dp}});
  machine.multiply({members, {b, at.dout}, turned(at.z), {b, d.dq}});
  machine.multiply({members, {b, d.dr}, turned(at.z), {b, d.dk_gated}});
  machine.multiply({members, {b, at.u}, turned(at.dz), {b, d.dk}});
  machine.lines(DifferentiateScores{b, d}, members * chunk, chunk);
  machine.lines(DifferentiateTokens<T>{b, d, k.dqkv.as<T>()}, members * chunk, width);
  machine.lines(DifferentiateGates<T>{b, k.dgates.as<T>(), k.rate_terms.as<float>(), k.bias_terms.as<float>()}, members,
                1);
  machine.multiply({members, {b, d.dp}, {b, at.k}, {b, d.dq}, true});
  machine.multiply({members, turned(d.dp), {b, at.q}, {b, d.dk}, true});
  machine.multiply({members, {b, d.dn}, {b, at.k}, {b, d.dk}, true});
  machine.multiply({members, turned(d.dn), {b, at.k}, {b, d.dk}, true});
  machine.lines(StoreKeyGradients<T>{b, d, k.dqkv.as<T>()}, members / k.in.shape.group * chunk, width);
}

template <class T, class Machine>
void run_chunks(Machine& machine, const kernels::DeltaRuleBackward& k, const DeltaLayout& at, float* space,
                int64_t first_lane) {
  for (int64_t end = k.in.shape.chunks(); end > 0; end -= at.chunks) {
    const Block b{k.in, at, space, first_lane, {std::max<int64_t>(end - at.chunks, 0), end}};
    prepare<T>(machine, b);
    differentiate_states(machine, k, b);
    differentiate_tokens<T>(machine, k, b);
  }
}

}  // namespace tessera::delta
