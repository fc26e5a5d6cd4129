// The input is three bytes that choose data.format, data.packing and the sequence length; a .bin file; and after a
// mark, perhaps its .idx file.
#include "fuzz.hpp"
#include "temporary_folder.hpp"
#include "tessera/data/token_data.hpp"
#include "tessera/data/token_file.hpp"
#include "tessera/storage/hdf5.hpp"

namespace tessera::test {

void fuzz(std::string_view input) {
  // HDF5 files are that library's to parse.
  if (input.size() < 3 || input.find(hdf5::signature) != std::string_view::npos) return;
  const auto choice = [&](size_t index, int choices) { return static_cast<uint8_t>(input[index]) % choices; };
  const auto format = static_cast<DataFormat>(choice(0, static_cast<int>(DataFormat::megatron) + 1));
  const auto packing = static_cast<Packing>(choice(1, static_cast<int>(Packing::packed) + 1));
  const int64_t length = choice(2, 16) + 1;
  input.remove_prefix(3);

  static const TemporaryFolder folder;
  const std::string file = folder.write("data.bin", take_until(input, "<>"));
  std::filesystem::remove(folder.path("data.idx"));
  if (!input.empty()) folder.write("data.idx", input);

  accepts([&] { describe_token_file(file, format); });
  accepts([&] {
    const TokenData data({"data.train", {file, file}, format, length, int64_t{1} << 30, packing});
    data.summary();
    Batch batch = data.padding(1);
    for (const int64_t sample : {int64_t{0}, data.samples() / 2, data.samples() - 1})
      data.fill(std::array{BatchSlot{sample, &batch, 0}}, {});
  });
}

}  // namespace tessera::test
