#include "winograd.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "../../tiles/register_tiles.hpp"
#include "../../tiles/staging.hpp"

// A tile's results are A' [(G g G') * (B' d B)] A, for its 4x4 inputs d and the 3x3 weights g. Vectors run along the
// channels, so each piece of an image is transposed on its way in and out.
namespace tessera::cpu {
namespace {

constexpr int64_t lanes = 16, positions = WinogradLayout::positions;

// The transforms write whole runs of lanes, also where the register tile is narrower.
int64_t panel_channels() { return std::max(panel_width(), lanes); }

template <size_t size>
using Line = std::array<float, size>;

// B', G and A', and the transposes of the last two.
constexpr auto spread_inputs = [](Line<4> d) { return Line<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; };
constexpr auto spread_weights = [](Line<3> g) {
  return Line<4>{g[0], (g[0] + g[2] + g[1]) / 2, (g[0] + g[2] - g[1]) / 2, g[2]};
};
constexpr auto gather_results = [](Line<4> m) { return Line<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; };
constexpr auto spread_results = [](Line<2> y) { return Line<4>{y[0], y[0] + y[1], y[0] - y[1], -y[1]}; };
constexpr auto gather_weights = [](Line<4> s) {
  return Line<3>{s[0] + (s[1] + s[2]) / 2, (s[1] - s[2]) / 2, s[3] + (s[1] + s[2]) / 2};
};

// A square of vectors of channels.
struct Square {
  float* data;
  int64_t row_stride, column_stride;

  float& operator()(int64_t row, int64_t column, int64_t channel) const {
    return data[row * row_stride + column * column_stride + channel];
  }
};

Square by_position(float* first, int64_t pitch) { return {first, 4 * pitch, pitch}; }

// Applies `map` along the rows and then the columns, and gives each result to finish(row, column, channel, value).
template <size_t size, class Map, class Finish>
void transform(Square from, int64_t channels, Map map, Finish finish) {
  constexpr size_t out = std::tuple_size_v<decltype(map(Line<size>()))>;
  for (int64_t first = 0; first < channels; first += lanes) {
    float halfway[size][out][lanes];
    const auto each = []<size_t... i>(std::index_sequence<i...>, auto body) { (body(i), ...); };
    const auto line = []<size_t... i>(std::index_sequence<i...>, auto at) { return Line<size>{at(i)...}; };
    constexpr auto ins = std::make_index_sequence<size>();
    constexpr auto outs = std::make_index_sequence<out>();
    each(ins, [&](size_t row) {
#pragma GCC ivdep
      for (int64_t c = 0; c < lanes; ++c) {
        const Line<out> mapped = map(line(ins, [&](size_t column) { return from(row, column, first + c); }));
        each(outs, [&](size_t column) { halfway[row][column][c] = mapped[column]; });
      }
    });
    each(outs, [&](size_t column) {
#pragma GCC ivdep
      for (int64_t c = 0; c < lanes; ++c) {
        const Line<out> mapped = map(line(ins, [&](size_t row) { return halfway[row][column][c]; }));
        each(outs, [&](size_t row) { finish(row, column, first + c, mapped[row]); });
      }
    });
  }
}

template <size_t size, class Map>
void transform_to(Square from, int64_t channels, Map map, Square to) {
  transform<size>(from, channels, map,
                  [to](int64_t row, int64_t column, int64_t c, float value) { to(row, column, c) = value; });
}

// Ranges of results.
struct Piece {
  int64_t stack;
  Range layers, rows, columns;

  int64_t tile_rows() const { return ceil_divide(rows.size(), 2); }
  int64_t tile_columns() const { return ceil_divide(columns.size(), 2); }
  int64_t layer_tiles() const { return tile_rows() * tile_columns(); }
  int64_t tiles() const { return layers.size() * layer_tiles(); }
};

// Dense images, as stacks of layers.
template <class T>
struct Stacks {
  T* data;
  int64_t channels, layers, height, width;
  bool deep;

  // Each channel's pixels from this one on.
  Matrix<T> from(int64_t stack, int64_t layer, int64_t row, int64_t column) const {
    const int64_t area = height * width, plane = deep ? stack * channels * layers + layer : layer * channels;
    return {data + plane * area + row * width + column, deep ? layers * area : area};
  }
};

// One thread's part of the workspace, and what all three kernels do with it.
template <class T>
class Worker {
 public:
  Worker(const WinogradLayout& layout, const kernels::WindowShape& shape, float* workspace, int64_t part)
      : layout_(layout),
        deep_(shape.has_depth()),
        part_(part),
        space_(workspace + layout.shared_floats + part * layout.thread_floats) {}

  // Calls body(piece), with the piece's inputs transformed.
  template <class Body>
  void for_pieces(T* images, const Body& body) const {
    const Stacks<T> stacks{images, layout_.sources, layout_.layers.size, layout_.rows.size, layout_.columns.size,
                           deep_};
    // Spare lanes are computed too, and must not be slow or left as they were found.
    std::fill(space_, space_ + layout_.inputs, 0.0F);
    for (int64_t tile = 0; tile < layout_.layers.piece * layout_.layer_tiles(); ++tile)
      tile_offsets()[tile] = tile * sources_;
    const Range own = share(layout_.pieces(), layout_.parts, part_);
    for (int64_t index = own.begin; index < own.end; ++index) {
      const Piece piece = piece_at(index);
      for (int64_t term = 0; term < layout_.terms(); ++term)
        term_offsets()[term] = term / layout_.sources * piece.layer_tiles() * sources_ + term % layout_.sources;
      for (int64_t layer = 0; layer < piece.layers.size() + layout_.depth_taps - 1; ++layer)
        transform_inputs(stacks, piece, layer);
      body(piece);
    }
  }

  // Calls body(position, first channel, channels) for each panel of results.
  template <class Body>
  void for_products(const Body& body) const {
    for (int64_t position = 0; position < positions; ++position) {
      for (int64_t first = 0; first < results_; first += panel_channels())
        body(position, first, std::min(panel_channels(), results_ - first));
    }
  }

  // [tiles, terms], and [tiles, results] from one channel on.
  Gathered inputs(int64_t position) const {
    return {space_ + layout_.inputs + position * layout_.input_pitch, tile_offsets(), term_offsets()};
  }
  Matrix<float> products(int64_t position, int64_t channel) const {
    return {space_ + layout_.products + position * layout_.product_pitch + channel, results_};
  }
  float* bias() const { return space_ + layout_.bias; }
  float* weight_sums() const { return space_ + layout_.weight_sums; }

  void deliver(T* images, const Piece& piece, float least) const {
    const int64_t pitch = 2 * piece.tile_columns();
    for (int64_t layer = 0; layer < piece.layers.size(); ++layer) {
      for_tiles(piece, layer, pitch, results_, [&](int64_t tile, Square pixels) {
        transform<4>(by_position(products(0, 0)[tile], layout_.product_pitch), results_, gather_results,
                     [=, added = bias()](int64_t row, int64_t column, int64_t c, float value) {
                       pixels(row, column, c) = value + added[c] < least ? least : value + added[c];
                     });
      });
      // Whole rows follow one another in both places.
      const int64_t rows = pitch == layout_.columns.results ? piece.rows.size() : 1;
      for (int64_t row = 0; row < piece.rows.size(); row += rows) {
        const Factor<float> from{{space_ + layout_.pixels + row * pitch * results_, results_}, true};
        const Matrix<T> to = results_of(images).from(piece.stack, piece.layers.begin + layer, piece.rows.begin + row,
                                                     piece.columns.begin);
        const int64_t count = rows * piece.columns.size();
        if constexpr (std::is_same_v<T, float>) {
          stage(layout_.results, count, from, to);
        } else {
          const Matrix<float> planes{space_ + layout_.planes, count};
          stage(layout_.results, count, from, planes);
          convert(layout_.results, count, planes, to);
        }
      }
    }
  }

  // Puts the gradient of the results in the place of the products.
  void transform_gradients(T* images, const Piece& piece) const {
    const int64_t pitch = 2 * piece.tile_columns();
    for (int64_t layer = 0; layer < piece.layers.size(); ++layer) {
      take_pixels(results_of(images), piece.stack, piece.layers.begin + layer,
                  {piece.rows.begin, piece.rows.begin + 2 * piece.tile_rows()},
                  {piece.columns.begin, piece.columns.begin + pitch});
      for_tiles(piece, layer, pitch, results_, [&](int64_t tile, Square pixels) {
        transform_to<2>(pixels, results_, spread_results, by_position(products(0, 0)[tile], layout_.product_pitch));
      });
    }
  }

 private:
  int64_t* tile_offsets() const { return reinterpret_cast<int64_t*>(space_ + layout_.tile_offsets); }
  int64_t* term_offsets() const { return reinterpret_cast<int64_t*>(space_ + layout_.term_offsets); }
  Stacks<T> results_of(T* images) const {
    return {images, layout_.results, layout_.layers.results, layout_.rows.results, layout_.columns.results, deep_};
  }

  Piece piece_at(int64_t index) const {
    const auto next = [&](const WinogradLayout::Side& side) {
      const int64_t first = std::exchange(index, index / side.pieces()) % side.pieces() * side.piece;
      return Range{first, std::min(first + side.piece, side.results)};
    };
    const Range columns = next(layout_.columns), rows = next(layout_.rows), layers = next(layout_.layers);
    return {index, layers, rows, columns};
  }

  // Calls body(tile's number in the piece, its pixels) for one layer, whose rows of pixels are `pitch` apart.
  template <class Body>
  void for_tiles(const Piece& piece, int64_t layer, int64_t pitch, int64_t channels, const Body& body) const {
    int64_t tile = layer * piece.layer_tiles();
    for (int64_t row = 0; row < piece.tile_rows(); ++row) {
      for (int64_t column = 0; column < piece.tile_columns(); ++column)
        body(tile++,
             Square{space_ + layout_.pixels + 2 * (row * pitch + column) * channels, pitch * channels, channels});
    }
  }

  // Copies a rectangle of a layer as [rows, columns, channels], with zeros outside the images.
  void take_pixels(const Stacks<T>& images, int64_t stack, int64_t layer, Range rows, Range columns) const {
    const int64_t channels = whole_lines(images.channels);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Matrix<float> to{space_ + layout_.pixels + (row - rows.begin) * columns.size() * channels, channels};
      const bool inside = layer >= 0 && layer < images.layers && row >= 0 && row < images.height;
      const Range kept = intersect(columns, {0, inside ? images.width : 0});
      const int64_t before = kept.empty() ? 0 : kept.begin - columns.begin;
      for (const Range zeros : {Range{0, before}, Range{before + kept.size(), columns.size()}})
        for_lanes(zeros.size() * channels, [zero = to[zeros.begin]](int64_t i) { zero[i] = 0; });
      if (!kept.empty())
        stage(kept.size(), images.channels, Factor<T>{images.from(stack, layer, row, kept.begin), true},
              to.from(before, 0));
    }
  }

  void transform_inputs(const Stacks<T>& images, const Piece& piece, int64_t layer) const {
    const int64_t top = piece.rows.begin + layout_.rows.origin, left = piece.columns.begin + layout_.columns.origin;
    const int64_t pitch = 2 * piece.tile_columns() + 2;
    take_pixels(images, piece.stack, piece.layers.begin + layout_.layers.origin + layer,
                {top, top + 2 * piece.tile_rows() + 2}, {left, left + pitch});
    for_tiles(piece, layer, pitch, sources_, [&](int64_t tile, Square pixels) {
      transform_to<4>(pixels, sources_, spread_inputs,
                      by_position(space_ + layout_.inputs + tile * sources_, layout_.input_pitch));
    });
  }

  const WinogradLayout& layout_;
  bool deep_;
  int64_t part_;
  float* space_;
  int64_t sources_ = whole_lines(layout_.sources), results_ = whole_lines(layout_.results);  // With spare lanes.
};

// One position's [terms, panel] of the transformed weights, or of their gradient.
Matrix<float> weight_panel(float* weights, const WinogradLayout& layout, int64_t position, int64_t first) {
  return {weights + position * layout.weight_pitch + first * layout.terms(),
          std::min(panel_channels(), whole_lines(layout.results))};
}

// The taps of one source channel, for a panel of results.
struct PanelTaps {
  static constexpr int64_t width = MatmulLayout::widest_panel;
  float values[3 * 9 * width] = {};

  // The input's gradient meets them in the opposite order.
  Square layer(const WinogradLayout& layout, int64_t index, bool reversed) {
    if (!reversed) return {values + 9 * index * width, 3 * width, width};
    return {values + (9 * (layout.depth_taps - index) - 1) * width, -3 * width, -width};
  }
};

// Calls body(source channel, first result channel, result channels, room for their taps).
template <class Body>
void for_tap_panels(const WinogradLayout& layout, const Body& body) {
  for_shares(layout.sources, layout.depth_taps * positions * layout.results, [&](Range sources) {
    PanelTaps taps;
    for (int64_t first = 0; first < layout.results; first += panel_channels()) {
      for (int64_t source = sources.begin; source < sources.end; ++source)
        body(source, first, std::min(panel_channels(), layout.results - first), taps);
    }
  });
}

struct Pass {
  const kernels::WindowShape& shape;
  bool reversed;
  Ref images, weights, bias, results;
  bool rectified;
  float* workspace;

  template <class T>
  void run(const WinogradLayout& layout) const {
    const int64_t count = shape.taps();
    const int64_t source_step = count * (reversed ? layout.results : 1),
                  result_step = count * (reversed ? 1 : layout.sources);
    for_tap_panels(layout, [&](int64_t source, int64_t first, int64_t channels, PanelTaps& taps) {
      const Matrix<T> stored{weights.as<T>() + source * source_step + first * result_step, result_step};
      stage(count, channels, Factor<T>{stored, true}, {taps.values, PanelTaps::width});
      for (int64_t layer = 0; layer < layout.depth_taps; ++layer) {
        float* to = weight_panel(workspace, layout, 0, first)[layer * layout.sources + source];
        transform_to<3>(taps.layer(layout, layer, reversed), channels, spread_weights,
                        by_position(to, layout.weight_pitch));
      }
    });
    for_parts(layout.parts, [&](int64_t part) {
      const Worker<T> worker(layout, shape, workspace, part);
      std::fill_n(worker.bias(), whole_lines(layout.results), 0.0F);
      if (bias) convert(layout.results, bias.as<T>(), worker.bias());
      worker.for_pieces(images.as<T>(), [&](const Piece& piece) {
        worker.for_products([&](int64_t position, int64_t first, int64_t channels) {
          multiply_gathered(piece.tiles(), channels, layout.terms(), worker.inputs(position),
                            weight_panel(workspace, layout, position, first), {}, worker.products(position, first));
        });
        worker.deliver(results.as<T>(), piece, rectified ? 0 : -std::numeric_limits<float>::infinity());
      });
    });
  }
};

// Each thread sums over its pieces, and the threads' sums are added in order.
template <class T>
void add_weight_gradient(const kernels::ConvolutionWeightGradient& k, const WinogradLayout& layout) {
  const auto worker_of = [&](int64_t part) { return Worker<T>(layout, k.shape, k.workspace.memory.as<float>(), part); };
  for_parts(layout.parts, [&](int64_t part) {
    const Worker<T> worker = worker_of(part);
    std::fill_n(worker.bias(), layout.results, 0.0F);
    bool begun = false;
    worker.for_pieces(k.x.as<T>(), [&](const Piece& piece) {
      worker.transform_gradients(k.dy.as<T>(), piece);
      worker.for_products([&](int64_t position, int64_t first, int64_t channels) {
        const Gathered inputs = worker.inputs(position);
        const Matrix<float> sums = weight_panel(worker.weight_sums(), layout, position, first);
        multiply_gathered(layout.terms(), channels, piece.tiles(), {inputs.data, inputs.terms, inputs.rows},
                          worker.products(position, first), begun ? sums : Matrix<float>(), sums);
      });
      begun = true;
      // The second position of the second row is the sum of a tile's four gradients.
      for (int64_t tile = 0; k.dbias && tile < piece.tiles(); ++tile)
        add_to(layout.results, worker.products(5, 0)[tile], worker.bias());
    });
  });
  const int64_t count = k.shape.taps();
  for_tap_panels(layout, [&](int64_t source, int64_t first, int64_t channels, PanelTaps& taps) {
    std::ranges::fill(taps.values, 0.0F);
    for (int64_t part = 0; part < layout.parts; ++part) {
      for (int64_t layer = 0; layer < layout.depth_taps; ++layer) {
        float* sums = weight_panel(worker_of(part).weight_sums(), layout, 0, first)[layer * layout.sources + source];
        transform<4>(by_position(sums, layout.weight_pitch), channels, gather_weights,
                     [to = taps.layer(layout, layer, false)](int64_t row, int64_t column, int64_t c, float value) {
                       to(row, column, c) += value;
                     });
      }
    }
    for (int64_t c = 0; c < channels; ++c) {
      float* to = k.dweight.as<float>() + ((first + c) * layout.sources + source) * count;
      for (int64_t tap = 0; tap < count; ++tap) to[tap] += taps.values[tap * PanelTaps::width + c];
    }
  });
  for (int64_t part = 0; k.dbias && part < layout.parts; ++part)
    add_to(layout.results, worker_of(part).bias(), k.dbias.as<float>());
}

}  // namespace

void run_winograd(const kernels::Convolution& k, const WinogradLayout& layout) {
  const Pass pass{k.shape, false, k.x, k.weight, k.bias, k.y, k.rectified, k.workspace.memory.as<float>()};
  with_real_type(k.shape.type, [&]<class T>(T) { pass.run<T>(layout); });
}

void run_winograd(const kernels::ConvolutionInputGradient& k, const WinogradLayout& layout) {
  const Pass pass{k.shape, true, k.dy, k.weight, {}, k.dx, false, k.workspace.memory.as<float>()};
  with_real_type(k.shape.type, [&]<class T>(T) { pass.run<T>(layout); });
}

void run_winograd(const kernels::ConvolutionWeightGradient& k, const WinogradLayout& layout) {
  with_real_type(k.shape.type, [&]<class T>(T) { add_weight_gradient<T>(k, layout); });
}

}  // namespace tessera::cpu
