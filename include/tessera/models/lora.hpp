#pragma once

#include <optional>
#include <string>

// The names of adapters' tensors, which are PEFT's. A module is named as its weight is, without `.weight`.
namespace tessera {

inline std::string lora_a_name(const std::string& module) { return module + ".lora_A.weight"; }  // [rank, in]
inline std::string lora_b_name(const std::string& module) { return module + ".lora_B.weight"; }  // [out, rank]

// Empty for any other tensor.
inline std::optional<std::string> adapted_module(const std::string& tensor) {
  if (!tensor.ends_with(lora_a_name("")) && !tensor.ends_with(lora_b_name(""))) return std::nullopt;
  return tensor.substr(0, tensor.size() - lora_a_name("").size());
}

}  // namespace tessera
