#include "freeze.hpp"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

// Layers' names are stored in lower case, however the deck writes them.
bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), FNM_CASEFOLD) == 0;
}

// Enough to show a transformer's first block.
std::string show_some(std::vector<std::string> names) {
  constexpr int first = 15, last = 2;
  if (names.size() > first + last + 1) names.insert(names.erase(names.begin() + first, names.end() - last), "...");
  return fmt::format("{}", fmt::join(names, ", "));
}

std::string advice_on(const std::string& pattern, const std::vector<std::string>& names, const Architecture& model) {
  if (model.tie_embeddings && matches(pattern, "lm_head.weight"))
    return fmt::format("The head is tied to {}. ", names.front());
  for (const std::string& wider : {pattern + ".*", "*" + pattern, "*" + pattern + "*"}) {
    if (std::ranges::any_of(names, [&](const std::string& name) { return matches(wider, name); })) {
      return fmt::format("A pattern must match a whole name, as {} would. ", wider);
    }
  }
  return "";
}

}  // namespace

bool is_frozen(const ModelRequest& request, const std::string& stored_name) {
  return std::ranges::any_of(request.freeze, [&](const std::string& pattern) { return matches(pattern, stored_name); });
}

TensorId add_parameter(Graph& graph, const ModelRequest& request, const std::string& name, const TensorType& type,
                       std::vector<Piece> pieces) {
  const bool frozen = is_frozen(request, pieces.front().name);
  return graph.add_parameter(name, type, std::move(pieces), frozen);
}

void check_freeze(const Graph& graph, const ModelRequest& request) {
  if (request.freeze.empty()) return;
  std::vector<std::string> names;
  for (const Parameter& parameter : graph.parameters) {
    for (const Piece& piece : parameter.pieces) names.push_back(piece.name);
  }
  for (const std::string& pattern : request.freeze) {
    if (std::ranges::any_of(names, [&](const std::string& name) { return matches(pattern, name); })) continue;
    refuse("model.freeze: {} matches no parameter. {}The model has {}", pattern,
           advice_on(pattern, names, request.architecture), show_some(names));
  }
  if (std::ranges::all_of(names, [&](const std::string& name) { return is_frozen(request, name); })) {
    refuse("model.freeze is {}, which matches every parameter; leave at least one to train",
           fmt::join(request.freeze, ", "));
  }
}

}  // namespace tessera
