#pragma once

#include <array>
#include <span>
#include <vector>

#include "tessera/kernels/sequences/attention.hpp"

// Packed rows in the terms of cuDNN's ragged attention. Nothing here calls cuDNN.
namespace tessera::cuda {

// cuDNN's grid and its deterministic workspace grow with the number of documents times the longest one. So it is called
// once for each class of lengths, and no class needs more than a row of one document.
struct LengthClass {
  int64_t shortest = 0, longest = 0;
  int64_t slots = 0;  // The most that a row can hold.

  bool operator==(const LengthClass&) const = default;
};
inline constexpr int most_length_classes = 18;
std::vector<LengthClass> length_classes(int64_t sequence);

// For each slice of the samples: the lengths of its documents of one class, and where they start in the operands.
// Spare slots have length 0. Offsets count elements from the slice's start, and never fall.
struct DocumentTable {
  enum Array : uint8_t { lengths, qkv_offsets, out_offsets, statistics_offsets, arrays };

  LengthClass documents;
  int64_t slice_samples = 0;
  int32_t* data = nullptr;

  // There is an offset for the end too, and each array starts on a 16-byte boundary.
  constexpr int64_t pitch() const { return round_up(slice_samples * documents.slots + 1, 4); }
  constexpr int32_t* array(int64_t slice, Array which) const { return data + (slice * arrays + which) * pitch(); }
};

// Enough for the tables of all classes, however the samples are sliced.
int64_t document_table_bytes(const kernels::AttentionShape& shape);

// For trying cuDNN against the blocked path. One row has a document of every class. The other has several of one
// middle class, and none of the longest.
enum class TrialRow : uint8_t { every_class, short_documents };
std::vector<int32_t> trial_positions(const kernels::AttentionShape& shape, TrialRow row);
// Whether the two paths' results differ by no more than their roundings to bf16.
bool results_agree(std::span<const float> fused, std::span<const float> blocked);

}  // namespace tessera::cuda
