#pragma once

#include <hdf5.h>

#include <atomic>

#include "tessera/storage/hdf5.hpp"

namespace tessera::test {

inline std::atomic<int> chunks_decoded = 0;

// Gives a chunked dataset a filter that only counts. The caller holds HDF5's lock.
inline void count_decoding(const hdf5::Handle& creation) {
  const H5Z_func_t count = [](unsigned flags, size_t, const unsigned*, size_t bytes, size_t*, void**) {
    if ((flags & H5Z_FLAG_REVERSE) != 0) ++chunks_decoded;
    return bytes;
  };
  const H5Z_class2_t filter{H5Z_CLASS_T_VERS, 300, 1, 1, "counting", nullptr, nullptr, count};
  hdf5::check(H5Zregister(&filter), "filter");
  hdf5::check(H5Pset_filter(creation.id(), filter.id, H5Z_FLAG_MANDATORY, 0, nullptr), "filter");
}

}  // namespace tessera::test
