#include "tessera/models/model.hpp"

#include "families.hpp"
#include "freeze.hpp"

namespace tessera {

Graph build_model(const ModelRequest& request) {
  Graph graph = request.architecture.family == Family::network ? build_network(request) : build_transformer(request);
  check_freeze(graph, request);
  return graph;
}

}  // namespace tessera
