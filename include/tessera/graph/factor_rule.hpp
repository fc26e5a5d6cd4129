#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "tessera/graph/tensor.hpp"

namespace tessera {

// An op's independent index ranges, from which all its sharding strategies follow: "x[b,s,i] w[o,i] -> y[b,s,o]".
// A dimension is a letter, or `_` if it is never split. "k*6+1+1" is three tensors side by side, with 6, 1 and 1
// elements for each k. A factor that an output lacks is summed over. The op is linear in its inputs that start
// with `+`, taken together: given partial sums of those, it gives partial sums of its outputs.
struct FactorRule {
  static constexpr char whole = '_', partial = '+';
  static constexpr char sample = 'b', sequence = 's';  // Every op has these letters for these dimensions.
  static constexpr char expert = 'e';                  // Split by just those axes of the mesh that deal out experts.
  // Counts the context ranks, which alone split it. The op itself exchanges what they need of one another.
  static constexpr char part = 'p';

  struct Dimension {
    char factor = whole;
    std::vector<int64_t> segments = {1};
  };
  struct Operand {
    std::string name;
    std::vector<Dimension> dimensions;
    bool linear = false;
  };

  std::vector<Operand> inputs, outputs;

  static FactorRule parse(const std::string& text);

  // Each factor's size. Refuses shapes that do not follow the rule, naming `node`.
  std::map<char, int64_t> extents(std::span<const TensorType> input_types, std::span<const TensorType> output_types,
                                  const std::string& node) const;
};

}  // namespace tessera
