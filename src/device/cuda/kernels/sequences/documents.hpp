#pragma once

#include "../../attention/documents.hpp"
#include "../../launch/map.hpp"

namespace tessera::cuda {

// Fills the tables of cuDNN's ragged attention from the positions. A thread takes one class of one sample, and steps
// back from each document's last token to its first.
struct DocumentTablesBody {
  kernels::AttentionShape shape;
  const int32_t* positions;
  DocumentTable tables[most_length_classes];

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const DocumentTable& table = tables[place_of(index, shape.samples).row];
    const int64_t sample = place_of(index, shape.samples).column;
    const Place slice = place_of(sample, table.slice_samples);
    const auto put = [&](int64_t slot, int64_t start, int64_t length) {
      const int64_t token = slice.column * shape.sequence + start;
      const auto set = [&](DocumentTable::Array which, int64_t value) {
        table.array(slice.row, which)[slice.column * table.documents.slots + slot] = static_cast<int32_t>(value);
      };
      set(DocumentTable::lengths, length);
      set(DocumentTable::qkv_offsets, token * shape.qkv_width());
      set(DocumentTable::out_offsets, token * shape.out_width());
      set(DocumentTable::statistics_offsets, token * shape.heads);
    };
    int64_t slot = table.documents.slots;
    if (slice.column + 1 == table.slice_samples) put(slot, shape.sequence, 0);
    for (int64_t end = shape.sequence; end > 0 && slot > 0;) {
      const int64_t place = positions[sample * shape.sequence + end - 1];
      const int64_t length = place < end ? place + 1 : end;
      end -= length;
      if (table.documents.shortest <= length && length <= table.documents.longest) put(--slot, end, length);
    }
    while (slot > 0) put(--slot, 0, 0);
  }
};

template <class Launcher>
void fill_document_tables(Launcher& launcher, const kernels::AttentionShape& shape, const int32_t* positions,
                          std::span<const DocumentTable> tables) {
  DocumentTablesBody body{shape, positions, {}};
  std::copy(tables.begin(), tables.end(), body.tables);
  map_range<1>(launcher, body, {0, std::ssize(tables) * shape.samples});
}

}  // namespace tessera::cuda
