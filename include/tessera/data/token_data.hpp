#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tessera/data/data_source.hpp"
#include "tessera/data/file_survey.hpp"
#include "tessera/data/held_out.hpp"
#include "tessera/deck/settings.hpp"

namespace tessera {

struct TokenRequest {
  std::string key;  // The deck key that holds the patterns, for messages.
  std::vector<std::string> patterns;
  DataFormat format{};
  int64_t sequence_length = 0, vocab_size = 0;
  Packing packing{};
  bool pairs = false;  // For DPO.
  // How many files each entry of the list has, if entries are to share no packed row and be split on their own.
  std::vector<int64_t> entry_files;
  DataSplit split;
  bool counts_later = false;  // See count_rows.
};

// Token files joined into one stream and read in place. docs/reference/data.md says how it is cut into samples.
class TokenData : public DataSource {
 public:
  // Refuses data with no sample or no scored target. Without a survey it makes its own.
  explicit TokenData(const TokenRequest& request, const FileSurvey& survey = {});
  // The request must outlive it.
  static FileSurveyor surveyor(const TokenRequest& request);
  ~TokenData() override;

  // Counting packed rows reads every document's length, so ranks share that work. With `counts_later`, the sum of the
  // counts of all parts must go to `settle` before any other use.
  std::vector<int64_t> count_rows(int part, int parts) const;
  void settle(std::span<const int64_t> counts);

  // Of a sample: data.sequence_length, or twice that for a pair.
  int64_t row_length() const;
  int64_t tokens() const;
  // Whether the packing goes by the documents of any file.
  bool has_documents() const;
  // Of each of files(); never auto.
  std::vector<DataFormat> formats() const;

  int64_t samples() const override;
  std::string fingerprint() const override;
  std::vector<DataFile> files() const override;
  uint64_t hash(Range items) const override;
  // With documents, it says how many lose their end, and how many tokens that is.
  std::string summary() const override;
  std::string describe_padding() const override;
  int64_t first_sample_from(int64_t item) const override;
  // "tokens" and "targets", both [rows, row_length]. A target is `unscored` where it is masked. Packed rows and pairs
  // have "positions" too, which start from 0 in each document and in the padding. Each of a pair has half its row, and
  // "scored" has a 0 for each row that holds a pair. A token outside the vocabulary is refused.
  Batch padding(int64_t rows) const override;
  void fill(std::span<const BatchSlot> slots, const std::stop_token& stop) const override;

 private:
  struct Stream;
  std::unique_ptr<Stream> stream_;
};

}  // namespace tessera
