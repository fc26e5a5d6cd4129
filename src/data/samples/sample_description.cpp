#include "tessera/data/sample_description.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "known_layouts.hpp"
#include "name_patterns.hpp"
#include "sample_column.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"

namespace tessera {
namespace {

// The rest of the dataset is read before the refusal, so that it says how much is wrong.
struct BadValues {
  int64_t count = 0;
  std::string first;

  void note(std::span<const double> values, const std::string& path, const std::string& name, const RowAxes& axes,
            int64_t row) {
    const int64_t here = std::ranges::count_if(
        values, [](double value) { return !std::isfinite(value) && !hdf5::is_declared_missing(value); });
    if (count == 0 && here > 0) first = describe_first_bad(values, path, name, axes, row);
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
  BadValues absent;
  std::vector<int64_t> rows;
  for (int64_t first = 0; first < column.rows(); first += block) {
    rows.resize(std::min(block, column.rows() - first));
    std::iota(rows.begin(), rows.end(), first);
    column.read(rows, [&](size_t index, std::span<const double> values) {
      absent.note(values, path, name, column.axes(), rows[index]);
      result.missing_values += std::ranges::count_if(values, hdf5::is_declared_missing);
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

void add_group(DatasetDescription& all, const DatasetDescription& own) {
  ++all.groups;
  all.packed = all.packed || own.packed;
  all.missing_chunks += own.missing_chunks;
  all.missing_values += own.missing_values;
  all.smallest = std::min(all.smallest, own.smallest);
  all.largest = std::max(all.largest, own.largest);
}

DatasetDescription describe_matches(const hdf5::Handle& file, const std::string& path, const std::string& pattern) {
  const std::vector<std::string> matches = matches_in(file, path, pattern, "--datasets");
  DatasetDescription all = describe_dataset(file, path, name_in_group(pattern, matches.at(0)));
  for (const std::string& match : std::span(matches).subspan(1))
    add_group(all, describe_dataset(file, path, name_in_group(pattern, match)));
  all.name = pattern;
  return all;
}

// /0000/data, /0001/data and so on become /*/data.
std::vector<DatasetDescription> join_numbered_groups(const std::vector<DatasetDescription>& datasets) {
  std::vector<DatasetDescription> joined;
  std::map<std::string, size_t> places;
  for (DatasetDescription own : datasets) {
    const size_t end = own.name.find('/', 1),
                 digits = end == std::string::npos ? end : own.name.find_last_not_of("0123456789", end - 1) + 1;
    const std::string name = digits == end ? own.name : own.name.substr(0, digits) + "*" + own.name.substr(end);
    const auto [place, is_new] = places.try_emplace(name, joined.size());
    if (is_new) {
      joined.push_back(std::move(own));
      continue;
    }
    joined[place->second].name = name;
    add_group(joined[place->second], own);
  }
  return joined;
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
  const auto has_star = [&](const std::string& name) { return is_pattern(opened, name); };
  for (const std::string& name : names) {
    if (!has_star(name)) require_dataset(opened, path, name, "--datasets");
  }
  for (const std::string& name : names.empty() ? dataset_names(opened, path) : std::vector<std::string>()) {
    const std::string what = fmt::format("{}: {}", path, name);
    const bool read =
        name == "/inputs" || name == "/targets" || SampleColumn::suits(hdf5::open_dataset(opened, name, what), what);
    (read ? wanted : result.not_read).push_back(name);
  }
  if (wanted.empty()) refuse("{}: has no /tokens, and no dataset of numbers that could hold samples", path);
  for (const std::string& name : wanted)
    result.datasets.push_back((has_star(name) ? describe_matches : describe_dataset)(opened, path, name));
  if (names.empty()) {
    result.datasets = join_numbered_groups(result.datasets);
    result.suggested_keys = suggest_keys(opened, path, result.datasets);
  }
  result.by_first_axis = result.suggested_keys.empty() && std::ranges::none_of(names, has_star);
  if (result.by_first_axis) result.samples = count_samples(result.datasets, !names.empty(), path);
  return result;
}

}  // namespace tessera
