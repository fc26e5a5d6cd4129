#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/deck/deck.hpp"
#include "tessera/deck/keys.hpp"

namespace tessera::deck {

// The start of a message about a key.
using Origin = std::function<std::string(const std::string&)>;

// The canonical spelling of a value, which parses to itself. An invalid value is refused, starting with `origin`.
// A list of keys may name those in `of_layers` too.
std::string canonical_value(const Key& key, std::string_view text, const std::string& origin,
                            std::span<const Key> of_layers = {});
// The items of a canonical list, without their quotes.
std::vector<std::string> list_items(const Key& key, std::string_view text);

// A required key gives `none`.
std::string default_value(const Key& key);

// Typed views of canonical values. A key that is absent has its default.
class Values {
 public:
  explicit Values(DeckValues values);

  const DeckValues& all() const { return values_; }
  const std::string& text(const std::string& key) const { return values_.at(key); }
  // Not `auto` or `none`, nor required and missing.
  bool has(const std::string& key) const;

  bool flag(const std::string& key) const { return text(key) == "true"; }
  // These are 0 or empty where there is no value.
  uint64_t seed(const std::string& key) const;
  int64_t count(const std::string& key) const { return static_cast<int64_t>(seed(key)); }
  double real(const std::string& key) const;
  double seconds(const std::string& key) const;
  std::vector<std::string> list(const std::string& key) const;
  std::vector<int64_t> counts(const std::string& key) const;
  std::vector<double> reals(const std::string& key) const;
  std::vector<Range> ranges(const std::string& key) const;
  std::string path(const std::string& key) const;

  template <class Enumeration>
  Enumeration choice(const std::string& key) const {
    return find_key(key)->type.enumerator<Enumeration>(text(key));
  }

 private:
  DeckValues values_;
};

// The full keys that model.extend names. Refuses any that cannot differ from model.init_from's.
std::vector<std::string> extended_keys(const Values& values, const std::string& origin);

// Refuses once for all of the keys that have no value. `advice` ends the message.
void require_values(const Values& values, const std::vector<std::string>& keys, const std::string& origin,
                    std::string_view advice);

}  // namespace tessera::deck
