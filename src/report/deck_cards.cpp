#include "deck_cards.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

#include "tessera/deck/keys.hpp"

namespace tessera::report {
namespace {

std::string section_of(const std::string& key) { return key.substr(0, key.rfind('.')); }

// In the order of `tessera keys`. Layers come last.
std::vector<std::string> keys_of(std::span<const StoredDeck* const> decks) {
  std::set<std::string> rest;
  for (const StoredDeck* deck : decks) {
    for (const auto& entry : deck->entries) rest.insert(entry.first);
  }
  std::vector<std::string> keys;
  for (const Key& key : deck_keys()) {
    if (rest.erase(key.name) > 0) keys.push_back(key.name);
  }
  keys.insert(keys.end(), rest.begin(), rest.end());
  return keys;
}

// One value of a key.
struct Choice {
  const DeckEntry* entry;
  std::vector<size_t> runs;
};

std::vector<Choice> choices_of(const std::string& key, std::span<const Run> runs) {
  std::vector<Choice> choices;
  for (size_t index = 0; index < runs.size(); ++index) {
    const auto found = runs[index].deck.entries.find(key);
    if (found == runs[index].deck.entries.end()) continue;
    auto same = std::ranges::find(choices, found->second.identity, [](const Choice& it) { return it.entry->identity; });
    if (same == choices.end()) same = choices.insert(same, {&found->second, {}});
    same->runs.push_back(index);
  }
  return choices;
}

Markup choice_rows(const std::string& key, const std::vector<Choice>& choices, std::span<const Run> runs) {
  Markup rows;
  std::set<std::string> shown;
  for (const Choice& choice : choices) {
    Markup names;
    for (const size_t index : choice.runs) names += run_key(index, runs[index].name, runs.size());
    const bool looks_alike = !shown.insert(choice.entry->shown).second;
    rows += Markup("<tr><td>{}{}</td><td>{}</td></tr>", choice.entry->shown,
                   looks_alike ? Markup(" <span class='remark'>(another path)</span>") : Markup(), names);
  }
  return Markup("<div class='choice'><h3>{}</h3><table>{}</table></div>\n", key, rows);
}

}  // namespace

Markup deck_card(const StoredDeck& deck) {
  if (deck.entries.empty()) {
    return card("Deck", remark("The deck is read from a checkpoint, and this run has none that can be read."), true);
  }
  std::vector<std::pair<std::string, Markup>> sections;
  // The keys are sorted by name, so one more key holds the order of the layers.
  const std::string order_key = "layer.order";
  if (const auto order = deck.entries.find(order_key); order != deck.entries.end()) {
    std::istringstream names(order->second.shown);
    for (std::string name; std::getline(names >> std::ws, name, ',');) sections.emplace_back("layer." + name, Markup());
  }
  for (const std::string& key : keys_of(std::array{&deck})) {
    const DeckEntry& entry = deck.entries.at(key);
    if (entry.unset || key == order_key) continue;
    const std::string name = section_of(key);
    auto section = std::ranges::find(sections, name, [](const auto& it) { return it.first; });
    if (section == sections.end()) section = sections.insert(section, {name, {}});
    section->second += Markup("<tr><th>{}</th><td>{}</td></tr>\n", key.substr(key.rfind('.') + 1), entry.shown);
  }
  Markup general, layers;
  for (const auto& [name, rows] : sections) {
    (name.starts_with("layer.") ? layers : general) +=
        Markup("<div><h3>[{}]</h3><table>{}</table></div>\n", name, rows);
  }
  Markup body("<div class='deck'>{}</div>", general);
  if (!layers.empty()) body += Markup("<details><summary>Layers</summary><div class='deck'>{}</div></details>", layers);
  body += remark(fmt::format(
      "From the checkpoint of step {}, with defaults filled in. Keys that are left at auto or none are not listed.",
      deck.step));
  return card("Deck", body, true);
}

Markup differences_card(std::span<const Run> runs) {
  std::vector<const StoredDeck*> decks;
  Markup without_deck, differing, partial;
  for (size_t index = 0; index < runs.size(); ++index) {
    if (runs[index].deck.entries.empty()) {
      without_deck += run_key(index, runs[index].name, runs.size());
    } else {
      decks.push_back(&runs[index].deck);
    }
  }
  for (const std::string& key : keys_of(decks)) {
    const std::vector<Choice> choices = choices_of(key, runs);
    // The directories always differ, and a key that one version lacks and another leaves unset changes nothing.
    if (key == "run.directory" || (choices.size() == 1 && choices.front().entry->unset)) continue;
    if (choices.size() > 1) {
      differing += choice_rows(key, choices, runs);
    } else if (choices.front().runs.size() < decks.size()) {
      partial += choice_rows(key, choices, runs);
    }
  }
  Markup body = differing;
  if (!partial.empty())
    body += Markup("<details><summary>Keys that only some runs have</summary>{}</details>", partial);
  if (body.empty() && decks.size() > 1) body += remark("The decks differ only in run.directory.");
  if (!without_deck.empty()) {
    body += Markup("<p class='remark'>These have no checkpoint to read a deck from: {}</p>", without_deck);
  }
  return card("Differences between the decks", body, true);
}

}  // namespace tessera::report
