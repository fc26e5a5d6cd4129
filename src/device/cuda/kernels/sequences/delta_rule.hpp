#pragma once

#include "../../../delta/backward.hpp"
#include "../../launch/team.hpp"
#include "../matmul.hpp"

namespace tessera::cuda {

// A thread for each column of each T, which it fills from the top.
struct InvertChunksBody {
  delta::Block b;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const int64_t j = index % delta::chunk, first_line = index - j, pitch = b.layout.t.pitch;
    float* column = b.row(b.layout.t, first_line) + j;
    for (int64_t i = 0; i < delta::chunk; ++i) {
      const float* n = b.row(b.layout.n, first_line + i);
      float sum = i == j ? 1 : 0;
      for (int64_t above = 0; above < i; ++above) sum += n[above] * column[above * pitch];
      column[i * pitch] = sum;
    }
  }
};

// The GPU, as the machine of the chunked rule.
template <class Launcher>
struct ChunkMachine {
  Launcher& launcher;

  void multiply(const delta::Product& p) const {
    const auto of = [](const delta::Batch& all) {
      return Matrix{all.data, DType::f32, all.pitch, all.stride(), all.transposed};
    };
    cuda::multiply(launcher, from_row_major({.m = p.c.rows,
                                             .n = p.c.columns,
                                             .k = p.terms(),
                                             .batch = p.count,
                                             .a = of(p.a),
                                             .b = of(p.b),
                                             .c = of(p.c),
                                             .accumulate = p.accumulate}));
  }
  template <class Body>
  void lines(const Body& body, int64_t count, int64_t length) const {
    map_lines(launcher, body, count, length);
  }
  void invert(const delta::Block& b) const {
    map_range<1>(launcher, InvertChunksBody{b}, {0, b.members() * delta::chunk});
  }
};

template <class K, class Launcher>
void run_delta_chunks(const K& k, bool backward, Launcher& launcher) {
  ChunkMachine<Launcher> machine{launcher};
  with_real_type(k.in.shape.type, [&]<class T>(T) {
    delta::run_chunks<T>(machine, k, DeltaLayout::on_gpu(k.in.shape, backward), k.workspace.memory.template as<float>(),
                         0);
  });
}

template <class Launcher>
void run(const kernels::DeltaRule& k, Launcher& launcher) {
  run_delta_chunks(k, false, launcher);
}

template <class Launcher>
void run(const kernels::DeltaRuleBackward& k, Launcher& launcher) {
  run_delta_chunks(k, true, launcher);
}

}  // namespace tessera::cuda
