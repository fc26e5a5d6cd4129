#pragma once

#include "tessera/kernels/matmul.hpp"

// A mixture of experts. A token's routing is a row of f32 weights, one for each expert, which is 0 unless it chose that
// one. Each choice becomes a row of the experts' matrices. The rows are sorted by expert, and only the device knows how
// many there are. Matrices have room for the worst routing, and kernels leave the rest of that room as it is.
namespace tessera::kernels {

// A softmax over all experts, of which each token keeps the `active` likeliest. Of equal ones it keeps the first.
struct Route {
  static constexpr const char* name = "route";
  static constexpr Category category = Category::elementwise;
  int64_t tokens = 0, experts = 0, active = 0;
  bool normalizes = false;             // The weights of a token then add up to 1.
  Ref logits, probabilities, weights;  // f32

  static void operands(auto& k, auto&& visit) {
    visit("logits", k.logits, Access::read, floats(k.tokens * k.experts));
    visit("probabilities", k.probabilities, Access::write, floats(k.tokens * k.experts));
    visit("weights", k.weights, Access::write, floats(k.tokens * k.experts));
  }
  KernelWork work() const { return vector_work(60 + experts / 4, tokens * experts); }
  std::string details() const {
    return format_text("{}x{} active={}", {tokens, experts, active}) + text_if(normalizes, " normalized");
  }
  bool operator==(const Route&) const = default;
};

// A sample's balance loss is experts * the sum over e of f[e] P[e]. Over its real tokens, f is the share that chose e,
// and P the mean probability.
struct Balance {
  static constexpr const char* name = "balance";
  static constexpr Category category = Category::loss;
  int64_t samples = 0, sequence = 0, experts = 0;
  Ref real;  // i32 [samples, sequence]: 0 for padding.
  Ref probabilities, weights;
  Ref slopes, terms;  // f32 [samples, experts]: the loss's slope by a real token's probability, and the sum's terms.
  Ref loads;          // In place of those two. f64 [experts], added to: the real tokens that chose each.
  // Optional f32 [samples, experts, 2]: the real tokens that chose each, and all of them. It is written in place of the
  // slopes and terms, or else read for them, so that ranks that share a sample can add theirs up.
  Ref counts;

  static void operands(auto& k, auto&& visit) {
    visit("real", k.real, Access::read, indices(k.samples * k.sequence, 2));
    visit("probabilities", k.probabilities, Access::read, floats(k.samples * k.sequence * k.experts));
    visit("weights", k.weights, Access::read, floats(k.samples * k.sequence * k.experts));
    visit("slopes", k.slopes, Access::write, floats(k.samples * k.experts));
    visit("terms", k.terms, Access::write, floats(k.samples * k.experts));
    visit("counts", k.counts, k.slopes ? Access::read : Access::write, floats(2 * k.samples * k.experts));
    visit("loads", k.loads, Access::update, reals(DType::f64, k.experts));
  }
  KernelWork work() const { return vector_work(60, samples * sequence * experts); }
  std::string details() const {
    return format_text("{}x{}x{}", {samples, sequence, experts}) + text_if(loads, " loads") +
           text_if(counts, slopes ? " counted" : " counts");
  }
  bool operator==(const Balance&) const = default;
};

// Also of `factor` times the mean of the step's balance losses. The choice itself has no gradient.
struct RouteBackward {
  static constexpr const char* name = "route_backward";
  static constexpr Category category = Category::elementwise;
  int64_t samples = 0, sequence = 0, experts = 0;
  bool normalizes = false;
  float factor = 0;
  DType type{};
  Ref step, real, slopes, probabilities, weights, dweights;
  Ref dlogits;  // Of `type`.

  static void operands(auto& k, auto&& visit) {
    const int64_t count = k.samples * k.sequence * k.experts;
    visit("step", k.step, Access::read, step_values);
    visit("real", k.real, Access::read, indices(k.samples * k.sequence, 2));
    visit("slopes", k.slopes, Access::read, floats(k.samples * k.experts));
    visit("probabilities", k.probabilities, Access::read, floats(count));
    visit("weights", k.weights, Access::read, floats(count));
    visit("dweights", k.dweights, Access::read, floats(count));
    visit("dlogits", k.dlogits, Access::write, reals(k.type, count));
  }
  KernelWork work() const { return vector_work(30, samples * sequence * experts); }
  std::string details() const {
    return format_text("{}x{}x{} balance={} {}", {samples, sequence, experts, factor, type}) +
           text_if(normalizes, " normalized");
  }
  bool operator==(const RouteBackward&) const = default;
};

// Where the rows of some tokens' choices lie, among one rank's experts.
struct Dispatch {
  int64_t tokens = 0, experts = 0;
  int64_t slots = 0;       // The most that a token can choose of them.
  int64_t usual_rows = 0;  // Under even routing. It only prices the work.
  Ref offsets;             // i32 [experts + 1]: each one's first row, and then their number.
  Ref choices;             // i32, by row: token * experts + expert. An expert's tokens are in order.
  Ref rows;                // i32 [tokens, slots]: a token's rows, and then -1.

  TESSERA_SHARED int64_t room() const { return tokens * slots; }
  TESSERA_SHARED int64_t used() const { return offsets.as<int32_t>()[experts]; }

  static void operands(auto& own, Access access, auto&& visit) {
    visit("offsets", own.offsets, access, indices(own.experts + 1, own.room() + 1));
    visit("choices", own.choices, access, indices(own.room(), own.tokens * own.experts));
    visit("rows", own.rows, access, indices(own.room(), own.room()));
  }
  // For so many elements of each row that is read, and of each that is written.
  KernelWork streaming(int64_t weight, DType type, int64_t read, int64_t written) const {
    KernelWork own = vector_work(weight, usual_rows * written);
    own.traffic = {static_cast<double>(usual_rows * read * size_of(type)),
                   static_cast<double>(usual_rows * written * size_of(type))};
    return own;
  }
  std::string details() const { return format_text("{}x{} of {}", {tokens, slots, experts}); }
  bool operator==(const Dispatch&) const = default;
};

// A stable counting sort. A token gets rows for its first `slots` weights that are not 0. Unused choices are 0.
struct SortChoices {
  static constexpr const char* name = "sort_choices";
  static constexpr Category category = Category::embedding;
  Dispatch dispatch;
  Ref weights;
  Workspace workspace;

  static void operands(auto& k, auto&& visit) {
    visit("weights", k.weights, Access::read, floats(k.dispatch.tokens * k.dispatch.experts));
    Dispatch::operands(k.dispatch, Access::write, visit);
  }
  KernelWork work() const { return vector_work(40, dispatch.tokens * dispatch.experts); }
  std::string details() const { return dispatch.details(); }
  bool operator==(const SortChoices&) const = default;
};

// Copies each token to its rows. The inverse sums a token's rows in the order of their experts.
struct SpreadTokens {
  static constexpr const char* name = "spread_tokens";
  static constexpr Category category = Category::embedding;
  Dispatch dispatch;
  bool inverse = false;
  int64_t width = 0;
  DType type{};
  Ref by_token, by_row;

  static void operands(auto& k, auto&& visit) {
    Dispatch::operands(k.dispatch, Access::read, visit);
    visit("by_token", k.by_token, k.inverse ? Access::write : Access::read, reals(k.type, k.dispatch.tokens * k.width));
    visit("by_row", k.by_row, k.inverse ? Access::read : Access::write, reals(k.type, k.dispatch.room() * k.width));
  }
  KernelWork work() const {
    KernelWork own = dispatch.streaming(0, type, width, width);
    if (inverse) own.traffic->written = static_cast<double>(dispatch.tokens * width * size_of(type));
    return own;
  }
  std::string details() const {
    return format_text("{} width={} {}", {dispatch.details(), width, type}) + text_if(inverse, " inverse");
  }
  bool operator==(const SpreadTokens&) const = default;
};

// One of the three products of y = x W^T, in which each expert's rows meet its own W[out, in].
struct GroupedMatmul {
  enum class Result : uint8_t {
    y,
    x,       // y W
    weight,  // y^T x, added to f32. That of an expert without rows stays as it is.
  };
  static constexpr const char* name = "grouped_matmul";
  static constexpr Category category = Category::matmul;
  Dispatch dispatch;
  Result result{};
  int64_t in = 0, out = 0;
  DType type{};
  Ref x, weight, y;
  Workspace workspace;

  // An expert's product. Its operands are left out.
  TESSERA_SHARED Matmul sizes(int64_t rows) const {
    const bool of_weight = result == Result::weight;
    return {.m = of_weight ? out : rows,
            .n = result == Result::y ? out : in,
            .k = of_weight             ? rows
                 : result == Result::y ? in
                                       : out,
            .a_transposed = of_weight,
            .b_transposed = result == Result::y,
            .accumulate = of_weight,
            .in_type = type,
            .out_type = of_weight ? DType::f32 : type};
  }
  // With operands that are bound.
  TESSERA_SHARED Matmul member(int64_t expert) const {
    const int64_t first = dispatch.offsets.as<int32_t>()[expert], bytes = type == DType::f32 ? 4 : 2;
    Matmul own = sizes(dispatch.offsets.as<int32_t>()[expert + 1] - first);
    void *own_x = x.as<std::byte>() + first * in * bytes, *own_y = y.as<std::byte>() + first * out * bytes;
    void* own_weight = weight.as<std::byte>() + expert * in * out * (own.accumulate ? 4 : bytes);
    own.a.address = result == Result::y ? own_x : own_y;
    own.b.address = result == Result::weight ? own_x : own_weight;
    own.c.address = result == Result::y ? own_y : result == Result::x ? own_x : own_weight;
    return own;
  }

  static void operands(auto& k, auto&& visit) {
    Dispatch::operands(k.dispatch, Access::read, visit);
    const bool of_weight = k.result == Result::weight;
    visit("x", k.x, k.result == Result::x ? Access::write : Access::read, reals(k.type, k.dispatch.room() * k.in));
    visit("weight", k.weight, of_weight ? Access::update : Access::read,
          reals(of_weight ? DType::f32 : k.type, k.dispatch.experts * k.out * k.in));
    visit("y", k.y, k.result == Result::y ? Access::write : Access::read, reals(k.type, k.dispatch.room() * k.out));
  }
  KernelWork work() const {
    const auto bytes = [](int64_t count, DType of) { return static_cast<double>(count * size_of(of)); };
    const int64_t weights = dispatch.experts * in * out;
    Traffic traffic{.read = bytes(dispatch.usual_rows * (in + out), type)};
    if (result == Result::weight) {
      traffic.updated = bytes(weights, DType::f32);
    } else {
      traffic.written = bytes(dispatch.usual_rows * (result == Result::y ? out : in), type);
      traffic.read += bytes(weights, type) - traffic.written;
    }
    return {.matmul_operations = 2 * static_cast<double>(dispatch.usual_rows) * static_cast<double>(in * out),
            .matmul_type = type,
            .traffic = traffic};
  }
  std::string details() const {
    return format_text("{} in={} out={} {} gives {}", {dispatch.details(), in, out, type,
                                                       std::array{"y", "x", "weight"}.at(static_cast<int>(result))});
  }
  bool operator==(const GroupedMatmul&) const = default;
};

// As SwiGlu, on each row, times the weight of its choice.
struct ExpertGate {
  static constexpr const char* name = "expert_gate";
  static constexpr Category category = Category::elementwise;
  Dispatch dispatch;
  ActivationFunction function{};
  int64_t width = 0;
  DType type{};
  Ref weights, x, y;
  // The backward pass forms y again, and gives these three too. Only the weights of choices are replaced.
  Ref dy, dx, dweights;

  static void operands(auto& k, auto&& visit) {
    Dispatch::operands(k.dispatch, Access::read, visit);
    const int64_t count = k.dispatch.room() * k.width;
    visit("weights", k.weights, Access::read, floats(k.dispatch.tokens * k.dispatch.experts));
    visit("x", k.x, Access::read, reals(k.type, 2 * count));
    visit("dy", k.dy, Access::read, reals(k.type, count));
    visit("y", k.y, Access::write, reals(k.type, count));
    visit("dx", k.dx, Access::write, reals(k.type, 2 * count));
    visit("dweights", k.dweights, Access::update, floats(k.dispatch.tokens * k.dispatch.experts));
  }
  KernelWork work() const { return dispatch.streaming(35, type, (dy ? 3 : 2) * width, (dy ? 3 : 1) * width); }
  std::string details() const {
    return format_text("{} width={} {} {}", {dispatch.details(), width, function_name(function), type}) +
           text_if(dy, " backward");
  }
  bool operator==(const ExpertGate&) const = default;
};

}  // namespace tessera::kernels
