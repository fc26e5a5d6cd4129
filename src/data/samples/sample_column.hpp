#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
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

// An open HDF5 dataset of numbers or booleans, whose first axis counts samples.
class SampleColumn {
 public:
  SampleColumn(const hdf5::Handle& file, const std::string& path, const std::string& name,
               hdf5::Reading reading = hdf5::Reading::values);
  // Whether a dataset's type and shape would do.
  static bool suits(const hdf5::Handle& dataset, const std::string& what);

  int64_t rows() const { return rows_; }
  const Shape& row_shape() const { return row_shape_; }
  int64_t row_bytes() const { return row_bytes_; }
  const hdf5::Array& array() const { return *array_; }
  // As NumPy names it.
  std::string type_name() const;

  RawRows read_all() const;
  // Calls `use` with each index into `rows`, which ascend strictly, and that row's values. It reads no chunk twice.
  // `use` returns whether to go on.
  void read(std::span<const int64_t> rows, const std::function<bool(size_t, std::span<const double>)>& use) const;

 private:
  size_t piece_size(std::span<const int64_t> rows) const;
  RawRows read_piece(std::span<const int64_t> rows) const;
  RawRows read_range(int64_t first, int64_t count) const;
  void read_box(int64_t first, int64_t count, const Shape& origin, const Shape& extent, std::byte* to) const;

  std::unique_ptr<hdf5::Array> array_;
  Shape row_shape_;
  int64_t rows_ = 0, row_bytes_ = 0;
};

// The paths of all datasets in a file, sorted.
std::vector<std::string> dataset_names(const hdf5::Handle& file, const std::string& path);
// `key` is the deck key or the option that names it.
void require_dataset(const hdf5::Handle& file, const std::string& path, const std::string& name, const char* key);
void require_same_length(const std::string& path, const std::string& name, int64_t rows, const std::string& other_name,
                         int64_t other_rows);

// "file.h5: /inputs[12, 0, 3]", for the element at `offset` within a row.
std::string element_place(const std::string& path, const std::string& name, const Shape& row_shape, int64_t row,
                          int64_t offset);

// Where it is, what it is and what to do. Empty if there is none.
std::string describe_first_non_finite(std::span<const double> values, const std::string& path, const std::string& name,
                                      const Shape& row_shape, int64_t row);
// Refuses NaN, infinity and missing values.
void require_finite(std::span<const double> values, const std::string& path, const std::string& name,
                    const Shape& row_shape, int64_t row);

}  // namespace tessera
