#include "freeze.hpp"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "tessera/core/error.hpp"
#include "tessera/models/lora.hpp"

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

// As in PEFT, a target is a module's name or its last parts.
bool is_target(const std::string& target, const std::string& module) {
  return target == "all-linear" || module == target || module.ends_with("." + target);
}

void require_matches(const char* key, const std::vector<std::string>& patterns, const std::vector<std::string>& names,
                     const Architecture& model) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(names, [&](const std::string& name) { return matches(pattern, name); })) continue;
    refuse("{}: {} matches no parameter. {}The model has {}", key, pattern, advice_on(pattern, names, model),
           show_some(names));
  }
}

// The modules of the blocks' matrices.
std::vector<std::string> projections_of(const Graph& graph) {
  std::vector<std::string> modules;
  for (const Parameter& parameter : graph.parameters) {
    for (const Piece& piece : parameter.pieces) {
      if (piece.is_projection) modules.push_back(piece.name.substr(0, piece.name.rfind('.')));
    }
  }
  return modules;
}

void check_targets(const Graph& graph, const ModelRequest& request) {
  const std::vector<std::string> modules = projections_of(graph);
  for (const std::string& target : request.lora.targets) {
    if (std::ranges::any_of(modules, [&](const std::string& module) { return is_target(target, module); })) continue;
    std::set<std::string> known;
    for (const std::string& module : modules) known.insert(module.substr(module.rfind('.') + 1));
    refuse(
        "lora.targets: {} is no projection in this model's blocks, which have {}. To train the embedding, the head, a "
        "router or experts, "
        "name the weight in lora.also_train",
        target, fmt::join(known, ", "));
  }
  if (std::ranges::none_of(modules, [&](const std::string& module) { return is_adapted(request, module); }))
    refuse("lora.also_train matches every projection that lora.targets names, so none is left for an adapter");
}

}  // namespace

bool matches_any(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches(pattern, name); });
}

bool is_frozen(const ModelRequest& request, const std::string& stored_name) {
  if (request.lora.rank == 0) return matches_any(request.freeze, stored_name);
  return !adapted_module(stored_name) && !matches_any(request.lora.also_train, stored_name);
}

bool is_adapted(const ModelRequest& request, const std::string& module) {
  const std::vector<std::string>& targets = request.lora.targets;
  if (request.lora.rank == 0 || !is_frozen(request, module + ".weight")) return false;
  return targets.empty() ||
         std::ranges::any_of(targets, [&](const std::string& target) { return is_target(target, module); });
}

TensorId add_parameter(Graph& graph, const ModelRequest& request, const std::string& name, const TensorType& type,
                       std::vector<Piece> pieces) {
  if (!is_frozen(request, pieces.front().name)) return graph.add_parameter(name, type, std::move(pieces));
  return graph.add_parameter(name, type, std::move(pieces),
                             request.lora.rank > 0 ? ParameterGroup::base : ParameterGroup::frozen);
}

void check_freeze(const Graph& graph, const ModelRequest& request) {
  if (request.freeze.empty() && request.reinitialize.empty() && request.lora.rank == 0) return;
  std::vector<std::string> names;
  for (const Parameter& parameter : graph.parameters) {
    for (const Piece& piece : parameter.pieces) {
      if (!adapted_module(piece.name)) names.push_back(piece.name);
    }
  }
  std::vector<std::string> stored = names;
  for (const StateTensor& state : graph.states) {
    if (state.stored) stored.push_back(state.stored->name);
  }
  require_matches("model.reinitialize", request.reinitialize, stored, request.architecture);
  if (request.lora.rank > 0) {
    require_matches("lora.also_train", request.lora.also_train, names, request.architecture);
    return check_targets(graph, request);
  }
  require_matches("model.freeze", request.freeze, names, request.architecture);
  if (std::ranges::none_of(graph.parameters, is_trained, &Parameter::group) && !request.freeze.empty()) {
    refuse("model.freeze is {}, which matches every parameter; leave at least one to train",
           fmt::join(request.freeze, ", "));
  }
}

}  // namespace tessera
