#pragma once

#include <string>
#include <vector>

#include "tessera/storage/hdf5.hpp"

// Names of datasets in which a * stands for any text within one level. `key` is the deck key or the option that has
// one.
namespace tessera {

// A dataset may have a * in its very name, which is then no pattern.
bool is_pattern(const hdf5::Handle& file, const std::string& name);

// What the * can stand for, sorted bytewise.
std::vector<std::string> find_matches(const hdf5::Handle& file, const std::string& pattern, const char* key);
// The same, but it refuses a pattern that has none.
std::vector<std::string> matches_in(const hdf5::Handle& file, const std::string& path, const std::string& pattern,
                                    const char* key);

std::string name_in_group(const std::string& name, const std::string& match);

}  // namespace tessera
