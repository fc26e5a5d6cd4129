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
  // In fp32, like the residual stream that it starts, unless the head multiplies by it.
  TensorId embedding_table(const std::string& stored_name);
  TensorId gain(const std::string& name, const std::string& stored_name);
  TensorId dropout(const std::string& name, TensorId x);
  TensorId residual(const std::string& name, TensorId x, TensorId branch);
  Graph finish(TensorId normalised, TensorId table);

  const ModelRequest& request;
  const Architecture& sizes;
  const ops::Heads heads;
  const double residual_std;  // For projections into the residual stream.
  Graph graph;
  const TensorId tokens;

 private:
  // Padded to whole tiles, which also keeps each row of logits aligned.
  TensorId vocabulary_table(const std::string& name, const std::string& stored_name, DType type);
};

}  // namespace tessera
