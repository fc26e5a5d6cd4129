#include "sample_layout.hpp"

#include <algorithm>
#include <set>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

bool is_scalar(const Field& field) { return field.stored.empty() || field.stored == Shape{1}; }

Shape grid_of(const Field& field, ChannelAxis axis) {
  const Shape& stored = field.stored;
  if (stored.empty() || axis == ChannelAxis::none) return stored;
  return axis == ChannelAxis::first ? Shape(stored.begin() + 1, stored.end()) : Shape(stored.begin(), stored.end() - 1);
}

Shape join_channels(std::span<Field> fields, ChannelAxis axis, const std::string& path) {
  const auto found = std::ranges::find_if_not(fields, is_scalar);
  const Field& widest = found != fields.end() ? *found : fields.front();
  Shape shape = grid_of(widest, axis);
  int64_t channels = 0;
  for (Field& field : fields) {
    if (!is_scalar(field) && grid_of(field, axis) != shape) {
      refuse(
          "{}: a sample of {} has shape {} and one of {} has {}; to be joined as channels they must agree in all but "
          "the axis that data.channel_axis names (none, if each dataset is one channel)",
          path, widest.name, describe(widest.stored), field.name, describe(field.stored));
    }
    field.pixels = element_count(shape);
    field.broadcast = is_scalar(field);
    field.channels = field.broadcast ? 1 : element_count(field.stored) / field.pixels;
    field.channels_last = axis == ChannelAxis::last && field.channels > 1;
    field.first_channel = channels;
    channels += field.channels;
  }
  shape.insert(shape.begin(), channels);
  return shape;
}

// Targets [N,K] are K quantities, each a channel, where the network gives a vector or their lengths make no grid.
bool is_table(std::span<const Field> fields, bool vector_output) {
  std::set<Shape> grids;
  for (const Field& field : fields) {
    if (field.stored.size() > 1) return false;
    if (!is_scalar(field)) grids.insert(field.stored);
  }
  return vector_output || grids.size() > 1;
}

// Class numbers have no channel axis, but people do store a label as [1] and a map of them as [1,H,W] or [H,W,1].
Shape place_class_numbers(std::span<Field> fields, ChannelAxis axis) {
  if (fields.size() > 1) {
    refuse("data.targets names {} datasets; with model.loss = cross_entropy it must name one, of class numbers",
           fields.size());
  }
  Field& field = fields.front();
  field.pixels = element_count(field.stored);
  if (is_scalar(field)) return {};
  const Shape grid = grid_of(field, axis);
  return field.stored.size() == 3 && element_count(grid) == field.pixels ? grid : field.stored;
}

}  // namespace

int64_t Field::stored_offset(int64_t index) const {
  if (broadcast) return 0;
  return channels_last ? index % pixels * channels + index / pixels : index;
}

std::span<const double> Field::arrange(std::span<const double> values, std::vector<double>& room) const {
  if (broadcast) {
    room.assign(pixels, values.front());
  } else if (channels_last) {
    room.resize(values.size());
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        room[channel * pixels + pixel] = values[pixel * channels + channel];
      }
    }
  } else {
    return values;
  }
  return room;
}

SampleLayout lay_out_sample(std::vector<Field> fields, const SampleRequest& request, bool vector_output,
                            const std::string& path) {
  SampleShapes shapes{.input =
                          join_channels(std::span(fields).first(request.inputs.size()), request.channel_axis, path)};
  if (const auto targets = std::span(fields).last(request.targets.size()); !targets.empty()) {
    const ChannelAxis axis = is_table(targets, vector_output) ? ChannelAxis::first : request.channel_axis;
    shapes.target = request.loss == LossKind::mse ? join_channels(targets, axis, path)
                                                  : place_class_numbers(targets, request.channel_axis);
  }
  return {std::move(fields), std::move(shapes)};
}

}  // namespace tessera
