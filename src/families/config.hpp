#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/families/family.hpp"

namespace tessera {

// One JSON object of a configuration. As in transformers, a key that is absent or null has its default.
// A bad value is refused by its key's name.
class Config {
 public:
  Config(const nlohmann::json& values, std::string prefix);

  bool mentions(const char* key) const;
  bool has(const char* key) const;
  bool empty() const;
  Config child(const char* key) const;

  [[noreturn]] void reject(const char* key, const std::string& remedy) const;
  void require_flag(const char* key, bool wanted) const;

  int64_t count(const char* key, int64_t fallback, int64_t least = 0) const;
  int64_t size(const char* key, int64_t fallback) const { return count(key, fallback, 1); }
  // Nothing for anything but a whole number.
  std::optional<int64_t> integer(const char* key) const;
  double positive(const char* key, double fallback) const;
  double positive(const char* key) const;
  double number(const char* key, double fallback) const;  // 0 or more.
  bool flag(const char* key, bool fallback) const;
  // Empty for anything but a string.
  std::string text(const char* key) const;
  // Which of the words it is.
  size_t choice(const char* key, const std::vector<std::string_view>& words) const;

  // Lists of exactly `length` items.
  std::vector<double> positives(const char* key, int64_t length) const;
  std::vector<size_t> choices(const char* key, const std::vector<std::string_view>& words, int64_t length) const;
  // It may have more, as transformers allows.
  std::vector<int64_t> switches(const char* key, int64_t length) const;
  // Whole numbers, in a list of any length.
  std::vector<int64_t> counts(const char* key) const;

 private:
  const nlohmann::json& at(const char* key) const;

  std::shared_ptr<const nlohmann::json> values_;
  std::string prefix_;
};

inline constexpr const char* original_key = "original_max_position_embeddings";

// In the order of the enumerations.
inline const std::vector<std::string_view> layer_type_names = {"full_attention", "sliding_attention",
                                                               "linear_attention"};
inline const std::vector<std::string_view> rope_type_names = {"default", "linear", "llama3", "yarn", "longrope"};

// Sets all that the model has of RoPE, from the spelling of transformers 4 or 5.
void read_rope(const Config& config, const FamilyDescription& type, Architecture& model);

}  // namespace tessera
