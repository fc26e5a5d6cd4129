#include "rollout.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "tessera/core/error.hpp"
#include "tessera/setup/dataset_order.hpp"

namespace tessera {
namespace {

ChannelScale scale_of(std::span<const ChannelScale> scales, int64_t channel) {
  return scales.empty() ? ChannelScale{} : scales[channel];
}

}  // namespace

Rollout::Rollout(const RunData& data, const DataSettings& settings, const Shape& input_shape, const Shape& output_shape,
                 const SamplePart& part)
    : stored_(*data.validation),
      statistics_(data.normalization),
      part_(part.parts > 1 && stored_.padding_of_part(0, part) ? part : SamplePart{}),
      history_(settings.axes.history),
      channels_(input_shape.front()),
      pixels_(part_.elements(input_shape) / channels_) {
  if (history_ > 1 && settings.axes.lead != 1)
    refuse(
        "--rollout needs a network that was trained with data.lead = 1 or data.history = 1, or its frames would lie "
        "unevenly");
  // Without a t axis, the outputs take the place of the first inputs.
  const bool timed = data.input_channels.front().frame >= 0;
  const int64_t frame =
      timed ? std::ranges::count(data.input_channels, 0, &SampleData::InputChannel::frame) : output_shape.front();
  if (frame != output_shape.front() || frame > channels_ ||
      !std::equal(input_shape.begin() + 1, input_shape.end(), output_shape.begin() + 1, output_shape.end()) ||
      (!timed && frame != channels_)) {
    refuse("--rollout feeds the outputs back, but they have shape {}, and a frame of the inputs has {} channels of {}",
           describe(output_shape), timed ? frame : channels_,
           describe(Shape(input_shape.begin() + 1, input_shape.end())));
  }
  std::vector<ChannelSource> targets = statistics_.sources.targets;
  if (targets.empty()) {
    for (const std::string& name : settings.targets) targets.push_back({name});
  }
  std::vector<ChannelSource> moving;
  for (const auto& [dataset, channel, time] : std::span(data.input_channels).first(frame)) {
    if (channel == 0) moving.push_back({dataset});
    ++moving.back().channels;
  }
  // The names of training pair them, whatever these files call them.
  const std::vector<ChannelSource>& trained = statistics_.sources.inputs;
  for (size_t own = 0; own < std::min(moving.size(), trained.size()); ++own) {
    if (trained[own].channels == moving[own].channels) moving[own].dataset = trained[own].dataset;
  }
  std::vector<std::string> names(targets.size());
  std::ranges::transform(targets, names.begin(), &ChannelSource::dataset);
  const std::vector<size_t> places = places_by_name(moving, names);
  if (places.empty() && timed)
    refuse("--rollout feeds the outputs back, so the targets ({}) must be the inputs that change in time ({})",
           fmt::join(names, ", "), list_datasets(moving));
  for (size_t own = 0; own < moving.size(); ++own) {
    int64_t first = places.empty() ? std::ssize(output_of_) : 0;
    for (size_t other = 0; other < places.size(); ++other)
      first += places[other] < places[own] ? moving[other].channels : 0;
    for (int64_t channel = 0; channel < moving[own].channels; ++channel) output_of_.push_back(first + channel);
  }
}

void Rollout::start(Range samples) {
  samples_ = samples;
  outputs_.clear();
}

void Rollout::take(const Outputs& outputs) {
  const int64_t size = std::ssize(output_of_) * pixels_;
  next_.resize(samples_.size() * size);
  const std::span<float> rows = std::span(next_).subspan((outputs.first_sample - samples_.begin) * size);
  if (part_.parts < outputs.part.parts) {
    outputs.part.place(outputs.values, outputs.shape, rows);
  } else if (outputs.part.index == part_.index) {
    std::ranges::copy(outputs.values, rows.begin());
  }
}

void Rollout::advance() {
  outputs_.push_back(std::exchange(next_, {}));
  if (std::ssize(outputs_) > history_) outputs_.erase(outputs_.begin());
}

void Rollout::fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const {
  stored_.fill(slots, stop);
  if (outputs_.empty()) return;
  const int64_t size = channels_ * pixels_;
  for (const auto& [sample, batch, row] : slots) {
    const std::span<float> inputs = batch->feed<float>("inputs");
    std::span<const int32_t> masked;
    if (batch->feeds.contains("masked_outputs")) masked = batch->feed<int32_t>("masked_outputs");
    const int64_t mask_size = std::ssize(masked) / (std::ssize(inputs) / size);
    move_on(sample - samples_.begin, inputs.subspan(row * size, size),
            std::span(batch->feed<int32_t>("missing_inputs")).subspan(row * size, size),
            masked.subspan(row * mask_size, mask_size));
  }
}

// Each frame has statistics of its own, so values pass through their own units. What is missing in the last stored
// frame, such as land, stays missing. Masked outputs were never trained, so that frame stands in for them too.
void Rollout::move_on(int64_t sample, std::span<float> inputs, std::span<const int32_t> missing,
                      std::span<const int32_t> masked) const {
  const int64_t frame = std::ssize(output_of_), kept = (history_ - std::ssize(outputs_)) * frame;
  for (int64_t channel = 0; channel < history_ * frame; ++channel) {
    const bool predicted = channel >= kept;
    const int64_t stored = predicted ? (history_ - 1) * frame + channel % frame : channel + history_ * frame - kept;
    const int64_t output = output_of_[channel % frame];
    const float* outputs =
        predicted ? &outputs_[(channel - kept) / frame][(sample * frame + output) * pixels_] : nullptr;
    const int32_t* mask = masked.empty() ? nullptr : &masked[output * pixels_ % std::ssize(masked)];
    const ChannelScale of_stored = scale_of(statistics_.inputs, stored),
                       of_output = scale_of(statistics_.targets, output), to = scale_of(statistics_.inputs, channel);
    const double mean = statistics_.input_means.empty() ? to.mean : statistics_.input_means[channel];
    for (int64_t pixel = 0; pixel < pixels_; ++pixel) {
      double value = inputs[stored * pixels_ + pixel] * of_stored.deviation + of_stored.mean;
      if (predicted && (mask == nullptr || mask[pixel] == 0))
        value = outputs[pixel] * of_output.deviation + of_output.mean;
      if (missing[stored * pixels_ + pixel] != 0) value = mean;
      inputs[channel * pixels_ + pixel] = to.deviation == 0 ? 0 : static_cast<float>((value - to.mean) / to.deviation);
    }
  }
}

}  // namespace tessera
