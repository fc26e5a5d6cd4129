#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "tessera/storage/hdf5.hpp"

// The types in which HDF5 files hold numbers. Callers hold HDF5's lock.
namespace tessera::hdf5 {

using Widen = void (*)(const std::byte* from, std::span<double> to);

// The native type to ask HDF5 for, as wide as the stored one, and how to go on from there.
struct NativeType {
  Handle type;
  int64_t bytes = 0;
  Widen widen = nullptr;
};

bool is_numeric(const Handle& type);
NativeType native_type_of(const Handle& type, const std::string& what);
NativeType native_double(const std::string& what);
// As NumPy names it.
std::string name_of_type(const Handle& type);

// To the precision of a floating-point type. Other types, and NaNs, leave values as they are.
void round_to(const Handle& type, std::span<double> values, const std::string& what);

}  // namespace tessera::hdf5
