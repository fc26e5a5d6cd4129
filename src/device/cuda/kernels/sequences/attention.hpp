#pragma once

#include "../../attention/attention_blocks.hpp"
#include "../../launch/row.hpp"
#include "../matmul.hpp"

// Attention from GEMMs and row kernels, one block of queries of one head at a time.
namespace tessera::cuda {

// The query that a block of threads works on.
struct QueryRow {
  int64_t sample, position;
  int64_t start;      // In the block's score matrices.
  int64_t statistic;  // Its index among the statistics.
  Range seen;         // Counted among the block's keys.

  TESSERA_DEVICE QueryRow(const AttentionBlock& block, const kernels::AttentionGeometry& geometry)
      : sample(block.samples.begin + place_of(block_index(), block.queries.size()).row),
        position(block.queries.begin + place_of(block_index(), block.queries.size()).column),
        start(block_index() * block.pitch()),
        statistic(geometry.statistic(sample, block.head, position)),
        seen(geometry.keys_seen(sample, position)) {
    seen = {seen.begin - block.keys.begin, seen.end - block.keys.begin};
  }

  TESSERA_DEVICE bool sees(int64_t key) const { return seen.begin <= key && key < seen.end; }
};

inline Grid query_grid(const AttentionBlock& block, int most_threads) {
  return {block.samples.size() * block.queries.size(), threads_for_row(block.keys.size(), 8, most_threads),
          reduction_bytes};
}

template <class T>
struct MaskedSoftmaxKernel {
  static constexpr int most_threads = 256;
  kernels::Attention k;
  AttentionBlock block;
  BlockMemory memory;

  TESSERA_DEVICE void operator()() const {
    const QueryRow query(block, k.geometry());
    const float* scores = memory.scores + query.start;
    Normaliser mine;
    for (int64_t key = query.seen.begin + thread_index(); key < query.seen.end; key += block_size())
      mine.include(load<1>(scores + key));
    const Normaliser row = mine.of_block();
    if (thread_index() == 0) k.statistics.as<float>()[query.statistic] = row.largest + logf(row.sum);
    const float scale = 1 / row.sum;
    for (int64_t key = thread_index(); key < block.keys.size(); key += block_size()) {
      const float probability = query.sees(key) ? scalar::exp(scores[key] - row.largest) * scale : 0.0F;
      static_cast<T*>(memory.probabilities)[query.start + key] = T(probability);
    }
  }
};

template <class Launcher>
void run(const kernels::Attention& k, Launcher& launcher) {
  const AttentionBlocks blocks(k.geometry(), k.workspace, false);
  blocks.for_each_group([&](Range samples, int64_t kv_head) {
    for (const AttentionBlock& block : blocks.of_group(samples, kv_head)) {
      multiply(launcher, blocks.scores(block, k));
      with_real_type(k.shape.type, [&]<class T>(T) {
        using Softmax = MaskedSoftmaxKernel<T>;
        launcher.launch(Softmax{k, block, blocks.memory()}, query_grid(block, Softmax::most_threads));
      });
      multiply(launcher, blocks.output(block, k));
    }
  });
}

// Gives the probabilities again, and the gradient of the unscaled scores.
template <class T>
struct MaskedSoftmaxBackwardKernel {
  static constexpr int most_threads = 256;
  kernels::AttentionBackward k;
  AttentionBlock block;
  BlockMemory memory;
  float scale;

  TESSERA_DEVICE void operator()() const {
    const QueryRow query(block, k.geometry());
    const float expected = expected_gradient(query);
    const float log_sum = k.statistics.as<float>()[query.statistic];
    for (int64_t key = thread_index(); key < block.keys.size(); key += block_size()) {
      const int64_t at = query.start + key;
      const bool seen = query.sees(key);
      const float probability = seen ? scalar::exp(memory.scores[at] - log_sum) : 0.0F;
      static_cast<T*>(memory.probabilities)[at] = T(probability);
      static_cast<T*>(memory.dscores)[at] = T(seen ? probability * (memory.dprobabilities[at] - expected) * scale : 0);
    }
  }

  // The mean of the probabilities' gradients under the probabilities, which equals out . dout.
  TESSERA_DEVICE float expected_gradient(const QueryRow& query) const {
    const int64_t token = query.sample * k.shape.sequence + query.position;
    const int64_t first = token * k.shape.out_width() + block.head * k.shape.head_width;
    float sum = 0;
    for (int64_t i = first + thread_index(); i < first + k.shape.head_width; i += block_size()) {
      sum += static_cast<float>(k.out.as<T>()[i]) * static_cast<float>(k.dout.as<T>()[i]);
    }
    return sum_block(sum);
  }
};

// Moves one key head's and one value head's gradients from their f32 sums to their place.
template <class T>
struct KeyValueGradientBody {
  kernels::AttentionBackward k;
  const float* sums;
  int64_t first_token, kv_head;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place element = place_of(index, k.shape.head_width);
    const kernels::AttentionGeometry geometry = k.geometry();
    const int64_t head = element.row % 2 == 0 ? geometry.key_head(kv_head) : geometry.value_head(kv_head);
    T* token = k.dkeys_and_values().template as<T>() + (first_token + element.row / 2) * geometry.kv_pitch();
    store(token + head * k.shape.head_width + element.column, load<N>(sums + index));
  }
};

template <class T, class Launcher>
void attention_backward_group(const kernels::AttentionBackward& k, const AttentionBlocks& blocks, Range samples,
                              int64_t kv_head, Launcher& launcher) {
  using Softmax = MaskedSoftmaxBackwardKernel<T>;
  const kernels::AttentionGeometry geometry = k.geometry();
  const int64_t sums = samples.size() * geometry.keys() * 2 * k.shape.head_width;
  launcher.zero(blocks.memory().sums, sums * size_of(DType::f32));
  for (const AttentionBlock& block : blocks.of_group(samples, kv_head)) {
    multiply(launcher, blocks.scores(block, k.forward()));
    multiply(launcher, blocks.probability_gradient(block, k));
    launcher.launch(Softmax{k, block, blocks.memory(), geometry.scale()}, query_grid(block, Softmax::most_threads));
    for (const Gemm& gemm : blocks.input_gradients(block, k)) multiply(launcher, gemm);
  }
  map_range<1>(launcher, KeyValueGradientBody<T>{k, blocks.memory().sums, samples.begin * geometry.keys(), kv_head},
               {0, sums});
}

template <class Launcher>
void run(const kernels::AttentionBackward& k, Launcher& launcher) {
  const AttentionBlocks blocks(k.geometry(), k.workspace, true);
  blocks.for_each_group([&](Range samples, int64_t kv_head) {
    with_real_type(k.shape.type,
                   [&]<class T>(T) { attention_backward_group<T>(k, blocks, samples, kv_head, launcher); });
  });
}

// Its elements are pairs, and its rows the heads of all tokens.
template <class T>
struct RopeBody {
  kernels::Rope k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const int64_t pairs = k.shape.head_width / 2, turned = k.rotation.width(k.shape) / 2;
    const Place pair = place_of(index, pairs);
    const Place head = place_of(pair.row, k.shape.heads + 2 * k.shape.kv_heads);
    const bool rest = pair.column >= turned, turns = !rest && head.column < k.shape.heads + k.shape.kv_heads;
    if (!turns && k.in.address == k.out.address) return;

    // What a partial rotation leaves is paired in the same way.
    const int64_t first = index + pair.row * pairs + (rest ? turned : 0), half = rest ? pairs - turned : turned;
    Floats<N> low = load<N>(k.in.as<T>() + first);
    Floats<N> high = load<N>(k.in.as<T>() + first + half);
    if (turns)
      turn(low, high, k.rotation.angles(k.shape, head.row, place_of(head.row, k.shape.sequence).column) + pair.column);
    store(k.out.as<T>() + first, low);
    store(k.out.as<T>() + first + half, high);
  }

  template <int N>
  TESSERA_DEVICE void turn(Floats<N>& low, Floats<N>& high, const float* cosines) const {
    constexpr int step = N < pack_size<float> ? N : pack_size<float>;
    TESSERA_UNROLL
    for (int first = 0; first < N; first += step) {
      const Floats<step> cosine = load<step>(cosines + first);
      const Floats<step> sines = load<step>(cosines + first + k.rotation.width(k.shape) / 2);
      for (int i = 0; i < step; ++i) {
        const float sine = k.inverse ? -sines[i] : sines[i];
        const float before = low[first + i];
        low[first + i] = before * cosine[i] - high[first + i] * sine;
        high[first + i] = high[first + i] * cosine[i] + before * sine;
      }
    }
  }
};

template <class Launcher>
void run(const kernels::Rope& k, Launcher& launcher) {
  const int64_t heads = k.shape.tokens() * (k.shape.heads + 2 * k.shape.kv_heads);
  const bool packs = aligned(k.rotation.table, k.in, k.out) && k.rotation.partial % (2 * pack_size<BFloat16>) == 0;
  map_rows<RopeBody>(launcher, k, k.shape.type, heads, k.shape.head_width / 2, packs);
}

}  // namespace tessera::cuda
