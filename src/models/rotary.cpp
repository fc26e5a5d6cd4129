#include "rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tessera {
namespace {

using Kind = RopeScaling::Kind;

// High frequencies, with many turns in the original context, are kept. Low ones are divided by the factor.
double share_kept(int64_t pair, double frequency, int64_t width, double theta, const RopeScaling& scaling) {
  const auto context = static_cast<double>(scaling.original_context);
  if (scaling.kind == Kind::llama3) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    return (turns - scaling.low_frequency_factor) / (scaling.high_frequency_factor - scaling.low_frequency_factor);
  }
  // YaRN's ramp runs along the pairs.
  const auto pair_with = [&](double turns) {
    return static_cast<double>(width) * std::log(context / (2 * std::numbers::pi * turns)) / (2 * std::log(theta));
  };
  const double fast = pair_with(scaling.beta_fast), slow = pair_with(scaling.beta_slow);
  const double first = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(scaling.truncate ? std::ceil(slow) : slow, static_cast<double>(width - 1));
  return 1 - (static_cast<double>(pair) - first) / (last == first ? 0.001 : last - first);
}

}  // namespace

Rotary rotary(int64_t width, double theta, const RopeScaling& scaling, int64_t longest) {
  Rotary result{.amplitude =
                    scaling.attention_factor > 0 ? scaling.attention_factor : scaling.implied_attention_factor()};
  const int64_t pairs = width / 2;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    double& frequency =
        result.frequencies.emplace_back(std::pow(theta, -static_cast<double>(pair) / static_cast<double>(pairs)));
    switch (scaling.kind) {
      case Kind::none: break;
      case Kind::linear: frequency /= scaling.factor; break;
      case Kind::longrope:
        frequency /= (longest > scaling.original_context ? scaling.long_factors : scaling.short_factors).at(pair);
        break;
      case Kind::llama3:
      case Kind::yarn:
        frequency = std::lerp(frequency / scaling.factor, frequency,
                              std::clamp(share_kept(pair, frequency, width, theta, scaling), 0.0, 1.0));
    }
  }
  return result;
}

}  // namespace tessera
