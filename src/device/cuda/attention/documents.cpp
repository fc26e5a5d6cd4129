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

std::vector<int32_t> trial_positions(const kernels::AttentionShape& shape) {
  std::vector<int32_t> positions(shape.tokens());
  for (int64_t sample = 0; sample < shape.samples; ++sample) {
    std::span<int32_t> rest = std::span(positions).subspan(sample * shape.sequence, shape.sequence);
    const auto add_document = [&](size_t length) {
      std::iota(rest.begin(), rest.begin() + static_cast<ptrdiff_t>(length), 0);
      rest = rest.subspan(length);
    };
    // Short ones first, so that the others start off any boundary. Then each takes a little over half of what is left.
    for (const size_t length : {size_t{1}, static_cast<size_t>(2 + sample % 5)})
      add_document(std::min(length, rest.size()));
    while (!rest.empty()) add_document(std::min(rest.size(), rest.size() * 9 / 16 + 2));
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
