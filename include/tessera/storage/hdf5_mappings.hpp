#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "tessera/storage/hdf5.hpp"

// Where a virtual dataset's values come from. Callers hold HDF5's lock.
namespace tessera::hdf5 {

struct SourceName {
  std::string file, dataset;
  bool operator==(const SourceName&) const = default;
};

// The selected elements of a source are, in order, the selected elements of the virtual dataset.
struct Mapping {
  SourceName source;
  Handle in_virtual, in_source;
  Range rows;  // Around in_virtual, on axis 0.
};

// Every mapping is finite here: an unlimited one is cut to its source, and a numbered series is spelt out.
class Mappings {
 public:
  Mappings(const Handle& dataset, const Handle& creation, std::string what);

  const Shape& shape() const { return shape_; }
  const std::vector<Mapping>& all() const { return mappings_; }

  // Refuses a file that does not exist.
  std::filesystem::path locate(const SourceName& source) const;
  // Refuses a file that cannot be read or that lacks the dataset.
  Handle open_file(const SourceName& source) const;
  // The mapping's selection in a source of this shape. Refuses a source that is too small for it.
  Handle select_in_source(const Mapping& mapping, const Shape& shape) const;

  // HDF5 ends a numbered series at its first gap, and drops the rest.
  void require_unbroken_series() const;
  std::optional<int64_t> first_unmapped_row() const;
  // An element that two mappings cover counts twice.
  int64_t mapped_elements() const;

 private:
  struct Series {
    SourceName pattern;
    int64_t length = 0;
  };

  void add(SourceName source, Handle in_virtual, Handle in_source);
  void add_unlimited(const SourceName& pattern, const Handle& in_virtual, const Handle& in_source);
  std::filesystem::path find(const std::string& source) const;
  bool has_source(const SourceName& source) const;

  std::string what_;
  std::filesystem::path file_;
  Shape shape_;
  std::vector<Mapping> mappings_;
  std::vector<Series> series_;
};

}  // namespace tessera::hdf5
