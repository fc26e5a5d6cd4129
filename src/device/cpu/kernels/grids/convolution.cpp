#include <algorithm>
#include <limits>

#include "../../tiles/image_pieces.hpp"
#include "../../tiles/staging.hpp"
#include "../run.hpp"
#include "winograd.hpp"

// Vectors run along the result's channels, one panel of them at a time. Windows have no depth here.
namespace tessera::cpu {
namespace {

using Kind = ConvolutionLayout::Kind;
using kernels::WindowAxis;
using kernels::WindowShape;

// A panel of weights this deep stays in the second-level cache.
constexpr int64_t largest_depth = 1024;

// Indices first + i * step of [0, size).
struct StridedRange {
  int64_t size, first = 0, step = 1;

  int64_t operator[](int64_t i) const { return first + i * step; }
};

// One side of a pass: its windows, the pixels that they give, and the weights' taps that they use.
struct PassSide {
  WindowSide windows;
  StridedRange results, taps;
};

PassSide forward_side(const WindowAxis& s) {
  return {{s.size, s.out(), s.kernel, -s.padding, s.stride}, {s.out()}, {s.kernel}};
}

// The pixels first, first + stride, ... meet every stride-th tap, last one first, at neighbouring pixels of dy.
PassSide reversed_side(const WindowAxis& s, int64_t first) {
  const int64_t phase = (first + s.padding) % s.stride, taps = ceil_divide(s.kernel - phase, s.stride);
  return {{s.out(), ceil_divide(s.size - first, s.stride), taps, (first + s.padding) / s.stride - (taps - 1), 1},
          {s.size, first, s.stride},
          {s.kernel, phase + (taps - 1) * s.stride, -s.stride}};
}

// Calls body(channels) for each panel.
template <class Body>
void for_panels(Range channels, const Body& body) {
  const int64_t width = panel_width();
  for (int64_t first = channels.begin; first < channels.end; first += width)
    body(intersect(channels, {first, first + width}));
}

// The terms of a sum one by one, or two bf16 terms in each float: two channels in a pass, two samples in the weights'
// gradient.
template <class T>
struct Singles {
  using Element = T;
  using Stored = T;
  static constexpr int64_t size = 1;

  static Matrix<T> join(Matrix<T> first, int64_t /*distance*/, int64_t /*terms_left*/) { return first; }
};

struct Pairs {
  using Element = BFloat16;
  using Stored = Zipped;
  static constexpr int64_t size = 2;

  static Zipped join(Matrix<BFloat16> first, int64_t distance, int64_t terms_left) {
    return {first, terms_left > 1 ? distance : 0};
  }
};

template <class Body>
void with_grouping(DType type, const Body& body) {
  if (type == DType::bf16 && multiplies_pairs()) return body(Pairs{});
  with_real_type(type, [&]<class T>(T) { body(Singles<T>{}); });
}

// A convolution, or one pass of its input's gradient.
template <class Group>
struct Pass {
  using T = typename Group::Element;

  const WindowShape& shape;
  Kind kind;
  PassSide rows, columns;
  T *images, *weights, *bias;
  bool rectified;
  T* results;
  float* workspace;

  bool reversed = kind == Kind::input_gradient;
  int64_t channels = reversed ? shape.channels : shape.out_channels;
  int64_t source_channels = reversed ? shape.out_channels : shape.channels;
  WindowGrid grid{shape.samples, ceil_divide(source_channels, Group::size), rows.windows, columns.windows};
  ConvolutionLayout layout{shape, kind, team_size()};

  void run() const {
    for_shares(grid.channels, channels * shape.taps(), [&](Range sources) { pack_weights(sources); });
    const int64_t parts = layout.pixel_parts;
    for_parts(parts, [&](int64_t part) {
      float* space = workspace + layout.shared_floats + part * layout.thread_floats;
      if (bias != nullptr) convert(channels, bias, space + layout.bias);
      const ImagePieces pieces(grid, layout, space);
      const auto planes = [&](int64_t sample, int64_t source) { return plane_of(sample, source); };
      pieces.for_each(planes, parts, part, [&](const ImagePiece& piece) {
        for_panels({0, channels}, [&](Range panel) { compute(pieces, piece, panel, space); });
      });
    });
  }

  auto plane_of(int64_t sample, int64_t source) const {
    const int64_t first = source * Group::size, pixels = rows.windows.size * columns.windows.size;
    return Group::join({images + (sample * source_channels + first) * pixels, columns.windows.size}, pixels,
                       source_channels - first);
  }

  Matrix<float> weights_of(Range panel) const { return {workspace + panel.begin * grid.terms(), panel_width()}; }

  void pack_weights(Range sources) const {
    const int64_t taps = rows.windows.taps * columns.windows.taps;
    for_panels({0, channels}, [&](Range panel) {
      const Matrix<float> packed = weights_of(panel).from(sources.begin * taps, 0);
      if constexpr (Group::size == 1) {
        if (!reversed) {
          const Matrix<T> stored{weights, grid.terms()};
          return stage(sources.size() * taps, panel.size(),
                       Factor<T>{stored.from(panel.begin, sources.begin * taps), true}, packed);
        }
      }
      const int64_t source_step = shape.taps() * (reversed ? channels : 1);
      const int64_t channel_step = shape.taps() * (reversed ? 1 : source_channels);
      for (int64_t term = 0; term < sources.size() * taps; ++term) {
        const int64_t source = (sources.begin + term / taps) * Group::size, tap = term % taps;
        T* first = weights + source * source_step + panel.begin * channel_step +
                   rows.taps[tap / columns.windows.taps] * columns.taps.size + columns.taps[tap % columns.windows.taps];
        for_lanes(panel.size(), [from = Group::join({first, channel_step}, source_step, source_channels - source),
                                 to = packed[term]](int64_t c) { to[c] = float(from[c][0]); });
      }
    });
  }

  void compute(const ImagePieces& pieces, const ImagePiece& piece, Range panel, float* space) const {
    const int64_t pixels = piece.samples.size() * piece.rows.size() * columns.windows.windows;
    const Matrix<float> sums{space + layout.by_pixel, panel_width()};
    Matrix<float> start{bias != nullptr ? space + layout.bias + panel.begin : nullptr, 0};
    // A pass without terms still has to give its zeros.
    for (int64_t term = 0; term == 0 || term < grid.terms(); term += largest_depth, start = sums) {
      multiply_gathered(pixels, panel.size(), std::min(largest_depth, grid.terms() - term), pieces.windows(term),
                        {weights_of(panel).from(term, 0), Group::size == 2}, start, sums);
    }
    const Matrix<float> planes{space + layout.by_channel, spread_stride(pixels)};
    for (int64_t first = 0; first < panel.size(); first += 16) {
      const int64_t count = std::min<int64_t>(16, panel.size() - first);
      stage(count, pixels, Factor<float>{sums.from(0, first), true}, planes);
      for (int64_t c = 0; c < count; ++c) deliver(planes[c], piece, panel.begin + first + c);
    }
  }

  void deliver(const float* values, const ImagePiece& piece, int64_t channel) const {
    const int64_t width = columns.windows.windows, pixels = piece.rows.size() * width;
    const float least = rectified ? 0 : -std::numeric_limits<float>::infinity();
    for (int64_t sample = piece.samples.begin; sample < piece.samples.end; ++sample, values += pixels) {
      const Matrix<T> plane{results + (sample * channels + channel) * rows.results.size * columns.results.size,
                            columns.results.size};
      if (rows.results.step == 1 && columns.results.step == 1) {
        for_overlapping_lanes(pixels, [values, to = plane[piece.rows.begin], least](int64_t i) {
          to[i] = T(values[i] < least ? least : values[i]);
        });
        continue;
      }
      for (int64_t row = 0; row < piece.rows.size(); ++row) {
        T* to = plane[rows.results[piece.rows.begin + row]];
        for (int64_t i = 0; i < width; ++i) to[columns.results[i]] = T(values[row * width + i]);
      }
    }
  }
};

// Each thread sums [terms, panel] over its pixels, and the threads' sums are added in order.
template <class Group>
struct WeightSums {
  using T = typename Group::Element;

  const kernels::ConvolutionWeightGradient& k;

  const WindowShape& shape = k.shape;
  WindowGrid grid{ceil_divide(shape.samples, Group::size), shape.channels, forward_side(shape.rows()).windows,
                  forward_side(shape.columns()).windows};
  ConvolutionLayout layout{shape, Kind::weight_gradient, team_size()};

  void run() const {
    const int64_t parts = layout.pixel_parts * layout.channel_parts;
    for_parts(parts, [&](int64_t part) {
      std::fill(space_of(part) + layout.bias, space_of(part + 1), 0.0F);
      const ImagePieces pieces(grid, layout, space_of(part));
      const auto planes = [&](int64_t group, int64_t channel) {
        const int64_t first = group * Group::size, sample = shape.channels * shape.x().inner;
        return Group::join({k.x.as<T>() + first * sample + channel * shape.x().inner, shape.columns().size}, sample,
                           shape.samples - first);
      };
      pieces.for_each(planes, layout.pixel_parts, part % layout.pixel_parts, [&](const ImagePiece& piece) {
        for_panels(channels_of(part), [&](Range panel) { add_piece(pieces, piece, panel, part); });
      });
    });
    for_shares(grid.terms(), layout.pixel_parts * shape.out_channels, [&](Range terms) {
      for_panels({0, shape.out_channels}, [&](Range panel) { add_up(terms, panel); });
    });
    for (int64_t part = 0; k.dbias && part < parts; ++part) {
      const Range channels = channels_of(part);
      add_to(channels.size(), space_of(part) + layout.bias, k.dbias.as<float>() + channels.begin);
    }
  }

  float* space_of(int64_t part) const { return k.workspace.memory.as<float>() + part * layout.thread_floats; }
  Range channels_of(int64_t part) const {
    const int64_t first = part / layout.pixel_parts * layout.part_channels;
    return intersect({0, shape.out_channels}, {first, first + layout.part_channels});
  }
  Matrix<float> sums_of(int64_t part, Range panel) const {
    return {space_of(part) + layout.weight_sums + panel.begin % layout.part_channels * grid.terms(), panel_width()};
  }

  void add_piece(const ImagePieces& pieces, const ImagePiece& piece, Range panel, int64_t part) const {
    const int64_t pixels = piece.rows.size() * grid.columns.windows;
    const Matrix<float> dy{space_of(part) + layout.by_pixel, panel_width()};
    const auto planes_of = [&](int64_t sample) {
      return Matrix<T>{k.dy.as<T>(), shape.y().inner}.from(sample * shape.out_channels + panel.begin,
                                                           piece.rows.begin * grid.columns.windows);
    };
    for (int64_t group = 0; group < piece.samples.size(); ++group) {
      const int64_t first = (piece.samples.begin + group) * Group::size;
      for (int64_t sample = first; k.dbias && sample < std::min(first + Group::size, shape.samples); ++sample) {
        float* bias_sums = space_of(part) + layout.bias + panel.begin % layout.part_channels;
        const Matrix<T> planes = planes_of(sample);
        for (int64_t c = 0; c < panel.size(); ++c) {
          bias_sums[c] += sum_lanes(pixels, [plane = planes[c]](int64_t i) { return float(plane[i]); });
        }
      }
      const auto planes = Group::join(planes_of(first), shape.out_channels * shape.y().inner, shape.samples - first);
      stage(pixels, panel.size(), Factor<typename Group::Stored>{planes, true}, dy.from(group * pixels, 0));
    }
    const Matrix<float> sums = sums_of(part, panel);
    multiply_gathered(grid.terms(), panel.size(), piece.samples.size() * pixels, pieces.transposed_windows(),
                      {dy, Group::size == 2}, sums, sums);
  }

  void add_up(Range terms, Range panel) const {
    constexpr int64_t block = 64;
    const int64_t leader = panel.begin / layout.part_channels * layout.pixel_parts;
    float turned[MatmulLayout::widest_panel * block];
    for (int64_t term = terms.begin; term < terms.end; term += block) {
      const int64_t count = std::min(block, terms.end - term);
      const Matrix<float> total = sums_of(leader, panel).from(term, 0);
      for (int64_t part = leader + 1; part < leader + layout.pixel_parts; ++part) {
        add_to(count * total.stride, sums_of(part, panel)[term], total.data);
      }
      stage(panel.size(), count, Factor<float>{total, true}, {turned, block});
      for (int64_t c = 0; c < panel.size(); ++c) {
        add_to(count, turned + c * block, k.dweight.as<float>() + (panel.begin + c) * grid.terms() + term);
      }
    }
  }
};

}  // namespace

void run(const kernels::Convolution& k) {
  if (const auto layout = winograd_layout(k)) return run_winograd(k, *layout);
  with_grouping(k.shape.type, [&]<class Group>(Group) {
    using T = typename Group::Element;
    Pass<Group>{.shape = k.shape,
                .kind = Kind::forward,
                .rows = forward_side(k.shape.rows()),
                .columns = forward_side(k.shape.columns()),
                .images = k.x.as<T>(),
                .weights = k.weight.as<T>(),
                .bias = k.bias.as<T>(),
                .rectified = k.rectified,
                .results = k.y.as<T>(),
                .workspace = k.workspace.memory.as<float>()}
        .run();
  });
}

void run(const kernels::ConvolutionInputGradient& k) {
  if (const auto layout = winograd_layout(k)) return run_winograd(k, *layout);
  const WindowAxis &rows = k.shape.rows(), &columns = k.shape.columns();
  for (int64_t row = 0; row < std::min(rows.stride, rows.size); ++row) {
    for (int64_t column = 0; column < std::min(columns.stride, columns.size); ++column) {
      with_grouping(k.shape.type, [&]<class Group>(Group) {
        using T = typename Group::Element;
        Pass<Group>{.shape = k.shape,
                    .kind = Kind::input_gradient,
                    .rows = reversed_side(rows, row),
                    .columns = reversed_side(columns, column),
                    .images = k.dy.as<T>(),
                    .weights = k.weight.as<T>(),
                    .results = k.dx.as<T>(),
                    .workspace = k.workspace.memory.as<float>()}
            .run();
      });
    }
  }
}

void run(const kernels::ConvolutionWeightGradient& k) {
  if (const auto layout = winograd_layout(k)) return run_winograd(k, *layout);
  with_grouping(k.shape.type, [&]<class Group>(Group) { WeightSums<Group>{k}.run(); });
}

}  // namespace tessera::cpu
