#include "config.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"

namespace tessera {
namespace {

using nlohmann::json;

size_t index_among(const std::vector<std::string_view>& words, const json& value) {
  return value.is_string() ? std::ranges::find(words, value.get<std::string>()) - words.begin() : words.size();
}

std::string only(const std::vector<std::string_view>& words) {
  return fmt::format("Tessera supports only \"{}\"", fmt::join(words, "\" or \""));
}

bool is_positive(const json& value) { return value.is_number() && value.get<double>() > 0; }

}  // namespace

Config::Config(const json& values, std::string prefix)
    : values_(std::make_shared<json>(values)), prefix_(std::move(prefix)) {}

const json& Config::at(const char* key) const { return values_->at(key); }
bool Config::mentions(const char* key) const { return values_->contains(key); }
bool Config::has(const char* key) const { return mentions(key) && !at(key).is_null(); }
bool Config::empty() const { return values_->empty(); }

Config Config::child(const char* key) const {
  if (has(key) && !at(key).is_object()) reject(key, "it must be an object");
  return {has(key) ? at(key) : json::object(), prefix_ + key + "."};
}

void Config::reject(const char* key, const std::string& remedy) const {
  refuse("{}{} is {}; {}", prefix_, key, mentions(key) ? show(at(key)) : "missing", remedy);
}

void Config::require_flag(const char* key, bool wanted) const {
  if (has(key) && at(key) != wanted) reject(key, fmt::format("Tessera supports only {}", wanted));
}

int64_t Config::count(const char* key, int64_t fallback, int64_t least) const {
  if (!has(key)) return fallback;
  if (!at(key).is_number_unsigned() || at(key).get<uint64_t>() > INT32_MAX || at(key).get<int64_t>() < least)
    reject(key, fmt::format("it must be a whole number from {} to {}", least, INT32_MAX));
  return at(key).get<int64_t>();
}

std::optional<int64_t> Config::integer(const char* key) const {
  return has(key) && at(key).is_number_integer() ? std::optional(at(key).get<int64_t>()) : std::nullopt;
}

double Config::positive(const char* key, double fallback) const { return has(key) ? positive(key) : fallback; }

double Config::positive(const char* key) const {
  if (!has(key) || !is_positive(at(key))) reject(key, "it must be a number above 0");
  return at(key).get<double>();
}

double Config::number(const char* key, double fallback) const {
  if (has(key) && at(key) != 0 && !is_positive(at(key))) reject(key, "it must be a number of 0 or more");
  return has(key) ? at(key).get<double>() : fallback;
}

bool Config::flag(const char* key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!at(key).is_boolean()) reject(key, "it must be true or false");
  return at(key).get<bool>();
}

std::string Config::text(const char* key) const {
  return has(key) && at(key).is_string() ? at(key).get<std::string>() : "";
}

size_t Config::choice(const char* key, const std::vector<std::string_view>& words) const {
  const size_t index = has(key) ? index_among(words, at(key)) : words.size();
  if (index == words.size()) reject(key, only(words));
  return index;
}

std::vector<double> Config::positives(const char* key, int64_t length) const {
  if (!has(key) || !at(key).is_array() || std::ssize(at(key)) != length || !std::ranges::all_of(at(key), is_positive))
    reject(key, fmt::format("it must be a list of {} numbers above 0", length));
  return at(key).get<std::vector<double>>();
}

std::vector<size_t> Config::choices(const char* key, const std::vector<std::string_view>& words, int64_t length) const {
  if (!at(key).is_array() || std::ssize(at(key)) != length)
    reject(key, fmt::format("it must be a list of {} names", length));
  std::vector<size_t> indices;
  for (const json& item : at(key)) {
    if (indices.emplace_back(index_among(words, item)) == words.size()) reject(key, only(words));
  }
  return indices;
}

std::vector<int64_t> Config::counts(const char* key) const {
  if (!has(key)) return {};
  if (!at(key).is_array() || !std::ranges::all_of(at(key), &json::is_number_unsigned))
    reject(key, "it must be a list of whole numbers from 0");
  return at(key).get<std::vector<int64_t>>();
}

std::vector<int64_t> Config::switches(const char* key, int64_t length) const {
  const auto is_switch = [](const json& item) { return item == 0 || item == 1; };
  if (!at(key).is_array() || std::ssize(at(key)) < length || !std::ranges::all_of(at(key), is_switch))
    reject(key, fmt::format("it must be a list of {} numbers, each 0 or 1", length));
  return at(key).get<std::vector<int64_t>>();
}

}  // namespace tessera
