#include "tessera/data/token_data.hpp"

#include <xxhash.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "packed_rows.hpp"
#include "preference_pairs.hpp"
#include "tessera/core/arithmetic.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"
#include "tessera/kernels/step_values.hpp"
#include "tessera/storage/spread_windows.hpp"
#include "token_packing.hpp"

namespace tessera {
namespace {

// Checkpoints store the hashes, so these and the hashing below can never change.
constexpr int64_t file_windows = 8;
constexpr int64_t file_window = 4096;

struct Window {
  std::vector<int64_t> tokens;
  std::vector<uint8_t> scored;

  Window(TokenStream& stream, int64_t first, int64_t count) : tokens(count), scored(count) {
    stream.read(first, tokens, scored);
  }
};

uint64_t hash_tokens(TokenStream& stream, std::span<const Range> windows, uint64_t hash) {
  for (const Range range : windows) {
    const Window window(stream, range.begin, range.size());
    hash = XXH64(window.tokens.data(), range.size() * sizeof(int64_t), hash);
    hash = XXH64(window.scored.data(), range.size(), hash);
  }
  return hash;
}

// Stops at the first scored target, so only data that has none is read whole.
bool has_scored_target(TokenStream& stream, const TokenSamples& samples) {
  if (!std::ranges::all_of(stream.parts(), &TokenStream::Part::masked)) return true;
  for (int64_t sample = 0; sample < samples.samples(); ++sample) {
    for (const Range tokens : samples.documents_of(sample)) {
      if (stream.has_scored_target(tokens)) return true;
    }
  }
  return false;
}

template <class Work>
auto under_key(const std::string& key, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.status(), fmt::format("{}: {}", key, error.what()));
  }
}

}  // namespace

struct TokenData::Stream {
  TokenRequest request;
  TokenStream files;
  std::unique_ptr<TokenSamples> samples;
  PackedRows* packed = nullptr;

  Stream(const TokenRequest& given, const FileSurvey& survey)
      : request(given), files(survey.files.empty() ? FileSurvey{surveyor(given).list()} : survey, given) {
    if (request.pairs) {
      samples = std::make_unique<PreferencePairs>(files, request);
    } else if (request.packing == Packing::packed) {
      auto rows = std::make_unique<PackedRows>(files, request);
      packed = rows.get();
      samples = std::move(rows);
    } else {
      samples = std::make_unique<TokenPacking>(files, request);
    }
  }

  bool has_positions() const { return request.pairs || packed != nullptr; }

  void require_samples() {
    const std::string& key = request.key;
    const std::string& first = request.patterns.front();
    const bool several = request.patterns.size() > 1;
    if (samples->samples() == 0 && request.split.fraction > 0) {
      refuse("data.validation_fraction is {}, which leaves no sample of {}{} for {} ({})", request.split.fraction,
             first, several ? " and the rest" : "", request.split.validation ? "validation" : "training",
             samples->summary());
    }
    if (samples->samples() == 0 && has_positions())
      refuse("{}: {}{} gives no sample ({})", key, first, several ? " with the rest" : "", samples->summary());
    if (samples->samples() == 0) {
      refuse("{}: {}{} has {} tokens, but one sample needs data.sequence_length + 1 = {}", key, first,
             several ? " with the rest" : "", files.size(), request.sequence_length + 1);
    }
    if (!has_scored_target(files, *samples)) {
      refuse("{}: no target of {}{} is scored: /loss_mask is 0 wherever the samples reach ({}). {}", key, first,
             several ? " and the rest" : "", samples->summary(),
             "Check the mask, or raise data.sequence_length if the replies lie past it");
    }
  }

  // Returns the number of scored targets.
  int64_t read(Range range, std::span<int32_t> inputs, std::span<int32_t> targets) {
    const Window window(files, range.begin, range.size());
    const auto bad = std::ranges::find_if(window.tokens, [&](int64_t token) { return token >= request.vocab_size; });
    if (bad != window.tokens.end()) {
      const int64_t position = range.begin + (bad - window.tokens.begin());
      const TokenStream::Part& part = files.part_at(position);
      refuse("{}: the token at offset {} is {}, outside the vocabulary of 0 to {}; {}", part.file.string(),
             position - part.start, *bad, request.vocab_size - 1,
             part.format == DataFormat::text ? "each byte of text is a token, so set model.vocab_size to 256"
                                             : "check model.vocab_size, data.format and the tokenizer");
    }
    int64_t scored = 0;
    for (int64_t i = 0; i + 1 < range.size(); ++i) {
      inputs[i] = static_cast<int32_t>(window.tokens[i]);
      targets[i] = window.scored[i + 1] != 0 ? static_cast<int32_t>(window.tokens[i + 1]) : unscored;
      scored += window.scored[i + 1] != 0 ? 1 : 0;
    }
    return scored;
  }

  // Lays the documents end to end in one sequence of the batch's feeds, and pads it.
  int64_t fill_sequence(std::span<const Range> documents, Batch& batch, int64_t sequence) {
    const int64_t length = request.sequence_length;
    const auto rest_of = [&](const char* feed, int64_t first) {
      return std::span(batch.feed<int32_t>(feed)).subspan(sequence * length + first, length - first);
    };
    int64_t first = 0, scored = 0;
    const auto number_from = [&](int64_t count) {
      if (has_positions())
        std::ranges::copy(std::views::iota(0, static_cast<int32_t>(count)), rest_of("positions", first).begin());
    };
    for (const Range document : documents) {
      const int64_t inputs = std::max<int64_t>(document.size() - 1, 0);
      scored += read(document, rest_of("tokens", first), rest_of("targets", first));
      number_from(inputs);
      std::ranges::fill(rest_of("real_tokens", first).first(inputs), 1);
      batch.tokens += inputs;
      batch.attended += inputs * (inputs + 1) / 2;
      first += inputs;
    }
    number_from(length - first);
    return scored;
  }
};

FileSurveyor TokenData::surveyor(const TokenRequest& request) {
  return {[&request] { return expand_token_patterns(request.patterns, request.format); },
          [&request](const std::filesystem::path& file) { return TokenStream::survey(file, request); }};
}

TokenData::TokenData(const TokenRequest& request, const FileSurvey& survey) {
  if (request.patterns.empty()) refuse("{} is missing; name files or glob patterns", request.key);
  stream_ = under_key(request.key, [&] { return std::make_unique<Stream>(request, survey); });
  if (!request.counts_later) settle(count_rows(0, 1));
}

TokenData::~TokenData() = default;

std::vector<int64_t> TokenData::count_rows(int part, int parts) const {
  if (stream_->packed == nullptr) return {};
  return under_key(stream_->request.key, [&] { return stream_->packed->count(part, parts); });
}

void TokenData::settle(std::span<const int64_t> counts) {
  if (stream_->packed != nullptr) stream_->packed->settle(counts);
  stream_->require_samples();
}

int64_t TokenData::row_length() const { return stream_->request.sequence_length * (stream_->request.pairs ? 2 : 1); }
int64_t TokenData::tokens() const { return stream_->files.size(); }
int64_t TokenData::samples() const { return stream_->samples->samples(); }
bool TokenData::has_documents() const {
  return std::ranges::any_of(stream_->files.parts(), &TokenStream::Part::by_documents);
}

std::string TokenData::fingerprint() const {
  uint64_t of_lengths = 0;
  if (has_documents()) {
    survey_lengths(stream_->files, [&](std::span<const int64_t> lengths) {
      of_lengths = XXH64(lengths.data(), lengths.size_bytes(), of_lengths);
    });
  }
  const std::vector<Range> windows = spread_windows({0, tokens()}, fingerprint_windows, fingerprint_window);
  std::vector<int64_t> boundaries;
  size_t next_file = 0;
  for (const int64_t count : stream_->request.entry_files) {
    next_file += count;
    if (next_file < stream_->files.parts().size()) boundaries.push_back(stream_->files.parts()[next_file].start);
  }
  return fmt::format("{}-{:016x}{}", tokens(), hash_tokens(stream_->files, windows, of_lengths),
                     stream_->request.split.fingerprint(boundaries));
}

uint64_t TokenData::hash(Range items) const {
  return hash_tokens(stream_->files, spread_windows(items, file_windows, file_window), 0);
}

std::vector<DataFile> TokenData::files() const {
  std::vector<DataFile> all;
  for (const auto& part : stream_->files.parts())
    all.push_back({part.file, {part.start, part.start + part.size}, part.seams});
  return all;
}

std::vector<DataFormat> TokenData::formats() const {
  std::vector<DataFormat> all;
  for (const auto& part : stream_->files.parts()) all.push_back(part.format);
  return all;
}

std::string TokenData::summary() const {
  const double fraction = stream_->request.split.fraction;
  return fmt::format("{} tokens{} in {}", format_count(static_cast<double>(tokens())),
                     fraction > 0 ? fmt::format(", of which {:.3g}% are held out, and the rest", 100 * fraction) : "",
                     stream_->samples->summary());
}

std::string TokenData::describe_padding() const { return stream_->samples->describe_padding(); }

int64_t TokenData::first_sample_from(int64_t item) const {
  const auto all = std::views::iota(int64_t{0}, samples());
  const auto starts_earlier = [&](int64_t sample) {
    return stream_->samples->documents_of(sample).front().begin < item;
  };
  return std::ranges::partition_point(all, starts_earlier) - all.begin();
}

Batch TokenData::padding(int64_t rows) const {
  const int64_t size = rows * row_length();
  Batch batch{.feeds = {{"tokens", std::vector<int32_t>(size)}, {"targets", std::vector<int32_t>(size, unscored)}}};
  batch.feeds["real_tokens"] = std::vector<int32_t>(size);
  if (stream_->request.pairs) batch.feeds["scored"] = std::vector<int32_t>(rows, unscored);
  if (!stream_->has_positions()) return batch;
  batch.feeds["positions"] = std::vector<int32_t>(size);
  for (int64_t sequence = 0; sequence < size / stream_->request.sequence_length; ++sequence)
    stream_->fill_sequence({}, batch, sequence);
  return batch;
}

void TokenData::fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const {
  for (const auto& [sample, batch, row] : slots) {
    if (stop.stop_requested()) return;
    const std::vector<Range> documents = stream_->samples->documents_of(sample);
    if (!stream_->request.pairs) {
      batch->scored += stream_->fill_sequence(documents, *batch, row);
      continue;
    }
    for (const int half : {0, 1}) stream_->fill_sequence(std::span(documents).subspan(half, 1), *batch, 2 * row + half);
    batch->feed<int32_t>("scored")[row] = 0;
    ++batch->scored;
  }
}

}  // namespace tessera
