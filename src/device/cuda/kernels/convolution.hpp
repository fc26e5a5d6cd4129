#pragma once

#include "activation.hpp"
#include "plain_windows.hpp"
#include "softmax.hpp"

namespace tessera::cuda {

template <class Launcher>
void run_windows(Launcher& launcher, const WindowCall& call) {
  for (const WindowCall& slice : slices_of(call, call.shape.samples)) {
    if (!launcher.windows(slice)) run_plainly(launcher, slice);
  }
}

// The sums are added to the bias, so that the result is rounded once.
template <class Launcher>
void run(const kernels::Convolution& k, Launcher& launcher) {
  if (k.bias) run(kernels::AddChannels{k.shape.y(), {}, k.bias, k.y}, launcher);
  run_windows(launcher, {.work = WindowWork::convolution,
                         .shape = k.shape,
                         .x = k.x,
                         .y = k.y,
                         .weight = k.weight,
                         .workspace = k.workspace,
                         .adds = bool(k.bias)});
  if (k.rectified)
    run(kernels::Activate{kernels::ActivationFunction::relu, k.shape.y().elements(), k.shape.type, k.y, k.y}, launcher);
}

template <class Launcher>
void run(const kernels::ConvolutionInputGradient& k, Launcher& launcher) {
  run_windows(launcher, {.work = WindowWork::input_gradient,
                         .shape = k.shape,
                         .dx = k.dx,
                         .dy = k.dy,
                         .weight = k.weight,
                         .workspace = k.workspace});
}

template <class Launcher>
void run(const kernels::ConvolutionWeightGradient& k, Launcher& launcher) {
  if (k.dbias) run(kernels::ChannelSum{k.shape.y(), k.dy, k.dbias, k.workspace}, launcher);
  const WindowCall call{.work = WindowWork::weight_gradient,
                        .shape = k.shape,
                        .x = k.x,
                        .dy = k.dy,
                        .weight = k.dweight,
                        .workspace = k.workspace,
                        .adds = true};
  if (k.shape.type == DType::f32) return run_windows(launcher, call);
  const Widening widening(call);
  for (const WindowCall& slice : slices_of(call, widening.samples)) {
    const WindowCall wide = widening.widened(slice);
    run(kernels::Convert{slice.shape.x().elements(), k.shape.type, DType::f32, slice.x, wide.x}, launcher);
    run(kernels::Convert{slice.shape.y().elements(), k.shape.type, DType::f32, slice.dy, wide.dy}, launcher);
    run_windows(launcher, wide);
  }
}

template <class Launcher>
void run(const kernels::Pooling& k, Launcher& launcher) {
  run_windows(launcher, {WindowWork::pooling, k.shape, k.maximum, k.x, k.y});
}

template <class Launcher>
void run(const kernels::PoolingBackward& k, Launcher& launcher) {
  run_windows(launcher, {WindowWork::pooling_gradient, k.shape, k.maximum, k.x, k.y, k.dx, k.dy});
  if (!k.rectified) return;
  run(kernels::ActivateBackward{kernels::ActivationFunction::relu, k.shape.x().elements(), k.shape.type, k.x, k.dx,
                                k.dx},
      launcher);
}

// A thread for each pixel of the small image.
template <class T>
struct UpsampleBody {
  kernels::Upsample k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place small = place_of(index, k.columns);
    float sum = 0;
    for (int64_t down = 0; down < k.scale; ++down) {
      const int64_t start = ((small.row * k.scale + down) * k.columns + small.column) * k.scale;
      for (int64_t large = start; large < start + k.scale; ++large) {
        if (k.backward) {
          sum += element<T>(k.in, large);
        } else {
          k.out.as<T>()[large] = k.in.as<T>()[index];
        }
      }
    }
    if (k.backward) k.out.as<T>()[index] = T(sum);
  }
};

template <class Launcher>
void run(const kernels::Upsample& k, Launcher& launcher) {
  with_real_type(k.type, [&]<class T>(T) { map_range<1>(launcher, UpsampleBody<T>{k}, {0, k.rows * k.columns}); });
}

}  // namespace tessera::cuda
