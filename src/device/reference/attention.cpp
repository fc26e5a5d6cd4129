#include <cmath>
#include <numeric>
#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

using kernels::AttentionShape;
using Vector = std::vector<double>;
using Head = std::vector<Vector>;  // [sequence][head_width]

// One sample of an operand whose rows are `heads` heads long.
struct Sample {
  HostArray array;
  const AttentionShape& shape;
  int64_t sample, heads;

  int64_t at(int64_t position, int64_t head) const {
    return ((sample * shape.sequence + position) * heads + head) * shape.head_width;
  }
  Head load(int64_t head) const {
    Head values(shape.sequence, Vector(shape.head_width));
    for (int64_t t = 0; t < shape.sequence; ++t) {
      for (int64_t j = 0; j < shape.head_width; ++j) values[t][j] = array[at(t, head) + j];
    }
    return values;
  }
  void store(int64_t head, const Head& values) const {
    for (int64_t t = 0; t < shape.sequence; ++t) {
      for (int64_t j = 0; j < shape.head_width; ++j) array.set(at(t, head) + j, values[t][j]);
    }
  }
};

Sample qkv_sample(const Ref& ref, const AttentionShape& s, int64_t sample) {
  return {{ref, s.type}, s, sample, s.heads + 2 * s.kv_heads};
}
Sample out_sample(const Ref& ref, const AttentionShape& s, int64_t sample) {
  return {{ref, s.type}, s, sample, s.heads};
}

Head zeros(const AttentionShape& s) { return {static_cast<size_t>(s.sequence), Vector(s.head_width)}; }
double score_scale(const AttentionShape& s) { return 1 / std::sqrt(static_cast<double>(s.head_width)); }
double dot(const Vector& a, const Vector& b) { return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0); }

void add_scaled(Vector& sum, double factor, const Vector& values) {
  const size_t count = sum.size();
#pragma omp simd
  for (size_t j = 0; j < count; ++j) sum[j] += factor * values[j];
}

}  // namespace

void run(const kernels::Rope& k) {
  const AttentionShape& s = k.shape;
  const HostArray table(k.table, DType::f32), in(k.in, s.type), out(k.out, s.type);
  const int64_t half = s.head_width / 2;
#pragma omp parallel for
  for (int64_t t = 0; t < s.tokens(); ++t) {
    const int64_t angles = t % s.sequence * s.head_width;
    for (int64_t head = 0; head < s.heads + 2 * s.kv_heads; ++head) {
      const bool turned = head < s.heads + s.kv_heads;
      for (int64_t j = 0; j < half; ++j) {
        const double cosine = turned ? table[angles + j] : 1;
        const double sine = turned ? (k.inverse ? -1 : 1) * table[angles + half + j] : 0;
        const int64_t at = t * s.qkv_width() + head * s.head_width + j;
        const double first = in[at], second = in[at + half];
        out.set(at, first * cosine - second * sine);
        out.set(at + half, second * cosine + first * sine);
      }
    }
  }
}

void run(const kernels::Attention& k) {
  const AttentionShape& s = k.shape;
  const HostArray statistics(k.statistics, DType::f32);
#pragma omp parallel for
  for (int64_t task = 0; task < s.samples * s.heads; ++task) {
    const int64_t sample = task / s.heads, head = task % s.heads, key_head = s.heads + head / (s.heads / s.kv_heads);
    const Sample qkv = qkv_sample(k.qkv, s, sample);
    const Head queries = qkv.load(head), keys = qkv.load(key_head), values = qkv.load(key_head + s.kv_heads);
    Head out = zeros(s);
    for (int64_t i = 0; i < s.sequence; ++i) {
      Vector scores(i + 1);
      for (int64_t j = 0; j <= i; ++j) scores[j] = dot(queries[i], keys[j]) * score_scale(s);
      const double normaliser = log_sum_exp(scores);
      for (int64_t j = 0; j <= i; ++j) add_scaled(out[i], std::exp(scores[j] - normaliser), values[j]);
      statistics.set(task * s.sequence + i, normaliser);
    }
    out_sample(k.out, s, sample).store(head, out);
  }
}

void run(const kernels::AttentionBackward& k) {
  const AttentionShape& s = k.shape;
  const HostArray statistics(k.statistics, DType::f32);
  const int64_t group = s.heads / s.kv_heads;
#pragma omp parallel for
  for (int64_t task = 0; task < s.samples * s.kv_heads; ++task) {
    const int64_t sample = task / s.kv_heads, kv_head = task % s.kv_heads, key_head = s.heads + kv_head;
    const Sample qkv = qkv_sample(k.qkv, s, sample), dqkv = qkv_sample(k.dqkv, s, sample);
    const Head keys = qkv.load(key_head), values = qkv.load(key_head + s.kv_heads);
    Head dkeys = zeros(s), dvalues = zeros(s);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      const Head queries = qkv.load(head), out = out_sample(k.out, s, sample).load(head);
      const Head dout = out_sample(k.dout, s, sample).load(head);
      Head dqueries = zeros(s);
      for (int64_t i = 0; i < s.sequence; ++i) {
        const double normaliser = statistics[(sample * s.heads + head) * s.sequence + i];
        const double mean_dweight = dot(dout[i], out[i]);
        for (int64_t j = 0; j <= i; ++j) {
          const double weight = std::exp(dot(queries[i], keys[j]) * score_scale(s) - normaliser);
          const double dscore = weight * (dot(dout[i], values[j]) - mean_dweight) * score_scale(s);
          add_scaled(dvalues[j], weight, dout[i]);
          add_scaled(dkeys[j], dscore, queries[i]);
          add_scaled(dqueries[i], dscore, keys[j]);
        }
      }
      dqkv.store(head, dqueries);
    }
    dqkv.store(key_head, dkeys);
    dqkv.store(key_head + s.kv_heads, dvalues);
  }
}

}  // namespace tessera::reference
