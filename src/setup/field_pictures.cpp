#include "field_pictures.hpp"

#include <algorithm>
#include <map>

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

FieldPictures::FieldPictures(const Shape& output, const SamplePart& part, int64_t samples)
    : form_{.samples = samples}, output_(output), part_(part) {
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
      const std::optional<int64_t> cell = part_.find(first + row * columns + column, output_);
      if (!cell || values.weight(*cell) == 0) continue;
      const int64_t to = row / block.front() * shape.back() + column / block.back();
      counts[to] += 1;
      truths[to] += values.truth(*cell);
      errors[to] += values.error(*cell);
    }
  }
  pictures_.insert(pictures_.end(), {static_cast<double>(sample), static_cast<double>(channel)});
  for (const std::vector<double>* sums : {&counts, &truths, &errors})
    pictures_.insert(pictures_.end(), sums->begin(), sums->end());
}

void FieldPictures::gather(ChannelRecord& record, const Job& job) const {
  record.grid = form_.grid;
  record.block = form_.block;
  const int64_t cells = element_count(form_.picture_shape());
  std::map<std::pair<int64_t, int64_t>, std::vector<double>> totals;  // By sample and channel.
  for (const std::string& bytes : job.gather_on_first(string_of<double>(pictures_))) {
    const std::vector<double> numbers = numbers_from<double>(bytes);
    for (auto own = numbers.begin(); own != numbers.end(); own += 2 + 3 * cells) {
      std::vector<double>& total = totals[{static_cast<int64_t>(own[0]), static_cast<int64_t>(own[1])}];
      total.resize(3 * cells);
      std::transform(total.begin(), total.end(), own + 2, total.begin(), std::plus());
    }
  }
  for (auto& [key, total] : totals) {
    for (int64_t cell = cells; cell < 3 * cells; ++cell)
      total[cell] = total[cell % cells] > 0 ? total[cell] / total[cell % cells] : NAN;
    const auto truths = total.begin() + cells, errors = truths + cells;
    record.pictures.push_back({key.first, key.second, {truths, errors}, {errors, errors + cells}});
  }
}

}  // namespace tessera
