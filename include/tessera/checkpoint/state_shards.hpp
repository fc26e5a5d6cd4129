#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/shape.hpp"

namespace tessera {

// A whole tensor as files hold it: named and oriented as in Hugging Face, a tied one once, without padding.
struct StoredTensor {
  std::string name;
  Shape shape;
  bool operator==(const StoredTensor&) const = default;
};

// A tensor has values in this slot, and in those that the optimizer keeps for it.
inline const std::string weights_slot = "weights";

// The model's fp32 state as files see it. Elements are counted row-major through a whole stored tensor.
class StateShards {
 public:
  virtual ~StateShards() = default;

  virtual const std::vector<StoredTensor>& tensors() const = 0;
  // The weights, and then each slot that any tensor has.
  virtual std::vector<std::string> slots() const = 0;
  virtual bool has(size_t tensor, const std::string& slot) const = 0;
  // Whether it is frozen under adapters, and so is saved once a run.
  virtual bool in_base(size_t /*tensor*/) const { return false; }
  // The runs of the tensor's elements in `within` that `rank` holds, ascending. Empty for most ranks.
  virtual std::vector<Range> held(size_t tensor, Range within, int rank) const = 0;
  // Whether what `rank` holds of the tensor repeats another rank's. The ranks that do not repeat cover it once.
  virtual bool repeats(size_t tensor, int rank) const = 0;

  // `values` are all that this rank holds in `within`, end to end. One call is one device copy.
  virtual void read(size_t tensor, const std::string& slot, Range within, std::span<float> values) const = 0;
  virtual void write(size_t tensor, const std::string& slot, Range within, std::span<const float> values) = 0;
};

inline int64_t total_size(std::span<const Range> runs) {
  int64_t total = 0;
  for (const Range& run : runs) total += run.size();
  return total;
}

// A tensor's elements in order, `most` at a time.
inline std::vector<Range> blocks_of(const StoredTensor& tensor, int64_t most) {
  const int64_t count = element_count(tensor.shape);
  std::vector<Range> blocks;
  for (int64_t first = 0; first < count; first += most) blocks.push_back({first, std::min(first + most, count)});
  return blocks;
}

}  // namespace tessera
