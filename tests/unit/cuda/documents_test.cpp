#include "device/cuda/kernels/documents.hpp"

#include <random>

#include "catch.hpp"
#include "device/cuda/attention/attention_slices.hpp"
#include "emulator.hpp"
#include "tessera/machine/target.hpp"

namespace tessera::cuda {
namespace {

struct TableLauncher {
  template <class Functor>
  void launch(const Functor& functor, const Grid& grid) {
    test::emulate(grid, Functor::most_threads, false, functor);
  }
};

// The positions as cuDNN would see them in the tables. Each token must be in one document, of the right class.
std::vector<int32_t> positions_in_tables(const kernels::AttentionShape& shape, const std::vector<int32_t>& positions,
                                         int64_t slice_samples) {
  std::vector<int32_t> memory(document_table_bytes(shape) / sizeof(int32_t), -1), seen(positions.size(), -1);
  std::vector<DocumentTable> tables;
  int32_t* next = memory.data();
  for (const LengthClass& documents : length_classes(shape.sequence)) {
    next = tables.emplace_back(DocumentTable{documents, slice_samples, next})
               .array(shape.samples / slice_samples, DocumentTable::lengths);
  }
  REQUIRE(next <= memory.data() + memory.size());
  TableLauncher launcher;
  fill_document_tables(launcher, shape, positions.data(), tables);
  bool sound = true;
  for (const DocumentTable& table : tables) {
    for (int64_t slice = 0; slice < shape.samples / slice_samples; ++slice) {
      const int32_t* offsets = table.array(slice, DocumentTable::qkv_offsets);
      for (int64_t slot = 0; slot < slice_samples * table.documents.slots; ++slot) {
        const int64_t length = table.array(slice, DocumentTable::lengths)[slot],
                      first = offsets[slot] / shape.qkv_width();
        sound = sound && length >= 0 && length <= table.documents.longest &&
                offsets[slot] + length * shape.qkv_width() <= offsets[slot + 1] &&
                table.array(slice, DocumentTable::out_offsets)[slot] == first * shape.out_width() &&
                table.array(slice, DocumentTable::statistics_offsets)[slot] == first * shape.heads;
        for (int32_t place = 0; place < length; ++place)
          sound = sound && std::exchange(seen.at(slice * slice_samples * shape.sequence + first + place), place) == -1;
      }
    }
  }
  CHECK(sound);
  return seen;
}

}  // namespace

TEST_CASE("cuDNN's ragged tables hold each document of a packed row once", "[cuda]") {
  std::mt19937 random(1);
  for (const int64_t sequence : {2, 128, 129, 1000, 4096}) {
    const kernels::AttentionShape shape{4, sequence, 6, 2, 8, DType::bf16};
    // Rows of one document, of as many as a row may have, and of random ones.
    std::vector<int32_t> positions(shape.tokens());
    for (int64_t token = 0; token < shape.tokens(); ++token) {
      const int64_t sample = token / sequence, index = token % sequence;
      const bool starts =
          sample == 1 ? index <= kernels::most_documents(sequence) : sample > 1 && random() % (50 * sample) == 0;
      positions[token] = index == 0 || starts ? 0 : positions[token - 1] + 1;
    }
    for (const int64_t slice_samples : {1, 2, 4}) {
      CAPTURE(sequence, slice_samples);
      CHECK(positions_in_tables(shape, positions, slice_samples) == positions);
      CHECK(positions_in_tables(shape, trial_positions(shape), slice_samples) == trial_positions(shape));
    }
  }
}

TEST_CASE("The grant of packed attention holds the tables and any class's deterministic scores", "[cuda]") {
  for (const int64_t sequence : {16, 300, 1024, 1100, 4096, 8192}) {
    const kernels::AttentionShape shape{2, sequence, 4, 1, 128, DType::bf16};
    const kernels::AttentionBackward kernel{.shape = shape, .form = {.positions = Ref{.slot = 0}}};
    const int64_t room = cuda_workspace_grant(kernel, {DeviceKind::cuda, 1, true}) - document_table_bytes(shape);
    for (const LengthClass& documents : length_classes(sequence)) {
      const int64_t side = round_up(documents.longest, 128);
      CHECK(2 * documents.slots * shape.heads * side * side <= room);
    }
  }
  CHECK(length_classes(1 << 24).size() == most_length_classes);
}

TEST_CASE("A trial of ragged attention allows for rounding, and not for one wrong document or a NaN", "[cuda]") {
  const std::vector<float> blocked(1000, 1);
  std::vector<float> fused(1000, 1.008F);
  CHECK(results_agree(fused, blocked));
  fused[7] = 0;
  CHECK(!results_agree(fused, blocked));
  fused[7] = NAN;
  CHECK(!results_agree(fused, blocked));
}

}  // namespace tessera::cuda
