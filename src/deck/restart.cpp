#include <algorithm>

#include "layers.hpp"
#include "tessera/core/error.hpp"
#include "text.hpp"
#include "values.hpp"

namespace tessera {
namespace {

// A newer version's key may define mathematics that this one would silently drop.
void refuse_unknown_mathematics(const DeckValues& stored, std::span<const Key> of_layers) {
  for (const auto& [name, value] : stored) {
    const std::string section = name.substr(0, name.find('.'));
    const bool mathematics = section == "model" || section == "lora" || section == "data" || section == "train" ||
                             section == "optimizer" || (section == "layer" && name != deck::layer_order);
    if (mathematics && find_key(name, of_layers) == nullptr) {
      refuse(
          "the checkpoint has {} = {}, a key that this version does not know; continue it with the newer version "
          "of Tessera that wrote it",
          name, value);
    }
  }
}

// Normalises a path, so that `ex`, `./ex` and `ex/` compare equal.
std::string comparable(const deck::Values& values, const std::string& key) {
  if (find_key(key)->type.kind != ValueKind::path || !values.has(key)) return values.text(key);
  return (std::filesystem::path(values.path(key)) / "").lexically_normal().string();
}

}  // namespace

bool same_value(const DeckValues& stored, const DeckValues& current, const std::string& key) {
  return comparable(deck::Values(stored), key) == comparable(deck::Values(current), key);
}

std::vector<std::string> check_restart(const DeckValues& stored, const DeckValues& current,
                                       std::span<const std::string> allow_change, LayerKinds kinds) {
  const std::vector<Key> of_layers = layer_keys(kinds);
  refuse_unknown_mathematics(stored, of_layers);
  const deck::Values now(current);
  DeckValues completed = stored;
  if (now.text("data.packing") == "stream") completed.emplace("data.packing", "stream");  // See Deck::inherit.
  const deck::Values before(completed);
  std::vector<std::string> allowed;
  std::vector<std::string_view> to_name(allow_change.begin(), allow_change.end());
  std::string refused;
  bool architecture = false;
  for (const Key& key : deck_keys()) {
    const std::string& name = key.name;
    if (comparable(before, name) == comparable(now, name) || name == "run.allow_change") continue;
    const std::string change = fmt::format("{} changes from {} to {}", name, before.text(name), now.text(name));
    const bool named = std::ranges::find(allow_change, name) != allow_change.end();
    if (key.role == KeyRole::free || (key.role == KeyRole::mathematics && named)) {
      allowed.push_back(change);
    } else {
      refused += "\n  " + change;
      to_name.push_back(key.name);
      architecture = architecture || key.role == KeyRole::architecture;
    }
  }
  // With the defaults of keys that layers have gained since.
  const DeckValues layers = deck::spell_layers(
      deck::read_layers(stored, kinds, [](const std::string&) { return std::string("the checkpoint's deck"); }));
  for (const auto& [name, was, is] : deck::layer_differences(layers, current, of_layers)) {
    refused += fmt::format("\n  {} changes from {} to {}", name, was, is);
    architecture = true;
  }
  if (refused.empty()) return allowed;
  refuse("the deck differs from that of the run's checkpoint:{}\n{}. For a new run, set another run.directory", refused,
         architecture ? "The architecture of a run can never change"
                      : "To continue with this change, add run.allow_change=" + deck::join(to_name, ",", ","));
}

}  // namespace tessera
