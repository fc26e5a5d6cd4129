#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tessera/data/data_source.hpp"
#include "tessera/deck/settings.hpp"

namespace tessera {

// Token files joined into one stream and read in place. docs/reference/data.md says how it is cut into samples.
class TokenData : public DataSource {
 public:
  // `key` is the deck key that holds the patterns, for messages. Refuses data with no sample or no scored target.
  TokenData(const std::string& key, std::span<const std::string> patterns, DataFormat format, int64_t sequence_length,
            int64_t vocab_size, Packing packing = Packing::automatic);
  ~TokenData() override;

  int64_t sequence_length() const;
  int64_t tokens() const;
  // Whether the packing goes by the documents of any file.
  bool has_documents() const;
  // Of each of files(); never auto.
  std::vector<DataFormat> formats() const;

  // Targets that the loss mask hides become `unscored`. A token outside the vocabulary is refused.
  void read(int64_t sample, std::span<int32_t> inputs, std::span<int32_t> targets) const;

  int64_t samples() const override;
  std::string fingerprint() const override;
  std::vector<DataFile> files() const override;
  uint64_t hash(Range items) const override;
  // With documents, it says how many lose their end, and how many tokens that is.
  std::string summary() const override;
  // "tokens" and "targets", both [rows, sequence]. A target is `unscored` where it is masked.
  Batch padding(int64_t rows) const override;
  void fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const override;

 private:
  struct Stream;
  std::unique_ptr<Stream> stream_;
};

}  // namespace tessera
