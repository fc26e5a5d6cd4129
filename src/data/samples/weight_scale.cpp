#include "weight_scale.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tessera/core/error.hpp"
#include "tessera/storage/spread_windows.hpp"

namespace tessera {
namespace {

constexpr int64_t probed_samples = 8, searched_together = 256;
constexpr int ordinary_exponent = 24;
// The sum of a batch's weights must have an inverse in fp32, and leave room for the squares of its errors.
constexpr double least_weight = 0x1p-110, most_weight = 0x1p80;

}  // namespace

WeightScale::WeightScale(const SampleFiles& files) {
  double largest = 0;
  const auto look = [&](const FieldValues& found) {
    for (const double weight : found.values) largest = std::fmax(largest, weight);
  };
  std::vector<int64_t> samples;
  for (const Range window : spread_windows({0, files.samples()}, probed_samples, 1)) samples.push_back(window.begin);
  files.read_weights(samples, look);
  for (int64_t first = 0; largest == 0 && first < files.samples(); first += searched_together) {
    samples.resize(std::min(searched_together, files.samples() - first));
    std::iota(samples.begin(), samples.end(), first);
    files.read_weights(samples, look);
  }
  const int exponent = largest > 0 ? std::ilogb(largest) : 0;
  exponent_ = std::clamp(exponent, -ordinary_exponent, ordinary_exponent) - exponent;
}

float WeightScale::operator()(const FieldValues& found, int64_t index) const {
  const double stored = found.values[index], weight = exponent_ == 0 ? stored : std::ldexp(stored, exponent_);
  if (stored < 0) refuse("{} is {}, but a weight in data.loss_weights must be 0 or more", found.place(index), stored);
  if (weight > most_weight) {
    refuse("{} is {}, over 1e16 times the weights of other samples in data.loss_weights; is it a fill value?",
           found.place(index), stored);
  }
  return stored == 0 ? 0 : static_cast<float>(std::max(weight, least_weight));
}

}  // namespace tessera
