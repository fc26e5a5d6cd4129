#include "bitmap.hpp"

#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/transform_width.hpp>

#include "tessera/core/arithmetic.hpp"

namespace tessera::report {

// BMP, since every browser reads it and it needs neither compression nor checksums.
std::string bitmap_address(std::span<const uint8_t> pixels, int64_t width, std::span<const Rgb> palette) {
  constexpr int64_t file_header = 14, image_header = 40, one_plane_of_8_bits = 1 | 8 << 16;
  const int64_t height = std::ssize(pixels) / width, row_bytes = round_up(width, 4), colours = std::ssize(palette);
  const int64_t start = file_header + image_header + 4 * colours, size = round_up(start + height * row_bytes, 3);
  std::string file = "BM";
  const auto put = [&](std::initializer_list<int64_t> words) {
    for (const int64_t word : words) {
      for (const int shift : {0, 8, 16, 24}) file += static_cast<char>(word >> shift);
    }
  };
  put({size, 0, start});
  put({image_header, width, height, one_plane_of_8_bits, 0, height * row_bytes, 0, 0, colours, 0});
  for (const auto& [red, green, blue] : palette) put({red << 16 | green << 8 | blue});
  for (int64_t row = height; row-- > 0;) {
    file.append(pixels.begin() + row * width, pixels.begin() + (row + 1) * width);
    file.append(row_bytes - width, '\0');
  }
  file.resize(size);  // Whole groups of three bytes need no padding in base 64.
  namespace iterators = boost::archive::iterators;
  using Base64 = iterators::base64_from_binary<iterators::transform_width<const char*, 6, 8>>;
  return "data:image/bmp;base64," + std::string(Base64(file.c_str()), Base64(file.c_str() + size));
}

}  // namespace tessera::report
