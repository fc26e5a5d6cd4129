#include "sample_layout.hpp"

#include <algorithm>
#include <set>

#include "tessera/core/error.hpp"

namespace tessera {
namespace {

// A stored frame's channel axes or its space axes.
struct StoredAxes {
  Shape sizes, steps;
};

bool is_scalar(const ColumnForm& column) { return column.stored.empty() || column.stored == Shape{1}; }

// One of s and c for each axis of a frame.
std::string frame_letters(const ColumnForm& column, ChannelAxis axis) {
  std::string letters = column.letters.value_or(default_letters(column.stored.size(), axis));
  std::erase_if(letters, [](char letter) { return letter == 'n' || letter == 't'; });
  return letters;
}

StoredAxes axes_with(char letter, const ColumnForm& column, ChannelAxis axis) {
  const std::string letters = frame_letters(column, axis);
  StoredAxes found;
  int64_t step = element_count(column.stored);
  for (size_t index = 0; index < letters.size(); ++index) {
    step /= column.stored[index];
    if (letters[index] != letter) continue;
    found.sizes.push_back(column.stored[index]);
    found.steps.push_back(step);
  }
  return found;
}

class LayoutMaker {
 public:
  LayoutMaker(std::span<const ColumnForm> columns, const SampleRequest& request, const std::string& path)
      : columns_(columns), request_(request), path_(path) {}

  SampleLayout make(bool vector_output) {
    const SampleAxes& axes = request_.axes;
    const auto moves = [&](const std::string& name) { return form_of(name).has('t'); };
    const bool timed = std::ranges::any_of(request_.inputs, moves);
    if (!timed && (axes.history > 1 || axes.lead != 1 || std::ranges::any_of(request_.targets, moves) ||
                   (request_.reads_weights() && moves(axes.loss_weights))))
      refuse("{}: data.history, data.lead and targets that change in time need an input with a t in data.axes", path_);
    for (int64_t frame = 0; frame < axes.history; ++frame) {
      for (const std::string& name : request_.inputs) {
        if (moves(name)) add(name, Side::input, frame);
      }
    }
    for (const std::string& name : request_.inputs) {
      if (!moves(name)) add(name, Side::input, 0);
    }
    layout_.shapes.input = join(layout_.fields, request_.channel_axis);
    if (!request_.targets.empty()) add_targets(vector_output);
    if (request_.targets.empty() && request_.reads_weights()) add_mask();
    layout_.frames = std::ranges::max(layout_.fields, {}, &Field::frame).frame + 1;
    return std::move(layout_);
  }

 private:
  const ColumnForm& form_of(const std::string& name) const { return columns_[column_named(columns_, name)]; }

  void add(const std::string& name, Side side, int64_t frame) {
    layout_.fields.push_back({name, column_named(columns_, name), side, form_of(name).has('t') ? frame : 0});
  }

  void add_targets(bool vector_output) {
    const int64_t frame = request_.axes.history - 1 + request_.axes.lead;
    for (const std::string& name : request_.targets) add(name, Side::target, frame);
    const std::span targets = std::span(layout_.fields).last(request_.targets.size());
    const ChannelAxis axis = is_table(targets, vector_output) ? ChannelAxis::first : request_.channel_axis;
    const Shape& shape = layout_.shapes.target =
        is_regression(request_.loss) ? join(targets, axis) : place_class_numbers(targets);
    if (request_.axes.loss_weights.empty()) return;

    const Shape grid(shape.begin() + (is_regression(request_.loss) ? 1 : 0), shape.end());
    add_weights(frame, element_count(shape) / element_count(grid), grid, axis);
  }

  // A rollout's targets are a frame of its inputs. Weights of whole samples or frames mask no cell.
  void add_mask() {
    if (element_count(form_of(request_.axes.loss_weights).stored) == 1) return;
    const Shape& shape = layout_.shapes.input;
    int64_t moving = 0;
    for (const Field& field : layout_.fields)
      moving += field.frame == 0 && columns_[field.column].has('t') ? field.channels : 0;
    add_weights(request_.axes.history - 1, moving > 0 ? moving : shape.front(), {shape.begin() + 1, shape.end()},
                request_.channel_axis);
  }

  void add_weights(int64_t frame, int64_t channels, const Shape& grid, ChannelAxis axis) {
    add(request_.axes.loss_weights, Side::weight, frame);
    Field& weights = layout_.fields.back();
    place(weights, grid, axis, "the targets");
    if (weights.channels != 1 && weights.channels != channels) {
      refuse(
          "{}: data.loss_weights has {} channels in {}, and the targets have {}; it needs as many, or one. Check its "
          "letters in data.axes",
          path_, weights.channels, weights.name, channels);
    }
  }

  // The grid has the most space axes that any of them has, each as long as the longest.
  Shape join(std::span<Field> fields, ChannelAxis axis) const {
    const auto rank_of = [&](const Field& field) {
      const ColumnForm& column = columns_[field.column];
      const Shape own = axes_with('s', column, axis).sizes;
      return is_scalar(column) ? std::pair<size_t, int64_t>() : std::pair(own.size() + 1, element_count(own));
    };
    const Field& widest = *std::ranges::max_element(fields, {}, rank_of);
    Shape grid = axes_with('s', columns_[widest.column], axis).sizes;
    for (const Field& field : fields) {
      const Shape own = axes_with('s', columns_[field.column], axis).sizes;
      if (columns_[field.column].letters && own.size() == grid.size())
        std::ranges::transform(grid, own, grid.begin(),
                               [](int64_t size, int64_t other) { return size == 1 ? other : size; });
    }
    int64_t channels = 0;
    for (Field& field : fields) {
      place(field, grid, axis, widest.name);
      field.first_channel = std::exchange(channels, channels + field.channels);
    }
    grid.insert(grid.begin(), channels);
    return grid;
  }

  void place(Field& field, const Shape& grid, ChannelAxis axis, const std::string& other) const {
    const ColumnForm& column = columns_[field.column];
    const StoredAxes channels = axes_with('c', column, axis);
    const std::optional<Shape> steps = steps_over(grid, axes_with('s', column, axis), column);
    if (!steps && !column.letters) {
      refuse(
          "{}: a sample of {} has the grid {} and one of {} has shape {}; to be joined as channels they must agree in "
          "all but the axis that data.channel_axis names (none, if each dataset is one channel)",
          path_, other, describe(grid), field.name, describe(column.stored));
    }
    if (!steps) {
      refuse(
          "{}: the space axes of {} are {}, which do not settle its place on the grid {} of {}. Each must have the "
          "grid's length or 1, and a lone one must have the length of only one side",
          path_, field.name, describe(axes_with('s', column, axis).sizes), describe(grid), other);
    }
    field.channels = element_count(channels.sizes);
    field.pixels = element_count(grid);
    field.sizes = channels.sizes;
    field.steps = channels.steps;
    field.sizes.insert(field.sizes.end(), grid.begin(), grid.end());
    field.steps.insert(field.steps.end(), steps->begin(), steps->end());
  }

  // Only a dataset with letters may be the same along some sides of the grid, as a latitude is.
  static std::optional<Shape> steps_over(const Shape& grid, const StoredAxes& space, const ColumnForm& column) {
    Shape steps(grid.size());
    if (space.sizes == grid) return space.steps;
    if (column.letters ? element_count(space.sizes) == 1 : is_scalar(column)) return steps;
    if (!column.letters) return std::nullopt;
    if (space.sizes.size() == 1 && std::ranges::count(grid, space.sizes[0]) == 1) {
      steps[std::ranges::find(grid, space.sizes[0]) - grid.begin()] = space.steps[0];
      return steps;
    }
    if (space.sizes.size() != grid.size()) return std::nullopt;
    for (size_t side = 0; side < grid.size(); ++side) {
      if (space.sizes[side] != 1 && space.sizes[side] != grid[side]) return std::nullopt;
      if (space.sizes[side] != 1) steps[side] = space.steps[side];
    }
    return steps;
  }

  // Targets [N,K] are K quantities, each a channel, where the network gives a vector or their lengths make no grid.
  bool is_table(std::span<const Field> fields, bool vector_output) const {
    std::set<Shape> grids;
    for (const Field& field : fields) {
      const ColumnForm& column = columns_[field.column];
      if (column.stored.size() > 1) return false;
      if (!is_scalar(column)) grids.insert(column.stored);
    }
    return vector_output || grids.size() > 1;
  }

  // Class numbers have no channel axis, but people do store a label as [1] and a map of them as [1,H,W] or [H,W,1].
  Shape place_class_numbers(std::span<Field> fields) const {
    if (fields.size() > 1) {
      refuse("data.targets names {} datasets; with model.loss = cross_entropy it must name one, of class numbers",
             fields.size());
    }
    const ColumnForm& column = columns_[fields.front().column];
    const int64_t pixels = fields.front().pixels = element_count(column.stored);
    fields.front().sizes = {pixels};
    fields.front().steps = {1};
    if (is_scalar(column)) return {};
    const Shape grid = axes_with('s', column, request_.channel_axis).sizes;
    return (column.letters || column.stored.size() == 3) && element_count(grid) == pixels ? grid : column.stored;
  }

  std::span<const ColumnForm> columns_;
  const SampleRequest& request_;
  const std::string& path_;
  SampleLayout layout_;
};

double* gather_values(const double* from, std::span<const int64_t> sizes, std::span<const int64_t> steps, double* to) {
  for (int64_t index = 0; index < sizes[0]; ++index) {
    if (sizes.size() == 1) {
      *to++ = from[index * steps[0]];
    } else {
      to = gather_values(from + index * steps[0], sizes.subspan(1), steps.subspan(1), to);
    }
  }
  return to;
}

}  // namespace

int64_t Field::stored_offset(int64_t index) const {
  int64_t offset = 0;
  for (size_t axis = sizes.size(); axis-- > 0; index /= sizes[axis]) offset += index % sizes[axis] * steps[axis];
  return offset;
}

void Field::cut(size_t axis, int64_t parts) {
  pixels /= parts;
  sizes[axis] /= parts;
  for (int64_t& step : steps) step /= steps[axis] > 0 && step > steps[axis] ? parts : 1;
}

std::span<const double> Field::arrange(std::span<const double> values, std::vector<double>& room) const {
  bool in_place = true;
  int64_t dense = 1;
  for (size_t axis = sizes.size(); axis-- > 0; dense *= sizes[axis])
    in_place = in_place && (sizes[axis] == 1 || steps[axis] == dense);
  if (in_place) return values;
  room.resize(channels * pixels);
  gather_values(values.data(), sizes, steps, room.data());
  return room;
}

std::string default_letters(size_t rank, ChannelAxis axis) {
  std::string letters(rank, 's');
  if (rank > 0 && axis != ChannelAxis::none) (axis == ChannelAxis::first ? letters.front() : letters.back()) = 'c';
  return letters;
}

size_t column_named(std::span<const ColumnForm> columns, const std::string& name) {
  const auto full_name = [](const ColumnForm& column) { return full_dataset_name(column.name); };
  return std::ranges::find(columns, full_dataset_name(name), full_name) - columns.begin();
}

SampleLayout lay_out_sample(std::span<const ColumnForm> columns, const SampleRequest& request, bool vector_output,
                            const std::string& path) {
  return LayoutMaker(columns, request, path).make(vector_output);
}

}  // namespace tessera
