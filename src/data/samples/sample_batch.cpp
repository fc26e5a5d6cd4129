#include "sample_batch.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "tessera/core/error.hpp"
#include "tessera/kernels/step_values.hpp"

namespace tessera {
namespace {

template <class Value>
std::span<Value> row_of(const BatchSlot& slot, const char* feed, int64_t size) {
  return std::span(slot.batch->feed<Value>(feed)).subspan(slot.row * size, size);
}

// `weights` may be empty.
void write_class_numbers(const FieldValues& found, int64_t classes, std::span<const float> weights,
                         std::span<int32_t> numbers) {
  for (int64_t index = 0; index < std::ssize(numbers); ++index) {
    const double value = found.values[index];
    if (std::isnan(value) || (!weights.empty() && weights[index] == 0)) continue;
    if (value < 0 || value >= static_cast<double>(classes) || value != std::floor(value)) {
      refuse("{} is {}, but the network has {} outputs, so a class number is a whole number from 0 to {}",
             found.place(index), value, classes, classes - 1);
    }
    numbers[index] = static_cast<int32_t>(value);
  }
}

void write_weights(const BatchForm& form, const FieldValues& found, std::span<float> weights) {
  for (int64_t index = 0; index < std::ssize(found.values); ++index) {
    const double stored = found.values[index];
    if (std::isnan(stored)) continue;
    if (form.class_targets && stored != 0 && stored != 1)
      refuse("{} is {}, but with model.loss = cross_entropy, data.loss_weights must be a mask of 0 and 1",
             found.place(index), stored);
    const float weight = form.weight_scale(found, index);
    for (size_t at = index; at < weights.size(); at += found.values.size()) weights[at] = weight;
  }
}

void write_mask(const FieldValues& found, std::span<int32_t> masked) {
  std::ranges::transform(found.values, masked.begin(), [](double weight) { return weight > 0 ? 0 : 1; });
}

// `sample` is all the inputs or all the targets, of which the field is some channels. `if_missing` is given an element
// of the field, and a channel of the sample. `weights` may be empty.
template <class IfMissing>
void write_normalized(const FieldValues& found, std::span<const ChannelScale> scales, std::span<const float> weights,
                      std::span<float> sample, IfMissing if_missing) {
  const Field& field = found.field;
  for (int64_t own = 0; own < field.channels; ++own) {
    const int64_t channel = field.first_channel + own, first = channel * field.pixels;
    const ChannelScale scale = scales.empty() ? ChannelScale{} : scales[channel];
    const std::span<const double> from = found.channel(own);
    for (int64_t pixel = 0; pixel < field.pixels; ++pixel) {
      if (std::isnan(from[pixel]) || (!weights.empty() && weights[first + pixel] == 0)) {
        sample[first + pixel] = if_missing(own * field.pixels + pixel, channel);
        continue;
      }
      const double value = scale.deviation == 0 ? 0 : (from[pixel] - scale.mean) / scale.deviation;
      if (std::abs(value) > std::numeric_limits<float>::max()) {
        refuse("{} is {}, which overflows fp32{}", found.place(own * field.pixels + pixel), from[pixel],
               scales.empty() ? "; set data.normalize, or store it in larger units"
                              : " even when normalised as the training data is");
      }
      sample[first + pixel] = static_cast<float>(value);
    }
  }
}

void write_inputs(const BatchForm& form, const FieldValues& found, const BatchSlot& slot) {
  const Normalization& statistics = form.normalization;
  const auto mean = [&](int64_t element, int64_t channel) {
    if (form.marks_missing)
      row_of<int32_t>(slot, "missing_inputs",
                      form.input_size)[found.field.first_channel * found.field.pixels + element] = 1;
    if (!statistics.inputs.empty()) return 0.0F;
    if (!statistics.input_means.empty()) return static_cast<float>(statistics.input_means[channel]);
    refuse("{} is {}, and the weights record no mean to put in its place. Replace it, or train with data.normalize",
           found.place(element), hdf5::describe_non_finite(found.values[element]));
  };
  write_normalized(found, statistics.inputs, {}, row_of<float>(slot, "inputs", form.input_size), mean);
}

int64_t count_constants(std::span<const ChannelScale> scales) {
  return std::ranges::count(scales, 0.0, &ChannelScale::deviation);
}

void write_departures(const BatchForm& form, const FieldValues& found, const BatchSlot& slot) {
  const std::span<const ChannelScale> scales = form.normalization.targets;
  const Field& field = found.field;
  auto next = row_of<float>(slot, "target_departures", count_constants(scales) * field.pixels).begin() +
              count_constants(scales.first(field.first_channel)) * field.pixels;
  for (int64_t own = 0; own < field.channels; ++own) {
    const ChannelScale scale = scales[field.first_channel + own];
    if (scale.deviation != 0) continue;
    for (const double value : found.channel(own)) *next++ = static_cast<float>(value - scale.mean);
  }
}

// Counts what the loss will divide by.
void count_targets(const BatchForm& form, const BatchSlot& slot, std::span<const float> weights) {
  int64_t count = 0;
  double weight = 0;
  bool all_zero = true;
  if (form.class_targets) {
    count = form.target_size - std::ranges::count(row_of<int32_t>(slot, "targets", form.target_size), unscored);
  } else {
    const std::span<const float> values = row_of<float>(slot, "target_values", form.target_size);
    for (size_t index = 0; index < values.size(); ++index) {
      if (std::isnan(values[index])) continue;
      ++count;
      weight += weights.empty() ? 1 : weights[index];
      all_zero = all_zero && values[index] == 0;
    }
    slot.batch->feed<int32_t>("targets")[slot.row] = 0;
  }
  if (form.loss == LossKind::relative_l2) {
    if (count > 0 && all_zero)
      refuse(
          "the targets of sample {} are all 0 after any normalisation, so it has no relative error; drop it, or use "
          "another model.loss",
          slot.sample);
    count = std::min<int64_t>(count, 1);
  }
  slot.batch->scored += count;
  slot.batch->weight += form.class_targets || form.loss == LossKind::relative_l2 ? static_cast<double>(count) : weight;
}

}  // namespace

BatchForm BatchForm::for_part(const SamplePart& own) const {
  BatchForm form = *this;
  form.part = own;
  form.input_size /= own.parts;
  if (own.of_targets) {
    form.target_size /= own.parts;
    form.mask_size /= own.parts;
  }
  return form;
}

Batch BatchForm::padding(int64_t rows) const {
  Batch batch{.lacks_targets = !class_targets && !value_targets};
  batch.feeds["inputs"] = std::vector<float>(rows * input_size);
  if (marks_missing) batch.feeds["missing_inputs"] = std::vector<int32_t>(rows * input_size);
  if (mask_size > 0) batch.feeds["masked_outputs"] = std::vector<int32_t>(rows * mask_size);
  if (batch.lacks_targets) return batch;
  batch.feeds["targets"] = std::vector<int32_t>(class_targets ? rows * target_size : rows, unscored);
  if (value_targets) batch.feeds["target_values"] = std::vector<float>(rows * target_size);
  if (const int64_t constants = count_constants(normalization.targets); constants > 0)
    batch.feeds["target_departures"] =
        std::vector<float>(rows * constants * target_size / std::ssize(normalization.targets));
  if (weighted) batch.feeds["target_weights"] = std::vector<float>(rows * target_size);
  return batch;
}

void BatchForm::fill(const SampleFiles& files, std::span<const BatchSlot> slots, const std::stop_token& stop) const {
  std::vector<int64_t> samples(slots.size());
  std::ranges::transform(slots, samples.begin(), &BatchSlot::sample);
  const auto weights_of = [&](const BatchSlot& slot) {
    return weighted ? row_of<float>(slot, "target_weights", target_size) : std::span<float>();
  };
  const auto write = [&](const FieldValues& found) {
    const BatchSlot& slot = slots[found.index];
    if (found.field.side == Side::input) return write_inputs(*this, found, slot);
    if (mask_size > 0) return write_mask(found, row_of<int32_t>(slot, "masked_outputs", mask_size));
    if (found.field.side == Side::weight) return write_weights(*this, found, weights_of(slot));
    if (class_targets)
      return write_class_numbers(found, classes, weights_of(slot), row_of<int32_t>(slot, "targets", target_size));
    write_normalized(found, normalization.targets, weights_of(slot), row_of<float>(slot, "target_values", target_size),
                     [](int64_t, int64_t) { return NAN; });
    if (slot.batch->feeds.contains("target_departures")) write_departures(*this, found, slot);
  };
  files.read(samples, write, stop, part);
  if (target_size == 0 || stop.stop_requested()) return;
  for (const BatchSlot& slot : slots) count_targets(*this, slot, weights_of(slot));
}

}  // namespace tessera
