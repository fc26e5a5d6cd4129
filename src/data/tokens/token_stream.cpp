#include "token_stream.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/core/units.hpp"
#include "tessera/storage/open_file_allowance.hpp"

namespace tessera {
namespace {

// For decompressed chunks, over all open files.
constexpr int64_t cache_budget = 256 * MiB;

// Refuses a file with no documents.
int64_t count_documents(const TokenReader& reader, const std::filesystem::path& file, Packing packing) {
  if (!reader.has_documents()) {
    refuse(
        "{}: does not say where its documents start, which data.packing = {} needs; use HDF5 with "
        "/document_offsets or a Megatron pair, or set data.packing to stream",
        file.string(), packing == Packing::packed ? "packed" : "documents");
  }
  const auto index = reader.open_documents();
  std::array<int64_t, 1> length{};
  for (const int64_t end : {int64_t{0}, index->documents() - 1}) {
    read_document_lengths(*index, reader.size(), end, length);
  }
  return index->documents();
}

void require_objective(const TokenReader& reader, const std::filesystem::path& file, bool pairs) {
  if (reader.holds_pairs() && !pairs) {
    refuse("{}: holds preference pairs, whose rejected replies must not be imitated; set train.objective = dpo",
           file.string());
  }
  if (!pairs) return;
  if (!reader.holds_pairs() || !reader.has_mask() || !reader.has_documents() ||
      reader.open_documents()->documents() % 2 != 0) {
    refuse(
        "{}: does not hold the preference pairs that train.objective = dpo needs; make it with prepare_text.py from "
        "records with prompt, chosen and rejected",
        file.string());
  }
}

std::vector<uint8_t> mask_of(TokenStream& stream, int64_t first, int64_t count) {
  std::vector<int64_t> tokens(count);
  std::vector<uint8_t> scored(count);
  stream.read(first, tokens, scored);
  return scored;
}

// Detects uint32 tokens read as uint16: with a small vocabulary every upper half is 0, and passes all other checks.
void refuse_wider_tokens(TokenReader& reader, const std::filesystem::path& file) {
  constexpr int64_t looked_at = 256;
  if (reader.size() < looked_at) return;
  std::array<int64_t, looked_at> tokens{};
  std::array<uint8_t, looked_at> scored{};
  reader.read(0, tokens, scored);
  for (size_t i = 1; i < tokens.size(); i += 2) {
    if (tokens.at(i) != 0) return;
  }
  if (std::ranges::max(tokens) == 0) return;
  refuse(
      "{}: every second token at its start is 0, as when uint32 tokens are read as uint16; set data.format to uint32",
      file.string());
}

// The last holds the tokens.
std::vector<std::filesystem::path> files_of(const std::filesystem::path& file, DataFormat format) {
  if (format != DataFormat::megatron) return {file};
  return {std::filesystem::path(file).replace_extension(".idx"), std::filesystem::path(file).replace_extension(".bin")};
}

struct TokenFindings {
  DataFormat format{};
  int64_t size = 0, documents = 0;
  bool masked = false, by_documents = false;
  std::set<int64_t> seams;
  std::vector<FileStamp::Contents> contents;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenFindings, format, size, documents, masked, by_documents, seams, contents)

}  // namespace

std::string TokenStream::survey(const std::filesystem::path& file, const TokenRequest& request) {
  TokenFindings found{.format = identify_token_format(file, request.format)};
  const auto reader = open_token_reader(file, found.format, 0);
  reader->survey();
  const std::vector<std::filesystem::path> files = files_of(file, found.format);
  std::ranges::transform(files, std::back_inserter(found.contents), FileStamp::contents_of);
  found.size = reader->size();
  found.seams = reader->seams();
  found.masked = reader->has_mask();
  require_objective(*reader, files.back(), request.pairs);
  const Packing packing = request.packing;
  found.by_documents = packing == Packing::documents || packing == Packing::packed ||
                       (packing == Packing::automatic && found.masked && reader->has_documents());
  if (found.by_documents || (request.split.fraction > 0 && reader->has_documents()))
    found.documents = count_documents(*reader, files.back(), packing);
  if (found.format == DataFormat::uint16) refuse_wider_tokens(*reader, file);
  return nlohmann::json(found).dump();
}

TokenStream::TokenStream(const FileSurvey& files, const TokenRequest& request)
    : most_open_(open_file_allowance()),
      cache_share_(cache_budget / std::clamp<int64_t>(std::ssize(files.files), 1, most_open_)) {
  for (size_t index = 0; index < files.files.size(); ++index) {
    const std::filesystem::path& file = files.files[index];
    const TokenFindings found = nlohmann::json::parse(files.has(index) ? files.findings[index] : survey(file, request));
    const std::vector<std::filesystem::path> own = files_of(file, found.format);
    Part part{.file = own.back(),
              .format = found.format,
              .start = size(),
              .size = found.size,
              .masked = found.masked,
              .by_documents = found.by_documents,
              .first_document = documents(),
              .documents = found.documents,
              .seams = found.seams};
    for (size_t stamp = 0; stamp < own.size(); ++stamp) part.stamps.emplace_back(own[stamp], found.contents.at(stamp));
    checked_add(part.start, part.size);
    checked_add(part.first_document, part.documents);
    parts_.push_back(std::move(part));
    heartbeat();
  }
}

const TokenStream::Part& TokenStream::part_at(int64_t position) const {
  return *std::prev(std::ranges::upper_bound(parts_, position, {}, &Part::start));
}

void TokenStream::read(int64_t first, std::span<int64_t> tokens, std::span<uint8_t> scored) {
  const int64_t count = std::ssize(tokens);
  if (first < 0 || first > size() - count) fail("tokens {} to {} were asked for, of {}", first, first + count, size());
  const std::lock_guard held(mutex_);
  for (int64_t done = 0; done < count;) {
    const Part& part = part_at(first + done);
    const int64_t offset = first + done - part.start;
    const int64_t length = std::min(count - done, part.size - offset);
    with(part, [&](const OpenPart& opened) {
      opened.reader->read(offset, tokens.subspan(done, length), scored.subspan(done, length));
    });
    done += length;
    heartbeat();
  }
}

int64_t TokenStream::read_lengths(int64_t first, std::span<int64_t> lengths) {
  const int64_t count = std::ssize(lengths);
  if (first < 0 || first > documents() - count) {
    fail("documents {} to {} were asked for, of {}", first, first + count, documents());
  }
  const std::lock_guard held(mutex_);
  int64_t start = 0;
  for (int64_t done = 0; done < count;) {
    const Part& part = *std::prev(std::ranges::upper_bound(parts_, first + done, {}, &Part::first_document));
    const int64_t document = first + done - part.first_document;
    const int64_t here = std::min(count - done, part.documents - document);
    with(part, [&](const OpenPart& opened) {
      const int64_t offset = read_document_lengths(*opened.index, part.size, document, lengths.subspan(done, here));
      if (done == 0) start = part.start + offset;
    });
    done += here;
    heartbeat();
  }
  return start;
}

Range TokenStream::tokens_of(Range documents) {
  std::array<int64_t, 1> length{};
  const int64_t first = read_lengths(documents.begin, length);
  const int64_t last = documents.size() > 1 ? read_lengths(documents.end - 1, length) : first;
  return {first, last + length[0]};
}

bool TokenStream::has_scored_target(Range tokens) {
  return tokens.size() >= 2 && std::ranges::max(mask_of(*this, tokens.begin + 1, tokens.size() - 1)) != 0;
}

bool TokenStream::is_text(int64_t start, int64_t length) {
  return !part_at(start).masked || std::ranges::min(mask_of(*this, start + 1, std::min<int64_t>(length, 256))) != 0;
}

void TokenStream::with(const Part& part, const std::function<void(const OpenPart&)>& work) {
  const auto require_unchanged = [&] { std::ranges::for_each(part.stamps, &FileStamp::require_unchanged); };
  try {
    work(open(part));
  } catch (const Error&) {
    require_unchanged();
    throw;
  }
  require_unchanged();
}

const TokenStream::OpenPart& TokenStream::open(const Part& part) {
  const auto found = std::ranges::find(open_, &part, &OpenPart::part);
  if (found != open_.end()) {
    open_.splice(open_.begin(), open_, found);
  } else {
    auto reader = open_token_reader(part.file, part.format, cache_share_);
    if (reader->size() != part.size) {
      refuse("{}: had {} tokens when the job began and has {} now; data must not change during a run",
             part.file.string(), part.size, reader->size());
    }
    auto index = part.documents > 0 ? reader->open_documents() : nullptr;
    if (part.documents > 0 && (!index || index->documents() != part.documents)) {
      refuse("{}: no longer has the {} documents that it had when the job began; data must not change during a run",
             part.file.string(), part.documents);
    }
    open_.push_front({&part, std::move(reader), std::move(index)});
    close_least_used();
  }
  return open_.front();
}

void TokenStream::close_least_used() {
  int64_t cached = 0;
  for (const auto& entry : open_) cached += entry.reader->cache_bytes();
  // Two stay open whatever they hold, for a sample that lies across both.
  while (std::ssize(open_) > most_open_ || (cached > cache_budget && open_.size() > 2)) {
    cached -= open_.back().reader->cache_bytes();
    open_.pop_back();
  }
}

}  // namespace tessera
