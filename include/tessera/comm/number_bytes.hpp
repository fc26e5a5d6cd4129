#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Numbers as the strings that a Job gathers.
namespace tessera {

template <class Number>
std::string string_of(std::span<const Number> numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes()};
}

template <class Number>
std::vector<Number> numbers_from(std::string_view bytes) {
  std::vector<Number> numbers(bytes.size() / sizeof(Number));
  std::ranges::copy(bytes, reinterpret_cast<char*>(numbers.data()));
  return numbers;
}

}  // namespace tessera
