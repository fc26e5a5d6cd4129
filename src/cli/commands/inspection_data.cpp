#include <fmt/ranges.h>

#include <boost/algorithm/string/replace.hpp>

#include "inspection.hpp"
#include "tessera/core/error.hpp"
#include "tessera/data/sample_description.hpp"
#include "tessera/data/token_file.hpp"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

void add_missing_chunks(Json& document, std::string& text, int64_t count) {
  if (count == 0) return;
  document["missing_chunks"] = count;
  text += row("  missing chunks", fmt::format("{}, never written and read as the fill value", count));
}

}  // namespace

Inspection describe_tokens(const fs::path& file, DataFormat format) {
  TokenFileDescription data;
  try {
    data = describe_token_file(file, format);
  } catch (const Error& error) {
    // The reader's advice is written for a deck.
    throw Error(error.status(), boost::replace_all_copy(std::string(error.what()), "data.format", "--format"));
  }
  Inspection report{{{"kind", "tokens"},
                     {"format", data.format},
                     {"tokens", data.tokens},
                     {"smallest_token", data.smallest_token},
                     {"largest_token", data.largest_token},
                     {"scored", data.scored}},
                    fmt::format("{}: token data in format {}; all of it can be read\n", file.string(), data.format) +
                        row("tokens", std::to_string(data.tokens)) +
                        row("token ids", fmt::format("{} to {}", data.smallest_token, data.largest_token)) +
                        row("not masked", std::to_string(data.scored))};
  add_missing_chunks(report.document, report.text, data.missing_chunks);
  if (data.documents) {
    const auto [count, shortest, longest] = *data.documents;
    report.document.update({{"documents", count}, {"shortest_document", shortest}, {"longest_document", longest}});
    report.text += row("documents", fmt::format("{}, of {} to {} tokens", count, shortest, longest));
  }
  return report;
}

Inspection describe_samples(const fs::path& file, const std::vector<std::string>& names) {
  const SampleFileDescription data = describe_sample_file(file, names);
  const bool has_gaps =
      std::ranges::any_of(data.datasets, [](const auto& dataset) { return dataset.missing_values > 0; });
  Inspection report{{{"kind", "samples"},
                     {"format", "hdf5"},
                     {"samples", nullptr},
                     {"datasets", Json::object()},
                     {"not_read", data.not_read}},
                    fmt::format("{}: sample data in format hdf5; every value is finite{}\n", file.string(),
                                has_gaps ? " or marked as missing" : "")};
  if (data.samples) report.document["samples"] = *data.samples;
  if (data.by_first_axis)
    report.text += row("samples", data.samples ? std::to_string(*data.samples) : "the datasets differ in length");
  for (const DatasetDescription& dataset : data.datasets) {
    report.document["datasets"][dataset.name] = {{"shape", dataset.shape},       {"type", dataset.type},
                                                 {"chunk", dataset.chunk},       {"compressed", dataset.compressed},
                                                 {"smallest", dataset.smallest}, {"largest", dataset.largest}};
    if (dataset.packed) report.document["datasets"][dataset.name]["packed"] = true;
    const std::string chunks =
        fmt::format(", in {}chunks of {}", dataset.compressed ? "compressed " : "", describe(dataset.chunk));
    const std::string range = dataset.smallest > dataset.largest
                                  ? "all missing"
                                  : fmt::format("{}from {:.9g} to {:.9g}", dataset.packed ? "unpacked " : "",
                                                dataset.smallest, dataset.largest);
    report.text += row(dataset.name + " ", fmt::format("{} {}, {}{}", dataset.type, describe(dataset.shape), range,
                                                       dataset.chunk.empty() ? "" : chunks));
    add_missing_chunks(report.document["datasets"][dataset.name], report.text, dataset.missing_chunks);
    for (const auto& [field, count, usual] :
         {std::tuple("groups", dataset.groups, 1), {"missing_values", dataset.missing_values, 0}}) {
      if (count == usual) continue;
      report.document["datasets"][dataset.name][field] = count;
      report.text += row("  " + boost::replace_all_copy(std::string(field), "_", " "), std::to_string(count));
    }
  }
  if (!data.not_read.empty()) report.text += row("not read", fmt::format("{}", fmt::join(data.not_read, ", ")));
  if (!data.suggested_keys.empty()) report.text += "\nA deck for it could have:\n\n[data]\n";
  for (const auto& [key, value] : data.suggested_keys) {
    report.document["suggested_keys"][key] = value;
    if (key == "data.axes")
      report.text += "# If the last layer gives a vector, as an MLP's does, the targets need c in place of s.\n";
    report.text += fmt::format("{} = {}\n", key.substr(key.find('.') + 1), value);
  }
  return report;
}

}  // namespace tessera::cli
