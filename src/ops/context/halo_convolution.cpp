#include "halo_convolution.hpp"

namespace tessera::ops {

HaloConvolution::HaloConvolution(Emitter& at, const kernels::WindowShape& shape, const View& image, const View& result,
                                 const HaloSizes& sizes)
    : at_(at),
      shape_(shape),
      strip_(shape),
      place_(std::size(shape.axes) + sizes.dimension - image.type.shape.size()),
      axis_(shape.axes[place_]),
      first_(ceil_divide(sizes.before, axis_.stride)),
      last_(ceil_divide(sizes.after, axis_.stride)),
      zeros_((first_ + last_) * axis_.stride),
      halos_(at, image, sizes),
      ends_(at, result.type, sizes.dimension, first_, last_) {
  strip_.axes[place_].size = sizes.before + zeros_ + sizes.after;
  strip_.axes[place_].padding = 0;
}

void HaloConvolution::forward(Ref image, Ref weights, Ref result) const {
  const Ends halos = halos_.fetch(image);
  at_.emit(kernels::Convolution{shape_, image, weights, result});
  const Ref added = ends_.buffer("strip", first_ + last_);
  at_.emit(kernels::Convolution{strip_, halos_.surround(halos, zeros_), weights, added});
  ends_.add(ends_.take(added, first_ + last_), result, axis_.out());
}

void HaloConvolution::input_gradient(Ref dresult, Ref weights, Ref dimage) const {
  const Ref strip = halos_.buffer("strip", strip_.axes[place_].size);
  at_.emit(kernels::ConvolutionInputGradient{strip_, strip_of(dresult), weights, strip});
  const Ends returned = halos_.send_back(strip, zeros_);
  at_.emit(kernels::ConvolutionInputGradient{shape_, dresult, weights, dimage});
  halos_.add(returned, dimage);
}

void HaloConvolution::weight_gradient(Ref image, Ref dresult, Ref dweights) const {
  const Ends halos = halos_.fetch(image);
  at_.emit(kernels::ConvolutionWeightGradient{.shape = shape_, .x = image, .dy = dresult, .dweight = dweights});
  at_.emit(kernels::ConvolutionWeightGradient{
      .shape = strip_, .x = halos_.surround(halos, zeros_), .dy = strip_of(dresult), .dweight = dweights});
}

}  // namespace tessera::ops
