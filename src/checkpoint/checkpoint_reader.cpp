#include "tessera/checkpoint/checkpoint_reader.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <iomanip>
#include <iterator>
#include <sstream>

#include "tessera/comm/number_bytes.hpp"

namespace tessera {
namespace {

constexpr const char* deck_path = "/run/deck";
constexpr const char* fingerprint_path = "/run/data_fingerprint";
constexpr const char* plan_path = "/run/plan";
constexpr const char* provenance_path = "/run/provenance";
constexpr const char* best_path = "/run/best";
constexpr const char* branch_path = "/run/branched_from";
constexpr const char* milestones_path = "/run/milestones";
constexpr const char* normalization_path = "/run/normalization";
constexpr const char* position_path = "/run/data_position";
constexpr const char* shuffle_path = "/run/shuffle_runs";
constexpr const char* file_hashes_path = "/run/data_hashes";
constexpr const char* held_out_path = "/run/held_out";
constexpr const char* packing_path = "/run/packing";
constexpr const char* trend_path = "/run/loss_trend";
constexpr const char* init_path = "/run/init_fingerprint";
constexpr const char* overrides_path = "/run/overrides";
constexpr const char* base_path = "/run/base";
constexpr const char* tokens_path = "/run/tokens_seen";
constexpr const char* plateau_path = "/run/plateau";
constexpr const char* entries_path = "/run/data_entries";
constexpr const char* origin_path = "/run/origin";
constexpr const char* maxima_path = "/run/fp8_maxima";
constexpr const char* references_group = "/run/references/";
constexpr const char* model_files_group = "/model_files/";

// Not JSON, which cannot hold a file name that is not UTF-8.
std::string deck_to_text(const DeckValues& deck) {
  std::ostringstream stream;
  for (const auto& [key, value] : deck) stream << key << '=' << std::quoted(value) << '\n';
  return stream.str();
}

DeckValues deck_from_text(const std::string& text) {
  std::istringstream stream(text);
  DeckValues deck;
  for (std::string key; std::getline(stream >> std::ws, key, '=');) stream >> std::quoted(deck[key]);
  return deck;
}

std::string best_to_text(const BestStep& best) {
  return fmt::format("{} {} {}", best.step, best.loss, best.data_fingerprint);
}

BestStep best_from_text(const std::string& text) {
  BestStep best;
  std::istringstream(text) >> best.step >> best.loss >> best.data_fingerprint;
  return best;
}

template <class Numbers>
Numbers numbers_in_text(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<int64_t>(stream), std::istream_iterator<int64_t>()};
}

std::string hashes_to_text(const std::vector<HashedItems>& files) {
  std::string text;
  for (const auto& [items, hash] : files) text += fmt::format("{} {} {}\n", items.begin, items.end, hash);
  return text;
}

std::vector<HashedItems> hashes_from_text(const std::string& text) {
  std::istringstream stream(text);
  std::vector<HashedItems> files;
  for (HashedItems file; stream >> file.items.begin >> file.items.end >> file.hash;) files.push_back(file);
  return files;
}

std::string names_to_text(const std::vector<std::string>& names) {
  std::ostringstream stream;
  for (const std::string& name : names) stream << std::quoted(name) << '\n';
  return stream.str();
}

std::vector<std::string> names_from_text(const std::string& text) {
  std::istringstream stream(text);
  std::vector<std::string> names;
  for (std::string name; stream >> std::quoted(name);) names.push_back(name);
  return names;
}

std::string trend_to_text(const LossTrend& trend) {
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {}", trend.steps, trend.first, trend.last, trend.recent, trend.mean,
                     trend.level, trend.lowest, trend.rise, trend.fall, trend.blew_up_at, trend.good_step);
}

LossTrend trend_from_text(const std::string& text) {
  LossTrend trend;
  std::istringstream(text) >> trend.steps >> trend.first >> trend.last >> trend.recent >> trend.mean >> trend.level >>
      trend.lowest >> trend.rise >> trend.fall >> trend.blew_up_at >> trend.good_step;
  return trend;
}

}  // namespace

CheckpointReader::CheckpointReader(const std::filesystem::path& file)
    : CheckpointReader(file, read_checkpoint_index(file)) {}

CheckpointReader::CheckpointReader(const std::filesystem::path& file, CheckpointIndex index)
    : file_(file, File::Mode::read), index_(std::move(index)) {}

CheckpointHeader CheckpointReader::header() const {
  CheckpointHeader header{.step = index_.step,
                          .deck = deck_from_text(text(deck_path)),
                          .decay_end = index_.decay_end,
                          .data_fingerprint = text(fingerprint_path),
                          .plan = text(plan_path),
                          .provenance = text(provenance_path),
                          .moments_start = index_.moments_start};
  if (has(best_path)) header.best = best_from_text(text(best_path));
  if (has(milestones_path)) header.milestones = numbers_in_text<std::set<int64_t>>(text(milestones_path));
  if (has(normalization_path)) header.normalization = text(normalization_path);
  if (has(branch_path)) header.branched_from = text(branch_path);
  DataRecord& data = header.data;
  if (has(position_path)) std::istringstream(text(position_path)) >> data.position.emplace() >> data.samples;
  if (has(shuffle_path)) std::istringstream(text(shuffle_path)) >> data.run_length >> data.runs_in_window;
  data.run_length = std::clamp<int64_t>(data.run_length, 1, INT32_MAX);
  data.runs_in_window = std::clamp<int64_t>(data.runs_in_window, 1, INT32_MAX);
  if (has(file_hashes_path)) data.files = hashes_from_text(text(file_hashes_path));
  if (has(held_out_path)) data.held_out = names_from_text(text(held_out_path));
  if (has(entries_path)) data.entry_starts = numbers_in_text<std::vector<int64_t>>(text(entries_path));
  data.truncates_text = has(packing_path) || !data.position;
  if (has(trend_path)) header.trend = trend_from_text(text(trend_path));
  if (has(init_path)) header.init_fingerprint = text(init_path);
  if (has(overrides_path)) header.overrides = names_from_text(text(overrides_path));
  if (!data.position) header.overrides = {"checkpoint.keep"};
  if (has(base_path)) header.base = text(base_path);
  if (has(tokens_path)) std::istringstream(text(tokens_path)) >> header.tokens_seen.emplace();
  if (has(plateau_path)) {
    Plateau& plateau = header.plateau.emplace();
    std::istringstream(text(plateau_path)) >> plateau.lowest_loss >> plateau.validations >> plateau.data_fingerprint;
  }
  std::istringstream maxima(has(maxima_path) ? text(maxima_path) : "");
  for (std::string name; maxima >> name;) maxima >> header.fp8_maxima[name];
  if (Origin& origin = header.origin; has(origin_path)) {
    std::istringstream stream(text(origin_path));
    stream >> std::quoted(origin.weights) >> std::quoted(origin.base) >> std::quoted(origin.base_fingerprint);
  }
  for (const StoredTensor& list : index_.members(references_group))
    header.references[list.name] = numbers_from<float>(text(references_group + list.name));
  for (const StoredTensor& file : index_.members(model_files_group)) {
    header.model_files[file.name] = text(model_files_group + file.name);
  }
  return header;
}

void CheckpointReader::read_block(const StoredArray& array, size_t number, std::span<std::byte> bytes) const {
  const int64_t offset = array.offset + index_.block(array, number).begin;
  file_.read(offset, bytes);
  if (checksum(bytes) != array.checksums[number]) {
    refuse("{}: {} is damaged: the checksum of block {} (bytes {} to {} of the file) does not hold",
           file_.path().string(), array.path, number, offset, offset + std::ssize(bytes) - 1);
  }
}

std::optional<std::filesystem::path> CheckpointReader::base_file() const {
  if (!has(base_path)) return std::nullopt;
  std::error_code error;
  const std::filesystem::path name = std::filesystem::path(text(base_path)).filename();
  // A link to a checkpoint has its base beside the link's target.
  for (const std::filesystem::path& own : {file_.path(), canonical(file_.path(), error)}) {
    if (exists(own.parent_path() / name, error)) return own.parent_path() / name;
  }
  refuse("{}: holds LoRA adapters, and their frozen base, {}, is not in the same folder. {}", file_.path().string(),
         name.string(), lost_base_advice);
}

void CheckpointReader::read(const std::string& path, int64_t first, std::span<float> values) const {
  const StoredArray& array = find(path);
  const int64_t block_elements = index_.block_bytes / int64_t{sizeof(float)};
  while (!values.empty()) {
    const int64_t number = first / block_elements, within = first % block_elements;
    if (kept_block_ != std::pair(&array, number)) {
      kept_block_ = {};
      kept_values_.resize(index_.block(array, number).size() / sizeof(float));
      read_block(array, number, std::as_writable_bytes(std::span(kept_values_)));
      kept_block_ = {&array, number};
    }
    const int64_t count = std::min(std::ssize(values), std::ssize(kept_values_) - within);
    if (count <= 0) fail("{}: {} has no element {}", file_.path().string(), path, first);
    std::copy_n(kept_values_.begin() + within, count, values.begin());
    values = values.subspan(count);
    first += count;
  }
}

void CheckpointReader::verify(int part, int parts) const {
  std::vector<std::byte> staging(index_.block_bytes);
  int64_t turn = 0;
  for (const StoredArray& array : index_.arrays) {
    for (size_t number = 0; number < array.checksums.size(); ++number) {
      if (turn++ % parts == part)
        read_block(array, number, std::span(staging).first(index_.block(array, number).size()));
    }
  }
}

bool CheckpointReader::has(const std::string& path) const {
  return std::ranges::count(index_.arrays, path, &StoredArray::path) > 0;
}

const StoredArray& CheckpointReader::find(const std::string& path) const {
  const auto found = std::ranges::find(index_.arrays, path, &StoredArray::path);
  if (found == index_.arrays.end()) refuse("{}: is damaged: {} is missing", file_.path().string(), path);
  return *found;
}

std::string CheckpointReader::text(const std::string& path) const {
  const StoredArray& array = find(path);
  std::string contents(array.bytes(), '\0');
  for (size_t number = 0; number < array.checksums.size(); ++number) {
    const Range block = index_.block(array, number);
    read_block(array, number, std::as_writable_bytes(std::span(contents)).subspan(block.begin, block.size()));
  }
  return contents;
}

std::map<std::string, std::string> header_texts(const CheckpointHeader& header) {
  std::map<std::string, std::string> texts{{deck_path, deck_to_text(header.deck)},
                                           {fingerprint_path, header.data_fingerprint},
                                           {plan_path, header.plan},
                                           {provenance_path, header.provenance}};
  if (header.best) texts[best_path] = best_to_text(*header.best);
  if (!header.milestones.empty()) texts[milestones_path] = fmt::format("{}", fmt::join(header.milestones, " "));
  if (!header.normalization.empty()) texts[normalization_path] = header.normalization;
  if (!header.branched_from.empty()) texts[branch_path] = header.branched_from;
  if (const DataRecord& data = header.data; data.position) {
    texts[position_path] = fmt::format("{} {}", *data.position, data.samples);
    if (data.run_length > 1) texts[shuffle_path] = fmt::format("{} {}", data.run_length, data.runs_in_window);
    if (!data.files.empty()) texts[file_hashes_path] = hashes_to_text(data.files);
    if (!data.held_out.empty()) texts[held_out_path] = names_to_text(data.held_out);
    if (!data.entry_starts.empty()) texts[entries_path] = fmt::format("{}", fmt::join(data.entry_starts, " "));
    if (data.truncates_text) texts[packing_path] = "documents";
    if (!header.overrides.empty()) texts[overrides_path] = names_to_text(header.overrides);
  }
  if (header.trend.steps > 0) texts[trend_path] = trend_to_text(header.trend);
  if (!header.init_fingerprint.empty()) texts[init_path] = header.init_fingerprint;
  if (!header.base.empty()) texts[base_path] = header.base;
  if (header.tokens_seen) texts[tokens_path] = std::to_string(*header.tokens_seen);
  for (const auto& [name, largest] : header.fp8_maxima) texts[maxima_path] += fmt::format("{} {}\n", name, largest);
  if (const std::optional<Plateau>& plateau = header.plateau) {
    texts[plateau_path] =
        fmt::format("{} {} {}", plateau->lowest_loss, plateau->validations, plateau->data_fingerprint);
  }
  if (const Origin& origin = header.origin; !origin.weights.empty())
    texts[origin_path] = names_to_text({origin.weights, origin.base, origin.base_fingerprint});
  for (const auto& [key, values] : header.references) texts[references_group + key] = string_of<float>(values);
  for (const auto& [name, contents] : header.model_files) texts[model_files_group + name] = contents;
  return texts;
}

CheckpointHeader read_checkpoint_header(const std::filesystem::path& file) { return CheckpointReader(file).header(); }

}  // namespace tessera
