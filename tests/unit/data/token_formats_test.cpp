#include <fstream>

#include "catch.hpp"
#include "temporary_folder.hpp"
#include "tessera/data/token_file.hpp"
#include "tessera/storage/files.hpp"
#include "token_samples.hpp"

namespace tessera::test {
namespace {

using enum DataFormat;

std::string llmc_header(int32_t magic, int32_t version, int32_t tokens) {
  std::vector<int32_t> header{magic, version, tokens};
  header.resize(256);
  return bytes_of(header);
}

std::string index_header(char type, int64_t sequences, int64_t boundaries) {
  return std::string("MMIDIDX\0\0", 9) + bytes_of<int64_t>({1}) + type + bytes_of<int64_t>({sequences, boundaries});
}

// Sequences of 2, 3 and 4 tokens; the first two make one document.
std::string small_index(char type, int64_t width) {
  return index_header(type, 3, 3) + bytes_of<int32_t>({2, 3, 4}) + bytes_of<int64_t>({0, 2 * width, 5 * width}) +
         bytes_of<int64_t>({0, 2, 3});
}

template <class Token>
std::string write_pair(const TemporaryFolder& folder, const std::string& prefix, char type) {
  folder.write(prefix + ".idx", small_index(type, sizeof(Token)));
  return folder.write(prefix + ".bin", bytes_of(counting<Token>(9)));
}

template <class Value>
void write_at(File& file, int64_t offset, const std::vector<Value>& values) {
  file.write(offset, std::as_bytes(std::span(values)));
}

// By this process so far, as the kernel counts them.
int64_t bytes_read() {
  std::string label;
  int64_t bytes = -1;
  std::ifstream("/proc/self/io") >> label >> bytes;
  return bytes;
}

}  // namespace

TEST_CASE("token formats: llm.c and Megatron files hold the same stream as flat ones", "[data]") {
  const TemporaryFolder folder;
  const std::string expected =
      open_tokens({folder.write("flat", bytes_of(counting<uint16_t>(9)))}, uint16).fingerprint();
  const std::vector<std::pair<std::string, DataFormat>> files{
      {folder.write("gpt2.bin", llmc_header(20240520, 1, 9) + bytes_of(counting<uint16_t>(9))), llmc},
      {folder.write("llama.bin", llmc_header(20240801, 7, 9) + bytes_of(counting<uint32_t>(9))), llmc},
      {write_pair<uint8_t>(folder, "a", 1), megatron},
      {write_pair<int8_t>(folder, "b", 2), megatron},
      {write_pair<int16_t>(folder, "c", 3), megatron},
      {write_pair<int32_t>(folder, "d", 4), megatron},
      {write_pair<int64_t>(folder, "e", 5), megatron},
      {write_pair<uint16_t>(folder, "corpus.v1", 8), megatron},
      {folder.path("corpus.v1.idx"), megatron},
      {folder.path("corpus.v1"), megatron},
      {folder.path("corpus*"), megatron},
      {folder.path("corpus.v?"), megatron}};
  for (const auto& [file, format] : files) {
    INFO(file);
    CHECK(open_tokens({file}).fingerprint() == expected);
    CHECK(sample_of(open_tokens({file}, format), 1) == Tokens{3, 4, 5, 4, 5, 6});
  }
  CHECK(open_tokens({folder.path("corpus.v1.bin")}, uint16).fingerprint() == expected);
  CHECK(open_tokens({folder.path("d.bin")}, uint32).fingerprint() == expected);
}

TEST_CASE("token formats: a bad llm.c file is refused by name", "[data]") {
  const TemporaryFolder folder;
  const std::string good = llmc_header(20240520, 1, 9) + bytes_of(counting<uint16_t>(9));
  const auto open = [&](const std::string& bytes, DataFormat format = automatic) {
    return open_tokens({folder.write("good.bin", good), folder.write("last.bin", bytes)}, format);
  };
  CHECK_ERROR(bad_input, open(good.substr(0, good.size() - 1)), "last.bin: has 1041 bytes", "cut short");
  CHECK_ERROR(bad_input, open(good.substr(0, good.size() - 2)), "last.bin: has 1040 bytes", "9 tokens");
  CHECK_ERROR(bad_input, open(good.substr(0, 100)), "last.bin: is cut short");
  CHECK_ERROR(bad_input, open(good + "ab"), "last.bin", "damaged");
  CHECK_ERROR(bad_input, open(llmc_header(20240520, 1, 0)), "last.bin: is empty");
  CHECK_ERROR(bad_input, open(llmc_header(20240520, 1, -1)), "last.bin", "-1 tokens");
  CHECK_ERROR(bad_input, open(llmc_header(20240520, 2, 0)), "last.bin", "version 2");
  CHECK_ERROR(bad_input, open(good.substr(1024), llmc), "last.bin: is not an llm.c token file");
  CHECK_ERROR(bad_input, open(good, uint16), "good.bin: is an llm.c token file", "set it to llmc");
}

TEST_CASE("token formats: a bad Megatron pair is refused by name", "[data]") {
  const TemporaryFolder folder;
  const std::string tokens = bytes_of(counting<int32_t>(9));
  const std::string index = small_index(4, 4);
  const auto open = [&](const std::string& bin, const std::string& idx, DataFormat format = automatic) {
    folder.write("a.idx", idx);
    return open_tokens({folder.write("a.bin", bin)}, format);
  };
  const auto changed = [&](size_t offset, const std::string& bytes) {
    return std::string(index).replace(offset, bytes.size(), bytes);
  };
  CHECK_ERROR(bad_input, open(tokens.substr(4), index), "a.bin: has 32 bytes", "a.idx describes 36");
  CHECK_ERROR(bad_input, open("", index), "a.bin: is empty");
  CHECK_ERROR(bad_input, open(tokens, ""), "a.idx: is empty");
  for (size_t size = 1; size < index.size(); ++size) {
    CHECK_ERROR(bad_input, open(tokens, index.substr(0, size)), "a.idx", "cut short");
  }
  CHECK_ERROR(bad_input, open(tokens, changed(0, "X")), "a.idx: is not a Megatron index");
  CHECK_ERROR(bad_input, open(tokens, changed(9, "\2")), "a.idx", "version 2");
  CHECK_ERROR(bad_input, open(tokens, changed(17, "\7")), "a.idx", "type code 7");
  CHECK_ERROR(bad_input, open(tokens, changed(17, "\x08")), "a.bin", "a.idx describes 28");
  CHECK_ERROR(bad_input, open(tokens, changed(18, bytes_of<int64_t>({-1}))), "a.idx", "damaged");
  CHECK_ERROR(bad_input, open(tokens, changed(54, bytes_of<int64_t>({-8}))), "a.idx: is damaged: sequence 0");
  CHECK_ERROR(bad_input, open(tokens, index + "abc"), "a.idx", "multimodal");
  CHECK_ERROR(bad_input, open(tokens, index, uint16), "a.bin", "4 bytes a token");
  CHECK_ERROR(bad_input, open_tokens({folder.path("a.idx")}, uint32), "is a Megatron index");
  CHECK_ERROR(bad_input, sample_of(open(bytes_of<int32_t>({-5}) + tokens.substr(4), index), 0), "a.bin", "0 is -5");
  CHECK_ERROR(bad_input, open_tokens({folder.write("alone.bin", tokens)}, megatron), "alone.idx: cannot be read");
  CHECK_ERROR(bad_input, open_tokens({folder.write("lone.idx", index)}), "lone.bin: cannot be read");
  CHECK_ERROR(bad_input, open_tokens({folder.write("a.txt", "text")}, megatron), "a.txt: is not part of a Megatron");
}

TEST_CASE("token formats: a Megatron document may have several sequences", "[data]") {
  const TemporaryFolder folder;
  const std::string file = write_pair<uint16_t>(folder, "a", 8);
  const TokenData data = open_packed({file}, Packing::documents);
  REQUIRE(data.samples() == 2);
  CHECK(sample_of(data, 0) == Tokens{0, 1, 2, 1, 2, 3});
  CHECK(sample_of(data, 1) == Tokens{5, 6, 7, 6, 7, 8});
  CHECK(data.summary().find("; 1 truncated") != std::string::npos);
  const DocumentsDescription found = describe_token_file(file, automatic).documents.value_or(DocumentsDescription{});
  CHECK((found.count == 2 && found.shortest == 4 && found.longest == 5));
}

TEST_CASE("token formats: start-up reads little of a billion Megatron documents", "[data]") {
  const TemporaryFolder folder;
  // Both files are sparse: all but the last 64 documents are empty, and those have 200M tokens each.
  constexpr int64_t count = 1000000000;
  constexpr int64_t filled = 64;
  constexpr int32_t length = 3 << 26;
  std::vector<int64_t> offsets = counting<int64_t>(filled);
  for (int64_t& offset : offsets) offset *= int64_t{2} * length;
  std::vector<int64_t> boundaries = counting<int64_t>(filled + 1);
  for (int64_t& boundary : boundaries) boundary += count - filled;
  File index(folder.write("a.idx", index_header(8, count, count + 1)), File::Mode::update);
  write_at(index, 34 + 4 * (count - filled), std::vector<int32_t>(filled, length));
  write_at(index, 34 + 4 * count + 8 * (count - filled), offsets);
  write_at(index, 34 + 12 * count + 8 * (count - filled), boundaries);
  File tokens(folder.path("a.bin"), File::Mode::create);
  write_at<uint16_t>(tokens, offsets.back(), {1, 2, 3, 4});
  write_at<uint16_t>(tokens, 2 * (filled * length - 6), {5, 6, 7, 8, 9, 10});

  const int64_t before = bytes_read();
  const TokenData stream = open_tokens({folder.path("a")});
  CHECK(bytes_read() - before < 8192);
  CHECK(stream.tokens() == int64_t{3} << 32);
  CHECK(sample_of(stream, stream.samples() - 1) == Tokens{5, 6, 7, 6, 7, 8});
  const TokenData documents = open_packed({folder.path("a")}, Packing::documents);
  CHECK(bytes_read() - before < 80 * MiB);
  CHECK(sample_of(documents, count - 1) == Tokens{1, 2, 3, 2, 3, 4});
  CHECK(documents.summary().find("1000000000 documents; about ") != std::string::npos);
}

TEST_CASE("records and archives are sent to prepare_text.py, whatever data.format says", "[data]") {
  const TemporaryFolder folder;
  const std::string record = R"({"text": "abcd"})";
  for (const char* name : {"a.jsonl", "a.JSON", "a.jsonl.1"}) {
    for (const DataFormat format : {automatic, uint16, uint32}) {
      CHECK_ERROR(bad_input, open_tokens({folder.write(name, record)}, format), "not a token file", "prepare_text.py");
    }
  }
  for (const DataFormat format : {automatic, text, uint16}) {
    CHECK_ERROR(bad_input, open_tokens({folder.write("a.parquet", "PAR1abcdefgh")}, format), "prepare_text.py");
  }
  CHECK_ERROR(bad_input, open_tokens({folder.write("a.txt", record)}, uint16), "prepare_text.py");
  CHECK(open_tokens({folder.write("a.jsonl", record)}, text).tokens() == 16);
  CHECK(open_tokens({folder.write("a.txt", bytes_of(counting<uint16_t>(9)))}, uint16).tokens() == 9);
}

}  // namespace tessera::test
