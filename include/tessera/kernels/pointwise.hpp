#pragma once

#include <array>

#include "tessera/kernels/description.hpp"

namespace tessera::kernels {

// A function of one number, with up to two parameters p and q.
struct Formula {
  enum class Kind : uint8_t {
    affine,    // p x + q
    power,     // x^p
    clamp,     // From p to q.
    elu,       // With alpha = p.
    softplus,  // With beta = p.
    exp,
    log,
    abs,
    sin,
    cos,
  };
  static constexpr int kinds = static_cast<int>(Kind::cos) + 1;

  Kind kind{};
  float p = 0, q = 0;

  const char* name() const {
    constexpr std::array names{"affine", "power", "clamp", "elu", "softplus", "exp", "log", "abs", "sin", "cos"};
    static_assert(names.size() == kinds);
    return names.at(static_cast<int>(kind));
  }
  bool operator==(const Formula&) const = default;
};

// out = the formula of x, or with dy, dy times its slope at x.
struct Pointwise {
  static constexpr const char* name = "pointwise";
  static constexpr Category category = Category::elementwise;
  Formula formula;
  int64_t count = 0;
  DType type{};
  Ref x, dy, out;
  // Optional i32 [samples]. The results of a sample with a negative number are 0, whatever the formula would give.
  Ref sample_groups;
  int64_t samples = 0;

  TESSERA_SHARED bool is_padding(int64_t element) const {
    return sample_groups && sample_groups.as<int32_t>()[element / (count / samples)] < 0;
  }

  static void operands(auto& k, auto&& visit) {
    visit("x", k.x, Access::read, reals(k.type, k.count));
    visit("dy", k.dy, Access::read, reals(k.type, k.count));
    visit("sample_groups", k.sample_groups, Access::read, indices(k.samples));
    visit("out", k.out, Access::write, reals(k.type, k.count));
  }
  std::pair<Ref, Ref> in_place() const { return {dy ? dy : x, out}; }
  KernelWork work() const {
    using enum Formula::Kind;
    const Formula::Kind kind = formula.kind;
    return vector_work(kind == affine || kind == clamp || kind == abs ? 3
                       : kind == elu || kind == exp                   ? 30
                                                                      : 500,
                       count);
  }
  std::string details() const {
    return format_text("{}({}, {}) {} {}", {formula.name(), formula.p, formula.q, count, type}) +
           text_if(dy, " backward") + text_if(sample_groups, " padded");
  }
  bool operator==(const Pointwise&) const = default;
};

}  // namespace tessera::kernels
