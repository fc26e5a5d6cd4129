#include <algorithm>

#include "../matrix.hpp"
#include "run.hpp"

namespace tessera::cpu {

void run(const kernels::Embed& k) {
  with_real_type(k.table_type, [&]<class T>(T) {
    for_rows(k.tokens, k.width, [&](int64_t token) {
      const int64_t row = k.ids.as<int32_t>()[token] - part_number(k.part) * k.rows;
      float* out = k.out.as<float>() + token * k.width;
      if (row >= 0 && row < k.rows) {
        convert(k.width, k.table.as<T>() + row * k.width, out);
      } else {
        std::fill_n(out, k.width, 0.0F);
      }
    });
  });
}

void run(const kernels::EmbedBackward& k) {
  const int32_t* ids = k.ids.as<int32_t>();
  const int32_t* order = k.order.as<int32_t>();
  // Shares end where the id changes, so that each row has one writer.
  const auto next_id = [&](int64_t place) {
    while (place > 0 && place < k.tokens && ids[order[place]] == ids[order[place - 1]]) ++place;
    return place;
  };
  for_shares(k.tokens, k.width, [&](Range places) {
    const int64_t end = next_id(places.end);
    for (int64_t place = next_id(places.begin); place < end; ++place) {
      const int64_t token = order[place];
      const int64_t row = ids[token] - part_number(k.part) * k.rows;
      if (row < 0 || row >= k.rows || ids[token] == k.padding_id) continue;
      add_to(k.width, k.dout.as<float>() + token * k.width, k.dtable.as<float>() + row * k.width);
    }
  });
}

}  // namespace tessera::cpu
