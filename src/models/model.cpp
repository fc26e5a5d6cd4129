#include "tessera/models/model.hpp"

#include "families.hpp"
#include "freeze.hpp"

namespace tessera {

Graph build_model(const ModelRequest& request) {
  Graph graph;
  switch (request.architecture.family) {
    case Family::gpt2: graph = build_gpt2(request); break;
    case Family::llama: graph = build_llama(request); break;
    case Family::network: graph = build_network(request); break;
  }
  check_freeze(graph, request);
  return graph;
}

}  // namespace tessera
