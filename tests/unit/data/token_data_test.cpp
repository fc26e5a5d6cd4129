#include <sys/resource.h>
#include <sys/stat.h>

#include "catch.hpp"
#include "temporary_folder.hpp"
#include "tessera/data/token_file.hpp"
#include "tessera/storage/files.hpp"
#include "tessera/storage/hdf5.hpp"
#include "token_samples.hpp"

namespace tessera::test {

using enum DataFormat;

TEST_CASE("files are joined in the patterns' order, each pattern's matches bytewise", "[data]") {
  const TemporaryFolder folder;
  folder.write("p-a.txt", "\xFF");
  folder.write("p-B.TXT", "\x04");
  folder.write("p-9.txt", "\x03");
  folder.write("p-10.md", "\x02");
  const TokenData data =
      open_tokens({folder.write("z [1].txt", "\x01"), folder.path("p-*"), folder.write("a.txt", "\x06\x07\x08\x09")});
  CHECK(data.tokens() == 9);
  CHECK(data.samples() == 2);
  CHECK(sample_of(data, 0) == Tokens{1, 2, 3, 2, 3, 4});
  CHECK(sample_of(data, 1) == Tokens{4, 255, 6, 255, 6, 7});
}

TEST_CASE("the top token of a vocabulary is kept, and the next one refused", "[data]") {
  const TemporaryFolder folder;
  const std::string narrow = folder.write("narrow", bytes_of<uint16_t>({0, 65535, 2, 3}));
  CHECK(sample_of(open_tokens({narrow}, uint16, 3, 65536), 0) == Tokens{0, 65535, 2, 65535, 2, 3});
  const std::string wide = folder.write("wide", bytes_of<uint32_t>({1, 2, 3, 65536, 1, 2, UINT32_MAX}));
  CHECK(sample_of(open_tokens({wide}, uint32, 3, 65537), 0).back() == 65536);
  const TokenData data = open_tokens({folder.write("first", bytes_of<uint32_t>({1, 2, 3})), wide}, uint32, 3, 65536);
  CHECK_ERROR(bad_input, sample_of(data, 1), wide + ": the token at offset 3 is 65536", "0 to 65535");
  CHECK_ERROR(bad_input, sample_of(open_tokens({wide}, uint32), 1), "offset 6 is 4294967295");
  CHECK_ERROR(bad_input, sample_of(open_tokens({folder.write("a.txt", "abcd")}, text, 3, 100), 0), "vocab_size to 256");
}

TEST_CASE("every file is checked before any is read", "[data]") {
  const TemporaryFolder folder;
  const std::string good = folder.write("good.txt", "01234567");
  const auto after_good = [&](const std::string& file, DataFormat format) { return open_tokens({good, file}, format); };
  REQUIRE(mkfifo(folder.path("pipe").c_str(), 0600) == 0);
  CHECK_ERROR(bad_input, after_good(folder.write("cut", "012"), uint16), "data.train: ", "cut: has 3 bytes");
  CHECK_ERROR(bad_input, after_good(folder.write("cut", "012345"), uint32), "uint32");
  CHECK_ERROR(bad_input, after_good(folder.write("empty", ""), uint16), "empty: is empty");
  CHECK_ERROR(bad_input, after_good(folder.path(""), text), "directory");
  CHECK_ERROR(bad_input, after_good(folder.path("pipe"), text), "not a regular file");
  CHECK_ERROR(bad_input, after_good(folder.path("absent/*.txt"), text), "no file matches", "absent/*.txt");
  CHECK_ERROR(bad_input, after_good(folder.write("a.bin", "0123"), automatic), "a.bin", "set data.format");
  CHECK_ERROR(bad_input, after_good(folder.write("a", "\x93NUMPY\1\1"), uint16), "NumPy");
  CHECK_ERROR(bad_input, open_tokens({good}, hdf5), "not an HDF5 file");
  CHECK_ERROR(bad_input, open_tokens({good}, text, 8), "has 8 tokens", "= 9");
  CHECK_ERROR(bad_input, open_tokens({"cafe\u0301.txt"}), "no file matches", "two spellings");
  CHECK_ERROR(bad_input, open_tokens({}), "data.train is missing");
}

TEST_CASE("there may be far more files than descriptors", "[data]") {
  const TemporaryFolder folder;
  for (uint16_t i = 0; i < 1000; ++i) folder.write(fmt::format("{:04}", i), bytes_of<uint16_t>({i}));
  rlimit before{};
  REQUIRE(getrlimit(RLIMIT_NOFILE, &before) == 0);
  const rlimit low{128, before.rlim_max};
  REQUIRE(setrlimit(RLIMIT_NOFILE, &low) == 0);
  Tokens found;
  CHECK_NOTHROW(found = sample_of(open_tokens({folder.path("*")}, uint16, 999), 0));
  REQUIRE(setrlimit(RLIMIT_NOFILE, &before) == 0);
  found.resize(999);
  CHECK(found == counting<int32_t>(999));
}

TEST_CASE("tokens past 2^32 are read in place", "[data]") {
  const TemporaryFolder folder;
  constexpr int64_t far = int64_t{3} << 31;
  const std::vector<uint16_t> last{5, 6, 7, 8};
  File(folder.path("sparse"), File::Mode::create).write(2 * far, std::as_bytes(std::span(last)));
  const TokenData data = open_tokens({folder.path("sparse")}, uint16);
  CHECK(data.samples() == far / 3 + 1);
  CHECK(sample_of(data, far / 3) == Tokens{5, 6, 7, 6, 7, 8});
  CHECK_ERROR(bad_input, sample_of(open_tokens({folder.path("sparse")}, uint16, 3, 8), far / 3), "offset 6442450947");
}

TEST_CASE("a file that is rewritten during a run is refused", "[data]") {
  const TemporaryFolder folder;
  const TokenData opened = open_tokens({folder.write("a.txt", "0123456")});
  const TokenData unopened = open_tokens({folder.path("a.txt")});
  sample_of(opened, 0);
  folder.write("a.txt", "01234");
  CHECK_ERROR(bad_input, sample_of(opened, 1), "a.txt", "rewritten");
  CHECK_ERROR(bad_input, sample_of(unopened, 0), "a.txt", "rewritten");
}

// The expected values come from a separate implementation, in Python. Checkpoints hold them, so they can never change.
TEST_CASE("the fingerprint follows the tokens, not the files", "[data]") {
  const TemporaryFolder folder;
  std::string letters(5000000, 0);
  for (size_t i = 0; i < letters.size(); ++i) letters[i] = static_cast<char>(i % 251);
  CHECK(open_tokens({folder.write("long.txt", letters)}).fingerprint() == "5000000-36f0f2c6c608ca14");

  std::vector<uint16_t> tokens = counting<uint16_t>(1000);
  for (uint16_t& token : tokens) token %= 251;
  const std::string expected = "1000-766637ff8fd91c73";
  CHECK(open_tokens({folder.write("a.txt", letters.substr(0, 7)), folder.write("b.txt", letters.substr(7, 993))})
            .fingerprint() == expected);
  CHECK(open_tokens({folder.write("same", bytes_of(tokens))}, uint16).fingerprint() == expected);
  for (const int changed : {0, 501, 999}) {
    std::vector<uint16_t> other = tokens;
    ++other[changed];
    CHECK(open_tokens({folder.write("other", bytes_of(other))}, uint16).fingerprint() != expected);
  }
}

TEST_CASE("a token file is described from end to end", "[data]") {
  const TemporaryFolder folder;
  std::vector<uint32_t> tokens(300000, 9);
  tokens[1] = 4;
  tokens.back() = 70000;
  const std::string file = folder.write("tokens", bytes_of(tokens));
  const TokenFileDescription found = describe_token_file(file, uint32);
  CHECK((found.format == "uint32" && found.tokens == 300000 && found.scored == 300000));
  CHECK((found.smallest_token == 4 && found.largest_token == 70000));
  CHECK(!hdf5::has_signature(file));
}

}  // namespace tessera::test
