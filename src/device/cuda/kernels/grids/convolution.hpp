#pragma once

#include "../activation.hpp"
#include "../elementwise.hpp"
#include "../reduction.hpp"
#include "plain_windows.hpp"
#include "tessera/kernels/grids/convolution.hpp"

namespace tessera::cuda {

// The sums are added to the bias, so that the result is rounded once.
template <class Launcher>
void run(const kernels::Convolution& k, Launcher& launcher) {
  if (k.bias) run(kernels::AddChannels{.shape = k.shape.y(), .bias = k.bias, .out = k.y}, launcher);
  run_windows(launcher, {.work = WindowWork::convolution,
                         .shape = k.shape,
                         .x = k.x,
                         .y = k.y,
                         .weight = k.weight,
                         .workspace = k.workspace,
                         .adds = bool(k.bias)});
  if (k.rectified)
    run(kernels::Activate{.function = kernels::ActivationFunction::relu,
                          .count = k.shape.y().elements(),
                          .type = k.shape.type,
                          .x = k.y,
                          .y = k.y},
        launcher);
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
  if (k.dbias) sum_planes({.shape = k.shape.y(), .in = k.dy, .sums = k.dbias, .workspace = k.workspace}, launcher);
  const WindowCall call{.work = WindowWork::weight_gradient,
                        .shape = k.shape,
                        .x = k.x,
                        .dy = k.dy,
                        .weight = k.dweight,
                        .workspace = k.workspace,
                        .adds = true};
  if (!is_bf16(k.shape.type)) return run_windows(launcher, call);
  const Widening widening(call);
  for (const WindowCall& slice : slices_of(call, widening.samples)) {
    const WindowCall wide = widening.widened(slice);
    run(kernels::Convert{.count = slice.shape.x().elements(),
                         .in_type = k.shape.type,
                         .out_type = DType::f32,
                         .in = slice.x,
                         .out = wide.x},
        launcher);
    run(kernels::Convert{.count = slice.shape.y().elements(),
                         .in_type = k.shape.type,
                         .out_type = DType::f32,
                         .in = slice.dy,
                         .out = wide.dy},
        launcher);
    run_windows(launcher, wide);
  }
}

}  // namespace tessera::cuda
