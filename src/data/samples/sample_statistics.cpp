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
    const double distance = more.mean - mean;
    const double weight = more.count / (count + more.count);
    squares += more.squares + distance * distance * count * weight;
    mean += distance * weight;
    count += more.count;
  }
};

Moments moments_of(std::span<const double> values, double origin) {
  Moments moments{.count = static_cast<double>(values.size())};
  for (const double value : values) moments.mean += value - origin;
  moments.mean /= moments.count;
  for (const double value : values) {
    const double distance = value - origin - moments.mean;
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
      origins_[channel] = found.channel(own).front();
    });
    std::vector<Moments> moments(parts.size() * channels_);
    const int64_t end = std::min(parts.end * part_size_, files_.samples());
    for (int64_t first = parts.begin * part_size_; first < end; first += block) {
      read({first, std::min(first + block, end)}, [&](int64_t channel, const FieldValues& found, int64_t own) {
        const int64_t part = (first + static_cast<int64_t>(found.index)) / part_size_ - parts.begin;
        moments[part * channels_ + channel].add(moments_of(found.channel(own), origins_[channel]));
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
      scales.push_back({origins_[channel] + total.mean, std::sqrt(total.squares / total.count)});
    }
    return result;
  }

 private:
  template <class Use>
  void read(Range range, const Use& use) const {
    std::vector<int64_t> samples(range.size());
    std::iota(samples.begin(), samples.end(), range.begin);
    files_.read(samples, [&](const FieldValues& found) {
      const Field& field = found.field;
      const Range side = field.target ? Range{input_channels_, channels_} : Range{0, input_channels_};
      if (side.empty()) return;
      for (int64_t own = 0; own < field.channels; ++own) use(side.begin + field.first_channel + own, found, own);
    });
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
