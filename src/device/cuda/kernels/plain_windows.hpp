#pragma once

#include "../cudnn/window_call.hpp"
#include "../launch/team.hpp"

// Convolution and pooling with a thread for each result, or a block for each weight. They are slow, and serve only
// where cuDNN offers no algorithm.
namespace tessera::cuda {

// An element of x or y.
struct Pixel {
  int64_t sample, channel, row, column;
};

TESSERA_DEVICE Pixel pixel_of(int64_t index, int64_t channels, int64_t rows, int64_t columns) {
  const Place in_row = place_of(index, columns), in_plane = place_of(in_row.row, rows),
              in_sample = place_of(in_plane.row, channels);
  return {in_sample.row, in_sample.column, in_plane.column, in_row.column};
}

// Where a window's tap lies along one side, or -1 in the padding.
TESSERA_DEVICE int64_t covered(const kernels::WindowAxis& side, int64_t window, int64_t tap) {
  const int64_t place = window * side.stride - side.padding + tap;
  return place < side.size && place >= 0 ? place : -1;
}

// The window whose tap lies on this place, or -1.
TESSERA_DEVICE int64_t covering(const kernels::WindowAxis& side, int64_t place, int64_t tap) {
  const int64_t start = place + side.padding - tap;
  if (start < 0) return -1;
  const Place window = place_of(start, side.stride);
  return window.column == 0 && window.row * side.stride + side.kernel <= side.size + 2 * side.padding ? window.row : -1;
}

// Calls visit(tap, row, column) for each tap that `find` places on both sides.
template <class Find, class Visit>
TESSERA_DEVICE void for_taps(const kernels::WindowShape& s, int64_t row, int64_t column, Find find, Visit visit) {
  for (int64_t down = 0; down < s.rows.kernel; ++down) {
    const int64_t found_row = find(s.rows, row, down);
    for (int64_t across = 0; found_row >= 0 && across < s.columns.kernel; ++across) {
      const int64_t found_column = find(s.columns, column, across);
      if (found_column >= 0) visit(down * s.columns.kernel + across, found_row, found_column);
    }
  }
}

template <class T>
struct PlainWindowBody {
  WindowCall call;
  int64_t out_rows, out_columns;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const kernels::WindowShape& s = call.shape;
    if (call.dx) {
      const Pixel in = pixel_of(index, s.channels, s.rows.size, s.columns.size);
      call.dx.as<T>()[index] = T(call.weight ? input_gradient(in) : pooling_gradient(in, index));
    } else {
      const Pixel out = pixel_of(index, s.out_channels, out_rows, out_columns);
      const float before = call.adds ? element<T>(call.y, index) : 0;
      call.y.as<T>()[index] = T(call.weight ? before + convolution(out) : pooling(out));
    }
  }

  // The gradient of one weight.
  template <class Team>
  TESSERA_DEVICE void line(Team team, int64_t number) const {
    const kernels::WindowShape& s = call.shape;
    const Pixel tap =
        pixel_of(number, s.channels, s.rows.kernel, s.columns.kernel);  // Its sample is an output channel.
    const float sum = team.sum(s.samples * out_rows * out_columns, [&](int64_t index) {
      const Pixel out = pixel_of(index, 1, out_rows, out_columns);
      const int64_t row = covered(s.rows, out.row, tap.row), column = covered(s.columns, out.column, tap.column);
      if (row < 0 || column < 0) return 0.0F;
      return x({out.sample, tap.channel, row, column}) * dy({out.sample, tap.sample, out.row, out.column});
    });
    if (team.member() == 0) call.weight.as<float>()[number] += sum;
  }

 private:
  template <class Visit>
  TESSERA_DEVICE void for_covered(const Pixel& out, Visit visit) const {
    for_taps(
        call.shape, out.row, out.column,
        [](const kernels::WindowAxis& side, int64_t at, int64_t tap) { return covered(side, at, tap); }, visit);
  }
  template <class Visit>
  TESSERA_DEVICE void for_covering(const Pixel& in, Visit visit) const {
    for_taps(
        call.shape, in.row, in.column,
        [](const kernels::WindowAxis& side, int64_t at, int64_t tap) { return covering(side, at, tap); }, visit);
  }

  TESSERA_DEVICE float convolution(const Pixel& out) const {
    float sum = 0;
    for_covered(out, [&](int64_t tap, int64_t row, int64_t column) {
      for (int64_t c = 0; c < call.shape.channels; ++c)
        sum += x({out.sample, c, row, column}) * weight(out.channel, c, tap);
    });
    return sum;
  }

  TESSERA_DEVICE float input_gradient(const Pixel& in) const {
    float sum = 0;
    for_covering(in, [&](int64_t tap, int64_t row, int64_t column) {
      for (int64_t o = 0; o < call.shape.out_channels; ++o)
        sum += dy({in.sample, o, row, column}) * weight(o, in.channel, tap);
    });
    return sum;
  }

  TESSERA_DEVICE float pooling(const Pixel& out) const {
    if (call.maximum) return element<T>(call.x, first_largest(out));
    float sum = 0;
    for_covered(out, [&](int64_t, int64_t row, int64_t column) { sum += x({out.sample, out.channel, row, column}); });
    return sum / static_cast<float>(call.shape.taps());
  }

  TESSERA_DEVICE float pooling_gradient(const Pixel& in, int64_t index) const {
    float sum = 0;
    for_covering(in, [&](int64_t, int64_t row, int64_t column) {
      const Pixel out{in.sample, in.channel, row, column};
      if (!call.maximum || first_largest(out) == index) sum += dy(out);
    });
    return call.maximum ? sum : sum / static_cast<float>(call.shape.taps());
  }

  TESSERA_DEVICE int64_t first_largest(const Pixel& out) const {
    int64_t largest = -1;
    for_covered(out, [&](int64_t, int64_t row, int64_t column) {
      const Pixel in{out.sample, out.channel, row, column};
      if (largest < 0 || x(in) > element<T>(call.x, largest)) largest = index_of(in);
    });
    return largest;
  }

  TESSERA_DEVICE int64_t index_of(const Pixel& in) const {
    const kernels::WindowShape& s = call.shape;
    return ((in.sample * s.channels + in.channel) * s.rows.size + in.row) * s.columns.size + in.column;
  }
  TESSERA_DEVICE float x(const Pixel& in) const { return element<T>(call.x, index_of(in)); }
  TESSERA_DEVICE float dy(const Pixel& out) const {
    return element<T>(
        call.dy,
        ((out.sample * call.shape.out_channels + out.channel) * out_rows + out.row) * out_columns + out.column);
  }
  TESSERA_DEVICE float weight(int64_t out_channel, int64_t channel, int64_t tap) const {
    return element<T>(call.weight, (out_channel * call.shape.channels + channel) * call.shape.taps() + tap);
  }
};

template <class Launcher>
void run_plainly(Launcher& launcher, const WindowCall& call) {
  const kernels::WindowShape& s = call.shape;
  if (call.work == WindowWork::weight_gradient) {
    return map_lines(launcher, PlainWindowBody<float>{call, s.rows.out(), s.columns.out()}, s.weights(), s.y().lines());
  }
  with_real_type(s.type, [&]<class T>(T) {
    map_range<1>(launcher, PlainWindowBody<T>{call, s.rows.out(), s.columns.out()},
                 {0, (call.dx ? s.x() : s.y()).elements()});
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
