#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tessera/storage/hdf5.hpp"

// What the attributes of netCDF and the CF conventions say that a dataset's numbers mean.
namespace tessera::hdf5 {

enum class Missing : uint8_t { fill_value = 1, missing_value, default_fill, invalid, unmapped };

// A NaN that remembers why there is no value.
double missing(Missing cause);
// Whether the file says that there is no value here. A NaN alone does not, since a simulation that fails leaves those.
bool is_declared_missing(double value);
// Of a value that is not finite: "NaN", "-infinity" or "missing (it holds the _FillValue)".
std::string describe_non_finite(double value);

// netCDF keeps a dimension without a variable as a dataset that is never written. The caller holds HDF5's lock.
bool is_bare_dimension(const Handle& dataset, const std::string& what);

// Empty if there is no such attribute of numbers. The caller holds HDF5's lock.
std::vector<double> attribute_numbers(const Handle& dataset, const char* name, const std::string& what);

// A value is its stored number times `factor`, plus `offset`.
struct Scaling {
  double factor = 1, offset = 0;
  bool other_sign = false;  // By _Unsigned, the stored bits are first read with the other signedness.

  bool scales() const { return factor != 1 || offset != 0; }
  auto operator<=>(const Scaling&) const = default;
};

class Coding {
 public:
  // Every number means itself.
  Coding() = default;
  // The caller holds HDF5's lock. `fill` is the value that HDF5 gives to what was never written.
  Coding(const Handle& dataset, double fill, const std::string& what);

  const Scaling& scaling() const { return scaling_; }
  bool is_netcdf() const { return netcdf_; }
  bool can_miss() const { return !markers_.empty() || least_ > -HUGE_VAL || most_ < HUGE_VAL; }
  // Makes this number a value, whatever the attributes say.
  void admit(double number);

  // Stored numbers become values by these two, in this order.
  void mark_missing(std::span<double> numbers) const;
  void scale(std::span<double> numbers) const;

 private:
  struct Marker {
    double number;
    Missing cause;
  };

  void read_sign(const Handle& dataset, const Handle& type, const std::string& what);
  void read_markers(const Handle& dataset, const Handle& type, const std::string& what);
  void read_valid_range(const Handle& dataset, const Handle& type, const std::string& what);
  std::vector<double> as_stored(std::vector<double> numbers, const Handle& type, const std::string& what) const;
  double with_meant_sign(double number) const;

  Scaling scaling_;
  double wrap_ = 0;  // What the other signedness adds to the numbers that it changes.
  std::vector<Marker> markers_;
  double least_ = -HUGE_VAL, most_ = HUGE_VAL;
  bool netcdf_ = false;
};

}  // namespace tessera::hdf5
