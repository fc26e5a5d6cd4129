#include <array>

#include "token_flat.hpp"

// Megatron-LM: a .bin file of tokens, and an .idx file with a header and three packed arrays: each sequence's length
// (int32), each sequence's byte offset (int64), and each document's first sequence, then their number (int64).
namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr int64_t index_header_bytes = 34;
constexpr int64_t index_block = int64_t{1} << 16;

struct TokenType {
  uint8_t code;
  int64_t width;
  std::unique_ptr<TokenReader> (*open)(const fs::path&);
};

template <class Token>
constexpr TokenType token_type(uint8_t code) {
  return {code, sizeof(Token), [](const fs::path& path) -> std::unique_ptr<TokenReader> {
            return std::make_unique<FlatTokens<Token>>(path);
          }};
}

constexpr std::array token_types{token_type<uint8_t>(1), token_type<int8_t>(2),  token_type<int16_t>(3),
                                 token_type<int32_t>(4), token_type<int64_t>(5), token_type<uint16_t>(8)};

class Index : public DocumentIndex {
 public:
  explicit Index(const fs::path& path) : file_(path, File::Mode::read), name_(path.string()) {
    const int64_t size = file_.size();
    if (size == 0) refuse("{}: is empty", name_);
    std::string start(std::min<size_t>(size, megatron_signature.size()), '\0');
    file_.read(0, std::as_writable_bytes(std::span(start)));
    if (!megatron_signature.starts_with(start)) {
      refuse(
          "{}: is not a Megatron index, which starts with MMIDIDX; to read the .bin file alone, set data.format to "
          "uint16 or uint32",
          name_);
    }
    if (size < index_header_bytes)
      refuse("{}: is cut short: it has {} bytes, less than a Megatron header", name_, size);
    if (const auto version = value_at<uint64_t>(9); version != 1) {
      refuse("{}: is a Megatron index of version {}; only version 1 is known", name_, version);
    }
    const auto code = value_at<uint8_t>(17);
    type_ = std::ranges::find(token_types, code, &TokenType::code);
    if (type_ == token_types.end()) {
      refuse("{}: its tokens have type code {}, which is not one of Megatron's integer types", name_, int{code});
    }
    require_size(value_at<uint64_t>(18), value_at<uint64_t>(26));
  }

  const TokenType& type() const { return *type_; }
  // Of the .bin file, as the last sequence gives them.
  int64_t token_bytes() const { return token_bytes_; }

  std::string name() const override { return name_; }
  int64_t documents() const override { return boundaries_ - 1; }

  void read_starts(int64_t first, std::span<int64_t> starts) const override {
    const auto sequences = values_at<int64_t>(index_header_bytes + 12 * sequences_ + 8 * first, std::ssize(starts));
    const auto [least, most] = std::ranges::minmax(sequences);
    if (least < 0 || most > sequences_) {
      refuse("{}: is damaged: a document starts with sequence {}, of {}", name_, least < 0 ? least : most, sequences_);
    }
    // One read serves them all, unless the documents have many sequences each.
    const bool dense = most - least <= 16 * std::ssize(starts);
    const std::vector<int64_t> nearby = dense ? offsets(least, most - least + 1) : std::vector<int64_t>();
    for (size_t i = 0; i < starts.size(); ++i) {
      starts[i] = (dense ? nearby[sequences[i] - least] : offsets(sequences[i], 1).front()) / type_->width;
    }
  }

  // The .bin file is read as one stream, so the sequences must fill it in order.
  void verify_sequences(int64_t first, int64_t count) const {
    const auto lengths = values_at<int32_t>(index_header_bytes + 4 * first, count);
    const std::vector<int64_t> starts = offsets(first, count + 1);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t bytes = lengths[i] * type_->width;
      if (bytes < 0 || starts[i] < 0 || starts[i] > token_bytes_ - bytes || starts[i] + bytes != starts[i + 1] ||
          (first + i == 0 && starts[i] != 0)) {
        refuse(
            "{}: is damaged: sequence {} has {} tokens of {} bytes from byte {}, and the next starts at byte {}; they "
            "must follow each other from byte 0",
            name_, first + i, lengths[i], type_->width, starts[i], starts[i + 1]);
      }
    }
  }

  int64_t sequences() const { return sequences_; }

 private:
  void require_size(uint64_t sequences, uint64_t boundaries) {
    const auto size = static_cast<uint64_t>(file_.size());
    const bool possible = sequences <= size / 12 && boundaries <= size / 8;
    const uint64_t expected = index_header_bytes + 12 * sequences + 8 * boundaries;
    if (possible && sequences > 0 && size == expected + sequences) {
      refuse("{}: is a multimodal Megatron index; only text tokens can be read", name_);
    }
    if (!possible || size != expected) {
      refuse(
          "{}: has {} bytes, which does not match the {} sequences and {} document boundaries in its header; it is "
          "cut short or damaged",
          name_, size, sequences, boundaries);
    }
    if (sequences == 0) refuse("{}: is empty: it lists no sequence", name_);
    sequences_ = static_cast<int64_t>(sequences);
    boundaries_ = static_cast<int64_t>(boundaries);
    const auto last = value_at<int64_t>(index_header_bytes + 12 * sequences_ - 8);
    const int64_t length = value_at<int32_t>(index_header_bytes + 4 * sequences_ - 4);
    if (last < 0 || length < 0 || __builtin_add_overflow(last, length * type_->width, &token_bytes_)) {
      refuse("{}: is damaged: its last sequence has {} tokens from byte {}", name_, length, last);
    }
  }

  // In bytes; the sequence after the last starts at the end.
  std::vector<int64_t> offsets(int64_t first, int64_t count) const {
    auto found =
        values_at<int64_t>(index_header_bytes + 4 * sequences_ + 8 * first, std::min(count, sequences_ - first));
    found.resize(count, token_bytes_);
    return found;
  }

  template <class Value>
  std::vector<Value> values_at(int64_t offset, int64_t count) const {
    std::vector<Value> values(count);
    file_.read(offset, std::as_writable_bytes(std::span(values)));
    return values;
  }

  template <class Value>
  Value value_at(int64_t offset) const {
    return values_at<Value>(offset, 1).front();
  }

  File file_;
  std::string name_;
  const TokenType* type_ = nullptr;
  int64_t sequences_ = 0, boundaries_ = 0, token_bytes_ = 0;
};

class MegatronTokens : public TokenReader {
 public:
  explicit MegatronTokens(const fs::path& file) : index_path_(fs::path(file).replace_extension(".idx")) {
    const Index index(index_path_);
    const fs::path tokens = fs::path(file).replace_extension(".bin");
    const int64_t size = File(tokens, File::Mode::read).size();
    if (size == 0) refuse("{}: is empty", tokens.string());
    if (size != index.token_bytes()) {
      refuse("{}: has {} bytes, but {} describes {}; one of them is cut short or damaged, or they are not a pair",
             tokens.string(), size, index.name(), index.token_bytes());
    }
    // The two ends show a wrong type, and offsets that overflowed when corpora were merged.
    const int64_t looked_at = std::min<int64_t>(index.sequences(), 64);
    index.verify_sequences(0, looked_at);
    index.verify_sequences(index.sequences() - looked_at, looked_at);
    tokens_ = index.type().open(tokens);
  }

  int64_t size() const override { return tokens_->size(); }
  void read(int64_t first, std::span<int64_t> tokens, std::span<uint8_t> scored) const override {
    tokens_->read(first, tokens, scored);
  }

  bool has_documents() const override { return true; }
  std::unique_ptr<DocumentIndex> open_documents() const override {
    auto index = std::make_unique<Index>(index_path_);
    if (index->documents() < 1) refuse("{}: lists no document", index->name());
    return index;
  }

  void verify_rest() const override {
    const Index index(index_path_);
    for (int64_t first = 0; first < index.sequences(); first += index_block) {
      index.verify_sequences(first, std::min(index_block, index.sequences() - first));
    }
  }

 private:
  fs::path index_path_;
  std::unique_ptr<TokenReader> tokens_;
};

}  // namespace

int64_t megatron_token_width(const fs::path& index) { return Index(index).type().width; }

std::unique_ptr<TokenReader> open_megatron_tokens(const fs::path& file) {
  return std::make_unique<MegatronTokens>(file);
}

}  // namespace tessera
