#include <fmt/core.h>

#include "tessera/core/units.hpp"
#include "tessera/deck/keys.hpp"
#include "text.hpp"

namespace tessera {
namespace {

std::string describe_type(const ValueType& type) {
  switch (type.kind) {
    case ValueKind::boolean: return "true or false";
    case ValueKind::count: return fmt::format("a whole number from {} to {}", type.minimum, type.maximum);
    case ValueKind::seed: return "a whole number from 0 to 2^64-1";
    case ValueKind::real:
      if (type.above_minimum) return fmt::format("a number above {} and up to {}", type.minimum, type.maximum);
      return fmt::format("a number from {} to {}{}", type.minimum, type.below_maximum ? "below " : "", type.maximum);
    case ValueKind::size:
      return fmt::format("a size from {} to {}", format_bytes(static_cast<int64_t>(type.minimum)),
                         format_bytes(static_cast<int64_t>(type.maximum)));
    case ValueKind::duration: return fmt::format("a duration up to {}s", type.maximum);
    case ValueKind::keyword: return deck::join(type.keywords, ", ", " or ");
    case ValueKind::path: return "a path";
    case ValueKind::paths: return "a list of files or glob patterns";
    case ValueKind::keys: return "a list of keys";
    case ValueKind::counts: return fmt::format("a list of whole numbers from {} to {}", type.minimum, type.maximum);
    case ValueKind::ranges:
      return fmt::format("a list of steps from {} to {}, or ranges of them", type.minimum, type.maximum);
    case ValueKind::names: return "a list of names";
    case ValueKind::integer: return fmt::format("an integer from {} to {}", type.minimum, type.maximum);
    case ValueKind::pair:
      return fmt::format("one whole number from {} to {}, or two for height and width", type.minimum, type.maximum);
    case ValueKind::shape: return fmt::format("a list of sizes from {} to {}, or scalar", type.minimum, type.maximum);
  }
  return {};
}

std::string_view shown_default(const Key& key) {
  if (!key.derived.empty()) return key.derived;
  return key.fallback.empty() ? "required" : key.fallback;
}

std::string escape_markdown(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '*' || letter == '<') escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

std::string describe_keys(const LayerKind& kind) {
  std::string text;
  for (const Key& key : kind.keys) {
    text +=
        fmt::format("{}{}{}{}", text.empty() ? "" : ", ", key.leaf(), key.fallback.empty() ? "" : " = ", key.fallback);
  }
  return text.empty() ? "none" : text;
}

}  // namespace

std::string_view name_of(ValueKind kind) {
  switch (kind) {
    case ValueKind::boolean: return "boolean";
    case ValueKind::count: return "count";
    case ValueKind::seed: return "seed";
    case ValueKind::real: return "number";
    case ValueKind::size: return "size";
    case ValueKind::duration: return "duration";
    case ValueKind::keyword: return "keyword";
    case ValueKind::path: return "path";
    case ValueKind::paths: return "paths";
    case ValueKind::keys: return "keys";
    case ValueKind::counts: return "counts";
    case ValueKind::ranges: return "ranges";
    case ValueKind::names: return "names";
    case ValueKind::integer: return "integer";
    case ValueKind::pair: return "pair";
    case ValueKind::shape: return "shape";
  }
  return {};
}

std::string_view name_of(KeyRole role) {
  if (role == KeyRole::architecture) return "architecture";
  return role == KeyRole::mathematics ? "mathematics" : "free";
}

std::string describe_values(const Key& key) {
  if (!key.may_be_unset() || key.type.kind == ValueKind::keyword) return describe_type(key.type);
  return fmt::format("{}{} {}", key.fallback, key.type.kind == ValueKind::boolean ? "," : " or",
                     describe_type(key.type));
}

std::string keys_as_text(LayerKinds kinds) {
  std::string text =
      "The last word says what a restart may do with a key. architecture: never change it. mathematics:\n"
      "change it if run.allow_change names it. free: change it at will.\n";
  for (const Key& key : all_keys(kinds)) {
    text += fmt::format("\n{}\n    {}.\n    Takes {}. Default: {}. ({})\n", key.name, key.meaning, describe_values(key),
                        shown_default(key), name_of(key.role));
  }
  text += "\nThe types of layer, and their keys with any default:\n";
  for (const LayerKind& kind : kinds) {
    text += fmt::format("\ntype = {}\n    {}.\n    Keys: {}.\n", kind.name, kind.meaning, describe_keys(kind));
  }
  return text;
}

std::string keys_as_markdown(LayerKinds kinds) {
  std::string text;
  std::string_view section;
  for (const Key& key : all_keys(kinds)) {
    if (key.section() != section) {
      section = key.section();
      text += fmt::format("{}### [{}]\n\n| Key | Values | Default | Restart | Meaning |\n|---|---|---|---|---|\n",
                          text.empty() ? "" : "\n", section);
    }
    text += escape_markdown(fmt::format("| `{}` | {} | {} | {} | {} |\n", key.leaf(), describe_values(key),
                                        shown_default(key), name_of(key.role), key.meaning));
  }
  text += "\n| Type | Keys, with any default | Meaning |\n|---|---|---|\n";
  for (const LayerKind& kind : kinds) {
    text += escape_markdown(fmt::format("| `{}` | {} | {} |\n", kind.name, describe_keys(kind), kind.meaning));
  }
  return text;
}

}  // namespace tessera
