#include "channel_errors.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "field_pictures.hpp"
#include "tessera/comm/number_bytes.hpp"
#include "tessera/setup/dataset_order.hpp"

namespace tessera {
namespace {

// All are weighted. `squares` sums the truths' squared distances from their mean.
struct ErrorSums {
  double weight = 0, mean = 0, squares = 0, errors = 0;

  void add(const ErrorSums& more) {
    if (more.weight == 0) return;
    const double distance = more.mean - mean, part = more.weight / (weight + more.weight);
    squares += more.squares + distance * weight * part * distance;
    mean += distance * part;
    weight += more.weight;
    errors += more.errors;
  }
};

ErrorSums sums_of(const ChannelValues& values, int64_t cells) {
  int64_t cell = 0;
  while (cell < cells && values.weight(cell) == 0) ++cell;
  if (cell == cells) return {};
  // From the first value, so that a large mean loses no precision and a constant has the deviation 0.
  const double origin = values.truth(cell);
  double weights = 0, distances = 0, squares = 0, errors = 0;
  for (; cell < cells; ++cell) {
    const double weight = values.weight(cell);
    if (weight == 0) continue;
    const double distance = values.truth(cell) - origin, error = values.error(cell);
    weights += weight;
    distances += weight * distance;
    squares += weight * distance * distance;
    errors += weight * error * error;
  }
  const double mean = distances / weights;
  return {weights, origin + mean, std::max(squares - mean * distances, 0.0), errors};
}

class ChannelErrors : public OutputMetric {
 public:
  ChannelErrors(const Normalization& normalization, std::span<const std::string> datasets, int64_t samples)
      : sources_(normalization.sources.targets), scales_(normalization.targets), samples_(samples) {
    for (const ChannelSource& source : sources_) places_.resize(places_.size() + source.channels);
    std::iota(places_.begin(), places_.end(), 0);
    const std::vector<int64_t> order = channels_in_order_of(sources_, datasets);
    for (int64_t place = 0; place < std::ssize(order); ++place) places_.at(order[place]) = place;
    scales_.resize(places_.size());
    constants_ = std::ranges::count(scales_, 0.0, &ChannelScale::deviation);
  }

  void add(const Batch& batch, const Outputs& outputs) override {
    const int64_t channels = std::ssize(places_), cells = outputs.part.elements(outputs.shape) / channels;
    if (sums_.empty()) {
      sums_.resize(channels);
      pictures_ = FieldPictures(outputs.shape, outputs.part, samples_);
    }
    // One channel of one row of a feed, cut as the outputs are.
    std::array<std::vector<float>, 3> rooms;
    const auto line = [&](const char* name, int64_t index, std::vector<float>& room) -> const float* {
      if (!batch.feeds.contains(name)) return nullptr;
      const std::span<const float> all = batch.feed<float>(name);
      if (batch.part || outputs.part.parts == 1) return &all[index * cells];
      const int64_t whole = cells * outputs.part.parts;
      room = outputs.part.cut(all.subspan(index * whole, whole), outputs.shape);
      return room.data();
    };
    for (int64_t own = 0; own < std::ssize(outputs.values) / (channels * cells); ++own) {
      const int64_t row = outputs.first_row + own;
      for (int64_t channel = 0, constant = row * constants_; channel < channels; ++channel) {
        const ChannelValues values{
            .targets = line("target_values", row * channels + channel, rooms[0]),
            .outputs = &outputs.values[(own * channels + channel) * cells],
            .weights = line("target_weights", row * channels + channel, rooms[1]),
            .departures = scales_[channel].deviation == 0 ? line("target_departures", constant++, rooms[2]) : nullptr,
            .scale = scales_[channel]};
        sums_[channel].add(sums_of(values, cells));
        pictures_.add(outputs.first_sample + own, places_[channel], values);
      }
    }
  }

  ChannelRecord finish(const Job& job) override {
    std::vector<ErrorSums> totals(places_.size());
    for (const std::string& bytes : job.gather_on_first(string_of<ErrorSums>(sums_))) {
      const std::vector<ErrorSums> of_rank = numbers_from<ErrorSums>(bytes);
      for (size_t channel = 0; channel < of_rank.size(); ++channel) totals[channel].add(of_rank[channel]);
    }
    sums_.clear();
    ChannelRecord record{.samples = samples_, .channel_count = std::ssize(places_), .channels = describe(totals)};
    pictures_.gather(record, job);
    return record;
  }

 private:
  std::vector<ChannelError> describe(const std::vector<ErrorSums>& totals) const {
    std::vector<ChannelError> described(totals.size());
    size_t channel = 0;
    for (const auto& [dataset, components] : sources_) {
      for (int64_t component = 0; component < components; ++component, ++channel) {
        const ErrorSums& total = totals[channel];
        ChannelError& own = described[places_[channel]];
        own.dataset = dataset;
        if (components > 1) own.component = component;
        if (total.weight == 0 || !std::isfinite(total.errors + total.squares)) continue;
        own.rmse = std::sqrt(total.errors / total.weight);
        own.deviation = std::sqrt(total.squares / total.weight);
      }
    }
    return described;
  }

  std::vector<ChannelSource> sources_;
  std::vector<ChannelScale> scales_;
  std::vector<int64_t> places_;  // Of the network's channels, in the order of data.targets.
  int64_t samples_, constants_ = 0;
  std::vector<ErrorSums> sums_;  // Empty between validations.
  FieldPictures pictures_;
};

}  // namespace

std::unique_ptr<OutputMetric> channel_errors(const Normalization& normalization, std::span<const std::string> datasets,
                                             int64_t samples) {
  return std::make_unique<ChannelErrors>(normalization, datasets, samples);
}

}  // namespace tessera
