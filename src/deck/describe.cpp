#include <fmt/core.h>

#include "tessera/core/units.hpp"
#include "tessera/deck/keys.hpp"
#include "text.hpp"

namespace tessera {
namespace {

struct TypeWords {
  std::string_view name;
  std::string values;
};

TypeWords words_for(const ValueType& type) {
  const std::string range =
      fmt::format("from {} to {}{}", type.minimum, type.below_maximum ? "below " : "", type.maximum);
  const auto bytes = [](double size) { return format_bytes(static_cast<int64_t>(size)); };
  switch (type.kind) {
    case ValueKind::boolean: return {"boolean", "true or false"};
    case ValueKind::count: return {"count", "a whole number " + range};
    case ValueKind::seed: return {"seed", "a whole number from 0 to 2^64-1"};
    case ValueKind::real:
      if (!type.above_minimum) return {"number", "a number " + range};
      return {"number", fmt::format("a number above {} and up to {}", type.minimum, type.maximum)};
    case ValueKind::size:
      return {"size", fmt::format("a size from {} to {}", bytes(type.minimum), bytes(type.maximum))};
    case ValueKind::duration: return {"duration", fmt::format("a duration up to {}s", type.maximum)};
    case ValueKind::keyword: return {"keyword", deck::join(type.keywords, ", ", " or ")};
    case ValueKind::path: return {"path", "a path"};
    case ValueKind::paths: return {"paths", "a list of files or glob patterns"};
    case ValueKind::keys: return {"keys", "a list of keys"};
    case ValueKind::counts: return {"counts", "a list of whole numbers " + range};
    case ValueKind::reals: return {"numbers", "a list of numbers " + range};
    case ValueKind::ranges: return {"ranges", "a list of steps " + range + ", or ranges of them"};
    case ValueKind::names: return {"names", "a list of names"};
    case ValueKind::integer: return {"integer", "an integer " + range};
    case ValueKind::integers: return {"integers", "a list of integers " + range};
    case ValueKind::per_axis: return {"sizes", "one whole number " + range + ", or one for each of up to three axes"};
    case ValueKind::shape: return {"shape", "a list of sizes " + range + ", or scalar"};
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

std::string_view name_of(ValueKind kind) { return words_for({kind}).name; }

std::string_view name_of(KeyRole role) {
  if (role == KeyRole::architecture) return "architecture";
  return role == KeyRole::mathematics ? "mathematics" : "free";
}

std::string describe_values(const Key& key) {
  if (!key.may_be_unset() || key.type.kind == ValueKind::keyword) return words_for(key.type).values;
  return fmt::format("{}{} {}", key.fallback, key.type.kind == ValueKind::boolean ? "," : " or",
                     words_for(key.type).values);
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
