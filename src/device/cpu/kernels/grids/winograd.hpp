#pragma once

#include "../../parallel.hpp"
#include "tessera/machine/cpu_workspace.hpp"

namespace tessera::cpu {

template <kernels::Windowed K>
std::optional<WinogradLayout> winograd_layout(const K& k) {
  using enum ConvolutionLayout::Kind;
  constexpr auto kind = std::is_same_v<K, kernels::Convolution>                ? forward
                        : std::is_same_v<K, kernels::ConvolutionInputGradient> ? input_gradient
                                                                               : weight_gradient;
  return WinogradLayout::of(k.shape, kind, team_size());
}

// Whether Tessera's own code can run this convolution.
template <kernels::Windowed K>
bool has_own_code(const K& k) {
  return suits_register_tile(k.shape) || winograd_layout(k).has_value();
}

void run_winograd(const kernels::Convolution& k, const WinogradLayout& layout);
void run_winograd(const kernels::ConvolutionInputGradient& k, const WinogradLayout& layout);
void run_winograd(const kernels::ConvolutionWeightGradient& k, const WinogradLayout& layout);

}  // namespace tessera::cpu
