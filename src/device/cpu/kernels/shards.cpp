#include <algorithm>
#include <cstring>

#include "../matrix.hpp"
#include "run.hpp"

namespace tessera::cpu {
namespace {

// Calls copy(offset in the parts, offset in the whole, bytes) for the pieces of these parts, laid end to end.
// Threads share bytes rather than pieces, of which there may be only one.
template <class Copy>
void for_pieces(const kernels::Interleaving& shape, Range parts, const Copy& copy) {
  const int64_t row_bytes = shape.part_row_bytes();
  for_shares(parts.size() * shape.part_bytes(), 1, [&](Range range) {
    for (int64_t at = range.begin; at < range.end;) {
      const int64_t row = at / row_bytes;
      const auto piece = shape.piece_at(parts.begin + row / shape.rows, row % shape.rows, at % row_bytes);
      const int64_t bytes = std::min(piece.bytes, range.end - at);
      copy(at, piece.offset, bytes);
      at += bytes;
    }
  });
}

void copy_rows(int64_t rows, int64_t row_bytes, Matrix<const std::byte> from, Matrix<std::byte> to) {
  for_pieces({rows, 1, {row_bytes}}, {0, 1}, [&](int64_t at, int64_t, int64_t bytes) {
    std::memcpy(to[at / row_bytes] + at % row_bytes, from[at / row_bytes] + at % row_bytes, bytes);
  });
}

}  // namespace

void run(const kernels::Regroup& k) {
  for_pieces(k.shape, {0, k.shape.parts}, [&](int64_t in_parts, int64_t in_whole, int64_t bytes) {
    std::memcpy(k.out.as<std::byte>() + (k.to_parts ? in_parts : in_whole),
                k.in.as<std::byte>() + (k.to_parts ? in_whole : in_parts), bytes);
  });
}

void run(const kernels::Slice& k) {
  const int64_t part = part_number(k.part);
  for_pieces(k.shape, {part, part + 1}, [&](int64_t in_part, int64_t in_whole, int64_t bytes) {
    std::memcpy(k.out.as<std::byte>() + in_part, k.in.as<std::byte>() + in_whole, bytes);
  });
}

void run(const kernels::KeepFirst& k) {
  if (part_number(k.part) != 0) run_kernel(kernels::Zero{.bytes = k.bytes, .out = k.data});
}

void run(const kernels::JoinRows& k) {
  const int64_t row_bytes = k.left_bytes + k.right_bytes;
  copy_rows(k.rows, k.left_bytes, {k.left.as<std::byte>(), k.left_bytes}, {k.out.as<std::byte>(), row_bytes});
  copy_rows(k.rows, k.right_bytes, {k.right.as<std::byte>(), k.right_bytes},
            {k.out.as<std::byte>() + k.left_bytes, row_bytes});
}

void run(const kernels::CropRows& k) {
  copy_rows(k.rows, k.out_bytes, {k.in.as<std::byte>() + k.offset, k.in_bytes}, {k.out.as<std::byte>(), k.out_bytes});
}

}  // namespace tessera::cpu
