#pragma once

#include "../../cudnn/window_call.hpp"
#include "../../launch/team.hpp"

// Convolution and pooling with a thread for each result, or a block for each weight. They are slow, and serve only
// where cuDNN offers no algorithm.
namespace tessera::cuda {

// A place in an image or a window, or the sizes of one.
struct Point {
  int64_t layer, row, column;
};

// An element of x or y.
struct Pixel {
  int64_t sample, channel;
  Point at;
};

TESSERA_DEVICE Pixel pixel_of(int64_t index, int64_t channels, const Point& sizes) {
  const Place in_row = place_of(index, sizes.column), in_layer = place_of(in_row.row, sizes.row),
              in_image = place_of(in_layer.row, sizes.layer), in_sample = place_of(in_image.row, channels);
  return {in_sample.row, in_sample.column, {in_image.column, in_layer.column, in_row.column}};
}

TESSERA_DEVICE int64_t index_of(const Pixel& pixel, int64_t channels, const Point& sizes) {
  const int64_t layer = (pixel.sample * channels + pixel.channel) * sizes.layer + pixel.at.layer;
  return (layer * sizes.row + pixel.at.row) * sizes.column + pixel.at.column;
}

// Where a window's tap lies along one side, or -1 in the padding.
TESSERA_DEVICE int64_t covered(const kernels::WindowAxis& side, int64_t window, int64_t tap) {
  const int64_t place = window * side.stride - side.padding + tap * side.dilation;
  return place < side.size && place >= 0 ? place : -1;
}

// The window whose tap lies on this place, or -1.
TESSERA_DEVICE int64_t covering(const kernels::WindowAxis& side, int64_t place, int64_t tap) {
  const int64_t start = place + side.padding - tap * side.dilation;
  if (start < 0) return -1;
  const Place window = place_of(start, side.stride);
  return window.column == 0 && window.row * side.stride + side.reach() <= side.size + 2 * side.padding ? window.row
                                                                                                       : -1;
}

// Calls visit(tap, point) for each tap that `find` places on every side.
template <class Find, class Visit>
TESSERA_DEVICE void for_taps(const kernels::WindowShape& s, const Point& from, Find find, Visit visit) {
  for (int64_t deep = 0; deep < s.depth().kernel; ++deep) {
    const int64_t layer = find(s.depth(), from.layer, deep);
    for (int64_t down = 0; layer >= 0 && down < s.rows().kernel; ++down) {
      const int64_t row = find(s.rows(), from.row, down);
      for (int64_t across = 0; row >= 0 && across < s.columns().kernel; ++across) {
        const int64_t column = find(s.columns(), from.column, across);
        if (column >= 0)
          visit((deep * s.rows().kernel + down) * s.columns().kernel + across, Point{layer, row, column});
      }
    }
  }
}

template <class T>
struct PlainWindowBody {
  WindowCall call;
  Point x_sizes{call.shape.depth().size, call.shape.rows().size, call.shape.columns().size};
  Point y_sizes{call.shape.depth().out(), call.shape.rows().out(), call.shape.columns().out()};

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const kernels::WindowShape& s = call.shape;
    if (call.dx) {
      const Pixel in = pixel_of(index, s.channels, x_sizes);
      call.dx.as<T>()[index] = T(call.weight ? input_gradient(in) : pooling_gradient(in, index));
    } else {
      const Pixel out = pixel_of(index, s.out_channels, y_sizes);
      const float before = call.adds ? element<T>(call.y, index) : 0;
      call.y.as<T>()[index] = T(call.weight ? before + convolution(out) : pooling(out));
    }
  }

  // The gradient of one weight.
  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t number) const {
    const kernels::WindowShape& s = call.shape;
    // Its sample is an output channel.
    const Pixel tap = pixel_of(number, s.group_channels(), {s.depth().kernel, s.rows().kernel, s.columns().kernel});
    const int64_t channel = first_read_by(tap.sample) + tap.channel;
    const float sum = team.sum(s.samples * y_sizes.layer * y_sizes.row * y_sizes.column, [&](int64_t index) {
      const Pixel out = pixel_of(index, 1, y_sizes);
      const Point in{covered(s.depth(), out.at.layer, tap.at.layer), covered(s.rows(), out.at.row, tap.at.row),
                     covered(s.columns(), out.at.column, tap.at.column)};
      if (in.layer < 0 || in.row < 0 || in.column < 0) return 0.0F;
      return x({out.sample, channel, in}) * dy({out.sample, tap.sample, out.at});
    });
    if (team.member() == 0) call.weight.as<float>()[number] += sum;
  }

 private:
  // The first channel of x in the group of a channel of y.
  TESSERA_DEVICE int64_t first_read_by(int64_t out_channel) const {
    return out_channel / call.shape.group_out_channels() * call.shape.group_channels();
  }

  template <class Visit>
  TESSERA_DEVICE void for_covered(const Pixel& out, Visit visit) const {
    for_taps(
        call.shape, out.at,
        [](const kernels::WindowAxis& side, int64_t at, int64_t tap) { return covered(side, at, tap); }, visit);
  }
  template <class Visit>
  TESSERA_DEVICE void for_covering(const Pixel& in, Visit visit) const {
    for_taps(
        call.shape, in.at,
        [](const kernels::WindowAxis& side, int64_t at, int64_t tap) { return covering(side, at, tap); }, visit);
  }

  TESSERA_DEVICE float convolution(const Pixel& out) const {
    const int64_t first = first_read_by(out.channel), channels = call.shape.group_channels();
    float sum = 0;
    for_covered(out, [&](int64_t tap, const Point& point) {
      for (int64_t c = 0; c < channels; ++c) sum += x({out.sample, first + c, point}) * weight(out.channel, c, tap);
    });
    return sum;
  }

  TESSERA_DEVICE float input_gradient(const Pixel& in) const {
    const Place group = place_of(in.channel, call.shape.group_channels());
    const int64_t readers = call.shape.group_out_channels();
    float sum = 0;
    for_covering(in, [&](int64_t tap, const Point& point) {
      for (int64_t o = group.row * readers; o < (group.row + 1) * readers; ++o)
        sum += dy({in.sample, o, point}) * weight(o, group.column, tap);
    });
    return sum;
  }

  TESSERA_DEVICE float pooling(const Pixel& out) const {
    if (call.maximum) return element<T>(call.x, first_largest(out));
    float sum = 0;
    for_covered(out, [&](int64_t, const Point& point) { sum += x({out.sample, out.channel, point}); });
    return sum / static_cast<float>(call.shape.taps());
  }

  TESSERA_DEVICE float pooling_gradient(const Pixel& in, int64_t index) const {
    float sum = 0;
    for_covering(in, [&](int64_t, const Point& point) {
      const Pixel out{in.sample, in.channel, point};
      if (!call.maximum || first_largest(out) == index) sum += dy(out);
    });
    return call.maximum ? sum : sum / static_cast<float>(call.shape.taps());
  }

  TESSERA_DEVICE int64_t first_largest(const Pixel& out) const {
    int64_t largest = -1;
    for_covered(out, [&](int64_t, const Point& point) {
      const Pixel in{out.sample, out.channel, point};
      if (largest < 0 || x(in) > element<T>(call.x, largest)) largest = index_of(in, call.shape.channels, x_sizes);
    });
    return largest;
  }

  TESSERA_DEVICE float x(const Pixel& in) const {
    return element<T>(call.x, index_of(in, call.shape.channels, x_sizes));
  }
  TESSERA_DEVICE float dy(const Pixel& out) const {
    return element<T>(call.dy, index_of(out, call.shape.out_channels, y_sizes));
  }
  TESSERA_DEVICE float weight(int64_t out_channel, int64_t channel, int64_t tap) const {
    return element<T>(call.weight, (out_channel * call.shape.group_channels() + channel) * call.shape.taps() + tap);
  }
};

template <class Launcher>
void run_plainly(Launcher& launcher, const WindowCall& call) {
  const kernels::WindowShape& s = call.shape;
  if (call.work == WindowWork::weight_gradient) {
    return map_lines(launcher, PlainWindowBody<float>{call}, s.weights(), s.y().lines());
  }
  with_real_type(s.type, [&]<class T>(T) {
    map_range<1>(launcher, PlainWindowBody<T>{call}, {0, (call.dx ? s.x() : s.y()).elements()});
  });
}

// In cuDNN if it has an algorithm.
template <class Launcher>
void run_windows(Launcher& launcher, const WindowCall& call) {
  for (const WindowCall& slice : slices_of(call, call.shape.samples)) {
    if (!launcher.windows(slice)) run_plainly(launcher, slice);
  }
}

}  // namespace tessera::cuda
