#include "tessera/data/held_out.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <set>
#include <utility>

#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/data/token_reader.hpp"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// A pattern that matches nothing is refused when its data is opened, under the name of its key.
std::vector<fs::path> files_matching(const std::string& pattern, DataFormat format) {
  try {
    return expand_token_patterns({&pattern, 1}, format);
  } catch (const Error&) {
    return {};
  }
}

// A Megatron pair is identified by its .bin file.
std::pair<dev_t, ino_t> inode_of(fs::path file) {
  if (file.extension() == ".idx") file.replace_extension(".bin");
  struct stat status {};
  heartbeat();
  return stat(file.c_str(), &status) == 0 ? std::pair(status.st_dev, status.st_ino) : std::pair<dev_t, ino_t>();
}

bool is_glob(const std::string& pattern) {
  std::error_code ignored;
  return pattern.find_first_of("*?[") != std::string::npos && !fs::exists(pattern, ignored);
}

}  // namespace

HeldOut hold_out(std::span<const std::string> list, std::span<const std::string> others, DataFormat format) {
  std::set<std::pair<dev_t, ino_t>> taken;
  for (const std::string& pattern : others) {
    for (const fs::path& file : files_matching(pattern, format)) taken.insert(inode_of(file));
  }
  taken.erase(std::pair<dev_t, ino_t>());
  HeldOut result{.entries = {list.begin(), list.end()}};
  for (size_t entry = 0; entry < list.size(); ++entry) {
    const std::string& pattern = list[entry];
    const bool yields = !taken.empty() && is_glob(pattern) && std::ranges::count(others, pattern) == 0;
    const std::vector<fs::path> files = yields ? files_matching(pattern, format) : std::vector<fs::path>{};
    if (files.empty()) result.kept.push_back(pattern);
    for (const fs::path& file : files) (taken.contains(inode_of(file)) ? result.left_out : result.kept).push_back(file);
    result.entry_of.resize(result.kept.size(), entry);
  }
  return result;
}

std::vector<int64_t> files_by_entry(const HeldOut& list, DataFormat format) {
  std::vector<int64_t> counts(list.entries.size());
  for (size_t index = 0; index < list.kept.size(); ++index)
    counts[list.entry_of[index]] += std::ssize(files_matching(list.kept[index], format));
  return counts;
}

std::vector<int64_t> entry_starts(const DataSource& data, const HeldOut& list, DataFormat format) {
  if (list.entries.size() == 1) return {0};
  const std::vector<DataFile> files = data.files();
  std::vector<int64_t> starts;
  int64_t next_file = 0;
  for (const int64_t count : files_by_entry(list, format)) {
    starts.push_back(next_file < std::ssize(files) ? files[next_file].items.begin : files.back().items.end);
    next_file += count;
  }
  return starts;
}

void require_distinct_files(const DataSource& data) {
  std::set<std::pair<dev_t, ino_t>> seen;
  for (const DataFile& file : data.files()) {
    const auto inode = inode_of(file.path);
    if (inode == std::pair<dev_t, ino_t>() || seen.insert(inode).second) continue;
    refuse(
        "data.train names {} twice, so data.validation_fraction could not keep its held-out part from training. Name "
        "it once, and give it a larger share with data.weights",
        file.path.string());
  }
}

std::vector<DataEntry> entries_of(const DataSource& data, const HeldOut& list, DataFormat format) {
  const std::vector<int64_t> starts = entry_starts(data, list, format);
  const int64_t items = data.files().back().items.end;
  std::vector<DataEntry> entries;
  int64_t first = 0;
  for (size_t entry = 0; entry < starts.size(); ++entry) {
    const bool last = entry + 1 == starts.size() || starts[entry + 1] == items;
    const int64_t end = last ? data.samples() : data.first_sample_from(starts[entry + 1]);
    entries.push_back({list.entries[entry], {std::exchange(first, end), end}});
  }
  return entries;
}

}  // namespace tessera
