#include "tessera/machine/cpu_workspace.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "tessera/machine/delta_layout.hpp"
#include "tessera/machine/target.hpp"

namespace tessera {
namespace cpu {
namespace {

// A block of b takes half of a second-level cache of 1 MiB.
constexpr int64_t largest_block_width = 512;
constexpr int64_t largest_block_depth = 256;
// Enough that copying a block of b costs a few percent of multiplying it.
constexpr int64_t largest_block_height = 1024;
// Fewer multiplications than this take less time than waking the other threads.
constexpr double smallest_shared_matmul = 1 << 18;

// For each thread: half of a second-level cache.
constexpr int64_t slice_floats = 1 << 17;
// Enough pixels that fetching the weights once for each piece costs little, and few enough to stay in the cache.
constexpr int64_t smallest_piece_pixels = 192, largest_piece_pixels = 512;
// With fewer pixels, a thread would spend more on clearing and reducing its weight gradients than on forming them.
constexpr int64_t fewest_summed_pixels = 64;
// Winograd's weights are 16/9 of the plain ones. Each piece of tiles streams them all, and each thread sums its own.
constexpr int64_t most_winograd_pairs = 3 << 15, fewest_piece_tiles = 48, most_piece_tiles = 256;
constexpr int64_t largest_windows = 1 << 20;
constexpr int64_t bookkeeping_floats = 1 << 13;

int64_t even_block(int64_t total, int64_t largest, int64_t multiple = 16) {
  return round_up(ceil_divide(total, ceil_divide(total, largest)), multiple);
}

// Room for the buffers of oneDNN's bf16 matmul, which has blocks of its own.
int64_t onednn_matmul_floats(int64_t rows, int64_t columns, const kernels::Matmul& matmul) {
  const int64_t m = spread_stride(even_block(rows, 1024)), n = spread_stride(even_block(columns, 1024));
  return (m + n) * spread_stride(even_block(matmul.k, 384)) + (is_bf16(matmul.out_type) ? m * n : 0);
}

int64_t append(int64_t& end, int64_t floats) { return std::exchange(end, checked_add(end, whole_lines(floats))); }

// A thread copies its columns of b. Its rows of a cost as much if it copies those too, and a quarter of that if not.
int64_t best_row_parts(const kernels::Matmul& matmul, int64_t parts) {
  const int64_t column_cost = matmul.a_transposed ? 1 : 4;
  int64_t best = 1;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t rows = 1; rows <= parts; ++rows) {
    const int64_t read =
        whole_lines(ceil_divide(matmul.m, rows)) + column_cost * whole_lines(ceil_divide(matmul.n, parts / rows));
    if (parts % rows != 0 || read > least) continue;
    best = rows;
    least = read;
  }
  return best;
}

}  // namespace

MatmulLayout::MatmulLayout(const kernels::Matmul& matmul, int threads) {
  if (static_cast<double>(matmul.m) * static_cast<double>(matmul.n * matmul.k) >= smallest_shared_matmul) {
    row_parts = best_row_parts(matmul, threads);
    column_parts = threads / row_parts;
  }
  const int64_t rows = whole_lines(ceil_divide(matmul.m, row_parts));
  const int64_t columns = whole_lines(ceil_divide(matmul.n, column_parts));
  const bool narrow = is_bf16(matmul.out_type);
  block_m = narrow ? even_block(rows, largest_block_height) : rows;
  block_n = even_block(columns, largest_block_width, widest_panel);
  narrow_block_n = even_block(columns, largest_block_width / 2, widest_panel);
  block_k = even_block(matmul.k, largest_block_depth);
  // Deeper blocks spare a bf16 result's sums their trips through the workspace.
  paired_block_k = 2 * even_block(ceil_divide(matmul.k, 2), largest_block_depth * (narrow ? 2 : 1));
  paired_block_n = narrow ? narrow_block_n : block_n;
  const int64_t paired_depth = is_bf16(matmul.in_type) ? paired_block_k / 2 : 0;
  const int64_t depth = std::max(block_k, paired_depth);
  const int64_t panels = std::max(block_k * block_n, paired_depth * paired_block_n);
  // Whole tiles of six rows, which a transposed band takes from three cache lines of each stored row.
  band_rows = matmul.a_transposed ? 3 * 64 / size_of(matmul.in_type) : 12;
  a = append(thread_floats, band_rows * spread_stride(depth));
  b = append(thread_floats, panels);
  bias = append(thread_floats, block_n);
  if (narrow) c = append(thread_floats, block_m * spread_stride(block_n));
  // An address takes two floats, and is stored in a vector of eight.
  const int64_t next_band = band_rows * (depth + block_n + (narrow ? block_n / 2 : 0));
  const int64_t next_b = panels * band_rows / fetching_rows + std::max(depth, block_n);
  lines = append(thread_floats, 2 * ((next_band + next_b) / 16 + 8));
  if (is_bf16(matmul.in_type)) thread_floats = std::max(thread_floats, onednn_matmul_floats(rows, columns, matmul));
}

AttentionLayout::AttentionLayout(const kernels::AttentionGeometry& geometry, bool backward)
    : row_floats(whole_lines(geometry.shape.head_width)), held_keys(std::min(geometry.keys(), 4 * key_tile)) {
  const int64_t head = checked_multiply(geometry.keys(), row_floats), tile = query_tile * row_floats;
  const int64_t score_tile = std::min(key_tile, geometry.keys()) * query_tile;
  const int64_t key_rows = std::min(geometry.keys(), held_keys + key_tile);
  keys = append(thread_floats, key_rows * row_floats);
  values = append(thread_floats, key_rows * row_floats);
  query_columns = append(thread_floats, tile);
  scores = append(thread_floats, score_tile);
  result = append(thread_floats, tile);
  if (!backward) return;
  queries = append(thread_floats, tile);
  dout = append(thread_floats, tile);
  dout_columns = append(thread_floats, tile);
  dscores = append(thread_floats, score_tile);
  dkeys = append(thread_floats, head);
  dvalues = append(thread_floats, head);
}

ConvolutionLayout::ConvolutionLayout(const kernels::WindowShape& shape, Kind kind, int threads) {
  struct Side {
    int64_t outs, taps, advance;
    int64_t reach(int64_t count) const { return (count - 1) * advance + taps; }
  };
  const bool reversed = kind == Kind::input_gradient;
  const auto side = [&](const kernels::WindowAxis& axis) {
    return reversed ? Side{ceil_divide(axis.size, axis.stride), ceil_divide(axis.kernel, axis.stride), 1}
                    : Side{axis.out(), axis.kernel, axis.stride};
  };
  const Side rows = side(shape.rows()), columns = side(shape.columns());
  const int64_t sources = reversed ? shape.out_channels : shape.channels;
  const int64_t results = round_up(reversed ? shape.channels : shape.out_channels, MatmulLayout::widest_panel);
  const int64_t terms = sources * rows.taps * columns.taps;

  const int64_t all_pixels = shape.samples * rows.outs * columns.outs;
  pixel_parts = threads;
  if (kind == Kind::weight_gradient && all_pixels < threads * largest_piece_pixels) {
    channel_parts = std::gcd(pixel_parts, results / MatmulLayout::widest_panel);
    pixel_parts = std::clamp<int64_t>(all_pixels / fewest_summed_pixels, 1, threads / channel_parts);
  }
  pixel_parts = std::min(pixel_parts, shape.samples * rows.outs);
  if (shape.operations() < 2 * smallest_shared_matmul) pixel_parts = channel_parts = 1;
  part_channels = results / channel_parts;

  padded_row = columns.reach(columns.outs);
  const int64_t fitting = slice_floats / checked_multiply(sources * rows.advance * columns.advance, columns.outs);
  const int64_t pixels = std::clamp(fitting * columns.outs, smallest_piece_pixels, largest_piece_pixels);
  piece_rows = even_block(rows.outs, ceil_divide(pixels, columns.outs), 1);
  piece_samples = std::clamp<int64_t>(pixels / (rows.outs * columns.outs), 1, shape.samples);
  padded_plane = spread_stride(checked_multiply(rows.reach(piece_rows), padded_row));

  const int64_t piece_pixels = piece_samples * piece_rows * columns.outs;
  const int64_t weights = checked_multiply(terms, part_channels);
  padded = append(thread_floats, checked_multiply(piece_samples * sources, padded_plane));
  pixel_offsets = append(thread_floats, 2 * piece_pixels);
  term_offsets = append(thread_floats, 2 * terms);
  by_pixel = append(thread_floats, piece_pixels * MatmulLayout::widest_panel);
  bias = append(thread_floats, part_channels);
  if (kind == Kind::weight_gradient) {
    weight_sums = append(thread_floats, weights);
  } else {
    by_channel = append(thread_floats, spread_stride(piece_pixels) * 16);
    shared_floats = weights;
  }
  floats = checked_add(shared_floats, checked_multiply(pixel_parts * channel_parts, thread_floats));
}

std::optional<WinogradLayout> WinogradLayout::of(const kernels::WindowShape& shape, ConvolutionLayout::Kind kind,
                                                 int threads) {
  const auto is_plain = [](const kernels::WindowAxis& axis) { return axis.stride == 1 && axis.dilation == 1; };
  if (shape.groups > 1 || shape.rows().kernel != 3 || shape.columns().kernel != 3 || shape.depth().kernel > 3 ||
      !std::ranges::all_of(shape.axes, is_plain) || std::min(shape.rows().out(), shape.columns().out()) < 4)
    return std::nullopt;
  // The register tile is as quick on few channels, and on bf16 pairs.
  const bool deep = shape.has_depth(), reversed = kind == ConvolutionLayout::Kind::input_gradient;
  if (!deep && (is_bf16(shape.type) || std::min(shape.channels, shape.out_channels) < 16)) return std::nullopt;
  const auto side = [&](const kernels::WindowAxis& axis) {
    return reversed ? Side{axis.out(), axis.size, axis.padding + 1 - axis.kernel}
                    : Side{axis.size, axis.out(), -axis.padding};
  };
  WinogradLayout own{.stacks = deep ? shape.samples : 1,
                     .depth_taps = shape.depth().kernel,
                     .sources = reversed ? shape.out_channels : shape.channels,
                     .results = reversed ? shape.channels : shape.out_channels,
                     .layers = side(deep ? shape.depth() : kernels::WindowAxis{shape.samples}),
                     .rows = side(shape.rows()),
                     .columns = side(shape.columns())};
  const int64_t sources = whole_lines(own.sources), results = whole_lines(own.results);
  if (own.terms() * results > most_winograd_pairs) return std::nullopt;

  const int64_t tiles =
      std::clamp(slice_floats / positions / (sources + results), fewest_piece_tiles, most_piece_tiles);
  own.columns.piece = even_block(own.columns.results, 128, 2);
  own.layers.piece = deep ? even_block(own.layers.results, 8, 1) : 1;
  own.rows.piece = even_block(own.rows.results, 2 * ceil_divide(2 * tiles, own.layers.piece * own.columns.piece), 2);
  if (!deep) own.layers.piece = even_block(own.layers.results, std::max<int64_t>(tiles / own.layer_tiles(), 1), 1);
  own.parts = std::min<int64_t>(threads, own.pieces());
  // With few pieces, idle threads and the weights' transform would take back the gain.
  if (!deep && own.pieces() < 2 * threads) return std::nullopt;

  const int64_t piece_tiles = own.layers.piece * own.layer_tiles();
  own.input_pitch = spread_stride((piece_tiles + (own.depth_taps - 1) * own.layer_tiles()) * sources);
  own.product_pitch = spread_stride(piece_tiles * results);
  own.weight_pitch = spread_stride(own.terms() * round_up(results, std::min(results, MatmulLayout::widest_panel)));
  int64_t& end = own.thread_floats;
  own.pixels = append(end, (own.rows.piece + 2) * (own.columns.piece + 2) * std::max(sources, results));
  if (is_bf16(shape.type)) own.planes = append(end, own.rows.piece * own.columns.piece * results);
  own.inputs = append(end, positions * own.input_pitch);
  own.products = append(end, positions * own.product_pitch);
  own.tile_offsets = append(end, 2 * piece_tiles);
  own.term_offsets = append(end, 2 * own.terms());
  own.bias = append(end, results);
  if (kind == ConvolutionLayout::Kind::weight_gradient) {
    own.weight_sums = append(end, positions * own.weight_pitch);
  } else {
    own.shared_floats = positions * own.weight_pitch;
  }
  own.floats = own.shared_floats + own.parts * own.thread_floats;
  return own;
}

WindowLayout::WindowLayout(const kernels::WindowShape& shape, bool has_weights, int threads) {
  // oneDNN pads channels to whole vectors.
  const int64_t channels = whole_lines(shape.channels), out_channels = whole_lines(shape.out_channels);
  const int64_t sample =
      checked_add(checked_multiply(channels, shape.x().inner), checked_multiply(out_channels, shape.y().inner));
  const bool depthwise = shape.groups == shape.channels && shape.groups == shape.out_channels;
  const int64_t pairs =
      depthwise ? channels
                : shape.groups * whole_lines(shape.group_channels()) * whole_lines(shape.group_out_channels());
  const int64_t weights = has_weights ? checked_multiply(pairs, shape.taps()) + out_channels : 0;
  // Each slice adds to the weights' gradient, which should cost little beside forming it.
  const int64_t most = std::max(threads * slice_floats, 4 * weights) / sample;
  slice_samples = std::clamp<int64_t>(most < threads ? most : most / threads * threads, 1, shape.samples);
  // A thread's scratch: its own sums for the weights, and a padded or transposed copy of a sample, or its windows.
  const int64_t windows =
      has_weights ? std::min(checked_multiply(shape.channels * shape.taps(), shape.y().inner), largest_windows) : 0;
  const int64_t own = weights + std::max(windows, 2 * std::min(sample, largest_windows)) + bookkeeping_floats;
  int64_t scratch = checked_multiply(threads, own);
  if (has_weights && shape.has_depth()) {
    // oneDNN may multiply the windows of a whole layer of y, beside four copies of the weights. Given one sample at a
    // time, it needs those once and not for each thread.
    const int64_t layer = checked_multiply(shape.channels * shape.taps(), shape.rows().out() * shape.columns().out());
    const int64_t unfolded = checked_add(layer, 4 * weights + bookkeeping_floats);
    if (unfolded > own) slice_samples = 1;
    scratch = std::max(scratch, unfolded);
  }
  // A maximum's gradient also holds the pooled pixels and their places.
  const int64_t slices = checked_multiply(slice_samples * (has_weights ? 1 : 3), sample);
  floats = checked_add(slices, checked_add(weights, scratch));
}

namespace {

using namespace kernels;

// In floats, for each kernel that takes a workspace.
struct Grants {
  using Kind = ConvolutionLayout::Kind;
  int threads;

  int64_t of(const Matmul& k) const { return each_thread(MatmulLayout(k, threads).thread_floats); }
  int64_t of(const BatchedMatmul& k) const {
    return k.batch < threads ? of(k.member(0)) : each_thread(MatmulLayout(k.member(0), 1).thread_floats);
  }
  int64_t of(const GroupedMatmul& k) const {
    return each_thread(MatmulLayout(k.sizes(k.dispatch.room()), 1).thread_floats);
  }
  static int64_t of(const SortChoices&) { return 0; }
  static int64_t of(const BatchSums& k) { return k.workspace_bytes() / size_of(DType::f32); }
  int64_t of(const FusedMatmul& k) const { return k.passing_bytes() / size_of(DType::f32) + of(k.product()); }
  int64_t of(const Fp8Matmul& k) const { return (k.m + k.n) * k.k / 2 + of(k.widened()); }
  int64_t of(const Attention& k) const { return each_thread(AttentionLayout(k.geometry(), false).thread_floats); }
  int64_t of(const AttentionBackward& k) const {
    return each_thread(AttentionLayout(k.geometry(), true).thread_floats);
  }
  int64_t of(const DeltaRule& k) const {
    return each_thread(DeltaLayout::on_thread(k.in.shape, false).thread_floats());
  }
  int64_t of(const DeltaRuleBackward& k) const {
    return each_thread(DeltaLayout::on_thread(k.in.shape, true).thread_floats());
  }
  static int64_t of(const CausalConvolutionBackward&) { return 0; }
  int64_t of(const NormBackward& k) const { return column_sums(k.column_sums() * k.width); }
  int64_t of(const ActivateBackward& k) const { return column_sums(k.columns); }
  int64_t of(const ChannelSum& k) const { return k.shape.inner == 1 ? column_sums(k.shape.length) : 0; }
  int64_t of(const Sum&) const { return each_thread(sizeof(double) / sizeof(float)); }
  int64_t of(const HeadNormBackward& k) const { return column_sums(2 * k.shape.head_width); }
  static int64_t of(const GroupNormBackward& k) { return 2 * k.shape.outer * k.shape.length; }
  int64_t of(const Convolution& k) const { return convolution(k.shape, Kind::forward); }
  int64_t of(const ConvolutionInputGradient& k) const { return convolution(k.shape, Kind::input_gradient); }
  int64_t of(const ConvolutionWeightGradient& k) const { return convolution(k.shape, Kind::weight_gradient); }
  int64_t of(const Pooling& k) const { return WindowLayout(k.shape, false, threads).floats; }
  int64_t of(const PoolingBackward& k) const { return WindowLayout(k.shape, false, threads).floats; }

  int64_t each_thread(int64_t count) const { return checked_multiply(count, threads); }
  int64_t column_sums(int64_t columns) const { return each_thread(whole_lines(columns)); }
  int64_t convolution(const WindowShape& shape, Kind kind) const {
    const auto winograd = WinogradLayout::of(shape, kind, threads);
    const bool is_own = winograd || suits_register_tile(shape);
    const int64_t own = winograd ? winograd->floats : is_own ? ConvolutionLayout(shape, kind, threads).floats : 0;
    return std::max(own, !is_own || is_bf16(shape.type) ? WindowLayout(shape, true, threads).floats : 0);
  }
};

}  // namespace
}  // namespace cpu

int64_t cpu_workspace_grant(const Kernel& kernel, const Target& target) {
  const auto count = [&]<class K>(const K& k) -> int64_t {
    if constexpr (kernels::TakesWorkspace<K>) return cpu::Grants{target.threads}.of(k);
    return 0;
  };
  return checked_multiply(std::visit(count, kernel), size_of(DType::f32));
}

}  // namespace tessera
