#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "tessera/graph/layout.hpp"
#include "tessera/graph/tensor.hpp"

namespace tessera {

// What the parameters of one chunk have in common.
struct ChunkKind {
  std::vector<int> stages;   // The stages that use them.
  Axes replicas = 0;         // Axes along which the weights are replicated, and their state is sharded.
  Axes copied_gradient = 0;  // Axes along which the gradient is replicated, not partial.
  int ranks = 1;             // How many `replicas` spans.
  DType compute = DType::f32;
  ParameterGroup group{};

  bool frozen() const { return !is_trained(group); }
  auto operator<=>(const ChunkKind&) const = default;
};

// A parameter as one rank computes with it.
struct ParameterShard {
  ChunkKind kind;
  int64_t elements = 0;
  int section = 0;
  std::vector<Shape> pieces;  // Whole, for a group whose update works on those.
};

// Parameters that are stored, reduced, updated and gathered together. Each rank's shard is an equal, aligned part.
struct Chunk : ChunkKind {
  int64_t elements = 0;

  int64_t shard_elements() const { return elements / ranks; }
};

struct ChunkOffset {
  int chunk = 0;
  int64_t first = 0;
};

struct ChunkLayout {
  int64_t chunk_bytes = 0;
  std::vector<Chunk> chunks;
  std::vector<ChunkOffset> places;  // One for each parameter.
};

// Fills chunks in order of use, with up to `chunk_bytes` of parameters, and cuts each to its contents. A larger
// parameter has a chunk to itself. A section that does not fit the open chunk starts another, so that repeated blocks
// are laid out alike.
ChunkLayout pack_chunks(std::span<const ParameterShard> parameters, int64_t chunk_bytes);

// The size, from half of `most` up, with the least padding if every chunk took a whole multiple of it. Gathered chunks
// reuse one another's memory, so this keeps the arena from fragmenting.
int64_t least_wasteful_chunk_bytes(std::span<const ParameterShard> parameters, int64_t most);

}  // namespace tessera
