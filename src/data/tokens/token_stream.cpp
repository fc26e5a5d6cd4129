#include "token_stream.hpp"

#include <algorithm>
#include <array>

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

}  // namespace

TokenStream::TokenStream(std::span<const std::filesystem::path> files, const TokenRequest& request)
    : most_open_(open_file_allowance()),
      cache_share_(cache_budget / std::clamp<int64_t>(std::ssize(files), 1, most_open_)) {
  for (const std::filesystem::path& file : files) {
    Part part{.file = file, .format = identify_token_format(file, request.format), .start = size()};
    part.first_document = documents();
    const auto reader = open_token_reader(file, part.format, 0);
    reader->survey();
    if (part.format == DataFormat::megatron) {
      part.file.replace_extension(".bin");
      part.stamps.emplace_back(std::filesystem::path(file).replace_extension(".idx"));
    }
    part.stamps.emplace_back(part.file);
    part.size = reader->size();
    part.seams = reader->seams();
    part.masked = reader->has_mask();
    require_objective(*reader, part.file, request.pairs);
    const Packing packing = request.packing;
    part.by_documents = packing == Packing::documents || packing == Packing::packed ||
                        (packing == Packing::automatic && part.masked && reader->has_documents());
    if (part.by_documents || (request.split.fraction > 0 && reader->has_documents()))
      part.documents = count_documents(*reader, part.file, packing);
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
