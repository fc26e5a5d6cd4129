#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/storage/hdf5.hpp"

// Whether a dataset's numbers are there. Where they are not, HDF5 reads zeros or the fill value without a word.
// Callers hold HDF5's lock, but for count_missing_chunks.
namespace tessera::hdf5 {

struct Storage {
  Shape chunk;            // Empty unless the dataset is chunked.
  bool filtered = false;  // Then a chunk can only be read whole.
};

// Refuses a dataset that needs a filter which this library lacks.
Storage readable_storage(const Handle& creation, std::string_view what);
bool was_never_written(const Handle& dataset, const Handle& creation, std::string_view what);

// The file that holds a dataset: behind an external link, not the one that was opened.
std::filesystem::path file_of(const Handle& dataset, std::string_view what);
// A prefix as HDF5's environment variables give it, where ${ORIGIN} is the folder of `file`.
std::filesystem::path expand_origin(const std::string& prefix, const std::filesystem::path& file);
// The raw files that hold a dataset's bytes, if any. Refuses one that is missing or too short.
std::vector<std::filesystem::path> external_files(const Handle& dataset, const Handle& creation, std::string_view what);

// The smallest box around a selection that is not empty.
struct Bounds {
  Shape start, sizes;
};
Bounds bounds_of(const Handle& selection, std::string_view what);

// It walks over all chunks.
int64_t count_missing_chunks(const Handle& dataset, std::string_view what);
// Where the first chunk starts that the selection needs and that was never written.
std::optional<Shape> first_missing_chunk(const Handle& dataset, const Shape& chunk, const Handle& selection,
                                         std::string_view what);
// For start-up. A process counts a few million chunks in all; beyond that, this may miss a gap.
bool seems_to_lack_chunks(const Handle& dataset, std::string_view what);

}  // namespace tessera::hdf5
