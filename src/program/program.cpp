#include "tessera/program/program.hpp"

#include <algorithm>

namespace tessera {

std::optional<Membership> membership(const Partition& partition, int rank) {
  for (int group = 0; group < std::ssize(partition.groups); ++group) {
    const std::vector<int>& ranks = partition.groups[group];
    if (const auto found = std::ranges::find(ranks, rank); found != ranks.end()) {
      return Membership{group, static_cast<int>(found - ranks.begin()), static_cast<int>(ranks.size())};
    }
  }
  return std::nullopt;
}

CollectiveSides sides_of(const Collective& collective, const Membership& member) {
  const int64_t part = collective.count * size_of(collective.type);
  CollectiveSides sides{collective.in, collective.out, part, part};
  if (collective.kind == CollectiveKind::reduce_scatter) {
    sides.in_bytes *= member.size;
    if (!sides.out) sides.out = sides.in.advanced(member.position * part);
  } else if (collective.kind == CollectiveKind::all_gather) {
    sides.out_bytes *= member.size;
    if (!sides.in) sides.in = sides.out.advanced(member.position * part);
  } else if (collective.kind == CollectiveKind::all_to_all) {
    sides.in_bytes = sides.out_bytes = part * member.size;
  }
  return sides;
}

std::vector<Message> messages_of(CollectiveKind kind, int64_t part_bytes, const Membership& member, const void* in,
                                 void* out) {
  if (is_shift(kind)) {
    const int distance = kind == CollectiveKind::shift_up ? 1 : member.size - 1;
    return {{true, (member.position + distance) % member.size, Ref::at(const_cast<void*>(in)), part_bytes},
            {false, (member.position + member.size - distance) % member.size, Ref::at(out), part_bytes}};
  }
  std::vector<Message> messages;
  for (int peer = 0; peer < member.size; ++peer) {
    const auto part = [&](void* side) { return Ref::at(static_cast<std::byte*>(side) + peer * part_bytes); };
    messages.push_back({true, peer, part(const_cast<void*>(in)), part_bytes});
    messages.push_back({false, peer, part(out), part_bytes});
  }
  return messages;
}

}  // namespace tessera
