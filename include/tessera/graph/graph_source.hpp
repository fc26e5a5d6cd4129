#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tessera/graph/graph.hpp"

namespace tessera {

// What a plan decides of a graph.
struct GraphShape {
  int64_t samples = 1;  // In one microbatch, over all data ranks.
  DType compute = DType::f32;
  int64_t logit_bytes = 0;       // For one block of an output head.
  int64_t vocabulary_parts = 1;  // A vocabulary is padded so that so many ranks can share it.
  bool sizes_from_data = false;  // Whether kernels can take their sizes from the data as they run.
  int64_t context_parts = 1;     // The ranks that share each sample.
  int64_t head_parts = 1;        // Key heads are repeated so that so many tensor ranks can share them.
};

// All that the planner knows of a model.
struct GraphSource {
  using Build = std::function<Graph(const GraphShape&)>;

  Build build;
  // Why so many tensor ranks cannot share the model evenly, in the deck's terms. Nothing if they can.
  std::function<std::optional<std::string>(int ranks)> tensor_objection;
  bool suits_bf16 = false;                  // On a GPU, unless the deck says otherwise.
  std::map<std::string, std::string> keys;  // The whole deck, with its defaults filled in.
  // The same ops at smaller sizes, of which `parts` ranks can split what they can in the model. The smallest comes
  // first, and the last is the model itself. The others may refuse to be built.
  std::function<std::vector<Build>(int64_t parts)> miniatures;
  // Above 0: training couples each run of so many samples, which must therefore lie in one microbatch. A miniature
  // couples all of a microbatch.
  int64_t sample_group = 0;
  int64_t experts = 0;  // Of a sparse block.
  Shape sample_sizes;   // Its sequence or its grid, of which context ranks split one axis.
};

}  // namespace tessera
