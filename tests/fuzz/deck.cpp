// The input is a deck or a cluster file, and then overrides, each after a zero byte.
#include "tessera/deck/deck.hpp"

#include "fuzz.hpp"
#include "tessera/deck/keys.hpp"
#include "tessera/machine/cluster_file.hpp"
#include "tessera/models/layers.hpp"
#include "tessera/models/model.hpp"

namespace tessera::test {
namespace {

// What a checkpoint stores must give the same model, and read back as itself.
void require_round_trip(const std::string& text, const DeckValues& stored, const Architecture& model) {
  if (architecture_of(stored, layer_kinds()) != model) fail("the stored deck gives another architecture");
  const std::vector<Key> of_layers = layer_keys(layer_kinds());
  std::vector<std::string> overrides;
  for (const auto& [name, value] : stored) {
    const Key* key = find_key(name, of_layers);
    if (key != nullptr && (value != "none" || key->may_be_unset()))
      overrides.push_back(fmt::format("{}={}", name, value));
  }
  if (Deck::parse(text, "fuzz.ini", overrides, layer_kinds()).resolved(model) != stored)
    fail("the stored deck reads back otherwise");
}

}  // namespace

void fuzz(std::string_view input) {
  const std::string_view zero("\0", 1);
  const std::string text = take_until(input, zero);
  if (accepts([&] { parse_cluster_file(text, "fuzz.ini"); })) return;
  std::vector<std::string> overrides;
  while (!input.empty()) overrides.push_back(take_until(input, zero));

  Deck deck;
  Settings settings;
  Architecture model;
  const auto read = [&] {
    deck = Deck::parse(text, "fuzz.ini", overrides, layer_kinds());
    settings = deck.settings(false);
    model = deck.architecture(std::nullopt, "");
  };
  if (!accepts(read)) return;
  deck.warnings(model);
  require_round_trip(text, deck.resolved(model), model);
  // A network's shapes are only checked here. A transformer's further blocks would be more of the same.
  model.layers = 1;
  accepts([&] {
    build_model({.architecture = model,
                 .samples = settings.train.batch_size,
                 .sequence = settings.data.sequence_length,
                 .dropout = settings.model.dropout,
                 .logit_bytes = 1 << 27,
                 .freeze = settings.model.freeze});
  });
}

}  // namespace tessera::test
