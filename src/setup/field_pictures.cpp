#include "field_pictures.hpp"

#include <algorithm>

#include "tessera/comm/number_bytes.hpp"
#include "tessera/core/arithmetic.hpp"

namespace tessera {
namespace {

// The first cell of the plane that lies in the middle of all sides but the last two.
int64_t middle_plane(const Shape& grid) {
  int64_t cell = 0;
  for (size_t side = 0; side < grid.size(); ++side)
    cell = cell * grid[side] + (side + 2 < grid.size() ? grid[side] / 2 : 0);
  return cell;
}

}  // namespace

FieldPictures::FieldPictures(const Shape& output, int64_t samples) : form_{.samples = samples} {
  Shape& grid = form_.grid;
  std::ranges::remove_copy(std::span(output).subspan(1), std::back_inserter(grid), 1);
  for (const int64_t side : std::span(grid).last(std::min<size_t>(grid.size(), 2)))
    form_.block.push_back(
        ceil_divide(side, grid.size() == 1 ? ChannelRecord::longest_curve : ChannelRecord::longest_side));
}

void FieldPictures::add(int64_t sample, int64_t channel, const ChannelValues& values) {
  const Shape &grid = form_.grid, &block = form_.block;
  if (grid.empty() || channel >= ChannelRecord::most_pictured_channels || (sample != 0 && sample != form_.samples - 1))
    return;
  const Shape shape = form_.picture_shape();
  const int64_t rows = grid.size() > 1 ? grid[grid.size() - 2] : 1, columns = grid.back(), first = middle_plane(grid);
  std::vector<double> counts(element_count(shape)), truths(counts.size()), errors(counts.size());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t cell = first + row * columns + column,
                    to = row / block.front() * shape.back() + column / block.back();
      if (values.weight(cell) == 0) continue;
      counts[to] += 1;
      truths[to] += values.truth(cell);
      errors[to] += values.error(cell);
    }
  }
  pictures_.insert(pictures_.end(), {static_cast<double>(sample), static_cast<double>(channel)});
  const auto mean = [](double sum, double count) { return count > 0 ? sum / count : NAN; };
  std::ranges::transform(truths, counts, std::back_inserter(pictures_), mean);
  std::ranges::transform(errors, counts, std::back_inserter(pictures_), mean);
}

void FieldPictures::gather(ChannelRecord& record, const Job& job) const {
  record.grid = form_.grid;
  record.block = form_.block;
  const int64_t cells = element_count(form_.picture_shape());
  for (const std::string& bytes : job.gather_on_first(string_of<double>(pictures_))) {
    const std::vector<double> numbers = numbers_from<double>(bytes);
    for (auto own = numbers.begin(); own != numbers.end(); own += 2 + 2 * cells) {
      const auto truths = own + 2, errors = truths + cells;
      record.pictures.push_back(
          {static_cast<int64_t>(own[0]), static_cast<int64_t>(own[1]), {truths, errors}, {errors, errors + cells}});
    }
  }
  std::ranges::sort(record.pictures, {}, [](const FieldPicture& own) { return std::pair(own.sample, own.channel); });
}

}  // namespace tessera
