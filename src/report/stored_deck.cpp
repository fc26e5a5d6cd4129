#include "stored_deck.hpp"

#include <algorithm>
#include <charconv>

#include "tessera/checkpoint/checkpoint.hpp"
#include "tessera/core/error.hpp"
#include "tessera/deck/keys.hpp"

namespace tessera::report {
namespace {

namespace fs = std::filesystem;

// The newest first. `checkpoint_steps` would need all of a job's ranks.
std::vector<int64_t> saved_steps(const fs::path& directory) {
  constexpr std::string_view prefix = "step-";
  std::vector<int64_t> steps;
  std::error_code error;
  for (fs::directory_iterator file(directory / "checkpoints", error), end; !error && file != end;
       file.increment(error)) {
    const std::string name = file->path().filename();
    if (!name.starts_with(prefix)) continue;
    int64_t step = 0;
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
    if (checkpoint_of_step(directory, step).filename() == name) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater{});
  return steps;
}

// The inverse of a deck's spelling: ", " stands between a list's items, and quotes surround an awkward one.
std::vector<std::string> listed_paths(std::string_view text, bool is_list) {
  std::vector<std::string> paths;
  while (!text.empty()) {
    const bool quoted = text.front() == '"' || text.front() == '\'';
    const size_t close = quoted ? text.find(text.front(), 1) : 0;
    const size_t end = is_list ? text.find(", ", close) : std::string_view::npos;
    paths.emplace_back(quoted ? text.substr(1, close - 1) : text.substr(0, end));
    text = end == std::string_view::npos ? "" : text.substr(end + 2);
  }
  return paths;
}

DeckEntry entry_of(const std::string& name, const std::string& value, const Privacy& privacy) {
  const Key* key = find_key(name);
  if (key == nullptr) return {privacy.cleaned(value), value, value == "auto" || value == "none"};
  const ValueKind kind = key->type.kind;
  const bool unset = (value == "auto" || value == "none") && (value == key->fallback || key->fallback.empty());
  // A dataset's name looks like a path, but says nothing of where its file lies.
  if (kind == ValueKind::names) return {privacy.without_users(value), value, unset};
  if (kind != ValueKind::path && kind != ValueKind::paths) return {privacy.cleaned(value), value, unset};
  constexpr size_t most_paths = 12;
  const std::vector<std::string> paths = listed_paths(value, kind == ValueKind::paths);
  DeckEntry entry{.unset = unset};
  for (size_t index = 0; index < paths.size(); ++index) {
    entry.identity += (fs::path(paths[index]) / "").lexically_normal().string() + '\n';
    if (index < most_paths) entry.shown += (index > 0 ? ", " : "") + privacy.cleaned_path(paths[index]);
  }
  if (paths.size() > most_paths) entry.shown += fmt::format(" and {} more", paths.size() - most_paths);
  return entry;
}

}  // namespace

StoredDeck read_stored_deck(const fs::path& directory, const Privacy& privacy, std::vector<std::string>& faults) {
  for (const int64_t step : saved_steps(directory)) {
    const fs::path file = checkpoint_of_step(directory, step);
    try {
      const CheckpointHeader header = read_checkpoint_header(file);
      StoredDeck deck{.step = header.step};
      for (const auto& [key, value] : header.deck) deck.entries[privacy.cleaned(key)] = entry_of(key, value, privacy);
      return deck;
    } catch (const Error& error) {
      if (std::error_code ignored; !fs::exists(file, ignored)) continue;  // A running job has just removed it.
      std::string cause = error.what();
      if (const std::string start = file.string() + ": "; cause.starts_with(start)) cause.erase(0, start.size());
      faults.push_back(fmt::format("checkpoints/{}: {}; the report does not take the deck from it",
                                   file.filename().string(), cause));
    }
  }
  return {};
}

}  // namespace tessera::report
