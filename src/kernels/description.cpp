#include "tessera/kernels/description.hpp"

#include <fmt/core.h>

namespace tessera::kernels {

TextArgument::TextArgument(int64_t number) : text(std::to_string(number)) {}
TextArgument::TextArgument(float number) : text(fmt::format("{}", number)) {}
TextArgument::TextArgument(DType type) : text(name_of(type)) {}
TextArgument::TextArgument(const char* words) : text(words) {}
TextArgument::TextArgument(std::string words) : text(std::move(words)) {}

std::string format_text(const char* pattern, std::initializer_list<TextArgument> arguments) {
  std::string text = pattern;
  size_t place = 0;
  for (const TextArgument& argument : arguments) {
    place = text.find("{}", place);
    text.replace(place, 2, argument.text);
    place += argument.text.size();
  }
  return text;
}

}  // namespace tessera::kernels
