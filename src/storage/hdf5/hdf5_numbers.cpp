#include "tessera/storage/hdf5_numbers.hpp"

#include <hdf5.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "tessera/core/error.hpp"
#include "tessera/storage/float16.hpp"

namespace tessera::hdf5 {
namespace {

template <class Stored>
void widen(const std::byte* from, std::span<double> to) {
  for (double& value : to) {
    Stored stored;
    std::memcpy(&stored, from, sizeof stored);
    value = static_cast<double>(stored);
    from += sizeof stored;
  }
}

Handle half_type(H5T_order_t order) {
  const char* what = "the float16 type";
  Handle half(H5Tcopy(H5T_NATIVE_FLOAT), what);
  check(H5Tset_fields(half.id(), 15, 10, 5, 0, 10), what);
  check(H5Tset_size(half.id(), 2), what);
  check(H5Tset_ebias(half.id(), 15), what);
  check(H5Tset_order(half.id(), order), what);
  return half;
}

// HDF5 would convert float16 bit by bit.
void widen_halves(const std::byte* from, std::span<double> to) {
  widen<uint16_t>(from, to);
  for (double& value : to) value = from_fp16(static_cast<uint16_t>(value));
}

template <class Signed>
Widen integer_widening(bool is_signed) {
  return is_signed ? widen<Signed> : widen<std::make_unsigned_t<Signed>>;
}

}  // namespace

// h5py stores booleans as an enumeration, and PyTables as a bit field.
bool is_numeric(const Handle& type) {
  const H5T_class_t kind = H5Tget_class(type.id());
  return kind == H5T_INTEGER || kind == H5T_FLOAT || kind == H5T_ENUM || kind == H5T_BITFIELD;
}

NativeType native_type_of(const Handle& type, const std::string& what) {
  const hid_t stored = type.id();
  const H5T_class_t kind = H5Tget_class(stored);
  if (kind == H5T_ENUM) return native_type_of(Handle(H5Tget_super(stored), what), what);
  const size_t size = H5Tget_size(stored);
  if (kind != H5T_FLOAT && size <= sizeof(int64_t)) {
    Handle native(H5Tget_native_type(stored, H5T_DIR_ASCEND), what);
    const bool is_signed = kind == H5T_INTEGER && H5Tget_sign(stored) != H5T_SGN_NONE;
    switch (H5Tget_size(native.id())) {
      case 1: return {std::move(native), 1, integer_widening<int8_t>(is_signed)};
      case 2: return {std::move(native), 2, integer_widening<int16_t>(is_signed)};
      case 4: return {std::move(native), 4, integer_widening<int32_t>(is_signed)};
      default: return {std::move(native), 8, integer_widening<int64_t>(is_signed)};
    }
  }
  if (size == 2 && H5Tequal(stored, half_type(H5Tget_order(stored)).id()) > 0) {
    return {half_type(H5Tget_order(H5T_NATIVE_FLOAT)), 2, widen_halves};
  }
  if (size <= sizeof(float)) return {Handle(H5Tcopy(H5T_NATIVE_FLOAT), what), sizeof(float), widen<float>};
  return native_double(what);
}

NativeType native_double(const std::string& what) {
  return {Handle(H5Tcopy(H5T_NATIVE_DOUBLE), what), sizeof(double), widen<double>};
}

std::string name_of_type(const Handle& type) {
  const H5T_class_t kind = H5Tget_class(type.id());
  const size_t bits = 8 * H5Tget_size(type.id());
  if (kind == H5T_FLOAT) return fmt::format("float{}", bits);
  if (kind == H5T_ENUM) return H5Tget_nmembers(type.id()) == 2 && bits == 8 ? "bool" : "enum";
  return fmt::format("{}{}", kind == H5T_INTEGER && H5Tget_sign(type.id()) != H5T_SGN_NONE ? "int" : "uint", bits);
}

void round_to(const Handle& type, std::span<double> values, const std::string& what) {
  if (values.empty() || H5Tget_class(type.id()) != H5T_FLOAT || H5Tget_size(type.id()) >= sizeof(double)) return;
  const NativeType native = native_type_of(type, what);
  std::vector<double> narrow(values.begin(), values.end());
  check(H5Tconvert(H5T_NATIVE_DOUBLE, native.type.id(), narrow.size(), narrow.data(), nullptr, H5P_DEFAULT), what);
  std::vector<double> rounded(values.size());
  native.widen(reinterpret_cast<const std::byte*>(narrow.data()), rounded);
  for (size_t index = 0; index < values.size(); ++index) {
    if (!std::isnan(values[index])) values[index] = rounded[index];
  }
}

}  // namespace tessera::hdf5
