#include "device/cuda/kernels/sequences/documents.hpp"

#include <random>
#include <set>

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
      for (const TrialRow row : {TrialRow::every_class, TrialRow::short_documents})
        CHECK(positions_in_tables(shape, trial_positions(shape, row), slice_samples) == trial_positions(shape, row));
    }
  }
}

TEST_CASE("A trial of ragged attention has a document of every class", "[cuda]") {
  for (const int64_t sequence : {16, 129, 1000, 1024, 4096, 131072}) {
    const std::vector<int32_t> positions = trial_positions({1, sequence, 1, 1, 8, DType::bf16}, TrialRow::every_class);
    std::set<int64_t> lengths = {positions.back() + 1};
    for (int64_t token = 1; token < sequence; ++token) {
      if (positions[token] == 0) lengths.insert(positions[token - 1] + 1);
    }
    for (const LengthClass& documents : length_classes(sequence))
      CHECK(lengths.lower_bound(documents.shortest) != lengths.upper_bound(documents.longest));
  }
}

TEST_CASE("The grant of packed attention holds the tables, and what cuDNN needs for one key head", "[cuda]") {
  for (const int64_t sequence : {16, 300, 1024, 1100, 4096, 8192}) {
    for (const bool deterministic : {false, true}) {
      const kernels::AttentionShape shape{2, sequence, 32, 8, 128, DType::bf16};
      const kernels::AttentionBackward kernel{.shape = shape, .form = {.positions = Ref{.slot = 0}}};
      const int64_t grant = cuda_workspace_grant(kernel, {DeviceKind::cuda, 1, deterministic});
      for (const LengthClass& documents : length_classes(sequence)) {
        const int64_t side = round_up(documents.longest, 128), query_heads = 4;
        const int64_t scores = deterministic ? 2 * documents.slots * query_heads * side * side : 0;
        // The front end sizes these by the pitch of the gradients.
        const auto pitch = [&](Port port) { return view_of({shape, 1, 1, documents}, port).strides[2]; };
        const int64_t sums = 4 * sequence * (pitch(Port::dquery) + query_heads * 2 * pitch(Port::dkey));
        CHECK(document_table_bytes(shape) + scores + sums <= grant);
      }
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
