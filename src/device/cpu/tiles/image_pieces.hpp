#pragma once

#include <algorithm>

#include "register_tiles.hpp"
#include "tessera/machine/cpu_workspace.hpp"

// The windows of images as the rows of a matrix, which is never stored: a padded copy and two lists of offsets give it.
namespace tessera::cpu {

// Along one side, window i covers the `taps` pixels from origin + i * advance on. Those outside [0, size) are zeros.
struct WindowSide {
  int64_t size, windows, taps, origin, advance;
};

struct WindowGrid {
  int64_t samples, channels;
  WindowSide rows, columns;

  int64_t terms() const { return channels * rows.taps * columns.taps; }
};

// Whole samples, or some rows of windows in one.
struct ImagePiece {
  Range samples, rows;
};

// For one thread.
class ImagePieces {
 public:
  ImagePieces(const WindowGrid& grid, const ConvolutionLayout& layout, float* space)
      : grid_(grid),
        layout_(layout),
        padded_(space + layout.padded),
        pixel_offsets_(reinterpret_cast<int64_t*>(space + layout.pixel_offsets)),
        term_offsets_(reinterpret_cast<int64_t*>(space + layout.term_offsets)) {
    const int64_t sample = grid.channels * layout.padded_plane;
    std::fill_n(padded_, layout.piece_samples * sample, 0.0F);
    list(pixel_offsets_, {layout.piece_samples, sample},
         {std::min(layout.piece_rows, grid.rows.windows), grid.rows.advance * layout.padded_row},
         {grid.columns.windows, grid.columns.advance});
    list(term_offsets_, {grid.channels, layout.padded_plane}, {grid.rows.taps, layout.padded_row},
         {grid.columns.taps, 1});
  }

  // The present piece as [pixels, terms] from one term on, and its transpose.
  Gathered windows(int64_t first_term) const { return {padded_, pixel_offsets_, term_offsets_ + first_term}; }
  Gathered transposed_windows() const { return {padded_, term_offsets_, pixel_offsets_}; }

  // Calls body(piece) for this part's share of all rows of windows, with the piece's copy in place. images(sample,
  // channel) is a plane's rows.
  template <class Images, class Body>
  void for_each(const Images& images, int64_t parts, int64_t part, const Body& body) const {
    const int64_t height = grid_.rows.windows;
    for (Range left = share(grid_.samples * height, parts, part); !left.empty();) {
      const int64_t sample = left.begin / height, row = left.begin % height;
      const int64_t rows = std::min({layout_.piece_rows, height - row, left.size()});
      const int64_t samples = rows == height ? std::min(layout_.piece_samples, left.size() / height) : 1;
      const ImagePiece piece{{sample, sample + samples}, {row, row + rows}};
      copy(images, piece);
      body(piece);
      left.begin += samples * rows;
    }
  }

 private:
  struct Steps {
    int64_t count, stride;
  };

  static void list(int64_t* offsets, Steps outer, Steps middle, Steps inner) {
    for (int64_t i = 0; i < outer.count; ++i) {
      for (int64_t j = 0; j < middle.count; ++j) {
        for (int64_t k = 0; k < inner.count; ++k) *offsets++ = i * outer.stride + j * middle.stride + k * inner.stride;
      }
    }
  }

  // The padding at the rows' ends stays as the constructor left it.
  template <class Images>
  void copy(const Images& images, const ImagePiece& piece) const {
    const WindowSide &rows = grid_.rows, &columns = grid_.columns;
    const Range kept = intersect({0, columns.size}, {columns.origin, columns.origin + layout_.padded_row});
    if (kept.empty()) return;
    const int64_t top = rows.origin + piece.rows.begin * rows.advance;
    const int64_t bottom = top + (piece.rows.size() - 1) * rows.advance + rows.taps;
    for (int64_t plane = 0; plane < piece.samples.size() * grid_.channels; ++plane) {
      const auto image =
          images(piece.samples.begin + plane / grid_.channels, plane % grid_.channels).from(0, kept.begin);
      float* to = padded_ + plane * layout_.padded_plane + (kept.begin - columns.origin);
      for (int64_t row = top; row < bottom; ++row, to += layout_.padded_row) {
        if (row < 0 || row >= rows.size) {
          for_overlapping_lanes(kept.size(), [to](int64_t i) { to[i] = 0; });
        } else {
          for_overlapping_lanes(kept.size(), [to, from = image[row]](int64_t i) { to[i] = float(from[i]); });
        }
      }
    }
  }

  const WindowGrid& grid_;
  const ConvolutionLayout& layout_;
  float* padded_;
  int64_t *pixel_offsets_, *term_offsets_;
};

}  // namespace tessera::cpu
