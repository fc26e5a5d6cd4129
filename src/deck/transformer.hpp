#pragma once

#include "values.hpp"
#include "warnings.hpp"

// A language model's keys of [model], between values and an architecture.
namespace tessera::deck {

// Fills in the defaults that follow from the family and from other keys, and checks the keys against each other.
Architecture read_transformer(const DeckValues& given, const Origin& origin);
// Every key, also those that the model does not use.
DeckValues spell_transformer(const Architecture& model);
// Those of a language model that this model does not use. A network uses none.
std::vector<UnusedKeys> unused_transformer_keys(const Architecture& model);

}  // namespace tessera::deck
