#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "tessera/storage/file_stamp.hpp"
#include "tessera/storage/hdf5_coding.hpp"
#include "tessera/storage/hdf5_mappings.hpp"
#include "tessera/storage/hdf5_numbers.hpp"
#include "tessera/storage/hdf5_storage.hpp"

namespace tessera::hdf5 {

// From the bytes that Array::read_bytes gives to values, with NaN for a missing one. It outlives the file.
struct Decoder {
  Widen widen = nullptr;
  Coding coding;

  void operator()(const std::byte* from, std::span<double> values) const {
    widen(from, values);
    coding.mark_missing(values);
    coding.scale(values);
  }
};

enum class Reading : uint8_t {
  values,
  loss_mask,  // Writers leave most of one to its fill value.
  undecoded   // The stored numbers, whatever the attributes say.
};

// An open dataset of numbers, which gives the values that it means or refuses. It reads a virtual dataset's sources
// itself, as HDF5 would hide every failure to do so.
class Array {
 public:
  Array(const Handle& file, const std::string& path, const std::string& name, Reading reading);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array();

  const std::string& what() const { return what_; }
  const Shape& shape() const { return shape_; }
  const Handle& type() const { return type_; }
  const Storage& storage() const { return storage_; }
  int64_t count_missing_chunks() const;
  // Whether its attributes, or its sources', may mark values as missing.
  bool can_miss() const;
  // The rows, other than the first, at which a virtual dataset's sources begin.
  std::set<int64_t> seams() const;
  // `file` is the one that it was opened from.
  void set_chunk_cache(const Handle& file, int64_t slots, int64_t bytes);

  // Once a job: refuses now the gaps that a later read would find. Returns how the stored numbers are scaled, which
  // may differ among a virtual dataset's sources.
  std::set<Scaling> survey() const;

  void read(const Shape& start, const Shape& sizes, std::span<double> values) const;
  // The same in two steps, between which a value takes only value_bytes().
  void read_bytes(const Shape& start, const Shape& sizes, std::byte* to) const;
  Decoder decoder() const { return {native_.widen, mappings_ ? Coding() : coding_}; }
  int64_t value_bytes() const { return native_.bytes; }

 private:
  Array(const Handle& file, const std::string& path, std::string name, Reading reading, const Array* parent);
  void read_fill(const Handle& creation);
  void watch(const std::filesystem::path& file);
  std::shared_ptr<const Array> open_source(const SourceName& source) const;

  void survey(const Handle& selection, std::set<Scaling>& found) const;
  void survey_sources() const;
  void require_chunks(const Handle& selection) const;

  Handle select(const Shape& start, const Shape& sizes) const;
  void read_selection(const Handle& selection, std::span<double> values) const;
  void read_stored(const Handle& selection, std::byte* to) const;
  void read_sources(const Handle& selection, std::span<double> values) const;

  std::string name_, what_;
  Reading reading_;
  int depth_;              // How many virtual datasets it lies behind.
  Scaling outer_scaling_;  // What one of those will apply, so that this one must not.
  Handle dataset_, type_;  // An open dataset keeps its file open.
  Shape shape_;
  NativeType native_;
  Storage storage_;
  Coding coding_;
  double fill_ = 0;
  bool fill_set_ = false, gaps_meant_ = false;
  std::optional<Mappings> mappings_;      // A virtual dataset's.
  std::vector<const FileStamp*> stamps_;  // Of the files that the deck does not name.
  mutable std::optional<bool> lacks_chunks_;
  mutable std::optional<std::set<Scaling>> source_scalings_;
};

}  // namespace tessera::hdf5
