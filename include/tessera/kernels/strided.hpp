#pragma once

#include <array>

#include "tessera/kernels/description.hpp"

// Kernels that read their operands through strides, which may permute axes or repeat elements.
namespace tessera::kernels {

// Nested loops, outermost first, with each one's stride in the operands a and b.
struct StridedLoops {
  struct Loop {
    int64_t size = 1, a = 0, b = 0;
    bool operator==(const Loop&) const = default;
  };
  struct Offsets {
    int64_t a = 0, b = 0;
  };
  static constexpr int most = 8;

  std::array<Loop, most> loops;
  int count = 0;

  // Adds an inner loop, as part of the last one if it can.
  void push(const Loop& inner) {
    if (inner.size == 1) return;
    if (count > 0 && last().a == inner.a * inner.size && last().b == inner.b * inner.size) {
      loops[count - 1] = {last().size * inner.size, inner.a, inner.b};
    } else {
      loops.at(count++) = inner;
    }
  }
  TESSERA_SHARED Loop last() const { return count > 0 ? loops[count - 1] : Loop{}; }
  StridedLoops without_last() const {
    StridedLoops outer = *this;
    if (count > 0) outer.loops[--outer.count] = {};
    return outer;
  }

  TESSERA_SHARED int64_t turns() const {
    int64_t product = 1;
    for (int i = 0; i < count; ++i) product *= loops[i].size;
    return product;
  }
  TESSERA_SHARED Offsets at(int64_t turn) const {
    Offsets offsets;
    for (int i = count - 1; i >= 0; --i) {
      const int64_t outer = i > 0 ? turn / loops[i].size : 0, own = turn - outer * loops[i].size;
      offsets = {offsets.a + own * loops[i].a, offsets.b + own * loops[i].b};
      turn = outer;
    }
    return offsets;
  }
  Offsets furthest() const { return at(turns() - 1); }
  bool reads_a_in_order() const {
    int64_t stride = 1;
    for (int i = count - 1; i >= 0; stride *= loops[i--].size) {
      if (loops[i].a != stride) return false;
    }
    return true;
  }

  std::string details() const {
    std::string text = "[";
    for (int i = 0; i < count; ++i)
      text += format_text("{}{}:{}:{}", {i > 0 ? " " : "", loops[i].size, loops[i].a, loops[i].b});
    return text + "]";
  }
  bool operator==(const StridedLoops&) const = default;
};

// Each turn of the loops gives the next element of `out`: factor * a, and then b is added or multiplies it.
struct Broadcast {
  static constexpr const char* name = "broadcast";
  static constexpr Category category = Category::elementwise;
  StridedLoops loops;
  DType type{};
  bool multiplies = false;
  float factor = 1;
  Ref a;
  Ref b;  // Optional.
  Ref out;

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, reals(k.type, k.loops.furthest().a + 1));
    visit("b", k.b, Access::read, reals(k.type, k.loops.furthest().b + 1));
    visit("out", k.out, Access::write, reals(k.type, k.loops.turns()));
  }
  std::pair<Ref, Ref> in_place() const { return {loops.reads_a_in_order() ? a : Ref{}, out}; }
  KernelWork work() const { return vector_work(loops.last().a > 1 ? 10 : 0, loops.turns()); }
  std::string details() const {
    return format_text("{} {} {} by {}", {loops.details(), type, !b ? "copy" : multiplies ? "product" : "sum", factor});
  }
  bool operator==(const Broadcast&) const = default;
};

// Each turn of `kept` gives the next element of `out`: factor times the sum, over the turns of `summed`, of a or a * b.
struct Reduce {
  static constexpr const char* name = "reduce";
  static constexpr Category category = Category::elementwise;
  StridedLoops kept, summed;
  DType type{};
  float factor = 1;
  Ref a;
  Ref b;  // Optional.
  Ref out;

  // Whether neighbouring terms, and not neighbouring sums, lie side by side in a.
  bool sums_runs() const { return summed.last().a == 1; }

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, reals(k.type, k.kept.furthest().a + k.summed.furthest().a + 1));
    visit("b", k.b, Access::read, reals(k.type, k.kept.furthest().b + k.summed.furthest().b + 1));
    visit("out", k.out, Access::write, reals(k.type, k.kept.turns()));
  }
  KernelWork work() const { return vector_work(4, kept.turns() * summed.turns()); }
  std::string details() const {
    return format_text("{} over {} {} by {}", {kept.details(), summed.details(), type, factor}) +
           text_if(b, " products");
  }
  bool operator==(const Reduce&) const = default;
};

}  // namespace tessera::kernels
