#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tessera/storage/hdf5_array.hpp"

namespace tessera {

// Rows of a dataset, as narrow as it stores them.
struct RawRows {
  std::vector<std::byte> bytes;
  int64_t row_bytes = 0;
  hdf5::Decoder decoder;

  void decode(int64_t row, std::span<double> values) const { decoder(bytes.data() + row * row_bytes, values); }
};

// Where a dataset has its n and its t axis. -1 stands for none.
struct RowAxes {
  Shape shape;
  int n = -1, t = -1;
  Shape origin;  // If `shape` is a box within the dataset: its corner.

  int64_t trajectories() const { return n < 0 ? 1 : shape[n]; }
  int64_t frames() const { return t < 0 ? 1 : shape[t]; }
  bool counts_rows(size_t axis) const { return static_cast<int>(axis) == n || static_cast<int>(axis) == t; }
  Shape row_shape() const;
  // One part of each row, along the axis whose values lie `step` apart in a row. A step of 0 leaves it whole.
  RowAxes cut(int64_t step, int64_t parts, int64_t index) const;
  // The index of the element at `offset` within a row.
  Shape index_of(int64_t row, int64_t offset) const;
};

// An open HDF5 dataset of numbers or booleans. Its rows are its frames: those of one trajectory, and then the next's.
class SampleColumn {
 public:
  // `letters` are as in data.axes. Without them, the first axis counts samples.
  SampleColumn(const hdf5::Handle& file, const std::string& path, const std::string& name,
               hdf5::Reading reading = hdf5::Reading::values, const std::optional<std::string>& letters = {});
  // Whether a dataset's type and shape would do.
  static bool suits(const hdf5::Handle& dataset, const std::string& what);

  int64_t rows() const { return axes_.trajectories() * axes_.frames(); }
  const RowAxes& axes() const { return axes_; }
  const Shape& row_shape() const { return row_shape_; }
  int64_t row_bytes() const { return row_bytes_; }
  const hdf5::Array& array() const { return *array_; }
  // As NumPy names it.
  std::string type_name() const;

  RawRows read_all() const;
  // Appends at most `limit` values from the middle of a row.
  void read_middle(int64_t row, int64_t limit, std::vector<double>& values) const;
  void read_box(const RowAxes& box, int64_t row, std::span<double> values) const;
  // Calls `use` with each index into `rows`, which ascend strictly, and that row's values. It reads no chunk twice.
  // `use` returns whether to go on.
  void read(std::span<const int64_t> rows, const std::function<bool(size_t, std::span<const double>)>& use) const;

 private:
  size_t piece_size(std::span<const int64_t> rows) const;
  RawRows read_piece(std::span<const int64_t> rows) const;
  void pick_rows(const Shape& start, const Shape& sizes, std::span<const int64_t> rows, RawRows& piece) const;

  std::unique_ptr<hdf5::Array> array_;
  RowAxes axes_;
  Shape row_shape_;
  int64_t row_bytes_ = 0;
};

// The paths of all datasets in a file, sorted.
std::vector<std::string> dataset_names(const hdf5::Handle& file, const std::string& path);
// `key` is the deck key or the option that names it.
void require_dataset(const hdf5::Handle& file, const std::string& path, const std::string& name, const char* key);
void require_same_length(const std::string& path, const std::string& name, int64_t rows, const std::string& other_name,
                         int64_t other_rows);

// "file.h5: /inputs[12, 0, 3]"
std::string element_place(const std::string& path, const std::string& name, const Shape& index);

// Where it is, what it is and what to do, for the first value that is neither finite nor declared missing. Empty if
// there is none.
std::string describe_first_bad(std::span<const double> values, const std::string& path, const std::string& name,
                               const RowAxes& axes, int64_t row);

}  // namespace tessera
