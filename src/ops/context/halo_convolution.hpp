#pragma once

#include "halos.hpp"

namespace tessera::ops {

// A convolution is linear, so a rank convolves its own pixels with zeros around them while its halos travel. What the
// halos add to the first and last results is a second, small convolution: of a strip of zeros between them.
class HaloConvolution {
 public:
  // `shape` is the rank's own. `image` and `result` give only types and splits.
  HaloConvolution(Emitter& at, const kernels::WindowShape& shape, const View& image, const View& result,
                  const HaloSizes& sizes);

  void forward(Ref image, Ref weights, Ref result) const;
  void input_gradient(Ref dresult, Ref weights, Ref dimage) const;
  void weight_gradient(Ref image, Ref dresult, Ref dweights) const;

 private:
  Ref strip_of(Ref result) const { return ends_.surround(ends_.take(result, axis_.out()), 0); }

  Emitter& at_;
  kernels::WindowShape shape_, strip_;
  size_t place_;  // Among the shape's axes.
  kernels::WindowAxis axis_;
  int64_t first_, last_;  // The results that see a halo.
  int64_t zeros_;
  Halos halos_;
  LineEnds ends_;  // Of the results.
};

}  // namespace tessera::ops
