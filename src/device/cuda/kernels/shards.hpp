#pragma once

#include "../launch/map.hpp"
#include "tessera/kernels/shards.hpp"

namespace tessera::cuda {

// Two bytes of any type, which are moved and never widened.
using Unit = BFloat16;
inline constexpr int64_t unit_bytes = sizeof(Unit);

// Its elements are the units of some parts, end to end from `first_part` on.
struct PiecesBody {
  kernels::Interleaving shape;
  bool to_parts;
  Ref first_part, in, out;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place place = place_of(index, shape.part_row_bytes() / unit_bytes);
    const Place row = place_of(place.row, shape.rows);
    const auto piece = shape.piece_at(part_number(first_part) + row.row, row.column, place.column * unit_bytes);
    const int64_t in_whole = piece.offset / unit_bytes;
    write_aligned(out.as<Unit>() + (to_parts ? index : in_whole),
                  fetch<N>(in.as<Unit>() + (to_parts ? in_whole : index)));
  }
};

template <class Launcher>
void move_pieces(Launcher& launcher, const PiecesBody& body, int64_t bytes) {
  const bool whole_packs =
      std::ranges::all_of(body.shape.segments, [](int64_t size) { return size % access_bytes == 0; });
  map<pack_size<Unit>>(launcher, body, bytes / unit_bytes, whole_packs && aligned(body.in, body.out));
}

template <class Launcher>
void run(const kernels::Regroup& k, Launcher& launcher) {
  move_pieces(launcher, {k.shape, k.to_parts, {}, k.in, k.out}, k.shape.whole_bytes());
}

template <class Launcher>
void run(const kernels::Slice& k, Launcher& launcher) {
  move_pieces(launcher, {k.shape, true, k.part, k.in, k.out}, k.shape.part_bytes());
}

struct KeepFirstBody {
  kernels::KeepFirst k;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    if (part_number(k.part) != 0) store(k.data.as<Unit>() + index, Floats<N>{});
  }
};

template <class Launcher>
void run(const kernels::KeepFirst& k, Launcher& launcher) {
  map<pack_size<Unit>>(launcher, KeepFirstBody{k}, k.bytes / unit_bytes, aligned(k.data));
}

// Sizes count units.
struct CopyRowsBody {
  const Unit* from;
  Unit* to;
  int64_t width, from_stride, to_stride;

  template <int N>
  TESSERA_DEVICE void at(int64_t index) const {
    const Place place = place_of(index, width);
    write_aligned(to + place.row * to_stride + place.column, fetch<N>(from + place.row * from_stride + place.column));
  }
};

template <class Launcher>
void copy_rows(Launcher& launcher, int64_t rows, int64_t bytes, std::byte* from, int64_t from_stride, std::byte* to,
               int64_t to_stride) {
  const CopyRowsBody body{reinterpret_cast<Unit*>(from), reinterpret_cast<Unit*>(to), bytes / unit_bytes,
                          from_stride / unit_bytes, to_stride / unit_bytes};
  const bool packs = (bytes | from_stride | to_stride) % access_bytes == 0 && aligned(Ref::at(from), Ref::at(to));
  map<pack_size<Unit>>(launcher, body, rows * body.width, packs);
}

template <class Launcher>
void run(const kernels::JoinRows& k, Launcher& launcher) {
  const int64_t row_bytes = k.left_bytes + k.right_bytes;
  auto* out = k.out.as<std::byte>();
  copy_rows(launcher, k.rows, k.left_bytes, k.left.as<std::byte>(), k.left_bytes, out, row_bytes);
  copy_rows(launcher, k.rows, k.right_bytes, k.right.as<std::byte>(), k.right_bytes, out + k.left_bytes, row_bytes);
}

template <class Launcher>
void run(const kernels::CropRows& k, Launcher& launcher) {
  copy_rows(launcher, k.rows, k.out_bytes, k.in.as<std::byte>() + k.offset, k.in_bytes, k.out.as<std::byte>(),
            k.out_bytes);
}

}  // namespace tessera::cuda
