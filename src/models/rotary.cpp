#include "rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tessera {
namespace {

double scaled(double frequency, const RopeScaling& scaling) {
  if (scaling.kind == RopeScaling::Kind::none) return frequency;
  if (scaling.kind == RopeScaling::Kind::linear) return frequency / scaling.factor;
  // High frequencies, with many turns in the original context, are kept. Low ones are divided by the factor.
  const double turns = static_cast<double>(scaling.original_context) * frequency / (2 * std::numbers::pi);
  const double kept =
      (turns - scaling.low_frequency_factor) / (scaling.high_frequency_factor - scaling.low_frequency_factor);
  return std::lerp(frequency / scaling.factor, frequency, std::clamp(kept, 0.0, 1.0));
}

}  // namespace

std::vector<double> rotary_frequencies(const Architecture& model) {
  std::vector<double> frequencies(model.head_width / 2);
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const double exponent = -static_cast<double>(pair) / static_cast<double>(frequencies.size());
    frequencies[pair] = scaled(std::pow(model.rope_theta, exponent), model.rope_scaling);
  }
  return frequencies;
}

}  // namespace tessera
