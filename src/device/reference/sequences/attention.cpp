#include <cmath>
#include <numeric>
#include <vector>

#include "../run.hpp"

namespace tessera::reference {
namespace {

using kernels::AttentionGeometry;
using kernels::AttentionShape;
using Vector = std::vector<double>;
using Head = std::vector<Vector>;  // [positions][head_width]

// One sample of an operand that has a row of heads for each position.
struct Sample {
  HostArray array;
  int64_t sample, positions, pitch, head_width;

  int64_t at(int64_t position, int64_t head) const {
    return (sample * positions + position) * pitch + head * head_width;
  }
  Head zeros() const { return {static_cast<size_t>(positions), Vector(head_width)}; }
  Head load(int64_t head) const {
    Head values = zeros();
    for (int64_t t = 0; t < positions; ++t) {
      for (int64_t j = 0; j < head_width; ++j) values[t][j] = array[at(t, head) + j];
    }
    return values;
  }
  void store(int64_t head, const Head& values) const {
    for (int64_t t = 0; t < positions; ++t) {
      for (int64_t j = 0; j < head_width; ++j) array.set(at(t, head) + j, values[t][j]);
    }
  }
};

Sample query_sample(const Ref& ref, const AttentionGeometry& g, int64_t sample) {
  return {{ref, g.shape.type}, sample, g.shape.sequence, g.query_pitch(), g.shape.head_width};
}
Sample kv_sample(const Ref& ref, const AttentionGeometry& g, int64_t sample) {
  return {{ref, g.shape.type}, sample, g.keys(), g.kv_pitch(), g.shape.head_width};
}
Sample out_sample(const Ref& ref, const AttentionShape& s, int64_t sample) {
  return {{ref, s.type}, sample, s.sequence, s.out_width(), s.head_width};
}

// From the definition, key by key, since the back ends share `keys_seen`.
std::vector<int64_t> visible_keys(const AttentionGeometry& g, int64_t sample, int64_t query) {
  const kernels::AttentionForm& form = g.form;
  const int64_t own = part_number(form.query_offset) + query;
  const auto document_of = [&](int64_t key) {
    return form.positions ? key - form.positions.as<int32_t>()[sample * g.keys() + key] : 0;
  };
  std::vector<int64_t> keys;
  for (int64_t key = 0; key < g.keys(); ++key) {
    const bool in_window = form.window == 0 || own - key < form.window;
    if (!form.causal || (key <= own && in_window && document_of(key) == document_of(own))) keys.push_back(key);
  }
  return keys;
}

double dot(const Vector& a, const Vector& b) { return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0); }

void add_scaled(Vector& sum, double factor, const Vector& values) {
  const size_t count = sum.size();
#pragma omp simd
  for (size_t j = 0; j < count; ++j) sum[j] += factor * values[j];
}

}  // namespace

void run(const kernels::Rope& k) {
  const AttentionShape& s = k.shape;
  const HostArray in(k.in, s.type), out(k.out, s.type);
  const int64_t half = k.rotation.width(s) / 2;
#pragma omp parallel for
  for (int64_t t = 0; t < s.tokens(); ++t) {
    const float* angles = k.rotation.angles(s, t, t % s.sequence);
    for (int64_t head = 0; head < s.heads + 2 * s.kv_heads; ++head) {
      const bool turned = head < s.heads + s.kv_heads;
      for (int64_t j = 0; j < half; ++j) {
        const double cosine = turned ? angles[j] : 1;
        const double sine = turned ? (k.inverse ? -1.0 : 1.0) * angles[half + j] : 0;
        const int64_t at = t * s.qkv_width() + head * s.head_width + j;
        const double first = in[at], second = in[at + half];
        out.set(at, first * cosine - second * sine);
        out.set(at + half, second * cosine + first * sine);
      }
      const int64_t start = t * s.qkv_width() + head * s.head_width;
      for (int64_t at = start + 2 * half; at < start + s.head_width; ++at) out.set(at, in[at]);
    }
  }
}

void run(const kernels::Attention& k) {
  const AttentionShape& s = k.shape;
  const AttentionGeometry g = k.geometry();
  const HostArray statistics(k.statistics, DType::f32);
#pragma omp parallel for
  for (int64_t task = 0; task < s.samples * s.heads; ++task) {
    const int64_t sample = task / s.heads, head = task % s.heads, kv_head = head / (s.heads / s.kv_heads);
    const Sample kv = kv_sample(k.keys_and_values(), g, sample), result = out_sample(k.out, s, sample);
    const Head queries = query_sample(k.qkv, g, sample).load(head);
    const Head keys = kv.load(g.key_head(kv_head)), values = kv.load(g.value_head(kv_head));
    Head out = result.zeros();
    for (int64_t i = 0; i < s.sequence; ++i) {
      const std::vector<int64_t> seen = visible_keys(g, sample, i);
      Vector scores(seen.size());
      for (size_t j = 0; j < seen.size(); ++j) scores[j] = dot(queries[i], keys[seen[j]]) * g.scale();
      const double normaliser = log_sum_exp(scores);
      for (size_t j = 0; j < seen.size(); ++j) add_scaled(out[i], std::exp(scores[j] - normaliser), values[seen[j]]);
      statistics.set(g.statistic(sample, head, i), normaliser);
    }
    result.store(head, out);
  }
}

void run(const kernels::AttentionBackward& k) {
  const AttentionShape& s = k.shape;
  const AttentionGeometry g = k.geometry();
  const HostArray statistics(k.statistics, DType::f32);
  const int64_t group = s.heads / s.kv_heads;
  const double scale = g.scale();
#pragma omp parallel for
  for (int64_t task = 0; task < s.samples * s.kv_heads; ++task) {
    const int64_t sample = task / s.kv_heads, kv_head = task % s.kv_heads;
    const Sample q = query_sample(k.qkv, g, sample), dq = query_sample(k.dqkv, g, sample);
    const Sample kv = kv_sample(k.keys_and_values(), g, sample), dkv = kv_sample(k.dkeys_and_values(), g, sample);
    const Head keys = kv.load(g.key_head(kv_head)), values = kv.load(g.value_head(kv_head));
    Head dkeys = kv.zeros(), dvalues = kv.zeros();
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      const Head queries = q.load(head), out = out_sample(k.out, s, sample).load(head);
      const Head dout = out_sample(k.dout, s, sample).load(head);
      Head dqueries = q.zeros();
      for (int64_t i = 0; i < s.sequence; ++i) {
        const double normaliser = statistics[g.statistic(sample, head, i)];
        const double mean_dweight = dot(dout[i], out[i]);
        for (const int64_t j : visible_keys(g, sample, i)) {
          const double weight = std::exp(dot(queries[i], keys[j]) * scale - normaliser);
          const double dscore = weight * (dot(dout[i], values[j]) - mean_dweight) * scale;
          add_scaled(dvalues[j], weight, dout[i]);
          add_scaled(dkeys[j], dscore, queries[i]);
          add_scaled(dqueries[i], dscore, keys[j]);
        }
      }
      dq.store(head, dqueries);
    }
    dkv.store(g.key_head(kv_head), dkeys);
    dkv.store(g.value_head(kv_head), dvalues);
  }
}

}  // namespace tessera::reference
