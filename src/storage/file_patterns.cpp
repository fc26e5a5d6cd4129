#include "tessera/storage/file_patterns.hpp"

#include <glob.h>

#include <algorithm>
#include <cerrno>

#include "tessera/core/error.hpp"

namespace tessera {

std::vector<std::string> matches_of(const std::string& pattern) {
  // A file called data[1].txt means itself. Opening a plain name tells better than glob why it cannot be read.
  std::error_code error;
  const bool plain = pattern.find_first_of("*?[") == std::string::npos;
  if (std::filesystem::exists(pattern, error) || (plain && error)) return {pattern};
  const auto is_fatal = [](const char*, int cause) { return cause == ENOENT || cause == ENOTDIR ? 0 : 1; };
  glob_t found{};
  const int status = glob(pattern.c_str(), GLOB_NOSORT, is_fatal, &found);  // Its own order follows the locale.
  std::vector<std::string> names(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  if (status != 0 && status != GLOB_NOMATCH) refuse("'{}' leads through a directory that cannot be read", pattern);
  std::ranges::sort(names);
  return names;
}

void refuse_unmatched(const std::string& pattern) {
  std::error_code ignored;
  const std::string base = std::filesystem::current_path(ignored).string();
  const bool accented = std::ranges::any_of(pattern, [](unsigned char letter) { return letter > 0x7F; });
  refuse("no file matches '{}'{}{}{}", pattern, pattern.starts_with('/') ? "" : " in the working directory " + base,
         pattern.find_first_of(", ") == std::string::npos
             ? ""
             : "; if these are several, put commas between them, outside any quotes",
         accented ? "; an accent has two spellings in Unicode, so try * in place of such a letter" : "");
}

std::vector<std::filesystem::path> expand_patterns(std::span<const std::string> patterns) {
  std::vector<std::filesystem::path> files;
  for (const std::string& pattern : patterns) {
    const std::vector<std::string> names = matches_of(pattern);
    if (names.empty()) refuse_unmatched(pattern);
    files.insert(files.end(), names.begin(), names.end());
  }
  return files;
}

}  // namespace tessera
