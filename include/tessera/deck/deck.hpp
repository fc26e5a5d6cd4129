#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tessera/deck/keys.hpp"
#include "tessera/deck/settings.hpp"

namespace tessera {

// Full key ("train.steps") to its value in one canonical spelling, so that equal values are equal strings.
using DeckValues = std::map<std::string, std::string>;

// A deck and its overrides, with every key known and every value valid.
class Deck {
 public:
  // `kinds` must outlive the deck.
  static Deck read(const std::filesystem::path& file, std::span<const std::string> overrides, LayerKinds kinds);
  // `file` only names the text in messages.
  static Deck parse(const std::string& text, const std::filesystem::path& file, std::span<const std::string> overrides,
                    LayerKinds kinds);

  // Sets the key, unless the deck gives it a value.
  void supply(const std::string& key, const std::string& value, const std::string& origin);
  // The same for a key that has a default of its own.
  void replace_default(const std::string& key, const std::string& value, const std::string& origin);
  // Takes a network's layers from model.init_from, with this deck's amendments, and the keys of [model] that go with
  // them.
  void adopt_layers(const DeckValues& source, const std::string& source_name);
  // Supplies the values that a run keeps from its checkpoint's deck, unless this deck gives them.
  void inherit(const DeckValues& stored, const std::string& origin);

  // Whether the key has a value other than `auto` or `none`.
  bool has(const std::string& key) const;
  // Whether the file or the command line gives the key, even with its default value.
  bool sets(const std::string& key) const { return entries_.contains(key); }
  // Whether the command line gives the key.
  bool overrides(const std::string& key) const;
  // Whether the deck itself says so. One that does not may still get a network from init_from.
  bool is_network() const;
  // Beside model.init_from, [layer.NAME] sections of which none has a type amend that network's layers.
  bool lists_layers() const;
  bool amends_layers() const;
  // The keys that are set.
  DeckValues written() const;

  // Checks the keys against each other too. Without `training`, keys that only training needs may be missing:
  // data.train, train.steps and train.epochs, and train.batch_size, which is then 1.
  Settings settings(bool training) const;

  // `supplied` comes from `source` (init_from or a checkpoint); a value in the deck that contradicts it is refused,
  // unless model.extend names its key.
  Architecture architecture(const std::optional<Architecture>& supplied, const std::string& source) const;

  // Comments that may have been meant as the rest of a path, one sentence each. Refuses one if that path exists.
  std::vector<std::string> comment_warnings() const;
  // Keys that the deck sets to no effect, one sentence each. See ModelSettings::lacks_weights.
  std::vector<std::string> warnings(const Architecture& architecture, bool lacks_weights = false) const;

  // Every key, with defaults filled in and the architecture spelt out: what a checkpoint stores.
  DeckValues resolved(const Architecture& architecture) const;

  // "FILE:LINE" or "command line" for a key that is set, else the file: the start of a message about that key.
  std::string origin(const std::string& key) const;

 private:
  struct Entry {
    std::string value;  // Canonical, except for a layer's key, whose spelling depends on the layer's type.
    std::string origin;
    std::string doubtful_comment, path_with_comment;
  };

  std::filesystem::path file_;
  LayerKinds layer_kinds_;
  std::map<std::string, Entry> entries_;
};

Architecture architecture_of(const DeckValues& resolved, LayerKinds kinds);
// The part of a deck that describes a network, with every key of its layers.
std::string network_as_deck(const Architecture& architecture);
LoraSettings lora_settings(const DeckValues& resolved);

// Whether two resolved decks agree on a key. Paths are compared in their lexically normal form.
bool same_value(const DeckValues& stored, const DeckValues& current, const std::string& key);

// Compares a checkpoint's resolved deck with this job's. Refuses a change to the mathematics that `allow_change`
// does not name, and any change to the architecture. Returns the changes that are allowed, one line each.
std::vector<std::string> check_restart(const DeckValues& stored, const DeckValues& current,
                                       std::span<const std::string> allow_change, LayerKinds kinds);

}  // namespace tessera
