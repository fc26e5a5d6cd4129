#pragma once

#include "../../../experts/routing.hpp"
#include "../../launch/team.hpp"

namespace tessera::cuda {

template <class Launcher>
void run(const kernels::Route& k, Launcher& launcher) {
  map_lines(launcher, experts::RouteToken{k}, k.tokens, k.experts);
}

template <class Launcher>
void run(const kernels::Balance& k, Launcher& launcher) {
  map_lines(launcher, experts::BalanceExpert{k}, k.experts, k.sequence);
}

template <class Launcher>
void run(const kernels::RouteBackward& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    map_lines(launcher, experts::DifferentiateRoute<T>{k}, k.samples * k.sequence, k.experts);
  });
}

// A thread for each token lists its experts in the workspace, and clears its part of the results.
struct ListExpertsBody {
  kernels::SortChoices k;

  template <int N>
  TESSERA_DEVICE void at(int64_t token) const {
    const kernels::Dispatch& d = k.dispatch;
    int32_t* listed = k.workspace.memory.as<int32_t>();
    int32_t expert = 0;
    for (int64_t place = token * d.slots; place < (token + 1) * d.slots; ++place) {
      while (expert < d.experts && k.weights.as<float>()[token * d.experts + expert] == 0) ++expert;
      listed[place] = expert < d.experts ? expert++ : -1;
      d.rows.as<int32_t>()[place] = -1;
      d.choices.as<int32_t>()[place] = 0;
    }
  }
};

// A block for each expert. Its threads take runs of the list, and count what comes before their own choices.
struct DealRowsKernel {
  static constexpr int most_threads = 256;
  kernels::SortChoices k;

  TESSERA_DEVICE void operator()() const {
    const kernels::Dispatch& d = k.dispatch;
    const int32_t* listed = k.workspace.memory.as<int32_t>();
    const int64_t expert = block_index(), run = ceil_divide(d.room(), block_size()), first = thread_index() * run;
    const int64_t end = first + run < d.room() ? first + run : d.room();
    int32_t own = 0, earlier = 0;
    for (int64_t place = first; place < end; ++place) {
      own += listed[place] == expert ? 1 : 0;
      earlier += listed[place] >= 0 && listed[place] < expert ? 1 : 0;
    }
    auto* counts = reinterpret_cast<int32_t*>(shared_memory());
    counts[thread_index()] = own;
    counts[block_size() + thread_index()] = earlier;
    barrier();
    int32_t row = 0;
    for (int other = 0; other < block_size(); ++other)
      row += counts[block_size() + other] + (other < thread_index() ? counts[other] : 0);
    if (thread_index() == 0) d.offsets.as<int32_t>()[expert] = row;
    for (int64_t place = first; place < end; ++place) {
      if (listed[place] != expert) continue;
      d.choices.as<int32_t>()[row] = static_cast<int32_t>(place / d.slots * d.experts + expert);
      d.rows.as<int32_t>()[place] = row++;
    }
    if (expert + 1 == d.experts && thread_index() + 1 == block_size()) d.offsets.as<int32_t>()[d.experts] = row;
  }
};

template <class Launcher>
void run(const kernels::SortChoices& k, Launcher& launcher) {
  map_range<1>(launcher, ListExpertsBody{k}, {0, k.dispatch.tokens});
  const int threads = threads_for_row(k.dispatch.room(), 16, DealRowsKernel::most_threads);
  launcher.launch(DealRowsKernel{k}, {k.dispatch.experts, threads, 2 * threads * static_cast<int>(sizeof(int32_t))});
}

template <class T>
struct SpreadTokensBody {
  kernels::SpreadTokens k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const kernels::Dispatch& d = k.dispatch;
    const Place place = place_of(index, k.width);
    if (k.inverse) {
      const int32_t* rows = d.rows.as<int32_t>() + place.row * d.slots;
      Floats<N> sum{};
      for (int64_t slot = 0; slot < d.slots && rows[slot] >= 0; ++slot)
        sum = sum + load<N>(k.by_row.as<T>() + rows[slot] * k.width + place.column);
      store(k.by_token.as<T>() + index, sum);
    } else if (place.row < d.used()) {
      const int64_t token = place_of(d.choices.as<int32_t>()[place.row], d.experts).row;
      store(k.by_row.as<T>() + index, load<N>(k.by_token.as<T>() + token * k.width + place.column));
    }
  }
};

template <class Launcher>
void run(const kernels::SpreadTokens& k, Launcher& launcher) {
  map_rows<SpreadTokensBody>(launcher, k, k.type, k.inverse ? k.dispatch.tokens : k.dispatch.room(), k.width,
                             aligned(k.by_token, k.by_row));
}

// For fp32, and where CUTLASS is missing or has failed a check. A block takes one square of one expert's result,
// through shared memory and without tensor cores. There are blocks for the worst routing, and those left over end at
// once.
template <class In, class Out>
struct GroupedTileKernel {
  static constexpr int side = 32, each = 4, most_threads = side * side / each;
  kernels::GroupedMatmul k;
  int64_t column_tiles;

  TESSERA_DEVICE void operator()() const {
    const Place tile = place_of(block_index(), column_tiles);
    int64_t expert = 0, row = tile.row * side;
    for (; expert < k.dispatch.experts; ++expert) {
      const int64_t tiled = ceil_divide(k.member(expert).m, side) * side;
      if (row < tiled) break;
      row -= tiled;
    }
    if (expert < k.dispatch.experts) multiply(k.member(expert), row, tile.column * side);
  }

  TESSERA_DEVICE void multiply(const kernels::Matmul& p, int64_t first_row, int64_t first_column) const {
    auto* a = reinterpret_cast<float*>(shared_memory());
    float* b = a + side * side;
    const int lane = thread_index() % side, top = thread_index() / side * each;
    const auto read = [](const Ref& matrix, bool transposed, int64_t rows, int64_t columns, int64_t r, int64_t c) {
      return r < rows && c < columns ? element<In>(matrix, transposed ? c * rows + r : r * columns + c) : 0.0F;
    };
    Floats<each> sums{};
    for (int64_t term = 0; term < p.k; term += side) {
      for (int r = top; r < top + each; ++r) {
        a[r * side + lane] = read(p.a, p.a_transposed, p.m, p.k, first_row + r, term + lane);
        b[r * side + lane] = read(p.b, p.b_transposed, p.k, p.n, term + r, first_column + lane);
      }
      barrier();
      for (int l = 0; l < side; ++l) {
        TESSERA_UNROLL
        for (int i = 0; i < each; ++i) sums[i] += a[(top + i) * side + l] * b[l * side + lane];
      }
      barrier();
    }
    TESSERA_UNROLL
    for (int i = 0; i < each; ++i) {
      if (first_row + top + i >= p.m || first_column + lane >= p.n) continue;
      Out& result = p.c.as<Out>()[(first_row + top + i) * p.n + first_column + lane];
      result = Out(p.accumulate ? static_cast<float>(result) + sums[i] : sums[i]);
    }
  }
};

template <class Launcher>
void run(const kernels::GroupedMatmul& k, Launcher& launcher) {
  const kernels::Matmul all = k.sizes(k.dispatch.room());
  with_real_type(all.in_type, [&]<class In>(In) {
    with_real_type(all.out_type, [&]<class Out>(Out) {
      using Tiles = GroupedTileKernel<In, Out>;
      const int64_t down = ceil_divide(all.m, Tiles::side), across = ceil_divide(all.n, Tiles::side);
      const int64_t row_tiles = all.accumulate ? k.dispatch.experts * down : down + k.dispatch.experts;
      launcher.launch(Tiles{k, across}, {row_tiles * across, Tiles::most_threads,
                                         2 * Tiles::side * Tiles::side * static_cast<int>(sizeof(float))});
    });
  });
}

template <class Launcher>
void run(const kernels::ExpertGate& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) {
    with_function(k.function, [&]<class C>(C) {
      map_lines(launcher, experts::GateRow<T, C::value>{k}, k.dispatch.room(), k.width);
    });
  });
}

}  // namespace tessera::cuda
