#include "../../../delta/backward.hpp"
#include "../../lane_team.hpp"
#include "../../tiles/register_tiles.hpp"
#include "../../tiles/staging.hpp"
#include "../run.hpp"

namespace tessera::cpu {
namespace {

// One thread, as the machine of the chunked rule.
struct Core {
  float* spare;  // For a transposed factor.

  void multiply(const delta::Product& p) const {
    const int64_t terms = p.terms(), columns = p.c.columns;
    for (int64_t member = 0; member < p.count; ++member) {
      const auto of = [&](const delta::Batch& all) {
        return Matrix<float>{all.data + member * all.stride(), all.pitch};
      };
      Matrix<float> right = of(p.b);
      if (p.b.transposed) {
        const Matrix<float> staged{spare, round_up(columns, 16) | 16};
        stage(terms, columns, Factor<float>{right, true}, staged);
        right = staged;
      }
      cpu::multiply(p.c.rows, columns, terms, {of(p.a), p.a.transposed}, right,
                    p.accumulate ? of(p.c) : Matrix<float>(), of(p.c));
    }
  }

  template <class Body>
  static void lines(const Body& body, int64_t count, int64_t /*length*/) {
    for (int64_t number = 0; number < count; ++number) body.line(LaneTeam{}, number);
  }

  // Row i of T is that of the identity, plus N's times the rows of T above it.
  static void invert(const delta::Block& b) {
    constexpr int64_t size = delta::chunk;
    for (int64_t line = 0; line < b.members() * size; ++line) {
      const int64_t i = line % size;
      const float* n = b.row(b.layout.n, line);
      float sums[size] = {};
      for (int64_t above = 0; above < i; ++above) {
        const float* t = b.row(b.layout.t, line - i + above);
#pragma GCC unroll 64
        for (int64_t j = 0; j < size; ++j) sums[j] += n[above] * t[j];
      }
      float* own = b.row(b.layout.t, line);
      std::copy_n(sums, size, own);
      own[i] = 1;
    }
  }
};

// Each thread takes whole key heads.
template <class K>
void run_heads(const K& k, bool backward) {
  const kernels::DeltaShape& shape = k.in.shape;
  const DeltaLayout layout = DeltaLayout::on_thread(shape, backward);
  const int64_t key_heads = shape.samples * shape.key_heads, parts = std::min<int64_t>(key_heads, team_size());
  with_real_type(shape.type, [&]<class T>(T) {
    for_parts(parts, [&](int64_t part) {
      float* space = k.workspace.memory.template as<float>() + part * layout.thread_floats();
      Core core{space + layout.floats};
      const Range own = share(key_heads, parts, part);
      for (int64_t head = own.begin; head < own.end; ++head)
        delta::run_chunks<T>(core, k, layout, space, head * shape.group);
    });
  });
}

}  // namespace

void run(const kernels::DeltaRule& k) { run_heads(k, false); }
void run(const kernels::DeltaRuleBackward& k) { run_heads(k, true); }

}  // namespace tessera::cpu
