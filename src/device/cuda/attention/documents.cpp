#include "documents.hpp"

#include <numeric>

namespace tessera::cuda {

std::vector<LengthClass> length_classes(int64_t sequence) {
  constexpr int64_t tile = 128;  // cuDNN rounds shorter documents up to it.
  const int64_t most = kernels::most_documents(sequence) + 1;
  std::vector<LengthClass> classes;
  int64_t longest = sequence;
  for (; longest > tile; longest /= 2) {
    classes.push_back({longest / 2 + 1, longest, std::min(sequence / (longest / 2 + 1), most)});
  }
  classes.push_back({1, longest, most});
  return classes;
}

int64_t document_table_bytes(const kernels::AttentionShape& shape) {
  int64_t entries = 0;
  for (const LengthClass& documents : length_classes(shape.sequence))
    entries += shape.samples * DocumentTable::arrays * DocumentTable{documents, 1}.pitch();
  return round_up(entries * size_of(DType::i32), buffer_alignment);
}

std::vector<int32_t> trial_positions(const kernels::AttentionShape& shape, TrialRow row) {
  std::vector<int32_t> positions(shape.tokens());
  for (int64_t sample = 0; sample < shape.samples; ++sample) {
    std::span<int32_t> rest = std::span(positions).subspan(sample * shape.sequence, shape.sequence);
    const auto add_document = [&](int64_t wanted) {
      const int64_t length = std::min(wanted, std::ssize(rest));
      std::iota(rest.begin(), rest.begin() + length, 0);
      rest = rest.subspan(length);
    };
    // A short one first, so that the others start off any boundary.
    add_document(3 + sample % 5);
    if (row == TrialRow::every_class) {
      for (const LengthClass& documents : length_classes(shape.sequence)) add_document(documents.shortest);
    }
    while (!rest.empty()) add_document(shape.sequence / 5 + 1);
  }
  return positions;
}

bool results_agree(std::span<const float> fused, std::span<const float> blocked) {
  constexpr double tolerance = 0.02;
  double error = 0, size = 0;
  for (size_t i = 0; i < blocked.size(); ++i) {
    error += (double{fused[i]} - blocked[i]) * (double{fused[i]} - blocked[i]);
    size += double{blocked[i]} * blocked[i];
  }
  return error <= tolerance * tolerance * size;
}

}  // namespace tessera::cuda
