#include "name_patterns.hpp"

#include <hdf5.h>

#include <algorithm>

#include "sample_column.hpp"
#include "tessera/core/error.hpp"
#include "tessera/deck/settings.hpp"

namespace tessera {

bool is_pattern(const hdf5::Handle& file, const std::string& name) {
  if (name.find('*') == std::string::npos) return false;
  const auto held = hdf5::lock();
  return H5Lexists(file.id(), name.c_str(), H5P_DEFAULT) <= 0;
}

std::vector<std::string> find_matches(const hdf5::Handle& file, const std::string& pattern, const char* key) {
  const std::string name = full_dataset_name(pattern);
  if (std::ranges::count(name, '*') > 1) refuse("{} names {}, but a pattern may have only one *", key, name);
  const size_t star = name.find('*'), begin = name.rfind('/', star) + 1,
               end = std::min(name.find('/', star), name.size());
  const std::string parent = name.substr(0, begin), before = name.substr(begin, star - begin),
                    after = name.substr(star + 1, end - star - 1);
  const auto held = hdf5::lock();
  std::vector<std::string> links, matches;
  const auto add = [](hid_t, const char* link, const H5L_info_t*, void* all) -> herr_t {
    static_cast<std::vector<std::string>*>(all)->emplace_back(link);
    return 0;
  };
  H5Literate_by_name(file.id(), parent.c_str(), H5_INDEX_NAME, H5_ITER_INC, nullptr, add, &links, H5P_DEFAULT);
  for (const std::string& link : links) {
    if (link.size() < before.size() + after.size() || !link.starts_with(before) || !link.ends_with(after)) continue;
    const std::string match = link.substr(before.size(), link.size() - before.size() - after.size());
    if (H5Lexists(file.id(), name_in_group(name, match).c_str(), H5P_DEFAULT) > 0) matches.push_back(match);
  }
  return matches;
}

std::vector<std::string> matches_in(const hdf5::Handle& file, const std::string& path, const std::string& pattern,
                                    const char* key) {
  std::vector<std::string> matches = find_matches(file, pattern, key);
  if (matches.empty()) require_dataset(file, path, full_dataset_name(pattern), key);
  return matches;
}

std::string name_in_group(const std::string& name, const std::string& match) {
  const size_t star = name.find('*');
  return star == std::string::npos ? name : name.substr(0, star) + match + name.substr(star + 1);
}

}  // namespace tessera
