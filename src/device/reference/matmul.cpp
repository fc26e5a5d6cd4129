#include <algorithm>
#include <array>
#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

// Columns of b that are worked on together, so that they stay in the cache.
constexpr int64_t panel_width = 32;
using PanelRow = std::array<double, panel_width>;

std::vector<double> rows_of_a(const kernels::Matmul& k) {
  const HostArray a(k.a, k.in_type);
  const int64_t pitch = k.stored_a().pitch;
  std::vector<double> rows(k.m * k.k);
#pragma omp parallel for
  for (int64_t i = 0; i < k.m; ++i) {
    for (int64_t p = 0; p < k.k; ++p) rows[i * k.k + p] = a[k.a_transposed ? p * pitch + i : i * pitch + p];
  }
  return rows;
}

std::vector<PanelRow> panel_of_b(const kernels::Matmul& k, int64_t first, int64_t end) {
  const HostArray b(k.b, k.in_type);
  const int64_t pitch = k.stored_b().pitch;
  std::vector<PanelRow> panel(k.k);
  for (int64_t p = 0; p < k.k; ++p) {
    for (int64_t j = first; j < end; ++j) panel[p][j - first] = b[k.b_transposed ? j * pitch + p : p * pitch + j];
  }
  return panel;
}

}  // namespace

void run(const kernels::Matmul& k) {
  const HostArray bias(k.bias, k.out_type), c(k.c, k.out_type);
  const std::vector<double> a = rows_of_a(k);
#pragma omp parallel for
  for (int64_t first = 0; first < k.n; first += panel_width) {
    const int64_t end = std::min(first + panel_width, k.n);
    const std::vector<PanelRow> b = panel_of_b(k, first, end);
    for (int64_t i = 0; i < k.m; ++i) {
      PanelRow sums{};
      for (int64_t p = 0; p < k.k; ++p) {
#pragma GCC unroll 32
        for (int64_t j = 0; j < panel_width; ++j) sums[j] += a[i * k.k + p] * b[p][j];
      }
      for (int64_t j = first; j < end; ++j) {
        const int64_t at = i * k.stored_c().pitch + j;
        c.set(at, sums[j - first] + (k.bias ? bias[j] : 0) + (k.accumulate ? c[at] : 0));
      }
    }
  }
}

void run(const kernels::BatchedMatmul& k) {
  for (int64_t i = 0; i < k.batch; ++i) run_reference(k.member(i));
}

void run(const kernels::FusedMatmul& k) {
  std::vector<std::byte> passing(k.passing_bytes());
  kernels::FusedMatmul own = k;
  own.workspace = {Ref::at(passing.data()), k.passing_bytes()};
  own.run_apart(run_reference);
}

}  // namespace tessera::reference
