#pragma once

#include "../launch/map.hpp"
#include "../launch/row.hpp"
#include "tessera/kernels/loss.hpp"

namespace tessera::cuda {

inline constexpr int most_logit_threads = 1024;
inline constexpr int logit_batch = 4;  // Packs that a thread reads before it uses any.

// The row of logits that belongs to this block. Its first `kept_columns` stay in shared memory between the two passes.
// The second pass runs backwards, so that it finds the rest still in the L2 cache, and the logits come from memory
// once.
template <class T, int N>
struct LogitRow {
  T* logits;
  int64_t columns, classes, kept_columns;

  template <class Logits>
  TESSERA_DEVICE LogitRow(const Logits& k, int64_t kept)
      : logits(k.logits.template as<T>() + block_index() * k.columns),
        columns(k.columns),
        classes(scalar::classes_held(k)),
        kept_columns(kept) {}

  TESSERA_DEVICE void clear() const {
    for (int64_t column = first_column(); column < columns; column += stride()) store(logits + column, Floats<N>{});
  }

  TESSERA_DEVICE Normaliser measure() const {
    Normaliser normaliser;
    for (int64_t first = first_column(); first < columns; first += logit_batch * stride()) {
      do_batch(
          first, [&](int64_t column) { return fetch<N>(logits + column); },
          [&](const Pack<T, N>& pack, int64_t column) {
            if (column < kept_columns) write_aligned(kept() + column, pack);
            normaliser.include(without_padding(pack, column));
          });
    }
    return normaliser.of_block();
  }

  TESSERA_DEVICE void replace_by_gradient(int32_t target, float weight, float softmax_factor,
                                          const Normaliser& normaliser) const {
    const float scale = weight * softmax_factor / normaliser.sum;
    const auto read = [&](int64_t column) {
      return column < kept_columns ? fetch<N>(kept() + column) : fetch<N>(logits + column);
    };
    const auto write = [&](const Pack<T, N>& pack, int64_t column) {
      const Floats<N> x = without_padding(pack, column);
      Floats<N> gradient = generate<N>([&](int i) { return scalar::exp(x[i] - normaliser.largest) * scale; });
      if (target >= column && target < column + N) {
        gradient = generate<N>([&](int i) { return column + i == target ? gradient[i] - weight : gradient[i]; });
      }
      store(logits + column, gradient);
    };
    const int64_t span = logit_batch * stride();
    for (int64_t first = (columns - 1) / span * span + first_column(); first >= 0; first -= span) {
      do_batch(first, read, write);
    }
  }

 private:
  template <class Read, class Use>
  TESSERA_DEVICE void do_batch(int64_t first, Read read, Use use) const {
    Pack<T, N> packs[logit_batch] = {};
    TESSERA_UNROLL
    for (int i = 0; i < logit_batch; ++i) {
      if (first + i * stride() < columns) packs[i] = read(first + i * stride());
    }
    TESSERA_UNROLL
    for (int i = 0; i < logit_batch; ++i) {
      if (first + i * stride() < columns) use(packs[i], first + i * stride());
    }
  }

  TESSERA_DEVICE Floats<N> without_padding(const Pack<T, N>& pack, int64_t column) const {
    const Floats<N> x = widen(pack);
    if (column + N <= classes) return x;
    return generate<N>([&](int i) { return column + i < classes ? x[i] : -INFINITY; });
  }

  // A thread reads back only what it kept itself, so this memory needs no barrier.
  TESSERA_DEVICE static T* kept() { return reinterpret_cast<T*>(shared_memory() + reduction_bytes); }
  TESSERA_DEVICE static int64_t first_column() { return int64_t{thread_index()} * N; }
  TESSERA_DEVICE static int64_t stride() { return int64_t{block_size()} * N; }
};

template <class T, int N>
struct LogSumExpKernel {
  static constexpr int most_threads = most_logit_threads / 2;
  kernels::LogSumExp k;

  TESSERA_DEVICE void operator()() const {
    const Normaliser normaliser = LogitRow<T, N>(k, 0).measure();
    if (thread_index() == 0) k.log_sums.as<float>()[block_index()] = normaliser.largest + logf(normaliser.sum);
  }
};

template <class Launcher>
void run(const kernels::LogSumExp& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    with_pack_size<pack_size<T>>(k.columns % pack_size<T> == 0 && aligned(k.logits), [&](auto n) {
      using RowKernel = LogSumExpKernel<T, n()>;
      const int threads = threads_for_row(k.columns / n(), logit_batch, RowKernel::most_threads);
      launcher.launch(RowKernel{k}, {k.rows, threads, reduction_bytes});
    });
  });
}

template <class T, int N>
struct CrossEntropyKernel {
  static constexpr int most_threads = most_logit_threads;
  kernels::CrossEntropy k;
  int64_t kept_columns;

  TESSERA_DEVICE void operator()() const {
    const LogitRow<T, N> row(k, kept_columns);
    const int32_t target_class = k.targets.as<int32_t>()[block_index()];
    if (target_class == unscored) {
      report(0, 0);
      if (k.step) row.clear();
      return;
    }

    const auto target = static_cast<int32_t>(target_class - part_number(k.part) * k.columns);
    const bool holds_target = target >= 0 && target < row.classes;
    // Read ahead of the normaliser's barriers, after which another thread may replace it.
    const float chosen = holds_target ? static_cast<float>(row.logits[target]) : 0;
    const Normaliser normaliser = k.log_sums ? merge_shards() : row.measure();
    const float log_sum = normaliser.largest + logf(normaliser.sum);
    report(holds_target ? normaliser.largest - chosen + logf(normaliser.sum) : 0, holds_target ? log_sum : 0);
    if (k.step) row.replace_by_gradient(target, k.weight_of(block_index()), k.softmax_factor(log_sum), normaliser);
  }

  TESSERA_DEVICE void report(float loss, float log_sum) const {
    if (thread_index() != 0) return;
    k.losses.as<float>()[block_index()] = loss;
    if (k.z_losses) k.z_losses.as<float>()[block_index()] = k.z_weight * log_sum * log_sum;
  }

  TESSERA_DEVICE Normaliser merge_shards() const {
    Normaliser normaliser;
    for (int64_t part = thread_index(); part < k.parts; part += block_size()) {
      normaliser.include(load<1>(k.log_sums.as<float>() + part * k.rows + block_index()));
    }
    return normaliser.of_block();
  }
};

template <class T, int N, class Launcher>
void launch_cross_entropy(const kernels::CrossEntropy& k, Launcher& launcher) {
  // Two blocks on a multiprocessor overlap their passes, so they share it unless most of a row would then not be kept.
  // What is left of the memory serves as the L1 cache, through which all reads pass.
  const int64_t room = launcher.shared_bytes_limit() * 17 / 20;
  const int64_t row_bytes = k.columns * int64_t{sizeof(T)};
  const int blocks = k.log_sums || row_bytes <= room * 2 / 3 ? 2 : 1;
  const bool two_passes = k.step && !k.log_sums;
  const int64_t kept_bytes = two_passes ? std::min(row_bytes, room / blocks / access_bytes * access_bytes) : 0;
  launcher.launch(CrossEntropyKernel<T, N>{k, kept_bytes / int64_t{sizeof(T)}},
                  {k.rows, threads_for_row(k.columns / N, logit_batch, most_logit_threads / blocks),
                   reduction_bytes + static_cast<int>(kept_bytes)});
}

template <class Launcher>
void run(const kernels::CrossEntropy& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    with_pack_size<pack_size<T>>(k.columns % pack_size<T> == 0 && aligned(k.logits),
                                 [&](auto n) { launch_cross_entropy<T, n()>(k, launcher); });
  });
}

// A block of threads takes a row. Unscored rows go behind the scored ones, so that each row of `out` has one writer.
struct ScoredFirstKernel {
  static constexpr int most_threads = 256;
  kernels::ScoredFirst k;

  TESSERA_DEVICE void operator()() const {
    const int32_t* targets = k.targets.as<int32_t>();
    const int64_t row = block_index();
    const bool scored = targets[row] != unscored;
    double ahead = 0;
    for (int64_t other = thread_index(); other < k.rows; other += block_size()) {
      const bool counts = targets[other] != unscored;
      ahead += (scored ? counts && other < row : counts || other < row) ? 1 : 0;
    }
    const auto place = static_cast<int64_t>(sum_block(ahead));
    const uint8_t* from = k.in.as<uint8_t>() + (k.inverse ? place : row) * k.row_bytes;
    uint8_t* to = k.out.as<uint8_t>() + (k.inverse ? row : place) * k.row_bytes;
    for (int64_t i = thread_index(); i < k.row_bytes; i += block_size()) to[i] = scored ? from[i] : k.filler;
  }
};

template <class Launcher>
void run(const kernels::ScoredFirst& k, Launcher& launcher) {
  const int threads = threads_for_row(std::max(k.rows, k.row_bytes), 8, ScoredFirstKernel::most_threads);
  launcher.launch(ScoredFirstKernel{k}, {k.rows, threads, reduction_bytes});
}

// A block of threads takes a pair.
struct PreferenceLossKernel {
  static constexpr int most_threads = 256;
  kernels::PreferenceLoss k;

  TESSERA_DEVICE void operator()() const {
    const int64_t chosen = block_index() * 2 * k.length, rejected = chosen + k.length;
    const float* losses = k.token_losses.as<float>();
    double log_ratio = 0;
    for (int64_t t = thread_index(); t < k.length; t += block_size())
      log_ratio += double{losses[rejected + t]} - losses[chosen + t];
    const float weight = k.settle(block_index(), sum_block(log_ratio), thread_index() == 0);
    for (int64_t t = thread_index(); k.weights && t < k.length; t += block_size()) {
      k.weights.as<float>()[chosen + t] = weight;
      k.weights.as<float>()[rejected + t] = -weight;
    }
  }
};

template <class Launcher>
void run(const kernels::PreferenceLoss& k, Launcher& launcher) {
  const int threads = threads_for_row(k.length, 4, PreferenceLossKernel::most_threads);
  launcher.launch(PreferenceLossKernel{k}, {k.pairs, threads, reduction_bytes});
}

template <class T>
struct ElementErrorBody {
  kernels::RegressionLoss k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const bool scored = k.targets.as<int32_t>()[place_of(index, k.width).row] != unscored;
    const Floats<N> predictions = load<N>(k.predictions.as<T>() + index),
                    values = load<N>(k.values.as<float>() + index);
    const Floats<N> weights =
        k.weights ? load<N>(k.weights.as<float>() + index) : generate<N>([](int) { return 1.0F; });
    const auto element = [&](int i) {
      return kernels::RegressionLoss::element(predictions[i], values[i], weights[i], scored);
    };
    store(k.terms.as<float>() + index, generate<N>([&](int i) { return k.term(element(i)); }));
    if (!k.step) return;
    const float scale = k.step.as<StepValues>()->target_weight;
    store(k.dpredictions.as<T>() + index, generate<N>([&](int i) { return k.slope(element(i)) * scale; }));
  }
};

// A block for each sample.
template <class T>
struct RelativeErrorKernel {
  static constexpr int most_threads = 1024;
  kernels::RegressionLoss k;

  TESSERA_DEVICE void operator()() const {
    const int64_t first = block_index() * k.width + thread_index(), end = (block_index() + 1) * k.width;
    const auto at = [&, scored = k.targets.as<int32_t>()[block_index()] != unscored](int64_t i) {
      return kernels::RegressionLoss::element(static_cast<float>(k.predictions.as<T>()[i]), k.values.as<float>()[i],
                                              k.weights ? k.weights.as<float>()[i] : 1, scored);
    };
    double errors = 0, values = 0;
    for (int64_t i = first; !k.reads_sums() && i < end; i += block_size()) {
      const kernels::RegressionLoss::Element own = at(i);
      errors += double{own.weight} * own.error * own.error;
      values += double{own.weight} * own.value * own.value;
    }
    double* sums = k.sums.as<double>();
    errors = k.reads_sums() ? sums[2 * block_index()] : sum_block(errors);
    values = k.reads_sums() ? sums[2 * block_index() + 1] : sum_block(values);
    if (k.only_sums) {
      if (thread_index() < 2) sums[2 * block_index() + thread_index()] = thread_index() == 0 ? errors : values;
      return;
    }
    const auto ratio = k.ratio(errors, values);
    if (thread_index() == 0) k.terms.as<float>()[block_index()] = ratio.term;
    for (int64_t i = first; k.step && i < end; i += block_size())
      k.dpredictions.as<T>()[i] = T(at(i).weight * at(i).error * ratio.factor * k.step.as<StepValues>()->target_weight);
  }
};

template <class Launcher>
void run(const kernels::RegressionLoss& k, Launcher& launcher) {
  const bool packs =
      k.width % pack_size<float> == 0 && aligned(k.predictions, k.values, k.weights, k.terms, k.dpredictions);
  with_real_type(k.type, [&]<class T>(T) {
    if (k.measure != kernels::ErrorMeasure::relative)
      return map<pack_size<float>>(launcher, ElementErrorBody<T>{k}, k.samples * k.width, packs);
    launcher.launch(RelativeErrorKernel<T>{k},
                    {k.samples, threads_for_row(k.width, 4, RelativeErrorKernel<T>::most_threads), reduction_bytes});
  });
}

}  // namespace tessera::cuda
