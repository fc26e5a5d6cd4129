#include <xxhash.h>

#include <map>
#include <sstream>
#include <tuple>

#include "tessera/core/progress.hpp"
#include "tessera/core/units.hpp"
#include "tessera/execute/model_state.hpp"

namespace tessera {

uint64_t ModelState::checksum(const Ref& ref) const {
  const Buffer& buffer = layout_.buffers[ref.slot];
  std::vector<std::byte> staged(std::min(buffer.bytes, 8 * MiB));
  uint64_t sum = 0;
  for (int64_t first = 0; first < buffer.bytes; first += std::ssize(staged)) {
    heartbeat("comparing replicas");
    const int64_t bytes = std::min(std::ssize(staged), buffer.bytes - first);
    device_.copy(staged.data(), executor_.address(buffer) + first, bytes, to_host_stream);
    device_.synchronize();
    sum = XXH3_64bits_withSeed(staged.data(), bytes, sum);
  }
  return sum;
}

void ModelState::check_replicas(const Job& job) const {
  std::string lines;  // A chunk, which of its buffers, which part of the whole that is, and its checksum.
  job.agree([&] {
    for (size_t index = 0; index < layout_.chunks.size(); ++index) {
      const auto add = [&](const char* kind, const Ref& buffer, Axes differing) {
        if (buffer)
          lines += fmt::format("{} {} {} {}\n", index, kind, mesh_.position(differing, rank_), checksum(buffer));
      };
      const Chunk& chunk = model_.chunk_layout.chunks[index];
      const ChunkBuffers& own = layout_.chunks[index];
      if (chunk.ranks > 1) add("weights", own.gathered, both_axes & ~chunk.replicas);
      if (model_.chunk_pipeline_ranks[index].size() == 1) continue;
      add("master_weights", own.master, both_axes);
      add("first_moment", own.first_moment, both_axes);
      add("second_moment", own.second_moment, both_axes);
    }
  });
  const std::vector<std::string> all = job.gather_on_first(lines);
  job.on_first_rank([&] {
    std::map<std::tuple<int, std::string, int>, std::pair<uint64_t, size_t>> first_seen;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      std::istringstream text(all[rank]);
      int chunk = 0, part = 0;
      uint64_t sum = 0;
      for (std::string kind; text >> chunk >> kind >> part >> sum;) {
        const auto [expected, other] = first_seen.try_emplace({chunk, kind, part}, sum, rank).first->second;
        if (sum == expected) continue;
        const auto tensor = std::ranges::find(locations_, chunk, [&](const Location& location) {
          return model_.chunk_layout.places[location.parameter].chunk;
        });
        fail(
            "ranks {} and {} hold different {} in the chunk that starts with {}, though these are copies; memory or "
            "a link may be faulty. Nothing was saved",
            other, rank, kind, tensor->piece->name);
      }
    }
  });
}

}  // namespace tessera
