#include <hdf5.h>

#include "catch.hpp"
#include "counting_filter.hpp"
#include "temporary_folder.hpp"
#include "tessera/data/token_file.hpp"
#include "tessera/storage/hdf5.hpp"
#include "token_samples.hpp"

namespace tessera::test {
namespace {

using hdf5::check;
using hdf5::Handle;

struct Dataset {
  const char* name;
  hid_t type;
  std::vector<int64_t> values;
  hid_t creation = H5P_DEFAULT;
  std::vector<hsize_t> shape{values.size()};
};

std::string write_hdf5(const TemporaryFolder& folder, const std::vector<Dataset>& datasets,
                       hid_t creation = H5P_DEFAULT) {
  std::string path = folder.path("tokens.h5");
  const Handle file(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, creation, H5P_DEFAULT), path);
  for (const Dataset& entry : datasets) {
    const Handle space(H5Screate_simple(static_cast<int>(entry.shape.size()), entry.shape.data(), nullptr), path);
    const Handle dataset(
        H5Dcreate2(file.id(), entry.name, entry.type, space.id(), H5P_DEFAULT, entry.creation, H5P_DEFAULT), path);
    if (entry.values.empty()) continue;
    // These go unconverted: HDF5 would clamp the first, and has no conversion to the second.
    const bool same = H5Tequal(entry.type, H5T_NATIVE_UINT64) > 0 || H5Tget_class(entry.type) == H5T_ENUM;
    check(H5Dwrite(dataset.id(), same ? entry.type : H5T_NATIVE_INT64, H5S_ALL, H5S_ALL, H5P_DEFAULT,
                   entry.values.data()),
          path);
  }
  return path;
}

Handle chunked(hsize_t chunk) {
  Handle creation(H5Pcreate(H5P_DATASET_CREATE), "chunks");
  check(H5Pset_chunk(creation.id(), 1, &chunk), "chunks");
  return creation;
}

}  // namespace

TEST_CASE("HDF5 tokens are read in any integer type, byte order and layout", "[data]") {
  const auto held = hdf5::lock();
  const TemporaryFolder folder;
  const Handle plain = chunked(4);
  const Handle compressed = chunked(4);
  check(H5Pset_deflate(compressed.id(), 1), "gzip");
  for (const hid_t type : {H5T_STD_U8LE, H5T_STD_I8LE, H5T_STD_U16BE, H5T_STD_I32LE, H5T_STD_I64BE, H5T_STD_U64LE}) {
    for (const hid_t creation : {hid_t{H5P_DEFAULT}, plain.id(), compressed.id()}) {
      const TokenData data = open_tokens({write_hdf5(folder, {{"tokens", type, {0, 1, 2, 3, 4, 5, 127}, creation}})});
      CHECK(sample_of(data, 1) == Tokens{3, 4, 5, 4, 5, 127});
    }
  }
  const Handle user_block(H5Pcreate(H5P_FILE_CREATE), "user block");
  check(H5Pset_userblock(user_block.id(), 1024), "user block");
  CHECK(open_tokens({write_hdf5(folder, {{"tokens", H5T_STD_U8LE, {1, 2, 3, 4}}}, user_block.id())}).tokens() == 4);
}

TEST_CASE("a loss mask hides targets, and leaves inputs alone", "[data]") {
  const auto held = hdf5::lock();
  const TemporaryFolder folder;
  const Handle boolean(H5Tenum_create(H5T_NATIVE_INT64), "boolean");
  for (const int64_t value : {0, 1})
    check(H5Tenum_insert(boolean.id(), value == 0 ? "FALSE" : "TRUE", &value), "boolean");
  const Dataset tokens{"tokens", H5T_STD_U16LE, {5, 6, 7, 8}};
  const std::string unmasked =
      open_tokens({write_hdf5(folder, {tokens, {"document_offsets", H5T_STD_I64LE, {0, 4}}})}).fingerprint();
  for (const hid_t type : {H5T_STD_U8LE, H5T_STD_I32BE, H5T_IEEE_F32LE, boolean.id()}) {
    const std::string file = write_hdf5(folder, {tokens, {"loss_mask", type, {0, 1, 0, 1}}});
    CHECK(sample_of(open_tokens({file}), 0) == Tokens{5, 6, 7, 6, -1, 8});
    CHECK(open_tokens({file}).fingerprint() != unmasked);
    const TokenFileDescription found = describe_token_file(file, DataFormat::automatic);
    CHECK((found.format == "hdf5" && found.scored == 2));
  }
}

TEST_CASE("a bad HDF5 token file is refused with the cause", "[data]") {
  const auto held = hdf5::lock();
  const TemporaryFolder folder;
  const auto read = [&](const std::vector<Dataset>& datasets) {
    return sample_of(open_tokens({write_hdf5(folder, datasets)}), 0);
  };
  const hid_t wide = H5T_STD_I64LE;
  const Dataset tokens{"tokens", wide, {1, 2, 3, 4}};
  CHECK_ERROR(bad_input, read({{"tokens", wide, {1, 2, 3, -100}}}), "tokens.h5", "offset 3 is -100");
  CHECK_ERROR(bad_input, read({{"tokens", wide, {1, (int64_t{1} << 32) + 1, 3, 4}}}), "offset 1 is 4294967297");
  CHECK_ERROR(bad_input, read({{"tokens", H5T_NATIVE_UINT64, {-1, 2, 3, 4}}}), "offset 0 is 1.8446744073709552e+19");
  CHECK_ERROR(bad_input, read({{"input_ids", wide, {1}}}), "has no /tokens");
  CHECK_ERROR(bad_input, read({{"tokens", wide, {}}}), "/tokens is empty");
  CHECK_ERROR(bad_input, read({{"tokens", wide, {}, H5P_DEFAULT, {8}}}), "never written");
  CHECK_ERROR(bad_input, read({{"tokens", wide, {}, chunked(4).id(), {8}}}), "never written");
  CHECK_ERROR(bad_input, read({{"tokens", wide, {1, 2, 3, 4}, H5P_DEFAULT, {2, 2}}}), "one-dimensional");
  CHECK_ERROR(bad_input, read({{"tokens", H5T_IEEE_F32LE, {1, 2, 3, 4}}}), "does not hold integers");
  CHECK_ERROR(bad_input, read({tokens, {"loss_mask", wide, {1, 1, 1}}}), "3 entries", "4 tokens");
  CHECK_ERROR(bad_input, read({tokens, {"loss_mask", wide, {1, -100, 1, 1}}}), "/loss_mask", "offset 1 is -100");
  const std::string file = write_hdf5(folder, {tokens});
  CHECK_ERROR(bad_input, open_tokens({file}, DataFormat::uint16), "is an HDF5 file, but data.format is uint16");
  std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  CHECK_ERROR(bad_input, open_tokens({file}), "tokens.h5", "truncated");
}

TEST_CASE("documents are padded, masked and cut, one a sample", "[data]") {
  const auto held = hdf5::lock();
  const TemporaryFolder folder;
  const Dataset tokens{"tokens", H5T_STD_U16LE, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13}};
  const Dataset mask{"loss_mask", H5T_STD_U8LE, {1, 1, 0, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1}};
  const Dataset offsets{"document_offsets", H5T_STD_U32BE, {0, 4, 6, 6, 7, 13}};
  const std::string file = write_hdf5(folder, {tokens, mask, offsets});
  std::string fingerprint;
  {
    const TokenData twice = open_tokens({file, file});
    REQUIRE(twice.samples() == 10);
    for (const int64_t first : {0, 5}) {
      CHECK(sample_of(twice, first) == Tokens{1, 2, 3, 2, -1, 4});
      CHECK(sample_of(twice, first + 1) == Tokens{5, 0, 0, 6, -1, -1});
      CHECK(sample_of(twice, first + 2) == Tokens{0, 0, 0, -1, -1, -1});
      CHECK(sample_of(twice, first + 3) == Tokens{0, 0, 0, -1, -1, -1});
      CHECK(sample_of(twice, first + 4) == Tokens{8, 9, 10, -1, 10, 11});
    }
    CHECK(twice.summary().find("10 documents; 2 truncated") != std::string::npos);
    fingerprint = open_tokens({file}).fingerprint();
  }
  const std::string as_stream = open_packed({file}, Packing::stream).fingerprint();
  CHECK(open_packed({file}, Packing::stream).samples() == 4);
  CHECK(as_stream != fingerprint);
  {
    const TokenData mixed = open_tokens({file, folder.write("a.txt", "abcdef")});
    REQUIRE(mixed.samples() == 7);
    CHECK(sample_of(mixed, 5) == Tokens{'a', 'b', 'c', 'b', 'c', 'd'});
    CHECK(sample_of(mixed, 6) == Tokens{'d', 'e', 0, 'e', 'f', -1});
  }

  const Dataset moved{"document_offsets", H5T_STD_I64LE, {0, 4, 5, 6, 7, 13}};
  CHECK(open_tokens({write_hdf5(folder, {tokens, mask, moved})}).fingerprint() != fingerprint);
  CHECK(open_tokens({write_hdf5(folder, {tokens, mask})}).fingerprint() == as_stream);
  CHECK_ERROR(bad_input, open_packed({file}, Packing::documents), "tokens.h5", "/document_offsets");
  CHECK(open_tokens({write_hdf5(folder, {tokens, offsets})}).samples() == 4);
  CHECK(open_packed({file}, Packing::documents).samples() == 5);
}

TEST_CASE("document offsets must cover the tokens, where they are used", "[data]") {
  const auto held = hdf5::lock();
  const TemporaryFolder folder;
  const auto open = [&](const std::vector<int64_t>& offsets, Packing packing = Packing::documents) {
    const Dataset tokens{"tokens", H5T_STD_U8LE, counting<int64_t>(9)};
    return open_packed({write_hdf5(folder, {tokens, {"document_offsets", H5T_STD_I64LE, offsets}})}, packing).samples();
  };
  CHECK_ERROR(bad_input, open({1, 4, 9}), "tokens.h5: /document_offsets", "offset 0 is 1");
  CHECK_ERROR(bad_input, open({0, 4}), "offset 1 is 4", "number of tokens, 9");
  CHECK_ERROR(bad_input, open({0, 4, 10}), "offset 2 is 10");
  CHECK_ERROR(bad_input, open({0, 2, 6, 5, 8, 9}), "offset 3 is 5");
  CHECK_ERROR(bad_input, open({0, 2, -1, 5, 8, 9}), "offset 2 is -1");
  CHECK_ERROR(bad_input, open({0}), "where each document starts");
  CHECK(open({0, 4}, Packing::automatic) == 2);
}

TEST_CASE("a compressed chunk is decoded once", "[data]") {
  const auto held = hdf5::lock();
  const TemporaryFolder folder;
  const Handle creation = chunked(150000);  // More bytes than HDF5's own cache holds.
  count_decoding(creation);
  const std::string file = write_hdf5(folder, {{"tokens", H5T_STD_I64LE, counting<int64_t>(450000), creation.id()}});
  const TokenData data = open_tokens({file});
  chunks_decoded = 0;
  for (int64_t i = 0; i < 30; ++i) {
    const int64_t sample = i * 61001 % data.samples();
    CHECK(sample_of(data, sample).front() == 3 * sample);
  }
  CHECK(chunks_decoded == 3);
}

}  // namespace tessera::test
