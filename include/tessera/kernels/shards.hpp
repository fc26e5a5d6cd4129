#pragma once

#include "tessera/kernels/description.hpp"

// Between a whole tensor and its parts. These kernels move bytes of any type, and every size is a multiple of 2.
namespace tessera::kernels {

// The whole tensor is [rows][parts x segments[0] bytes][parts x segments[1] bytes]..., and part p is
// [rows][segments[0] + segments[1] + ...]: the p-th piece of each segment.
struct Interleaving {
  int64_t rows = 0, parts = 0;
  int64_t segments[4] = {};  // Unused ones are 0.

  TESSERA_SHARED int64_t part_row_bytes() const { return segments[0] + segments[1] + segments[2] + segments[3]; }
  int64_t part_bytes() const { return rows * part_row_bytes(); }
  int64_t whole_bytes() const { return parts * part_bytes(); }

  struct Piece {
    int64_t offset, bytes;
  };
  // Where a byte of a part's row lies in the whole tensor, and how much of its piece is left from there.
  TESSERA_SHARED Piece piece_at(int64_t part, int64_t row, int64_t byte) const {
    int64_t start = row * part_row_bytes();
    int segment = 0;
    for (; byte >= segments[segment]; ++segment) {
      start += segments[segment];
      byte -= segments[segment];
    }
    return {start * parts + part * segments[segment] + byte, segments[segment] - byte};
  }

  std::string details() const {
    std::string pieces = format_text("{}", {segments[0]});
    for (const int64_t bytes : {segments[1], segments[2], segments[3]}) {
      if (bytes > 0) pieces += format_text("+{}", {bytes});
    }
    return format_text("{}x({}) bytes parts={}", {rows, pieces, parts});
  }
  bool operator==(const Interleaving&) const = default;
};

// From all the parts, end to end, to the whole tensor, or the other way.
struct Regroup {
  static constexpr const char* name = "regroup";
  static constexpr Category category = Category::elementwise;
  Interleaving shape;
  bool to_parts = false;
  Ref in, out;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, raw_bytes(k.shape.whole_bytes()));
    visit("out", k.out, Access::write, raw_bytes(k.shape.whole_bytes()));
  }
  KernelWork work() const { return {}; }
  std::string details() const { return shape.details() + (to_parts ? " to parts" : " to whole"); }
  bool operator==(const Regroup&) const = default;
};

// One part of the whole tensor.
struct Slice {
  static constexpr const char* name = "slice";
  static constexpr Category category = Category::elementwise;
  Interleaving shape;
  Ref part, in, out;

  static void operands(auto& k, auto&& visit) {
    visit("part", k.part, Access::read, shard_position);
    visit("in", k.in, Access::read, raw_bytes(k.shape.whole_bytes()));
    visit("out", k.out, Access::write, raw_bytes(k.shape.part_bytes()));
  }
  KernelWork work() const {
    const auto bytes = static_cast<double>(shape.part_bytes());
    return {.traffic = Traffic{.read = bytes, .written = bytes}};
  }
  std::string details() const { return shape.details(); }
  bool operator==(const Slice&) const = default;
};

// Zeroes the data on every part but the first, so that copies of a tensor become terms of its sum.
struct KeepFirst {
  static constexpr const char* name = "keep_first";
  static constexpr Category category = Category::elementwise;
  int64_t bytes = 0;
  Ref part, data;

  static void operands(auto& k, auto&& visit) {
    visit("part", k.part, Access::read, shard_position);
    visit("data", k.data, Access::update, raw_bytes(k.bytes));
  }
  KernelWork work() const { return {.traffic = Traffic{.written = static_cast<double>(bytes)}}; }
  std::string details() const { return format_text("{} bytes", {bytes}); }
  bool operator==(const KeepFirst&) const = default;
};

// Each row of `out` is a row of `left`, then one of `right`.
struct JoinRows {
  static constexpr const char* name = "join_rows";
  static constexpr Category category = Category::elementwise;
  int64_t rows = 0, left_bytes = 0, right_bytes = 0;
  Ref left, right, out;

  static void operands(auto& k, auto&& visit) {
    visit("left", k.left, Access::read, raw_bytes(k.rows * k.left_bytes));
    visit("right", k.right, Access::read, raw_bytes(k.rows * k.right_bytes));
    visit("out", k.out, Access::write, raw_bytes(k.rows * (k.left_bytes + k.right_bytes)));
  }
  KernelWork work() const { return {}; }
  std::string details() const { return format_text("{}x({}+{}) bytes", {rows, left_bytes, right_bytes}); }
  bool operator==(const JoinRows&) const = default;
};

// Each row of `out` is `out_bytes` of a row of `in`, from `offset` on.
struct CropRows {
  static constexpr const char* name = "crop_rows";
  static constexpr Category category = Category::elementwise;
  int64_t rows = 0, in_bytes = 0, offset = 0, out_bytes = 0;
  Ref in, out;

  static void operands(auto& k, auto&& visit) {
    visit("in", k.in, Access::read, raw_bytes(k.rows * k.in_bytes));
    visit("out", k.out, Access::write, raw_bytes(k.rows * k.out_bytes));
  }
  KernelWork work() const { return {}; }
  std::string details() const { return format_text("{}x{} bytes of {} from {}", {rows, out_bytes, in_bytes, offset}); }
  bool operator==(const CropRows&) const = default;
};

}  // namespace tessera::kernels
