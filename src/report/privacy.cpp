#include "privacy.hpp"

#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>

namespace tessera::report {
namespace {

bool is_letter_at(std::string_view text, size_t at) {
  return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
}

// Not the slash of "GB/s" or of "checkpoints/step".
bool path_starts_at(std::string_view text, size_t at) {
  if (at > 0 && std::string_view(" \t\n'\"`([{<=,:;").find(text[at - 1]) == std::string_view::npos) return false;
  const std::string_view rest = text.substr(at), word = rest.substr(0, rest.find(' '));
  if (word.starts_with('~')) return word.find('/') != std::string_view::npos;
  return word.starts_with("../") || (word.starts_with('/') && word.size() > 1);
}

// Folders' names may hold spaces, so a path goes on to the end of the clause, of its quotes or of a file's name. Where
// that is too far, the message loses some words, which is the lesser harm.
size_t start_of_last_name(std::string_view text, size_t start) {
  const bool quoted = start > 0 && (text[start - 1] == '\'' || text[start - 1] == '"');
  size_t name = start;
  bool has_extension = false;
  for (size_t at = start; at < text.size() && text[at] != '\n' && !text.substr(at).starts_with(": "); ++at) {
    const std::string_view next_word = text.substr(at + 1, text.find(' ', at + 1) - at - 1);
    if (quoted && text[at] == text[start - 1] && !is_letter_at(text, at + 1)) break;
    if (text[at] == ' ' && has_extension && next_word.find('/') == std::string_view::npos) break;
    if (at > start && text[at - 1] != ':' && path_starts_at(text, at)) break;
    if (text[at] == '.') has_extension = true;
    if (text[at] == '/' && !next_word.empty() && next_word != ":") {
      name = at + 1;
      has_extension = false;
    }
  }
  return name;
}

std::string without_folders(std::string_view text) {
  std::string kept;
  for (size_t at = 0; at < text.size();) {
    if (path_starts_at(text, at)) {
      const size_t name = start_of_last_name(text, at);
      const bool is_home = text.substr(at, name - at).ends_with("/home/");
      at = is_home ? std::min(text.find_first_of(" \n'\":,;", name), text.size()) : name;
      if (is_home) kept += '~';
    }
    if (at < text.size()) kept += text[at++];
  }
  return kept;
}

}  // namespace

Privacy::Privacy(std::span<const std::filesystem::path> directories) {
  const auto add = [&](const char* name_or_home) {
    if (name_or_home == nullptr) return;
    const std::string name = (std::filesystem::path(name_or_home) / "").parent_path().filename();
    if (!name.empty()) users_.push_back(name);
  };
  for (const char* variable : {"USER", "LOGNAME", "HOME"}) add(std::getenv(variable));
  std::set<uid_t> owners = {getuid()};
  for (const std::filesystem::path& directory : directories) {
    struct stat status {};
    if (stat(directory.c_str(), &status) == 0) owners.insert(status.st_uid);
  }
  for (const uid_t user : owners) {
    if (const passwd* entry = getpwuid(user)) {
      add(entry->pw_name);
      add(entry->pw_dir);
    }
  }
  // One name may be part of another.
  std::ranges::sort(users_, std::greater{}, &std::string::size);
}

std::string Privacy::cleaned(const std::string& text) const { return without_users(without_folders(text)); }

std::string Privacy::cleaned_path(const std::filesystem::path& path) const {
  const std::filesystem::path normal = (path / "").lexically_normal().parent_path();
  if (normal.is_relative() && !normal.string().starts_with("../")) return cleaned(normal);
  return normal.parent_path().filename() == "home" ? "~" : cleaned(normal.filename());
}

std::string Privacy::without_users(std::string text) const {
  constexpr std::string_view anybody = "user";
  for (const std::string& user : users_) {
    for (size_t at = 0; (at = text.find(user, at)) != std::string::npos; ++at) {
      if ((at > 0 && is_letter_at(text, at - 1)) || is_letter_at(text, at + user.size())) continue;
      text.replace(at, user.size(), anybody);
      at += anybody.size() - 1;
    }
  }
  return text;
}

void Privacy::clean(nlohmann::json& document) const {
  if (document.is_string()) document = cleaned(document.get<std::string>());
  if (!document.is_structured()) return;
  for (nlohmann::json& part : document) clean(part);
}

}  // namespace tessera::report
