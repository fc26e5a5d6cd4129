#include "transformer.hpp"

#include <cmath>
#include <numeric>

#include "freeze.hpp"

namespace tessera {

TransformerBuilder::TransformerBuilder(const ModelRequest& model)
    : request(model),
      sizes(model.architecture),
      heads{sizes.heads / sizes.kv_heads, sizes.head_width},
      residual_std(model.init_std / std::sqrt(2 * static_cast<double>(sizes.layers))),
      graph(model.samples, "embedding"),
      tokens(ops::token_feed(graph, model.sequence)) {}

TensorId TransformerBuilder::parameter(const std::string& name, DType type, std::vector<Piece> pieces) {
  Shape shape = pieces.front().shape;
  for (const Piece& piece : std::span(pieces).subspan(1)) shape[0] += piece.shape[0];
  return add_parameter(graph, request, name, {shape, type}, std::move(pieces));
}

TensorId TransformerBuilder::vocabulary_table(const std::string& name, const std::string& stored_name, DType type) {
  const int64_t tile = std::lcm(128, 8 * request.vocabulary_parts);
  return add_parameter(graph, request, name, {{round_up(sizes.vocab_size, tile), sizes.width}, type},
                       {{stored_name, {sizes.vocab_size, sizes.width}, 0, request.init_std}});
}

TensorId TransformerBuilder::embedding_table(const std::string& stored_name) {
  return vocabulary_table("table", stored_name, sizes.tie_embeddings ? request.compute : DType::f32);
}

TensorId TransformerBuilder::gain(const std::string& name, const std::string& stored_name) {
  return parameter(name + ".gain", DType::f32, {{stored_name + ".weight", {sizes.width}, 1}});
}

TensorId TransformerBuilder::dropout(const std::string& name, TensorId x) {
  return request.dropout > 0 ? ops::dropout(graph, name + ".dropout", x, request.dropout, request.seed) : x;
}

TensorId TransformerBuilder::residual(const std::string& name, TensorId x, TensorId branch) {
  return ops::add(graph, name + ".residual", x, dropout(name, branch));
}

Graph TransformerBuilder::finish(TensorId normalised, TensorId table) {
  const TensorId weight = sizes.tie_embeddings ? table : vocabulary_table("weight", "lm_head.weight", request.compute);
  ops::output_head(graph, "loss", normalised, weight, sizes.vocab_size, request.logit_bytes);
  return std::move(graph);
}

}  // namespace tessera
