#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tessera/core/shape.hpp"

namespace tessera {

// One of several equal parts of a sample's grid. Shapes are those of a whole sample, channels first.
struct SamplePart {
  size_t axis = 0;  // After the channels.
  int64_t parts = 1, index = 0;
  bool of_targets = true;  // Otherwise only the inputs are cut.

  int64_t elements(const Shape& shape) const { return element_count(shape) / parts; }

  // Where an element of the whole lies in this part.
  std::optional<int64_t> find(int64_t element, const Shape& shape) const {
    const int64_t length = run(shape), line = element / length;
    return line % parts == index ? std::optional(line / parts * length + element % length) : std::nullopt;
  }
  // These two take any number of channels or samples.
  std::vector<float> cut(std::span<const float> whole, const Shape& shape) const {
    std::vector<float> own(whole.size() / parts);
    for (int64_t done = 0, length = run(shape); done < std::ssize(own); done += length)
      std::copy_n(&whole[done * parts + index * length], length, &own[done]);
    return own;
  }
  void place(std::span<const float> own, const Shape& shape, std::span<float> whole) const {
    for (int64_t done = 0, length = run(shape); done < std::ssize(own); done += length)
      std::copy_n(&own[done], length, &whole[done * parts + index * length]);
  }

 private:
  // How many consecutive elements of the whole belong to one part.
  int64_t run(const Shape& shape) const {
    int64_t length = 1;
    for (size_t side = 1 + axis; side < shape.size(); ++side) length *= shape[side];
    return length / parts;
  }
};

}  // namespace tessera
