#include "sample_statistics.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "tessera/comm/job.hpp"
#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"

namespace tessera {
namespace {

// Only these two constants decide the parts, which are merged in order, so the rank count cannot change the result.
constexpr int64_t most_parts = 4096;
constexpr int64_t most_moments = int64_t{1} << 20;

struct Moments {
  double count = 0, mean = 0, squares = 0;  // `squares` sums the squared distances from the mean.

  void add(const Moments& more) {
    if (more.count == 0) return;
    const double distance = more.mean - mean;
    const double weight = more.count / (count + more.count);
    squares += more.squares + distance * distance * count * weight;
    mean += distance * weight;
    count += more.count;
  }
};

// Of the values that are neither missing nor masked. An empty mask hides none.
Moments moments_of(std::span<const double> values, double origin, std::span<const uint8_t> mask) {
  const auto counts = [&](size_t index) { return !std::isnan(values[index]) && (mask.empty() || mask[index] != 0); };
  Moments moments;
  for (size_t index = 0; index < values.size(); ++index) {
    if (counts(index)) moments.count += 1, moments.mean += values[index] - origin;
  }
  if (moments.count == 0) return moments;
  moments.mean /= moments.count;
  for (size_t index = 0; index < values.size(); ++index) {
    const double distance = counts(index) ? values[index] - origin - moments.mean : 0;
    moments.squares += distance * distance;
  }
  return moments;
}

// Channels are numbered through the inputs and then the targets, as far as those are measured.
class Survey {
 public:
  Survey(const SampleFiles& files, bool inputs, bool targets)
      : files_(files),
        input_channels_(inputs ? files.layout().shapes.input.front() : 0),
        channels_(input_channels_ + (targets ? files.layout().shapes.target.front() : 0)),
        part_size_(ceil_divide(files.samples(),
                               std::min(ceil_divide(most_moments, std::max<int64_t>(channels_, 1)), most_parts))),
        origins_(channels_) {}

  int64_t parts() const { return ceil_divide(files_.samples(), part_size_); }
  const std::string& beyond_fp32() const { return beyond_fp32_; }

  // By part and channel, as bytes.
  std::string measure(Range parts, int64_t block) {
    // Measured from each channel's first value, so a large mean loses no precision and a constant has variance 0.
    read({0, 1}, [&](int64_t channel, const FieldValues& found, int64_t own) {
      const std::span<const double> values = found.channel(own);
      const std::span<const uint8_t> mask = mask_of(found, own);
      for (size_t index = values.size(); index-- > 0;) {
        if (!std::isnan(values[index]) && (mask.empty() || mask[index] != 0)) origins_[channel] = values[index];
      }
    });
    std::vector<Moments> moments(parts.size() * channels_);
    const int64_t end = std::min(parts.end * part_size_, files_.samples());
    for (int64_t first = parts.begin * part_size_; first < end; first += block) {
      read({first, std::min(first + block, end)}, [&](int64_t channel, const FieldValues& found, int64_t own) {
        const int64_t part = (first + static_cast<int64_t>(found.index)) / part_size_ - parts.begin;
        moments[part * channels_ + channel].add(moments_of(found.channel(own), origins_[channel], mask_of(found, own)));
        if (own == 0 && beyond_fp32_.empty()) look_beyond_fp32(found);
      });
    }
    return {reinterpret_cast<const char*>(moments.data()), moments.size() * sizeof(Moments)};
  }

  Normalization join(std::span<const std::string> of_ranks) const {
    std::vector<Moments> totals(channels_);
    for (const std::string& bytes : of_ranks) {
      for (size_t index = 0; index < bytes.size() / sizeof(Moments); ++index) {
        Moments part;
        std::memcpy(&part, bytes.data() + index * sizeof part, sizeof part);
        totals[index % channels_].add(part);
      }
    }
    Normalization result;
    for (int64_t channel = 0; channel < channels_; ++channel) {
      const Moments& total = totals[channel];
      const bool input = channel < input_channels_;
      std::vector<ChannelScale>& scales = input ? result.inputs : result.targets;
      if (!std::isfinite(total.squares)) {
        refuse("{}: the variance of channel {} of data.{} in {} overflows even a double; store it in larger units",
               files_.request().key, scales.size(), input ? "inputs" : "targets", files_.first_path());
      }
      if (total.count == 0) {
        refuse("{}: channel {} of data.{} in {} has no value that is neither missing nor masked", files_.request().key,
               scales.size(), input ? "inputs" : "targets", files_.first_path());
      }
      scales.push_back({origins_[channel] + total.mean, std::sqrt(total.squares / total.count)});
    }
    return result;
  }

 private:
  template <class Use>
  void read(Range range, const Use& use) {
    std::vector<int64_t> samples(range.size());
    std::iota(samples.begin(), samples.end(), range.begin);
    masks_.assign(files_.layout().fields.back().side == Side::weight ? samples.size() : 0, {});
    files_.read(samples, [&](const FieldValues& found) {
      const Field& field = found.field;
      if (field.side == Side::weight) {
        for (const double weight : found.values) masks_[found.index].push_back(weight > 0 ? 1 : 0);
        return;
      }
      const Range side = field.side == Side::target ? Range{input_channels_, channels_} : Range{0, input_channels_};
      if (side.empty()) return;
      for (int64_t own = 0; own < field.channels; ++own) use(side.begin + field.first_channel + own, found, own);
    });
  }

  // Weights have one channel, or all of the targets'.
  std::span<const uint8_t> mask_of(const FieldValues& found, int64_t own) const {
    if (found.field.side != Side::target || masks_.empty()) return {};
    const std::span<const uint8_t> all = masks_[found.index];
    return all.subspan((found.field.first_channel + own) * found.field.pixels % all.size(), found.field.pixels);
  }

  void look_beyond_fp32(const FieldValues& found) {
    const auto large = std::ranges::find_if(
        found.values, [](double value) { return std::abs(value) > std::numeric_limits<float>::max(); });
    if (large == found.values.end()) return;
    beyond_fp32_ = fmt::format("{} is {}, which fits fp32 only once it is normalised; is it a fill value?",
                               found.place(large - found.values.begin()), *large);
  }

  const SampleFiles& files_;
  int64_t input_channels_, channels_, part_size_;
  std::vector<double> origins_;
  std::vector<std::vector<uint8_t>> masks_;  // For each sample that is being read.
  std::string beyond_fp32_;
};

}  // namespace

Normalization measure_channels(const SampleFiles& files, bool inputs, bool targets, int64_t block, const Job& job) {
  if (!inputs && !targets) return {};
  heartbeat("measuring the data for normalisation");
  Survey survey(files, inputs, targets);
  std::string moments;
  job.agree([&] { moments = survey.measure(share(survey.parts(), job.size(), job.rank()), block); });
  const std::vector<std::string> of_ranks = job.gather_all(moments);
  Normalization result;
  job.agree([&] { result = survey.join(of_ranks); });
  const std::vector<std::string> warnings = job.gather_all(survey.beyond_fp32());
  if (const auto first = std::ranges::find_if_not(warnings, &std::string::empty); first != warnings.end()) warn(*first);
  return result;
}

}  // namespace tessera
