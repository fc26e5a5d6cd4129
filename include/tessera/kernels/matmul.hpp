#pragma once

#include <algorithm>
#include <array>

#include "tessera/core/arithmetic.hpp"
#include "tessera/kernels/activation.hpp"
#include "tessera/kernels/elementwise.hpp"

namespace tessera::kernels {

// c[m,n] = a[m,k] b[k,n] + bias[n], or c += a b. Sums are formed in fp32.
// Matrices are row-major; a transposed one is stored as a[k,m] or b[n,k].
// Types are f32 to f32, bf16 to bf16 and bf16 to f32. A result that accumulates has no bias.
struct Matmul {
  static constexpr const char* name = "matmul";
  static constexpr Category category = Category::matmul;
  int64_t m = 0, n = 0, k = 0;
  bool a_transposed = false, b_transposed = false, accumulate = false;
  DType in_type{}, out_type{};
  Ref a, b;
  Ref bias;  // Optional, of out_type.
  Ref c;
  Workspace workspace;
  // For some columns of a wider matrix: the elements from one stored row to the next. Such a c must accumulate.
  int64_t a_pitch = 0, b_pitch = 0, c_pitch = 0;
  // Optional i32, one for each stored row of a. The rows after the last that is not `unscored` are promised to be zero,
  // so a back end may leave them out.
  Ref targets;

  // As it is stored.
  struct Factor {
    int64_t rows, columns, pitch;
    int64_t extent() const { return (rows - 1) * pitch + columns; }
  };
  static Factor stored(int64_t rows, int64_t columns, bool transposed, int64_t pitch) {
    if (transposed) std::swap(rows, columns);
    return {rows, columns, pitch > 0 ? pitch : columns};
  }
  Factor stored_a() const { return stored(m, k, a_transposed, a_pitch); }
  Factor stored_b() const { return stored(k, n, b_transposed, b_pitch); }
  Factor stored_c() const { return stored(m, n, false, c_pitch); }
  bool dense() const { return a_pitch == 0 && b_pitch == 0 && c_pitch == 0; }

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, reals(k.in_type, k.stored_a().extent()));
    visit("b", k.b, Access::read, reals(k.in_type, k.stored_b().extent()));
    visit("targets", k.targets, Access::read, indices(k.stored_a().rows, 1));
    visit("bias", k.bias, Access::read, reals(k.out_type, k.n));
    visit("c", k.c, k.accumulate ? Access::update : Access::write, reals(k.out_type, k.stored_c().extent()));
  }
  KernelWork work() const {
    KernelWork own{.matmul_operations = 2 * static_cast<double>(m * n) * static_cast<double>(k),
                   .matmul_type = in_type};
    if (dense()) return own;
    Matmul touched = *this;
    touched.a_pitch = touched.b_pitch = touched.c_pitch = 0;
    own.traffic = operand_traffic(touched);
    return own;
  }
  std::string details() const {
    return format_text("{}{} m={} n={} k={} {} to {}",
                       {a_transposed ? "T" : "N", b_transposed ? "T" : "N", m, n, k, in_type, out_type}) +
           text_if(bias, " bias") + text_if(accumulate, " accumulate") + text_if(targets, " scored") +
           (dense() ? "" : format_text(" pitches={},{},{}", {a_pitch, b_pitch, c_pitch}));
  }
  bool operator==(const Matmul&) const = default;
};

// c[i] = a[i] b[i] for each i of a batch of dense matrices, end to end. Sums are formed in fp32.
struct BatchedMatmul {
  static constexpr const char* name = "batched_matmul";
  static constexpr Category category = Category::matmul;
  int64_t batch = 0, m = 0, n = 0, k = 0;
  bool a_transposed = false, b_transposed = false;
  bool shares_a = false;  // Then a is one matrix.
  DType type{};
  Ref a, b, c;
  Workspace workspace;

  int64_t a_stride() const { return shares_a ? 0 : m * k; }
  Matmul member(int64_t i) const {
    const auto from = [&](const Ref& whole, int64_t stride) {
      return whole.address == nullptr ? whole : Ref::at(whole.as<std::byte>() + i * stride * size_of(type));
    };
    return {.m = m,
            .n = n,
            .k = k,
            .a_transposed = a_transposed,
            .b_transposed = b_transposed,
            .in_type = type,
            .out_type = type,
            .a = from(a, a_stride()),
            .b = from(b, k * n),
            .c = from(c, m * n),
            .workspace = workspace};
  }

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, reals(k.type, (k.shares_a ? 1 : k.batch) * k.m * k.k));
    visit("b", k.b, Access::read, reals(k.type, k.batch * k.k * k.n));
    visit("c", k.c, Access::write, reals(k.type, k.batch * k.m * k.n));
  }
  KernelWork work() const {
    return {.matmul_operations = static_cast<double>(batch) * member(0).work().matmul_operations, .matmul_type = type};
  }
  std::string details() const {
    return format_text("{} of {}", {batch, member(0).details()}) + text_if(shares_a, " one a");
  }
  bool operator==(const BatchedMatmul&) const = default;
};

// A dense bf16 product, and the kernel that follows it as its epilogue.
struct FusedMatmul {
  static constexpr const char* name = "fused_matmul";
  static constexpr Category category = Category::matmul;

  // GELU has the tanh form.
  enum class Epilogue : uint8_t {
    gelu,             // beside = the product, and c = its GELU.
    swiglu,           // The same, so c has half of the columns.
    gelu_gradient,    // The product is the gradient of GELU at `beside`, and c is that of `beside`.
    swiglu_gradient,  // The same, so those two have twice the columns.
    residual,         // c = beside + the product, both f32.
  };

  int64_t m = 0, n = 0, k = 0;
  bool b_transposed = false;
  Epilogue epilogue{};
  Ref a, b;
  Ref bias;  // Optional.
  Ref beside, c;
  Workspace workspace;

  bool is_gated() const { return epilogue == Epilogue::swiglu || epilogue == Epilogue::swiglu_gradient; }
  bool keeps_product() const { return epilogue == Epilogue::gelu || epilogue == Epilogue::swiglu; }
  Elements beside_elements() const {
    return reals(epilogue == Epilogue::residual ? DType::f32 : DType::bf16,
                 m * n * (epilogue == Epilogue::swiglu_gradient ? 2 : 1));
  }
  Elements c_elements() const {
    return epilogue == Epilogue::swiglu ? reals(DType::bf16, m * n / 2) : beside_elements();
  }

  // The start of the workspace holds a product that has no other place, or a row of f32.
  int64_t passing_bytes() const {
    if (keeps_product() || epilogue == Epilogue::gelu_gradient) return 0;
    return round_up(std::max<int64_t>(m, 2) * n * size_of(DType::bf16), buffer_alignment);
  }
  Matmul product() const {
    Workspace rest{workspace.memory, workspace.bytes - passing_bytes()};
    if (rest.memory.address != nullptr) rest.memory = Ref::at(rest.memory.as<std::byte>() + passing_bytes());
    return {.m = m,
            .n = n,
            .k = k,
            .b_transposed = b_transposed,
            .in_type = DType::bf16,
            .out_type = DType::bf16,
            .a = a,
            .b = b,
            .bias = bias,
            .c = keeps_product()       ? beside
                 : passing_bytes() > 0 ? workspace.memory
                                       : c,
            .workspace = rest.bytes > 0 ? rest : Workspace{}};
  }
  // Gives `run` the kernel that follows the product.
  template <class Run>
  void finish(Run run) const {
    constexpr auto gelu = ActivationFunction::gelu_tanh;
    constexpr DType type = DType::bf16;
    const Ref sums = product().c;
    switch (epilogue) {
      case Epilogue::gelu: return run(Activate{gelu, m * n, type, sums, c});
      case Epilogue::swiglu: return run(SwiGlu{m, n / 2, type, sums, c});
      case Epilogue::gelu_gradient: return run(ActivateBackward{gelu, m * n, type, beside, sums, c});
      case Epilogue::swiglu_gradient: return run(SwiGluBackward{m, n, type, beside, sums, c});
      case Epilogue::residual: return run(Add{m * n, DType::f32, type, beside, sums, c});
    }
  }
  template <class Run>
  void run_apart(Run run) const {
    run(product());
    finish(run);
  }

  static void operands(auto& k, auto&& visit) {
    visit("a", k.a, Access::read, reals(DType::bf16, k.m * k.k));
    visit("b", k.b, Access::read, reals(DType::bf16, k.k * k.n));
    visit("bias", k.bias, Access::read, reals(DType::bf16, k.n));
    visit("beside", k.beside, k.keeps_product() ? Access::write : Access::read, k.beside_elements());
    visit("c", k.c, Access::write, k.c_elements());
  }
  std::pair<Ref, Ref> in_place() const { return {passing_bytes() > 0 ? beside : Ref{}, c}; }
  KernelWork work() const {
    KernelWork own = product().work();
    if (epilogue != Epilogue::swiglu) return own;
    // The gates and the values are two products, and the second reads a again, and the gates.
    own.traffic = operand_traffic(*this);
    own.traffic->read += static_cast<double>(m * k * size_of(DType::bf16) + c_elements().bytes());
    return own;
  }
  std::string details() const {
    constexpr std::array names = {"gelu", "swiglu", "gelu_backward", "swiglu_backward", "residual"};
    return format_text("N{} m={} n={} k={} {}",
                       {b_transposed ? "T" : "N", m, n, k, names.at(static_cast<int>(epilogue))}) +
           text_if(bias, " bias");
  }
  bool operator==(const FusedMatmul&) const = default;
};

}  // namespace tessera::kernels
