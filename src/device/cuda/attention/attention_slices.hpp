#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "documents.hpp"

// Attention in cuDNN's terms, cut into equal slices that one graph serves. Nothing here calls cuDNN.
namespace tessera::cuda {

struct AttentionSlice {
  kernels::AttentionShape whole;
  int64_t samples = 0;
  int64_t kv_heads = 0;   // Fewer than all only where there is one sample.
  LengthClass documents;  // Without slots, a sample is one sequence.

  bool ragged() const { return documents.slots > 0; }
  int64_t first_sample(int64_t index) const { return index / (whole.kv_heads / kv_heads) * samples; }
  int64_t count() const { return whole.samples / samples * (whole.kv_heads / kv_heads); }
};

// A graph's tensors. The forward graph has the first five.
enum class Port : uint8_t { query, key, value, out, statistics, dout, dquery, dkey, dvalue };
inline constexpr int forward_ports = 5;
inline constexpr int backward_ports = 9;

// Sample or document, head, position, element.
struct TensorView {
  std::vector<int64_t> extents, strides;
};
TensorView view_of(const AttentionSlice& slice, Port port);

// The backward kernel's operands include the forward one's.
using AttentionOperands = kernels::AttentionBackward;
AttentionOperands operands_of(const kernels::Attention& kernel);

// Where each port's tensor starts in the slice of this index.
using PortAddresses = std::array<void*, backward_ports>;
PortAddresses addresses_of(const AttentionSlice& slice, int64_t index, const AttentionOperands& operands);

// Why cuDNN cannot take these operands, where its own validation would not say. Empty if it may.
std::string fusion_obstacle(const AttentionOperands& operands);

// The largest smaller slice that should fit, if workspace grows in proportion to the work.
std::optional<AttentionSlice> shrink(const AttentionSlice& slice, int64_t needed_bytes, int64_t granted_bytes);

}  // namespace tessera::cuda
