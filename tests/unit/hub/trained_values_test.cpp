#include "tessera/hub/trained_values.hpp"

#include <hdf5.h>

#include <array>

#include "catch.hpp"
#include "temporary_folder.hpp"
#include "tessera/models/layers.hpp"
#include "tessera/storage/hdf5.hpp"

namespace tessera::test {
namespace {

// /x is packed; /y is not.
void write_packed_counts(const std::string& path, double factor) {
  const auto held = hdf5::lock();
  const hdf5::Handle file(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT), path);
  const auto write = [&](const char* name) {
    const std::array<int16_t, 2> counts{-4, 8};
    hdf5::Handle dataset(H5Dcreate2(file.id(), name, H5T_STD_I16LE, hdf5::space_of({2}, path).id(), H5P_DEFAULT,
                                    H5P_DEFAULT, H5P_DEFAULT),
                         path);
    hdf5::check(H5Dwrite(dataset.id(), H5T_NATIVE_INT16, H5S_ALL, H5S_ALL, H5P_DEFAULT, counts.data()), path);
    return dataset;
  };
  write("y");
  const hdf5::Handle packed = write("x");
  for (const auto& [name, value] : {std::pair("scale_factor", factor), std::pair("add_offset", 270.0)}) {
    const hdf5::Handle attribute(
        H5Acreate2(packed.id(), name, H5T_IEEE_F64LE, hdf5::space_of({1}, path).id(), H5P_DEFAULT, H5P_DEFAULT), path);
    hdf5::check(H5Awrite(attribute.id(), H5T_NATIVE_DOUBLE, &value), path);
  }
}

std::string fingerprint_of_counts(const std::string& pattern, bool decode) {
  const SampleRequest request{.key = "data.train",
                              .patterns = {pattern},
                              .inputs = {"x"},
                              .targets = {"y"},
                              .loss = LossKind::mse,
                              .decode = decode};
  return SampleData(request, {{1}, {1}}, 0).fingerprint();
}

CheckpointHeader trained_on_counts(const std::string& pattern, const std::string& normalization) {
  const std::array overrides{"data.train=" + pattern};
  const Deck deck = Deck::parse(
      "[model]\nfamily = network\nloss = mse\n[data]\ninputs = x\ntargets = y\ninput_shape = 1\ntarget_shape = 1\n"
      "[layer.out]\ntype = linear\nfeatures = 1\n",
      "deck.ini", overrides, layer_kinds());
  return {.deck = deck.resolved(deck.architecture(std::nullopt, "")),
          .data_fingerprint = fingerprint_of_counts(pattern, false),
          .normalization = normalization};
}

Normalization completed_normalization(CheckpointHeader header, const HeaderUse& use = {}) {
  complete_network_header(header, "step.h5", use);
  return parse_normalization(header.normalization, "step.h5");
}

}  // namespace

TEST_CASE("statistics of packed counts are converted where that is exact", "[hub]") {
  const TemporaryFolder folder;
  const std::string pattern = folder.path("*.nc");
  write_packed_counts(folder.path("a.nc"), 0.5);
  CheckpointHeader header = trained_on_counts(pattern, "input 2 6\ntarget 2 6\n");
  const Normalization expected{
      .inputs = {{271, 3}}, .targets = {{2, 6}}, .sources = {{{"x", 1}}, {{"y", 1}}, "first"}, .decoded = true};
  CHECK(completed_normalization(header) == expected);
  CHECK(completed_normalization(trained_on_counts(pattern, "")).inputs == std::vector<ChannelScale>{{270, 0.5}});
  CHECK_ERROR(bad_input, completed_normalization(header, {.kept = Normalize::none}), "data.normalize = inputs");

  const std::array moved{folder.path("moved")};
  std::filesystem::rename(folder.path("a.nc"), moved[0]);
  CHECK(!completed_normalization(header).decoded);
  for (int job = 0; job < 2; ++job) {
    complete_network_header(header, "step.h5", {.elsewhere = moved, .continues = true});
    CHECK(parse_normalization(header.normalization, "") == expected);
    CHECK(header.data_fingerprint == fingerprint_of_counts(moved[0], true));
  }

  write_packed_counts(folder.path("a.nc"), 0.5);
  const CheckpointHeader trained_on_one = trained_on_counts(pattern, "");
  write_packed_counts(folder.path("b.nc"), 0.25);
  CHECK_ERROR(bad_input, completed_normalization(trained_on_one), "have changed since");
  const CheckpointHeader mixed = trained_on_counts(pattern, "input 2 6\n");
  CHECK_ERROR(bad_input, completed_normalization(mixed), "step.h5", "a.nc: x", "packed differently");
  CHECK(normalization_to_export(mixed, "step.h5") == Normalization{.inputs = {{2, 6}}});
}

}  // namespace tessera::test
