#pragma once

#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/description.hpp"

// The gated delta rule. Each value head has a state Z[key_width, value_width], which is 0 where a document starts:
//   Z = exp(g) Z,   Z += beta k (v - Z^T k)^T,   out = Z^T q
// k and q are scaled to the lengths 1 and 1 / sqrt(key_width). From a token's gates b and a come beta = sigmoid(b) and
// g = -exp(log_rate) softplus(a + step_bias). All arithmetic is fp32.
namespace tessera::kernels {

// A token's row of `qkv` holds all queries, then all keys, then all values. Its row of `gates` holds all b, then all a.
// Value head h uses query and key head h / group.
struct DeltaShape {
  static constexpr int64_t chunk = 64;     // Tokens between saved states.
  static constexpr float epsilon = 1e-6F;  // Added to the squared length of a query or key.
  int64_t samples = 0, sequence = 0, key_heads = 0, group = 0, key_width = 0, value_width = 0;
  DType type{};

  TESSERA_SHARED int64_t tokens() const { return samples * sequence; }
  TESSERA_SHARED int64_t heads() const { return key_heads * group; }
  TESSERA_SHARED int64_t chunks() const { return (sequence + chunk - 1) / chunk; }
  TESSERA_SHARED int64_t out_width() const { return heads() * value_width; }
  TESSERA_SHARED int64_t qkv_width() const { return 2 * key_heads * key_width + out_width(); }
  TESSERA_SHARED int64_t state_size() const { return key_width * value_width; }

  // Where a value head's vectors start in `qkv`, and its state in `states`.
  TESSERA_SHARED int64_t query(int64_t token, int64_t head) const {
    return token * qkv_width() + head / group * key_width;
  }
  TESSERA_SHARED int64_t key(int64_t token, int64_t head) const { return query(token, head) + key_heads * key_width; }
  TESSERA_SHARED int64_t value(int64_t token, int64_t head) const {
    return (token + 1) * qkv_width() - (heads() - head) * value_width;
  }
  TESSERA_SHARED int64_t state(int64_t sample, int64_t chunk_number, int64_t head) const {
    return ((sample * chunks() + chunk_number) * heads() + head) * state_size();
  }

  Elements qkv() const { return reals(type, tokens() * qkv_width()); }
  Elements gates() const { return reals(type, 2 * tokens() * heads()); }
  Elements out() const { return floats(tokens() * out_width()); }
  Elements states() const { return floats(samples * chunks() * heads() * state_size()); }

  // For each chunk and head, so many products with a state, and so many with a square of the chunk's tokens.
  KernelWork products(int with_state, int with_keys, int with_values) const {
    const int64_t each = with_state * state_size() + chunk * (with_keys * key_width + with_values * value_width);
    return {
        .matmul_operations = 2 * static_cast<double>(samples * chunks() * chunk * heads()) * static_cast<double>(each),
        .matmul_type = DType::f32};
  }
  std::string details() const {
    return format_text("{}x{} heads={}/{} width={}x{} {}",
                       {samples, sequence, heads(), key_heads, key_width, value_width, type});
  }
  bool operator==(const DeltaShape&) const = default;
};

// What both passes read.
struct DeltaInputs {
  DeltaShape shape;
  Ref qkv, gates;
  Ref log_rate, step_bias;  // f32 [heads]
  Ref positions;            // Optional i32 [samples, sequence]. A document starts at each 0.

  static void operands(auto& own, auto&& visit) {
    visit("qkv", own.qkv, Access::read, own.shape.qkv());
    visit("gates", own.gates, Access::read, own.shape.gates());
    visit("log_rate", own.log_rate, Access::read, floats(own.shape.heads()));
    visit("step_bias", own.step_bias, Access::read, floats(own.shape.heads()));
    visit("positions", own.positions, Access::read, indices(own.shape.tokens(), own.shape.sequence));
  }
  TESSERA_SHARED bool starts_document(int64_t token) const { return positions && positions.as<int32_t>()[token] == 0; }
  std::string details() const { return shape.details() + text_if(positions, " packed"); }
  bool operator==(const DeltaInputs&) const = default;
};

struct DeltaRule {
  static constexpr const char* name = "delta_rule";
  static constexpr Category category = Category::attention;
  DeltaInputs in;
  Ref out;     // f32
  Ref states;  // Optional f32 [samples, chunks, heads, key_width, value_width]: Z before each chunk
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    DeltaInputs::operands(k.in, visit);
    visit("out", k.out, Access::write, k.in.shape.out());
    visit("states", k.states, Access::write, k.in.shape.states());
  }
  KernelWork work() const { return in.shape.products(3, 3, 2); }
  std::string details() const { return in.details() + text_if(states, " saving"); }
  bool operator==(const DeltaRule&) const = default;
};

struct DeltaRuleBackward {
  static constexpr const char* name = "delta_rule_backward";
  static constexpr Category category = Category::attention;
  DeltaInputs in;
  Ref states, dout;
  Ref dqkv, dgates;
  Ref rate_terms, bias_terms;  // f32 [tokens, heads]. Their column sums are the gradients of log_rate and step_bias.
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    DeltaInputs::operands(k.in, visit);
    const DeltaShape& shape = k.in.shape;
    visit("states", k.states, Access::read, shape.states());
    visit("dout", k.dout, Access::read, shape.out());
    visit("dqkv", k.dqkv, Access::write, shape.qkv());
    visit("dgates", k.dgates, Access::write, shape.gates());
    visit("rate_terms", k.rate_terms, Access::write, floats(shape.tokens() * shape.heads()));
    visit("bias_terms", k.bias_terms, Access::write, floats(shape.tokens() * shape.heads()));
  }
  KernelWork work() const { return in.shape.products(7, 7, 5); }
  std::string details() const { return in.details(); }
  bool operator==(const DeltaRuleBackward&) const = default;
};

}  // namespace tessera::kernels
