#pragma once

#include "sample_files.hpp"

namespace tessera {

// Only the ratios of data.loss_weights matter, so a power of two brings them to where fp32 can multiply and sum them.
class WeightScale {
 public:
  WeightScale() = default;
  // From a few samples, which are the same on every rank. It leaves weights of ordinary size as they are.
  explicit WeightScale(const SampleFiles& files);

  // Of one element, which is not missing. Refuses one that is negative or out of all proportion.
  float operator()(const FieldValues& found, int64_t index) const;

 private:
  int exponent_ = 0;
};

}  // namespace tessera
