#include "tessera/deck/keys.hpp"

#include <nlohmann/json.hpp>

#include "../command.hpp"
#include "tessera/models/layers.hpp"

namespace tessera::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string keys_as_json() {
  const auto or_null = [](std::string_view text) { return text.empty() ? Json() : Json(text); };
  Json keys = Json::array();
  for (const Key& key : all_keys(layer_kinds())) {
    keys.push_back({{"name", key.name},
                    {"type", name_of(key.type.kind)},
                    {"values", describe_values(key)},
                    {"default", or_null(key.fallback)},
                    {"derived_default", or_null(key.derived)},
                    {"restart", name_of(key.role)},
                    {"meaning", key.meaning}});
  }
  Json types = Json::array();
  for (const LayerKind& kind : layer_kinds()) {
    Json defaults = Json::object();
    for (const Key& key : kind.keys) defaults[std::string(key.leaf())] = or_null(key.fallback);
    types.push_back({{"name", kind.name}, {"keys", defaults}, {"meaning", kind.meaning}});
  }
  return Json{{"keys", keys}, {"layer_types", types}}.dump(2) + "\n";
}

ExitStatus keys(const Arguments& arguments) {
  const bool json = arguments.options.contains("json");
  const bool markdown = arguments.options.contains("markdown");
  if (json && markdown) refuse("--json and --markdown exclude each other; give one");
  if (json) {
    fmt::print("{}", keys_as_json());
  } else {
    fmt::print("{}", markdown ? keys_as_markdown(layer_kinds()) : keys_as_text(layer_kinds()));
  }
  return ExitStatus::finished;
}

const Registration keys_command({
    .name = "keys",
    .summary = "Print every deck key with its type, default and meaning.",
    .options = {json_option, {"markdown", nullptr, "Print the tables of the reference page"}},
    .run = keys,
});

}  // namespace
}  // namespace tessera::cli
