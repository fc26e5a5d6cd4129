#pragma once

#include <string>
#include <vector>

#include "tessera/deck/deck.hpp"
#include "tessera/models/layers.hpp"

namespace tessera::test {

using Words = std::vector<std::string>;

inline constexpr const char* small_deck = R"([model]
family = llama
layers = 2
width = 96
heads = 4
vocab_size = 256
[data]
train = a.txt
sequence_length = 32
[train]
steps = 10
batch_size = 8
)";

inline Deck deck_of(const std::string& text, const Words& overrides = {}) {
  return Deck::parse(text, "decks/my.ini", overrides, layer_kinds());
}
inline Deck deck_with(const Words& overrides) { return deck_of(small_deck, overrides); }
inline Settings settings_with(const Words& overrides) { return deck_with(overrides).settings(true); }
inline Architecture own_architecture(const Deck& deck) { return deck.architecture(std::nullopt, ""); }
inline DeckValues resolve(const Deck& deck) { return deck.resolved(own_architecture(deck)); }

}  // namespace tessera::test
