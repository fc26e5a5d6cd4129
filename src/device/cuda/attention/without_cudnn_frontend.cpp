#include "attention_graph.hpp"

namespace tessera::cuda {

std::string validate_attention_graph(const GraphRequest&) { return "this build has no cudnn-frontend"; }

BuiltGraph build_attention_graph(const GraphRequest& request) {
  return {.obstacle = validate_attention_graph(request)};
}

}  // namespace tessera::cuda
