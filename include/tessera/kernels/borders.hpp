#pragma once

#include "tessera/kernels/shapes.hpp"

namespace tessera::kernels {

// Moves the two ends of each row of `whole` to matrices of their own, or back. Halos are such ends.
struct Borders {
  enum class Move : uint8_t {
    take,  // Copies them out. They may overlap, unless the middle is taken too.
    put,   // Writes all of `whole`, with zeros for an absent middle.
    add,   // Adds them to `whole`, where they may overlap.
  };
  static constexpr const char* name = "borders";
  static constexpr Category category = Category::elementwise;
  Move move{};
  int64_t rows = 0, columns = 0;
  int64_t before = 0, after = 0;  // The columns of `first` and of `last`. One without any is absent.
  DType type{};
  Ref whole, first, middle, last;
  // Optional. The first part's `first` and the last part's `last` then lie outside the domain, and become `fill`.
  Ref part;
  int64_t parts = 1;
  float fill = 0;

  TESSERA_SHARED int64_t between() const { return columns - before - after; }
  TESSERA_SHARED bool lacks_first() const { return part && part_number(part) == 0; }
  TESSERA_SHARED bool lacks_last() const { return part && part_number(part) == parts - 1; }
  // The elements of a row that it writes.
  TESSERA_SHARED int64_t moved() const {
    const bool all = move == Move::put || middle || (move == Move::add && between() < 0);
    return all ? columns : before + after;
  }

  static void operands(auto& k, auto&& visit) {
    const Access of_pieces = k.move == Move::take ? Access::write : Access::read;
    const Access of_whole = k.move == Move::take ? Access::read : k.move == Move::put ? Access::write : Access::update;
    visit("part", k.part, Access::read, shard_position);
    visit("whole", k.whole, of_whole, reals(k.type, k.rows * k.columns));
    visit("first", k.first, of_pieces, reals(k.type, k.rows * k.before));
    visit("middle", k.middle, of_pieces, reals(k.type, k.rows * std::max<int64_t>(k.between(), 0)));
    visit("last", k.last, of_pieces, reals(k.type, k.rows * k.after));
  }
  KernelWork work() const {
    const auto bytes = static_cast<double>(rows * moved() * size_of(type));
    return {.traffic = Traffic{.read = bytes, .written = bytes}};
  }
  std::string details() const {
    return format_text("{} {}+{} of {}x{} {}", {std::array{"take", "put", "add"}.at(static_cast<int>(move)), before,
                                                after, rows, columns, type}) +
           text_if(middle, " middle") + (part ? format_text(" fill={}", {fill}) : "");
  }
  bool operator==(const Borders&) const = default;
};

}  // namespace tessera::kernels
