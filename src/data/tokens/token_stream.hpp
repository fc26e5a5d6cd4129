#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "tessera/data/token_data.hpp"
#include "tessera/data/token_reader.hpp"
#include "tessera/storage/file_stamp.hpp"

namespace tessera {

// Token files laid end to end. Only those last used stay open, so any number of them fits. Threads may share one.
class TokenStream {
 public:
  struct Part {
    std::filesystem::path file;
    DataFormat format{};
    int64_t start = 0, size = 0;  // In tokens.
    bool masked = false;
    bool by_documents = false;                  // Whether the packing goes by this file's documents.
    int64_t first_document = 0, documents = 0;  // None, unless it does or the data is split.
    std::vector<FileStamp> stamps;
    std::set<int64_t> seams;
  };

  // Opens and checks a file.
  static std::string survey(const std::filesystem::path& file, const TokenRequest& request);
  // Surveys the files that have no finding.
  TokenStream(const FileSurvey& files, const TokenRequest& request);

  int64_t size() const { return parts_.empty() ? 0 : parts_.back().start + parts_.back().size; }
  const std::vector<Part>& parts() const { return parts_; }
  const Part& part_at(int64_t position) const;
  // As TokenReader::read.
  void read(int64_t first, std::span<int64_t> tokens, std::span<uint8_t> scored);

  // Of the parts that have any.
  int64_t documents() const { return parts_.empty() ? 0 : parts_.back().first_document + parts_.back().documents; }
  // The lengths of documents `first` onwards. It returns where the first begins.
  int64_t read_lengths(int64_t first, std::span<int64_t> lengths);
  // The tokens of consecutive documents.
  Range tokens_of(Range documents);
  bool has_scored_target(Range tokens);
  // A conversation starts with an unscored prompt, and text does not. It looks at up to `length` targets.
  bool is_text(int64_t start, int64_t length);

 private:
  struct OpenPart {
    const Part* part;
    std::unique_ptr<TokenReader> reader;
    std::unique_ptr<DocumentIndex> index;
  };

  // Runs `work` on the part. A file that has been rewritten is refused as such, whatever `work` found in it.
  void with(const Part& part, const std::function<void(const OpenPart&)>& work);
  const OpenPart& open(const Part& part);
  void close_least_used();

  std::vector<Part> parts_;
  int64_t most_open_;
  int64_t cache_share_;
  std::mutex mutex_;
  std::list<OpenPart> open_;  // The last used comes first.
};

}  // namespace tessera
