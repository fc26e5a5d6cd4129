#pragma once

#include <cstdint>
#include <optional>

#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/grids/convolution.hpp"
#include "tessera/kernels/matmul.hpp"
#include "tessera/kernels/sequences/attention.hpp"

// How the CPU's kernels divide their workspace. Each thread has a part of its own. Sizes and offsets count floats.
namespace tessera::cpu {

// Keeps arrays, and so threads, on cache lines of their own.
constexpr int64_t whole_lines(int64_t floats) { return round_up(floats, 16); }

// An odd number of cache lines, so that successive rows of a matrix fall into different cache sets.
constexpr int64_t spread_stride(int64_t columns) { return whole_lines(columns) | 16; }

// Each thread computes one rectangle of a matmul, through copies of a block of b and a band of a's rows.
struct MatmulLayout {
  static constexpr int64_t widest_panel = 64;
  static constexpr int64_t fetching_rows = 192;  // The last rows of a block, which fetch the next block of b.

  MatmulLayout(const kernels::Matmul& matmul, int threads);

  int64_t row_parts = 1, column_parts = 1;
  int64_t block_m = 0, block_n = 0, block_k = 0, band_rows = 0;
  int64_t narrow_block_n = 0;                      // For processors without AVX-512, whose caches are smaller.
  int64_t paired_block_n = 0, paired_block_k = 0;  // Where each float of the copies holds two bf16 terms.
  int64_t a = 0, b = 0, bias = 0;
  int64_t c = 0;      // The sums of a bf16 result.
  int64_t lines = 0;  // Addresses to fetch ahead.
  int64_t thread_floats = 0;
};

// Attention holds one head's first keys and values, and the scores of one tile of queries against one tile of keys.
struct AttentionLayout {
  static constexpr int64_t query_tile = 64;
  static constexpr int64_t key_tile = 256;

  AttentionLayout(const kernels::AttentionGeometry& geometry, bool backward);

  int64_t row_floats = 0;  // For a row of one head.
  int64_t held_keys = 0;   // Later ones are copied for each use, into one more tile of rows.
  int64_t keys = 0, values = 0, query_columns = 0, scores = 0;
  int64_t result = 0;                                            // The queries' output, or their gradient.
  int64_t queries = 0, dout = 0, dout_columns = 0, dscores = 0;  // Only backward, like the next two.
  int64_t dkeys = 0, dvalues = 0;
  int64_t thread_floats = 0;
};

// Other convolutions go to oneDNN, unless they have a WinogradLayout.
inline bool suits_register_tile(const kernels::WindowShape& shape) {
  return !shape.has_depth() && !shape.is_dilated() && shape.groups == 1;
}

// A convolution is a matmul whose rows are the windows of a padded copy of a piece of the images: a few samples, or a
// band of one. So is its input's gradient, once for each place that a pixel can have within the stride.
struct ConvolutionLayout {
  enum class Kind : uint8_t { forward, input_gradient, weight_gradient };

  ConvolutionLayout(const kernels::WindowShape& shape, Kind kind, int threads);

  // Threads share out the rows of windows. Where those are few beside the weights, they share out the weights' gradient
  // too.
  int64_t pixel_parts = 1, channel_parts = 1;
  int64_t part_channels = 0;
  int64_t piece_samples = 0, piece_rows = 0;  // Rows of the result.
  int64_t padded_row = 0, padded_plane = 0;
  int64_t shared_floats = 0;  // The weights as panels. They come before the threads' parts.
  int64_t padded = 0, pixel_offsets = 0, term_offsets = 0;
  int64_t by_pixel = 0, by_channel = 0;  // One panel of a piece's result, or of the gradient that reaches it.
  int64_t bias = 0, weight_sums = 0;
  int64_t thread_floats = 0;
  int64_t floats = 0;
};

// Winograd's F(2x2, 3x3) turns each tile of 2x2 results into 16 matmuls, with 2.25 times fewer multiplications. Taps
// along the depth are further terms of those. The samples of a 2-D image are the layers of one stack.
struct WinogradLayout {
  static constexpr int64_t positions = 16;

  // Result i reads from i + origin on, with zeros outside [0, size).
  struct Side {
    int64_t size = 0, results = 0, origin = 0;
    int64_t piece = 0;  // The most results in a piece of work.

    int64_t pieces() const { return ceil_divide(results, piece); }
  };

  // Nothing for a convolution that it cannot take, or that would gain nothing.
  static std::optional<WinogradLayout> of(const kernels::WindowShape& shape, ConvolutionLayout::Kind kind, int threads);

  int64_t pieces() const { return stacks * layers.pieces() * rows.pieces() * columns.pieces(); }
  int64_t layer_tiles() const { return rows.piece / 2 * (columns.piece / 2); }
  int64_t terms() const { return depth_taps * sources; }

  int64_t stacks = 0, depth_taps = 0;
  int64_t sources = 0, results = 0;  // Channels.
  Side layers, rows, columns;
  int64_t parts = 0;
  // From one position to the next: in the transformed inputs, the products and the weights.
  int64_t input_pitch = 0, product_pitch = 0, weight_pitch = 0;
  int64_t shared_floats = 0;  // The transformed weights. They come before the threads' parts.
  int64_t pixels = 0, planes = 0, inputs = 0, products = 0, tile_offsets = 0, term_offsets = 0;
  int64_t bias = 0, weight_sums = 0;
  int64_t thread_floats = 0;
  int64_t floats = 0;
};

// In oneDNN, a convolution or pooling takes a slice of the samples at a time, so that the copies of it in oneDNN's
// layouts stay in the cache. All threads share these floats.
struct WindowLayout {
  WindowLayout(const kernels::WindowShape& shape, bool has_weights, int threads);

  int64_t slice_samples = 0;
  int64_t floats = 0;
};

}  // namespace tessera::cpu
