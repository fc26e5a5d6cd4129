#include <hdf5.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "tessera/core/error.hpp"
#include "tessera/data/token_file.hpp"
#include "tessera/data/token_reader.hpp"
#include "tessera/storage/hdf5_array.hpp"

namespace tessera {
namespace {

using hdf5::Handle;

// A one-dimensional dataset. Whoever opens one holds HDF5's lock.
class Column {
 public:
  Column(const Handle& file, const std::string& path, const std::string& name, int64_t cache_bytes,
         hdf5::Reading reading = hdf5::Reading::values)
      : array_(file, path, name, reading) {
    const Shape& shape = array_.shape();
    if (shape.size() != 1) refuse("{} has shape {}; it must be one-dimensional", what(), describe(shape));
    if (size() <= 0) refuse("{} is empty", what());
    if (!array_.storage().chunk.empty()) size_chunk_cache(file, cache_bytes);
  }

  const std::string& what() const { return array_.what(); }
  int64_t size() const { return array_.shape().front(); }
  int64_t cache_bytes() const { return cache_bytes_; }
  bool holds_integers() const {
    return H5Tget_class(array_.type().id()) == H5T_INTEGER && H5Tget_size(array_.type().id()) <= sizeof(int64_t);
  }
  void survey() const { array_.survey(); }
  std::set<int64_t> seams() const { return array_.seams(); }

  std::vector<double> read(int64_t first, int64_t count) const {
    std::vector<double> values(count);
    array_.read({first}, {count}, values);
    if (const auto bad = std::ranges::find_if(values, [](double value) { return !std::isfinite(value); });
        bad != values.end()) {
      refuse("{}: the entry at offset {} is {}; write it, or shorten the dataset", what(),
             first + (bad - values.begin()), hdf5::describe_non_finite(*bad));
    }
    return values;
  }

 private:
  // Plain chunks get no cache, so that HDF5 reads only the part that is asked for. Compressed ones are read whole.
  void size_chunk_cache(const Handle& file, int64_t allowance) {
    const int64_t chunk = array_.storage().chunk.front();
    const int64_t chunk_bytes = chunk * static_cast<int64_t>(H5Tget_size(array_.type().id()));
    const int64_t all_chunks = (size() - 1) / chunk + 1;
    // Two at least, for a sample that lies across a boundary.
    const int64_t slots = std::min(all_chunks, std::clamp<int64_t>(allowance / chunk_bytes, 2, 1 << 16));
    cache_bytes_ = array_.storage().filtered ? slots * chunk_bytes : 0;
    array_.set_chunk_cache(file, slots, cache_bytes_);
  }

  hdf5::Array array_;
  int64_t cache_bytes_ = 0;
};

// Beyond 2^53 a double no longer tells integers apart.
bool is_whole(double value) {
  return std::abs(value) < 0x1p53 && static_cast<double>(static_cast<int64_t>(value)) == value;
}

class Hdf5Documents : public DocumentIndex {
 public:
  Hdf5Documents(const Handle& file, const std::string& path, int64_t cache_bytes)
      : offsets_(file, path, "/document_offsets", cache_bytes) {
    if (!offsets_.holds_integers() || offsets_.size() < 2) {
      refuse("{} must hold integers: where each document starts, and then the number of tokens", offsets_.what());
    }
  }

  std::string name() const override { return offsets_.what(); }
  int64_t documents() const override { return offsets_.size() - 1; }
  void read_starts(int64_t first, std::span<int64_t> starts) const override {
    const std::vector<double> values = offsets_.read(first, std::ssize(starts));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (!is_whole(values[i]))
        refuse("{}: document offset {} is {}, which is no token's", name(), first + i, values[i]);
      starts[i] = static_cast<int64_t>(values[i]);
    }
  }

 private:
  Column offsets_;
};

class Hdf5Tokens : public TokenReader {
 public:
  Hdf5Tokens(Handle opened, const std::string& path, bool masked, int64_t cache_bytes)
      : file_(std::move(opened)),
        path_(path),
        offsets_cache_bytes_(cache_bytes / 8),
        tokens_(file_, path, "/tokens", masked ? cache_bytes / 2 : cache_bytes) {
    if (!tokens_.holds_integers()) {
      refuse("{} does not hold integers; store it as uint16, uint32 or another integer type", tokens_.what());
    }
    if (!masked) return;
    const Column& mask = mask_.emplace(file_, path, "/loss_mask", cache_bytes / 2, hdf5::Reading::loss_mask);
    if (mask.size() != tokens_.size()) {
      refuse("{} has {} entries, but must have one for each of the {} tokens", mask.what(), mask.size(),
             tokens_.size());
    }
  }

  int64_t size() const override { return tokens_.size(); }
  int64_t cache_bytes() const override { return tokens_.cache_bytes() + (mask_ ? mask_->cache_bytes() : 0); }

  void survey() const override {
    tokens_.survey();
    if (mask_) mask_->survey();
  }

  void read(int64_t first, std::span<int64_t> tokens, std::span<uint8_t> scored) const override {
    const std::vector<double> values = tokens_.read(first, std::ssize(tokens));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (values[i] < 0 || !is_whole(values[i])) {
        refuse("{}: the token at offset {} is {}, which is outside every vocabulary{}", tokens_.what(), first + i,
               values[i], values[i] < 0 ? "; to leave a token unscored, keep it and put 0 in /loss_mask" : "");
      }
      tokens[i] = static_cast<int64_t>(values[i]);
    }
    if (mask_) {
      read_mask(*mask_, first, scored);
    } else {
      std::ranges::fill(scored, 1);
    }
  }

  std::set<int64_t> seams() const override {
    std::set<int64_t> all = tokens_.seams();
    if (mask_) all.merge(mask_->seams());
    return all;
  }

  bool has_mask() const override { return mask_.has_value(); }
  bool has_documents() const override { return hdf5::exists(file_, "/document_offsets", path_); }
  bool holds_pairs() const override { return hdf5::exists(file_, "/pairs", path_); }
  std::unique_ptr<DocumentIndex> open_documents() const override {
    const auto held = hdf5::lock();
    return std::make_unique<Hdf5Documents>(file_, path_, offsets_cache_bytes_);
  }

 private:
  static void read_mask(const Column& mask, int64_t first, std::span<uint8_t> scored) {
    const std::vector<double> values = mask.read(first, std::ssize(scored));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (values[i] < 0 || values[i] != std::floor(values[i])) {
        refuse("{}: the entry at offset {} is {}; write 0 for a token that is not scored, and 1 for one that is",
               mask.what(), first + i, values[i]);
      }
      scored[i] = values[i] != 0 ? 1 : 0;
    }
  }

  Handle file_;
  std::string path_;
  int64_t offsets_cache_bytes_;
  Column tokens_;
  std::optional<Column> mask_;
};

}  // namespace

bool has_hdf5_tokens(const std::filesystem::path& file) {
  return hdf5::exists(hdf5::open_read_only(file), "/tokens", file.string());
}

std::unique_ptr<TokenReader> open_hdf5_tokens(const std::filesystem::path& file, int64_t cache_bytes) {
  const auto held = hdf5::lock();
  const std::string path = file.string();
  Handle opened = hdf5::open_read_only(file);
  if (!hdf5::exists(opened, "/tokens", path)) {
    refuse("{}: has no /tokens; an HDF5 token file holds a one-dimensional integer dataset of that name", path);
  }
  const bool masked = hdf5::exists(opened, "/loss_mask", path);
  return std::make_unique<Hdf5Tokens>(std::move(opened), path, masked, cache_bytes);
}

}  // namespace tessera
