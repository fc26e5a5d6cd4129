#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>

#include "../command.hpp"
#include "inspection.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"
#include "tessera/data/token_file.hpp"
#include "tessera/deck/keys.hpp"
#include "tessera/storage/hdf5.hpp"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> chosen_datasets(const Arguments& arguments) {
  std::vector<std::string> names;
  if (const auto given = arguments.options.find("datasets"); given != arguments.options.end()) {
    boost::split(names, given->second, [](char letter) { return letter == ','; });
  }
  for (std::string& name : names) boost::trim(name);
  return names;
}

Inspection describe_file(const fs::path& file, DataFormat format, const std::vector<std::string>& datasets) {
  if (std::error_code error; fs::is_directory(file, error)) {
    refuse("{}: is a directory; name a data file, or one of a run's checkpoints/step-*.h5", file.string());
  }
  const bool is_hdf5 = hdf5::has_signature(file);
  if (!datasets.empty()) {
    if (!is_hdf5) refuse("{}: is not an HDF5 file, so --datasets does not apply", file.string());
    return describe_samples(file, datasets);
  }
  if (is_hdf5 && is_checkpoint(file)) return describe_checkpoint(file);
  const bool as_hdf5 = is_hdf5 && (format == DataFormat::automatic || format == DataFormat::hdf5);
  return as_hdf5 && !has_hdf5_tokens(file) ? describe_samples(file, {}) : describe_tokens(file, format);
}

DataFormat chosen_format(const Arguments& arguments) {
  const auto given = arguments.options.find("format");
  if (given == arguments.options.end()) return DataFormat::automatic;
  const ValueType& formats = find_key("data.format")->type;
  if (std::ranges::count(formats.keywords, keyword(given->second)) == 0)
    refuse("--format is '{}'; it must be one of {}", given->second, fmt::join(formats.keywords, ", "));
  return formats.enumerator<DataFormat>(keyword(given->second));
}

ExitStatus inspect(const Arguments& arguments) {
  const DataFormat format = chosen_format(arguments);
  const Inspection report =
      describe_file(with_megatron_extension(arguments.positional[0], format), format, chosen_datasets(arguments));
  if (arguments.options.contains("json")) {
    fmt::print("{}\n", report.document.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  } else {
    fmt::print("{}", report.text);
  }
  return ExitStatus::finished;
}

const Registration inspect_command({
    .name = "inspect",
    .summary = "Describe and verify a checkpoint or a data file.",
    .positional = {"FILE"},
    .options = {{"format", "NAME", "As data.format, for a data file that has no header"},
                {"datasets", "A,B", "Of an HDF5 sample file, read only these"},
                json_option},
    .run = inspect,
});

}  // namespace
}  // namespace tessera::cli
