#include "tessera/storage/hdf5_coding.hpp"

#include <hdf5.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <optional>
#include <sstream>

#include "tessera/core/ascii.hpp"
#include "tessera/core/error.hpp"
#include "tessera/storage/hdf5_numbers.hpp"

namespace tessera::hdf5 {
namespace {

constexpr uint64_t quiet_nan_bits = 0x7FF8'0000'0000'0000;

struct AttributeValue {
  std::vector<double> numbers;  // Also those that a text spells.
  std::string text;
  bool present = false, floating = false;
};

std::string attribute_text(const Handle& attribute, const Handle& type, const std::string& what) {
  if (check(H5Tis_variable_str(type.id()), what) > 0) {
    char* letters = nullptr;
    check(H5Aread(attribute.id(), type.id(), static_cast<void*>(&letters)), what);
    std::string text = letters != nullptr ? letters : "";
    H5free_memory(letters);
    return text;
  }
  std::string text(H5Tget_size(type.id()), '\0');
  check(H5Aread(attribute.id(), type.id(), text.data()), what);
  return text.substr(0, text.find('\0'));
}

// Empty unless every word is one. Converters write such texts as "-9999.f" and "0, 100".
std::vector<double> numbers_in_text(std::string text) {
  std::ranges::replace(text, ',', ' ');
  std::istringstream words(text);
  std::vector<double> numbers;
  for (std::string word; words >> word;) {
    char* end = nullptr;
    numbers.push_back(std::strtod(word.c_str(), &end));
    if (end == word.c_str() || (*end != '\0' && std::string_view(end) != "f")) return {};
  }
  return numbers;
}

AttributeValue attribute_value(const Handle& dataset, const char* name, const std::string& what) {
  if (check(H5Aexists(dataset.id(), name), what) == 0) return {};
  const Handle attribute(H5Aopen(dataset.id(), name, H5P_DEFAULT), what);
  const Handle type(H5Aget_type(attribute.id()), what);
  const int64_t count = check(H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute.id()), what).id()), what);
  AttributeValue value{.present = count > 0, .floating = H5Tget_class(type.id()) == H5T_FLOAT};
  if (count == 1 && H5Tget_class(type.id()) == H5T_STRING) {
    value.text = attribute_text(attribute, type, what);
    value.numbers = numbers_in_text(value.text);
  } else if (count > 0 && is_numeric(type)) {
    const NativeType native = native_type_of(type, what);
    std::vector<std::byte> bytes(count * native.bytes);
    check(H5Aread(attribute.id(), native.type.id(), bytes.data()), what);
    value.numbers.resize(count);
    native.widen(bytes.data(), value.numbers);
  }
  return value;
}

double packing_attribute(const Handle& dataset, const char* name, double fallback, const std::string& what) {
  const AttributeValue value = attribute_value(dataset, name, what);
  if (!value.present) return fallback;
  if (value.numbers.size() != 1 || !std::isfinite(value.numbers.front())) {
    refuse("{} has an attribute {} that is not one finite number; correct it, or store unpacked values and remove it",
           what, name);
  }
  return value.numbers.front();
}

// None for bytes, where every value may be data.
std::optional<double> netcdf_default_fill(const Handle& type) {
  static const std::map<std::string, double> fills{
      {"int16", -32767},  {"uint16", 65535},  {"int32", -2147483647}, {"uint32", 4294967295},
      {"int64", -0x1p63}, {"uint64", 0x1p64}, {"float32", 0x1.ep122}, {"float64", 0x1.ep122}};
  const auto found = fills.find(name_of_type(type));
  return found != fills.end() ? std::optional(found->second) : std::nullopt;
}

bool written_by_netcdf(const Handle& dataset, const Handle& type, double fill, const std::string& what) {
  const auto has = [&](const char* object, const char* name) {
    return check(H5Aexists_by_name(dataset.id(), object, name, H5P_DEFAULT), what) > 0;
  };
  if (has("/", "_NCProperties") || has("/", "_nc3_strict") || has(".", "_Netcdf4Dimid") ||
      has(".", "_Netcdf4Coordinates")) {
    return true;
  }
  // Old versions leave no mark but the fill value, which for an integer anyone might choose.
  return fill == netcdf_default_fill(type) && (H5Tget_class(type.id()) == H5T_FLOAT || has(".", "DIMENSION_LIST"));
}

}  // namespace

double missing(Missing cause) { return std::bit_cast<double>(quiet_nan_bits | static_cast<uint64_t>(cause)); }

bool is_declared_missing(double value) {
  const uint64_t cause = std::bit_cast<uint64_t>(value) ^ quiet_nan_bits;
  return cause >= static_cast<uint64_t>(Missing::fill_value) && cause < static_cast<uint64_t>(Missing::unmapped);
}

std::string describe_non_finite(double value) {
  const auto is = [&](Missing cause) {
    return std::bit_cast<uint64_t>(value) == std::bit_cast<uint64_t>(missing(cause));
  };
  if (is(Missing::fill_value)) return "missing (it holds the _FillValue)";
  if (is(Missing::missing_value)) return "missing (it holds the missing_value)";
  if (is(Missing::default_fill)) return "missing (it holds netCDF's default fill, and no _FillValue names another)";
  if (is(Missing::invalid)) return "missing (it lies outside valid_min, valid_max or valid_range)";
  if (is(Missing::unmapped)) return "missing (no source of the virtual dataset covers it)";
  return std::isnan(value) ? "NaN" : fmt::format("{}inity", value);
}

std::vector<double> attribute_numbers(const Handle& dataset, const char* name, const std::string& what) {
  return attribute_value(dataset, name, what).numbers;
}

bool is_bare_dimension(const Handle& dataset, const std::string& what) {
  return attribute_value(dataset, "NAME", what)
      .text.starts_with("This is a netCDF dimension but not a netCDF variable");
}

Coding::Coding(const Handle& dataset, double fill, const std::string& what)
    : scaling_{packing_attribute(dataset, "scale_factor", 1, what), packing_attribute(dataset, "add_offset", 0, what)} {
  const Handle type(H5Dget_type(dataset.id()), what);
  netcdf_ = written_by_netcdf(dataset, type, fill, what);
  read_sign(dataset, type, what);
  read_markers(dataset, type, what);
  read_valid_range(dataset, type, what);
}

void Coding::read_sign(const Handle& dataset, const Handle& type, const std::string& what) {
  AttributeValue flag = attribute_value(dataset, "_Unsigned", what);
  if (!flag.present || H5Tget_class(type.id()) != H5T_INTEGER) return;
  flag.text = lower_case(flag.text);
  const bool meant_unsigned = flag.text == "true" || flag.numbers == std::vector{1.0};
  if (!meant_unsigned && flag.text != "false" && flag.numbers != std::vector{0.0}) {
    refuse("{} has an attribute _Unsigned that is neither true nor false; correct it", what);
  }
  scaling_.other_sign = meant_unsigned != (H5Tget_sign(type.id()) == H5T_SGN_NONE);
  if (scaling_.other_sign) wrap_ = std::ldexp(meant_unsigned ? 1 : -1, static_cast<int>(8 * H5Tget_size(type.id())));
}

void Coding::read_markers(const Handle& dataset, const Handle& type, const std::string& what) {
  const auto add = [&](const char* name, Missing cause) {
    const AttributeValue value = attribute_value(dataset, name, what);
    for (const double number : as_stored(value.numbers, type, what)) markers_.push_back({number, cause});
    return value.present;
  };
  const bool has_own_fill = add("_FillValue", Missing::fill_value);
  add("missing_value", Missing::missing_value);
  // With the other sign, the default lies in the middle of the range.
  const std::optional<double> default_fill = netcdf_default_fill(type);
  if (netcdf_ && !has_own_fill && !scaling_.other_sign && default_fill) {
    markers_.push_back({*default_fill, Missing::default_fill});
  }
}

void Coding::read_valid_range(const Handle& dataset, const Handle& type, const std::string& what) {
  const bool counts = H5Tget_class(type.id()) == H5T_INTEGER && scaling_.scales() && scaling_.factor != 0;
  const auto limit = [&](const AttributeValue& value, size_t index, bool lower) {
    double bound = as_stored(value.numbers, type, what)[index];
    // Real bounds on packed integers are in the unpacked units, as in NCEP's reanalyses.
    if (counts && value.floating) {
      bound = std::round((value.numbers[index] - scaling_.offset) / scaling_.factor);
      lower = lower == (scaling_.factor > 0);
    }
    (lower ? least_ : most_) = bound;
  };
  if (const AttributeValue range = attribute_value(dataset, "valid_range", what); range.numbers.size() == 2) {
    limit(range, 0, true);
    limit(range, 1, false);
    return;
  }
  for (const bool lower : {true, false}) {
    const AttributeValue bound = attribute_value(dataset, lower ? "valid_min" : "valid_max", what);
    if (bound.numbers.size() == 1) limit(bound, 0, lower);
  }
}

// An attribute is often a double where the data has less precision.
std::vector<double> Coding::as_stored(std::vector<double> numbers, const Handle& type, const std::string& what) const {
  round_to(type, numbers, what);
  for (double& number : numbers) number = with_meant_sign(number);
  return numbers;
}

double Coding::with_meant_sign(double number) const {
  return (wrap_ > 0 && number < 0) || (wrap_ < 0 && number >= -wrap_ / 2) ? number + wrap_ : number;
}

void Coding::admit(double number) {
  std::erase_if(markers_, [&](const Marker& marker) { return marker.number == number; });
}

void Coding::mark_missing(std::span<double> numbers) const {
  if (scaling_.other_sign) {
    for (double& number : numbers) number = with_meant_sign(number);
  }
  for (const Marker& marker : markers_) {
    const auto is_marked = [&](double number) {
      return number == marker.number || (std::isnan(marker.number) && std::isnan(number));
    };
    std::ranges::replace_if(numbers, is_marked, missing(marker.cause));
  }
  if (least_ == -HUGE_VAL && most_ == HUGE_VAL) return;
  std::ranges::replace_if(
      numbers, [&](double number) { return number < least_ || number > most_; }, missing(Missing::invalid));
}

void Coding::scale(std::span<double> numbers) const {
  if (!scaling_.scales()) return;
  for (double& number : numbers) {
    // Fused on every processor, as fingerprints depend on the last bit.
    if (!std::isnan(number)) number = std::fma(number, scaling_.factor, scaling_.offset);
  }
}

}  // namespace tessera::hdf5
