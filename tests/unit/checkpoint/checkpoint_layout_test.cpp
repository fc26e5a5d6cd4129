#include <map>
#include <set>

#include "catch.hpp"
#include "temporary_folder.hpp"
#include "tessera/checkpoint/checkpoint_index.hpp"
#include "tessera/core/units.hpp"

namespace tessera::test {

TEST_CASE("each page of a checkpoint has one writer", "[checkpoint]") {
  const TemporaryFolder folder;
  for (const int64_t page : {4 * KiB, 64 * KiB}) {
    CheckpointIndex index{.block_bytes = 4 * MiB, .arrays = {{"/deck", {5000}}}};
    for (const int64_t elements : {1, 4 << 20, 1025, 3, (5 << 20) + 1, 1500000, 1024, 7, 7, 7, 7, 7}) {
      index.arrays.push_back({fmt::format("/parameters/{}", index.arrays.size()), {elements}});
    }
    lay_out_checkpoint(folder.path("file"), index, page);
    std::map<int64_t, std::set<std::string>> writers;
    const auto write = [&](const std::string& writer, int64_t offset, int64_t bytes) {
      for (int64_t at = offset / page; at <= (offset + bytes - 1) / page; ++at) writers[at].insert(writer);
    };
    for (const StoredArray& array : index.arrays) {
      write("rank 0", array.checksums_offset, 8 * std::ssize(array.checksums));
      for (size_t number = 0; number < array.checksums.size(); ++number) {
        const Range block = index.block(array, number);
        write(array.path == "/deck" ? "rank 0" : fmt::format("{} {}", array.path, number), array.offset + block.begin,
              block.size());
      }
      if (array.bytes() >= 16 * MiB) CHECK(array.offset % index.block_bytes == 0);
    }
    CHECK(std::ranges::all_of(writers, [](const auto& entry) { return entry.second.size() == 1; }));
    std::map<std::string, int64_t> laid_out, stored;
    for (const StoredArray& array : index.arrays) laid_out[array.path] = array.offset;
    for (const StoredArray& array : read_checkpoint_index(folder.path("file")).arrays)
      stored[array.path] = array.offset;
    CHECK(stored == laid_out);
  }
}

}  // namespace tessera::test
