#include "tessera/rundir/channel_record.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/json.hpp"
#include "tessera/rundir/run_files.hpp"
#include "tessera/storage/files.hpp"

namespace tessera {
namespace {

// It comes first, so that the file is known without being parsed.
constexpr std::string_view record_start = R"({"tessera_channels":)";
constexpr int64_t record_version = 1, top_level = 9999;

bool is_channel_record(const std::filesystem::path& path) {
  std::string start(record_start.size(), '\0');
  File(path, File::Mode::read).read(0, std::as_writable_bytes(std::span(start)));
  return start == record_start;
}

// Levels between the extremes are short, and keep a small variation about a large mean.
nlohmann::ordered_json levels_of(const std::vector<double>& values) {
  double low = HUGE_VAL, high = -HUGE_VAL;
  for (const double value : values) {
    if (std::isfinite(value)) low = std::min(low, value), high = std::max(high, value);
  }
  if (low > high) low = high = 0;
  nlohmann::ordered_json::array_t levels(values.size());
  for (size_t cell = 0; cell < values.size(); ++cell) {
    if (std::isfinite(values[cell]))
      levels[cell] = high > low ? std::lround((values[cell] - low) / (high - low) * top_level) : 0;
  }
  return {{"low", low}, {"high", high}, {"levels", std::move(levels)}};
}

// Checks all that the report relies on.
class RecordReader {
  using Value = nlohmann::json;

 public:
  explicit RecordReader(std::string file) : file_(std::move(file)) {}

  ChannelRecord read(const Value& document) const {
    require(member(document, "tessera_channels") == record_version, "tessera_channels");
    ChannelRecord record{.step = whole(document, "step"),
                         .samples = whole(document, "samples"),
                         .channel_count = whole(document, "channel_count"),
                         .grid = sides(document, "grid"),
                         .block = sides(document, "block")};
    for (const Value& own : list(document, "channels", ChannelRecord::most_channels))
      record.channels.push_back(channel(own));
    require(record.block.size() == std::min<size_t>(record.grid.size(), 2), "block");
    const int64_t longest = record.block.size() == 1 ? ChannelRecord::longest_curve : ChannelRecord::longest_side;
    for (const int64_t side : record.picture_shape()) require(side <= longest, "block");
    const int64_t cells = element_count(record.picture_shape());
    constexpr int64_t most = ChannelRecord::most_pictured_samples * ChannelRecord::most_pictured_channels;
    for (const Value& own : list(document, "pictures", record.grid.empty() ? 0 : most)) {
      record.pictures.push_back({whole(own, "sample"), whole(own, "channel", std::ssize(record.channels) - 1),
                                 values(own, "truth", cells), values(own, "error", cells)});
    }
    return record;
  }

 private:
  static constexpr int64_t largest_count = int64_t{1} << 53, most_sides = 16;

  void require(bool sound, const char* key) const {
    if (!sound) refuse("{}: \"{}\" is missing or damaged", file_, key);
  }
  const Value& member(const Value& object, const char* key) const {
    require(object.contains(key), key);
    return object.at(key);
  }
  const Value& list(const Value& object, const char* key, int64_t most) const {
    const Value& found = member(object, key);
    require(found.is_array() && std::ssize(found) <= most, key);
    return found;
  }
  int64_t within(const Value& value, const char* key, int64_t least, int64_t most) const {
    require(value.is_number_integer() && value.get<int64_t>() >= least && value.get<int64_t>() <= most, key);
    return value.get<int64_t>();
  }
  int64_t whole(const Value& object, const char* key, int64_t most = largest_count) const {
    return within(member(object, key), key, 0, most);
  }
  // Sums and differences of a few of them stay finite.
  double real(const Value& object, const char* key, double least = -1e300) const {
    const Value& found = member(object, key);
    require(found.is_number() && found.get<double>() >= least && found.get<double>() <= 1e300, key);
    return found.get<double>();
  }

  Shape sides(const Value& object, const char* key) const {
    Shape shape;
    for (const Value& side : list(object, key, most_sides)) shape.push_back(within(side, key, 1, largest_count));
    return shape;
  }

  ChannelError channel(const Value& object) const {
    require(member(object, "dataset").is_string(), "dataset");
    ChannelError found{.dataset = object.at("dataset")};
    if (object.contains("component")) found.component = whole(object, "component");
    if (object.contains("rmse")) found.rmse = real(object, "rmse", 0), found.deviation = real(object, "deviation", 0);
    return found;
  }

  std::vector<double> values(const Value& picture, const char* key, int64_t cells) const {
    const Value& object = member(picture, key);
    const double low = real(object, "low"), high = real(object, "high", low);
    std::vector<double> found;
    for (const Value& level : list(object, "levels", cells)) {
      found.push_back(
          level.is_null()
              ? NAN
              : std::lerp(low, high, static_cast<double>(within(level, "levels", 0, top_level)) / top_level));
    }
    require(std::ssize(found) == cells, "levels");
    return found;
  }

  std::string file_;
};

}  // namespace

const OutputKind channel_record_output{"a record of a validation's channels", is_channel_record};

Shape ChannelRecord::picture_shape() const {
  Shape shape(block.size());
  std::ranges::transform(std::span(grid).last(block.size()), block, shape.begin(), ceil_divide);
  return shape;
}

void write_channel_record(const std::filesystem::path& file, const ChannelRecord& record) {
  using Json = nlohmann::ordered_json;
  Json channels = Json::array(), pictures = Json::array();
  for (const auto& [dataset, component, rmse, deviation] : record.channels) {
    if (std::ssize(channels) == ChannelRecord::most_channels) break;
    Json& own = channels.emplace_back(Json{{"dataset", dataset}});
    if (component) own["component"] = *component;
    if (rmse) own.update({{"rmse", *rmse}, {"deviation", deviation}});
  }
  for (const auto& [sample, channel, truth, error] : record.pictures)
    pictures.push_back(
        {{"sample", sample}, {"channel", channel}, {"truth", levels_of(truth)}, {"error", levels_of(error)}});
  const Json document = {{"tessera_channels", record_version},
                         {"step", record.step},
                         {"samples", record.samples},
                         {"channel_count", record.channel_count},
                         {"channels", std::move(channels)},
                         {"grid", record.grid},
                         {"block", record.block},
                         {"pictures", std::move(pictures)}};
  make_way(file, channel_record_output);
  write_file_atomically(file, document.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

ChannelRecord read_channel_record(const std::filesystem::path& file) {
  return RecordReader(file.string()).read(parse_json_object(read_file(file, 16 * MiB), file.string()));
}

}  // namespace tessera
