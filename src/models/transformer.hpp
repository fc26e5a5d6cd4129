#pragma once

#include <string>
#include <vector>

#include "tessera/models/model.hpp"
#include "tessera/ops/ops.hpp"

namespace tessera {

// What the decoder families have in common.
class TransformerBuilder {
 protected:
  // Begins the embedding section.
  explicit TransformerBuilder(const ModelRequest& model);

  // Of several tensors that share their other dimensions, stacked along the first.
  TensorId parameter(const std::string& name, DType type, std::vector<Piece> pieces);
  // In fp32, like the residual stream that it starts, unless the head multiplies by it or it is LoRA's frozen base.
  TensorId embedding_table(const std::string& stored_name);
  TensorId gain(const std::string& name, const std::string& stored_name);
  // A module whose outputs are some of the segments of a fused projection.
  struct Module {
    std::string stored;
    int64_t out = 0;
    Range segments;
  };
  // With an adapter on each of its modules that LoRA targets.
  TensorId linear(const std::string& name, TensorId x, TensorId weight, ops::WeightOrder order,
                  const ops::Segments& segments, const std::vector<Module>& modules);
  TensorId dropout(const std::string& name, TensorId x);
  TensorId residual(const std::string& name, TensorId x, TensorId branch);
  Graph finish(TensorId normalised, TensorId table);

  const ModelRequest& request;
  const Architecture& sizes;
  const ops::Heads heads;
  const double residual_std;  // For projections into the residual stream.
  Graph graph;
  const TensorId tokens, positions;  // The second is absent unless rows are packed.

 private:
  void require_whole_blocks(const std::vector<Module>& modules) const;
  ops::Adapters::Group adapters(const std::string& name, int64_t in, std::span<const Module> modules);
  // Padded to whole tiles, which also keeps each row of logits aligned.
  TensorId vocabulary_table(const std::string& name, const std::string& stored_name, DType type);
};

}  // namespace tessera
