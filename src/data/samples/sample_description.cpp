#include "tessera/data/sample_description.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "sample_column.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"

namespace tessera {
namespace {

// The rest of the dataset is read before the refusal, so that it says how much is wrong.
struct AbsentValues {
  int64_t count = 0;
  std::string first;

  void note(std::span<const double> values, const std::string& path, const std::string& name, const Shape& row_shape,
            int64_t row) {
    const int64_t here = std::ranges::count_if(values, [](double value) { return !std::isfinite(value); });
    if (count == 0 && here > 0) first = describe_first_non_finite(values, path, name, row_shape, row);
    count += here;
  }
};

DatasetDescription describe_dataset(const hdf5::Handle& file, const std::string& path, const std::string& name) {
  const SampleColumn column(file, path, name);
  const bool packed = column.array().survey() != std::set{hdf5::Scaling{}};
  DatasetDescription result{.name = name,
                            .type = column.type_name(),
                            .shape = column.row_shape(),
                            .chunk = column.array().storage().chunk,
                            .compressed = column.array().storage().filtered,
                            .missing_chunks = column.array().count_missing_chunks(),
                            .packed = packed,
                            .smallest = HUGE_VAL,
                            .largest = -HUGE_VAL};
  result.shape.insert(result.shape.begin(), column.rows());
  const int64_t block = std::clamp<int64_t>(256 * MiB / column.row_bytes(), 1, int64_t{1} << 20);
  AbsentValues absent;
  std::vector<int64_t> rows;
  for (int64_t first = 0; first < column.rows(); first += block) {
    rows.resize(std::min(block, column.rows() - first));
    std::iota(rows.begin(), rows.end(), first);
    column.read(rows, [&](size_t index, std::span<const double> values) {
      absent.note(values, path, name, column.row_shape(), rows[index]);
      for (const double value : values) {
        if (!std::isfinite(value)) continue;
        result.smallest = std::min(result.smallest, value);
        result.largest = std::max(result.largest, value);
      }
      return true;
    });
  }
  if (absent.count == 0) return result;
  const int64_t total = element_count(result.shape);
  refuse("{}. That is so for {} of its {} values{}", absent.first, absent.count, total,
         absent.count == total
             ? ""
             : fmt::format("; the others are from {:.9g} to {:.9g}", result.smallest, result.largest));
}

// Datasets that are named, and the two default ones, must agree. Others may be grids or tables of any length.
std::optional<int64_t> count_samples(std::span<const DatasetDescription> datasets, bool named,
                                     const std::string& path) {
  const DatasetDescription* first = nullptr;
  for (const DatasetDescription& dataset : datasets) {
    if (!named && dataset.name != "/inputs" && dataset.name != "/targets") continue;
    if (first == nullptr) first = &dataset;
    require_same_length(path, first->name, first->shape.front(), dataset.name, dataset.shape.front());
  }
  if (first != nullptr) return first->shape.front();
  const int64_t length = datasets.front().shape.front();
  const auto agrees = [&](const DatasetDescription& dataset) { return dataset.shape.front() == length; };
  return std::ranges::all_of(datasets, agrees) ? std::optional(length) : std::nullopt;
}

}  // namespace

SampleFileDescription describe_sample_file(const std::filesystem::path& file, std::span<const std::string> names) {
  const std::string path = file.string();
  const hdf5::Handle opened = hdf5::open_read_only(file);
  SampleFileDescription result;
  std::vector<std::string> wanted(names.begin(), names.end());
  for (const std::string& name : names) require_dataset(opened, path, name, "--datasets");
  for (const std::string& name : names.empty() ? dataset_names(opened, path) : std::vector<std::string>()) {
    const std::string what = fmt::format("{}: {}", path, name);
    const bool read =
        name == "/inputs" || name == "/targets" || SampleColumn::suits(hdf5::open_dataset(opened, name, what), what);
    (read ? wanted : result.not_read).push_back(name);
  }
  if (wanted.empty()) refuse("{}: has no /tokens, and no dataset of numbers that could hold samples", path);
  for (const std::string& name : wanted) result.datasets.push_back(describe_dataset(opened, path, name));
  result.samples = count_samples(result.datasets, !names.empty(), path);
  return result;
}

}  // namespace tessera
