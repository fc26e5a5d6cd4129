#include <algorithm>
#include <cmath>
#include <limits>

#include "../../matrix.hpp"
#include "../../rotation.hpp"
#include "../../tiles/register_tiles.hpp"
#include "../../tiles/staging.hpp"
#include "../run.hpp"
#include "tessera/kernels/scalar.hpp"
#include "tessera/machine/cpu_workspace.hpp"

// Scores are held as [key, query], so that the softmax of a tile's queries advances in vector lanes.
namespace tessera::cpu {
namespace {

constexpr int64_t query_tile = AttentionLayout::query_tile;
constexpr int64_t key_tile = AttentionLayout::key_tile;
constexpr float infinity = std::numeric_limits<float>::infinity();

// One head's tile of queries.
struct Task {
  int64_t sample, head;
  Range queries;
};

int64_t tiles_of(const kernels::AttentionShape& shape) { return ceil_divide(shape.sequence, query_tile); }

// Late queries see more keys. Early and late tiles alternate, so that equally long runs of tasks are equal work.
Task task_at(const kernels::AttentionShape& shape, int64_t index) {
  const int64_t tiles = tiles_of(shape);
  const int64_t turn = index % tiles;
  const int64_t first = (turn % 2 == 0 ? turn / 2 : tiles - 1 - turn / 2) * query_tile;
  return {
      index / tiles / shape.heads, index / tiles % shape.heads, {first, std::min(first + query_tile, shape.sequence)}};
}

int64_t attention_parts(const kernels::AttentionShape& shape) {
  return parts_for(shape.tokens() * shape.heads * shape.sequence);
}

// Queries from `first_query` on, counted in their tile, against some keys.
struct Patch {
  Range keys;
  int64_t key_row;  // Where the copies of those keys and their values start.
  int64_t first_query, queries;
  bool follows;  // Whether the tile has had a patch before. Its first one has all its queries.
};

// What both directions do with a run of tasks, in one thread's part of the workspace.
template <class T>
class Tiles {
 public:
  template <class K>
  Tiles(const K& k, const AttentionLayout& layout, float* space)
      : width(k.shape.head_width),
        scale(k.form.scale != 0 ? k.form.scale : 1 / std::sqrt(static_cast<float>(width))),
        geometry_(k.geometry()),
        qkv_(k.qkv),
        kv_(k.keys_and_values()),
        layout_(layout),
        space_(space) {}

  void begin(const Task& task) {
    const int64_t kv_head = task.head / (shape().heads / shape().kv_heads);
    const bool held = kv_head == kv_head_ && task.sample == task_.sample;
    task_ = task;
    kv_head_ = kv_head;
    if (!held) copy_keys({0, layout_.held_keys});
    for (int64_t q = 0; q < count(); ++q) first_seen_[q] = static_cast<int>(keys_seen(q).begin);
    stage(width, count(), Factor<T>{in_qkv(qkv_), true}, columns(layout_.query_columns));
  }

  int64_t count() const { return task_.queries.size(); }
  // Arrays of the workspace: those with a row for each position, and those with a column for each query.
  Matrix<float> rows(int64_t array, int64_t first = 0) const {
    return Matrix<float>{space_ + array, layout_.row_floats}.from(first, 0);
  }
  Matrix<float> columns(int64_t array, int64_t first = 0) const { return {space_ + array + first, query_tile}; }

  // The task's queries in a tensor shaped like qkv or like out.
  Matrix<T> in_qkv(const Ref& qkv) const { return queries_of(qkv, geometry_.query_pitch()); }
  Matrix<T> in_out(const Ref& out) const { return queries_of(out, shape().out_width()); }
  float& statistic(const Ref& statistics, int64_t query) const {
    return statistics.as<float>()[geometry_.statistic(task_.sample, task_.head, task_.queries.begin + query)];
  }

  // Calls body(patch, its masked scores, not yet scaled) until each query has met the keys that it sees. Keys that
  // none of them sees, such as those of earlier documents, cost nothing.
  template <class Body>
  void for_patches(const Body& body) const {
    const Range all = {first_seen_[0], keys_seen(count() - 1).end};
    const int64_t diagonal = keys_seen(0).end - 1;
    // Only the later half of the queries sees the last keys.
    const int64_t middle = geometry_.form.causal ? std::min(diagonal + query_tile / 2, all.end) : all.end;
    for (int64_t first = all.begin; first < all.end;) {
      const int64_t skipped = first < middle ? 0 : query_tile / 2;
      const int64_t end = std::min((first / key_tile + 1) * key_tile, first < middle ? middle : all.end);
      const Patch patch{
          {first, end}, std::min(first, layout_.held_keys), skipped, count() - skipped, first > all.begin};
      if (first >= layout_.held_keys) copy_keys(patch.keys);
      const Matrix<float> scores = columns(layout_.scores, skipped);
      multiply(patch.keys.size(), patch.queries, width, {rows(layout_.keys, patch.key_row)},
               columns(layout_.query_columns, skipped), {}, scores);
      if (geometry_.form.causal) mask(patch, diagonal + skipped, scores);
      body(patch, scores);
      first = end;
    }
  }

  const int64_t width;
  const float scale;

 private:
  const kernels::AttentionShape& shape() const { return geometry_.shape; }
  Range keys_seen(int64_t query) const { return geometry_.keys_seen(task_.sample, task_.queries.begin + query); }

  // `earliest` is the key at which the patch's first query stands.
  void mask(const Patch& patch, int64_t earliest, Matrix<float> scores) const {
    const auto [first, end] = patch.keys;
    for (int64_t key = std::max(first, earliest); key < end; ++key) {
      for_lanes(query_tile / 2, [row = scores[key - first], masked = static_cast<int>(key - earliest)](int64_t q) {
        row[q] = static_cast<int>(q) < masked ? -infinity : row[q];
      });
    }
    const int* seen = first_seen_ + patch.first_query;
    for (int64_t key = first; key < std::min<int64_t>(end, first_seen_[count() - 1]); ++key) {
      for_lanes(patch.queries, [seen, row = scores[key - first], own = static_cast<int>(key)](int64_t q) {
        row[q] = own < seen[q] ? -infinity : row[q];
      });
    }
  }

  void copy_keys(Range keys) const {
    const auto copy = [&](int64_t head, int64_t array) {
      const Matrix<T> kv{kv_.as<T>(), geometry_.kv_pitch()};
      convert(keys.size(), width, kv.from(task_.sample * geometry_.keys() + keys.begin, head * width),
              rows(array, std::min(keys.begin, layout_.held_keys)));
    };
    copy(geometry_.key_head(kv_head_), layout_.keys);
    copy(geometry_.value_head(kv_head_), layout_.values);
  }

  Matrix<T> queries_of(const Ref& tensor, int64_t pitch) const {
    const int64_t token = task_.sample * shape().sequence + task_.queries.begin;
    return Matrix<T>{tensor.as<T>(), pitch}.from(token, task_.head * width);
  }

  const kernels::AttentionGeometry geometry_;
  const Ref qkv_, kv_;
  const AttentionLayout& layout_;
  float* space_;
  Task task_{};
  int64_t kv_head_ = -1;
  int first_seen_[query_tile] = {};
};

template <class To>
void scale_row(int64_t width, const float* from, float factor, To* to) {
  for_lanes(width, [=](int64_t i) { to[i] = To(from[i] * factor); });
}

// The softmax of each query over the keys so far.
struct RunningSoftmax {
  float largest[query_tile];
  float total[query_tile] = {};
  float fading[query_tile];  // The factor on what earlier patches gave.

  // Finite, because a patch may hide all its keys from a query.
  RunningSoftmax() { std::fill_n(largest, query_tile, std::numeric_limits<float>::lowest()); }

  // Replaces the scores by their scaled exponentials, relative to the largest score.
  void absorb(const Patch& patch, Matrix<float> scores, float scale) {
    float *most = largest + patch.first_query, *sum = total + patch.first_query, *fade = fading + patch.first_query;
    std::copy_n(most, patch.queries, fade);
    for (int64_t key = 0; key < patch.keys.size(); ++key) {
      for_lanes(patch.queries, [=, row = scores[key]](int64_t q) { most[q] = row[q] > most[q] ? row[q] : most[q]; });
    }
    for_lanes(patch.queries, [=](int64_t q) {
      fade[q] = scalar::exp((fade[q] - most[q]) * scale);
      sum[q] *= fade[q];
    });
    for (int64_t key = 0; key < patch.keys.size(); ++key) {
      for_lanes(patch.queries, [=, row = scores[key]](int64_t q) {
        row[q] = scalar::exp((row[q] - most[q]) * scale);
        sum[q] += row[q];
      });
    }
  }
};

template <class T>
void attend(const kernels::Attention& k, const Tiles<T>& t, const AttentionLayout& at) {
  RunningSoftmax softmax;
  t.for_patches([&](const Patch& patch, Matrix<float> scores) {
    softmax.absorb(patch, scores, t.scale);
    const Matrix<float> result = t.rows(at.result, patch.first_query);
    const Matrix<float> earlier = patch.follows ? result : Matrix<float>{};
    for (int64_t q = 0; earlier.data != nullptr && q < patch.queries; ++q) {
      scale_row(t.width, result[q], softmax.fading[patch.first_query + q], result[q]);
    }
    multiply(patch.queries, t.width, patch.keys.size(), {scores, true}, t.rows(at.values, patch.key_row), earlier,
             result);
  });
  const Matrix<T> out = t.in_out(k.out);
  for (int64_t q = 0; q < t.count(); ++q) {
    scale_row(t.width, t.rows(at.result)[q], 1 / softmax.total[q], out[q]);
    t.statistic(k.statistics, q) = softmax.largest[q] * t.scale + std::log(softmax.total[q]);
  }
}

// Stores the queries' gradient, and adds to the thread's sums for the keys and values.
template <class T>
void differentiate(const kernels::AttentionBackward& k, const Tiles<T>& t, const AttentionLayout& at) {
  convert(t.count(), t.width, t.in_qkv(k.qkv), t.rows(at.queries));
  convert(t.count(), t.width, t.in_out(k.dout), t.rows(at.dout));
  stage(t.width, t.count(), Factor<float>{t.rows(at.dout), true}, t.columns(at.dout_columns));
  const Matrix<T> out = t.in_out(k.out);
  float expected[query_tile];  // The mean of dscores under each query's softmax.
  float statistics[query_tile];
  for (int64_t q = 0; q < t.count(); ++q) {
    statistics[q] = t.statistic(k.statistics, q);
    expected[q] = sum_lanes(t.width, [a = t.rows(at.dout)[q], b = out[q]](int64_t i) { return a[i] * float(b[i]); });
  }
  t.for_patches([&](const Patch& patch, Matrix<float> scores) {
    const int64_t keys = patch.keys.size(), key = patch.keys.begin, query = patch.first_query;
    const Matrix<float> dscores = t.columns(at.dscores, query);
    multiply(keys, patch.queries, t.width, {t.rows(at.values, patch.key_row)}, t.columns(at.dout_columns, query), {},
             dscores);
    const float* log_sums = statistics + query;
    for (int64_t r = 0; r < keys; ++r) {
      for_lanes(patch.queries,
                [log_sums, means = expected + query, scale = t.scale, row = scores[r], drow = dscores[r]](int64_t q) {
                  const float probability = scalar::exp(row[q] * scale - log_sums[q]);
                  row[q] = probability;
                  drow[q] = probability * (drow[q] - means[q]) * scale;
                });
    }
    const Matrix<float> dvalues = t.rows(at.dvalues, key), dkeys = t.rows(at.dkeys, key);
    const Matrix<float> dqueries = t.rows(at.result, query);
    multiply(keys, t.width, patch.queries, {scores}, t.rows(at.dout, query), dvalues, dvalues);
    multiply(keys, t.width, patch.queries, {dscores}, t.rows(at.queries, query), dkeys, dkeys);
    multiply(patch.queries, t.width, keys, {dscores, true}, t.rows(at.keys, patch.key_row),
             patch.follows ? dqueries : Matrix<float>{}, dqueries);
  });
  convert(t.count(), t.width, t.rows(at.result), t.in_qkv(k.dqkv));
}

// A group is a sample's key and value head with its query heads. Where groups are few, a crew of threads shares one.
template <class T>
class Backward {
 public:
  explicit Backward(const kernels::AttentionBackward& k)
      : k_(k),
        layout_(k.geometry(), true),
        groups_(k.shape.samples * k.shape.kv_heads),
        group_tasks_(k.shape.heads / k.shape.kv_heads * tiles_of(k.shape)),
        crew_size_(std::clamp<int64_t>(attention_parts(k.shape) / groups_, 1, group_tasks_)),
        crews_(std::min(groups_, attention_parts(k.shape))) {}

  void run() const {
    for_parts(crews_ * crew_size_, [&](int64_t part) {
      const Range groups = share(groups_, crews_, part / crew_size_);
      for (int64_t group = groups.begin; group < groups.end; ++group) {
        accumulate(group, part);
        if (crew_size_ == 1) store(group, part);
      }
    });
    if (crew_size_ > 1) for_parts(crews_ * crew_size_, [&](int64_t part) { store(part / crew_size_, part); });
  }

 private:
  float* space_of(int64_t part) const {
    return k_.workspace.memory.template as<float>() + part * layout_.thread_floats;
  }

  void accumulate(int64_t group, int64_t part) const {
    float* space = space_of(part);
    std::fill(space + layout_.dkeys, space + layout_.thread_floats, 0.0F);
    const Range tasks = share(group_tasks_, crew_size_, part % crew_size_);
    Tiles<T> tiles(k_, layout_, space);
    for (int64_t index = tasks.begin; index < tasks.end; ++index) {
      tiles.begin(task_at(k_.shape, group * group_tasks_ + index));
      differentiate(k_, tiles, layout_);
    }
  }

  // Adds up the crew's sums for this member's share of the positions.
  void store(int64_t group, int64_t part) const {
    const kernels::AttentionShape& shape = k_.shape;
    const kernels::AttentionGeometry geometry = k_.geometry();
    const int64_t width = shape.head_width;
    const int64_t leader = part - part % crew_size_;
    const Range positions = share(geometry.keys(), crew_size_, part - leader);
    const auto store_head = [&](int64_t sums, int64_t head) {
      const int64_t start = sums + positions.begin * layout_.row_floats;
      float* total = space_of(leader) + start;
      for (int64_t member = 1; member < crew_size_; ++member) {
        add_to(positions.size() * layout_.row_floats, space_of(leader + member) + start, total);
      }
      const Matrix<T> dkv{k_.dkeys_and_values().template as<T>(), geometry.kv_pitch()};
      convert(positions.size(), width, Matrix<float>{total, layout_.row_floats},
              dkv.from(group / shape.kv_heads * geometry.keys() + positions.begin, head * width));
    };
    store_head(layout_.dkeys, geometry.key_head(group % shape.kv_heads));
    store_head(layout_.dvalues, geometry.value_head(group % shape.kv_heads));
  }

  const kernels::AttentionBackward& k_;
  AttentionLayout layout_;
  int64_t groups_, group_tasks_, crew_size_, crews_;
};

}  // namespace

void run(const kernels::Attention& k) {
  const AttentionLayout layout(k.geometry(), false);
  const int64_t parts = attention_parts(k.shape);
  with_real_type(k.shape.type, [&]<class T>(T) {
    for_parts(parts, [&](int64_t part) {
      float* space = k.workspace.memory.as<float>() + part * layout.thread_floats;
      const Range tasks = share(k.shape.samples * k.shape.heads * tiles_of(k.shape), parts, part);
      Tiles<T> tiles(k, layout, space);
      for (int64_t index = tasks.begin; index < tasks.end; ++index) {
        tiles.begin(task_at(k.shape, index));
        attend(k, tiles, layout);
      }
    });
  });
}

void run(const kernels::AttentionBackward& k) {
  with_real_type(k.shape.type, [&]<class T>(T) { Backward<T>(k).run(); });
}

void run(const kernels::Rope& k) {
  with_real_type(k.shape.type, [&]<class T>(T) {
    for_rows(k.shape.tokens(), k.shape.qkv_width(), [&](int64_t token) { turn_heads<T>(k, token); });
  });
}

}  // namespace tessera::cpu
