#include "run.hpp"

namespace tessera::reference {
namespace {

using kernels::StridedLoops;

// Calls visit(offset in a, offset in b) for each turn, in order.
template <class Visit>
void for_turns(const StridedLoops& nest, const Visit& visit, int level = 0, int64_t a = 0, int64_t b = 0) {
  if (level == nest.count) return visit(a, b);
  const StridedLoops::Loop& loop = nest.loops.at(level);
  for (int64_t i = 0; i < loop.size; ++i) for_turns(nest, visit, level + 1, a + i * loop.a, b + i * loop.b);
}

}  // namespace

void run(const kernels::Broadcast& k) {
  const HostArray a(k.a, k.type), b(k.b, k.type), out(k.out, k.type);
  int64_t next = 0;
  for_turns(k.loops, [&](int64_t i, int64_t j) {
    const double first = k.factor * a[i];
    out.set(next++, !k.b ? first : k.multiplies ? first * b[j] : first + b[j]);
  });
}

void run(const kernels::Reduce& k) {
  const HostArray a(k.a, k.type), b(k.b, k.type), out(k.out, k.type);
  int64_t next = 0;
  for_turns(k.kept, [&](int64_t first_a, int64_t first_b) {
    double sum = 0;
    for_turns(k.summed, [&](int64_t i, int64_t j) { sum += a[first_a + i] * (k.b ? b[first_b + j] : 1); });
    out.set(next++, k.factor * sum);
  });
}

}  // namespace tessera::reference
