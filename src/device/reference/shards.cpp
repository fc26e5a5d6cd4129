#include <cstring>
#include <vector>

#include "run.hpp"

namespace tessera::reference {
namespace {

// Walks through the whole tensor, and calls visit(part, offset in that part, offset in the whole, bytes).
template <class Visit>
void for_pieces(const kernels::Interleaving& shape, Visit visit) {
  std::vector<int64_t> in_part(shape.parts);
  int64_t in_whole = 0;
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (const int64_t bytes : shape.segments) {
      for (int64_t part = 0; part < shape.parts; ++part) {
        visit(part, in_part[part], in_whole, bytes);
        in_part[part] += bytes;
        in_whole += bytes;
      }
    }
  }
}

}  // namespace

void run(const kernels::Regroup& k) {
  for_pieces(k.shape, [&](int64_t part, int64_t in_part, int64_t in_whole, int64_t bytes) {
    const int64_t in_parts = part * k.shape.part_bytes() + in_part;
    if (k.to_parts) {
      std::memcpy(k.out.as<std::byte>() + in_parts, k.in.as<std::byte>() + in_whole, bytes);
    } else {
      std::memcpy(k.out.as<std::byte>() + in_whole, k.in.as<std::byte>() + in_parts, bytes);
    }
  });
}

void run(const kernels::Slice& k) {
  for_pieces(k.shape, [&](int64_t part, int64_t in_part, int64_t in_whole, int64_t bytes) {
    if (part != part_number(k.part)) return;
    std::memcpy(k.out.as<std::byte>() + in_part, k.in.as<std::byte>() + in_whole, bytes);
  });
}

void run(const kernels::KeepFirst& k) {
  if (part_number(k.part) != 0) std::memset(k.data.address, 0, k.bytes);
}

void run(const kernels::JoinRows& k) {
  std::byte* out = k.out.as<std::byte>();
  for (int64_t r = 0; r < k.rows; ++r) {
    for (int64_t i = 0; i < k.left_bytes; ++i) *out++ = k.left.as<std::byte>()[r * k.left_bytes + i];
    for (int64_t i = 0; i < k.right_bytes; ++i) *out++ = k.right.as<std::byte>()[r * k.right_bytes + i];
  }
}

void run(const kernels::CropRows& k) {
  for (int64_t i = 0; i < k.rows * k.out_bytes; ++i) {
    k.out.as<std::byte>()[i] = k.in.as<std::byte>()[i / k.out_bytes * k.in_bytes + k.offset + i % k.out_bytes];
  }
}

}  // namespace tessera::reference
