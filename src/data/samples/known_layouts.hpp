#pragma once

#include "tessera/data/sample_description.hpp"
#include "tessera/storage/hdf5.hpp"

namespace tessera {

// The deck's keys for a file in the layout of The Well, PDEBench, CosmoFlow or netCDF. Empty for any other.
std::vector<std::pair<std::string, std::string>> suggest_keys(const hdf5::Handle& file, const std::string& path,
                                                              std::span<const DatasetDescription> datasets);

}  // namespace tessera
