#include <map>
#include <vector>

#include "run.hpp"

namespace tessera::reference {

void run(const kernels::Embed& k) {
  const HostArray table(k.table, k.table_type), out(k.out, DType::f32);
#pragma omp parallel for
  for (int64_t t = 0; t < k.tokens; ++t) {
    const int64_t row = k.ids.as<int32_t>()[t] - part_number(k.part) * k.rows;
    const bool ours = row >= 0 && row < k.rows;
    for (int64_t c = 0; c < k.width; ++c) out.set(t * k.width + c, ours ? table[row * k.width + c] : 0);
  }
}

// `order` only fixes the order of the sums, so it is not needed here.
void run(const kernels::EmbedBackward& k) {
  const HostArray dout(k.dout, DType::f32), dtable(k.dtable, DType::f32);
  std::map<int64_t, std::vector<int64_t>> tokens_of_row;
  for (int64_t t = 0; t < k.tokens; ++t) {
    if (const int64_t id = k.ids.as<int32_t>()[t]; id != k.padding_id)
      tokens_of_row[id - part_number(k.part) * k.rows].push_back(t);
  }
  for (const auto& [row, tokens] : tokens_of_row) {
    if (row < 0 || row >= k.rows) continue;
    for (int64_t c = 0; c < k.width; ++c) {
      double sum = dtable[row * k.width + c];
      for (const int64_t t : tokens) sum += dout[t * k.width + c];
      dtable.set(row * k.width + c, sum);
    }
  }
}

}  // namespace tessera::reference
