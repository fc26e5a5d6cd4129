#pragma once

#include <string>
#include <string_view>

#include "tessera/deck/keys.hpp"

// Names are in lower case here. An unknown one is refused, starting with `origin` and naming the nearest valid one.
namespace tessera::deck {

inline constexpr std::string_view layer_prefix = "layer.";

bool is_section(std::string_view name);
void require_section(std::string_view name, const std::string& origin);
const Key& require_key(std::string_view name, const std::string& origin, std::span<const Key> of_layers = {});

// Where a key belongs that was written without a section, or in an unknown one: the second half of a message.
std::string key_advice(std::string_view name, std::span<const Key> of_layers);

}  // namespace tessera::deck
