#pragma once

#include "sample_files.hpp"
#include "weight_scale.hpp"

namespace tessera {

// How samples become a batch's feeds.
struct BatchForm {
  int64_t classes = 0;
  int64_t input_size = 0, target_size = 0, mask_size = 0;  // Values in one sample.
  bool class_targets = false, value_targets = false, weighted = false, marks_missing = false;
  LossKind loss{};
  Normalization normalization;
  WeightScale weight_scale;
  SamplePart part;

  BatchForm for_part(const SamplePart& own) const;

  // As DataSource's.
  Batch padding(int64_t rows) const;
  void fill(const SampleFiles& files, std::span<const BatchSlot> slots, const std::stop_token& stop) const;
};

}  // namespace tessera
