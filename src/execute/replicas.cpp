#include <xxhash.h>

#include <map>
#include <set>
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
  std::string lines;  // The first stored tensor of a buffer, its slot, which part of the whole it is, and its checksum.
  job.agree([&] {
    std::set<int> chunks_done;
    for (size_t tensor = 0; tensor < locations_.size(); ++tensor) {
      const auto add = [&](const std::string& slot, const Ref& buffer, Axes differing) {
        if (buffer)
          lines += fmt::format("{} {} {} {}\n", tensor, slot, mesh_.position(differing, rank_), checksum(buffer));
      };
      const Location& location = locations_[tensor];
      if (!location.place) {
        add("values", port_of(location.whole, rank_),
            axes_with(model_.shardings[location.whole], Layout::Kind::split, mesh_));
        continue;
      }
      const int index = location.place->chunk;
      if (in_base(tensor) || !chunks_done.insert(index).second) continue;  // No step writes to the base.
      const Chunk& chunk = model_.chunk_layout.chunks[index];
      const ChunkBuffers& own = layout_.chunks[index];
      if (chunk.ranks > 1) add("weights", own.gathered, all_axes & ~chunk.replicas);
      if (model_.chunk_pipeline_ranks[index].size() == 1) continue;
      add("master_weights", own.master, all_axes);
      for (size_t slot = 0; slot < own.slots.size(); ++slot)
        add(model_.chunk_slots[index][slot], own.slots[slot], all_axes);
    }
  });
  const std::vector<std::string> all = job.gather_on_first(lines);
  job.on_first_rank([&] {
    std::map<std::tuple<size_t, std::string, int>, std::pair<uint64_t, size_t>> first_seen;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      std::istringstream text(all[rank]);
      size_t tensor = 0;
      int part = 0;
      uint64_t sum = 0;
      for (std::string slot; text >> tensor >> slot >> part >> sum;) {
        const auto [expected, other] = first_seen.try_emplace({tensor, slot, part}, sum, rank).first->second;
        if (sum == expected) continue;
        fail(
            "ranks {} and {} hold different {} in {}{}, though these are copies; memory or a link may be faulty. "
            "Nothing was saved",
            other, rank, slot, locations_[tensor].place ? "the chunk that starts with " : "", tensors_[tensor].name);
      }
    }
  });
}

}  // namespace tessera
