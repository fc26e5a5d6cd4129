#pragma once

#include <concepts>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>

#include "tessera/kernels/operand.hpp"

// The terms in which a kernel describes itself. Nearly every file includes this one, as does nvcc, so it avoids fmt.
namespace tessera::kernels {

// The kernel's row of the timing table.
enum class Category : uint8_t { matmul, attention, convolution, norm, embedding, loss, elementwise, optimizer };

// Bytes, by what happens to them.
struct Traffic {
  double read = 0, written = 0, updated = 0;
};

// What the time model needs beside the operands.
struct KernelWork {
  double matmul_operations = 0;  // Also of convolutions and attention. A multiply-add is two.
  DType matmul_type{};
  double vector_operations = 0;    // All other arithmetic. Weights follow the CPU kernels' times, with GELU's at 30.
  bool never_cached = false;       // It passes over the model's state, once a step.
  std::optional<Traffic> traffic;  // For a kernel that touches only some of its operands' bytes.
};

inline KernelWork vector_work(int64_t weight, int64_t elements) {
  return {.vector_operations = static_cast<double>(weight) * static_cast<double>(elements)};
}

// That of all of its operands, without the workspace.
template <class K>
Traffic operand_traffic(const K& k) {
  Traffic traffic;
  K::operands(k, [&](const char*, const Ref& ref, Access access, const Elements& elements) {
    double& bytes = access == Access::read ? traffic.read : access == Access::write ? traffic.written : traffic.updated;
    if (ref) bytes += static_cast<double>(elements.bytes());
  });
  return traffic;
}

struct TextArgument {
  TextArgument(int64_t number);
  TextArgument(float number);
  TextArgument(DType type);
  TextArgument(const char* words);
  TextArgument(std::string words);

  std::string text;
};

// Puts the arguments in the places of the pattern's "{}".
std::string format_text(const char* pattern, std::initializer_list<TextArgument> arguments);

inline const char* text_if(bool condition, const char* text) { return condition ? text : ""; }
inline const char* text_if(const Ref& optional, const char* text) { return optional ? text : ""; }

// A kernel is a plain struct of its arguments, which states:
//   name       for listings and plans
//   category   its row of the timing table
//   operands   calls visit(name, ref, access, elements) for each, from which follow lifetimes, the verifier's proofs,
//              the bytes in the time model and the self-test's inputs
//   work       its arithmetic
//   details    its sizes, types and options, as a listing shows them
// It may also have `in_place`, an input and an output that may be the same bytes, and a `workspace`, for which
// machine/{cpu,cuda}_workspace.cpp must then give a grant.
template <class K>
concept Described =
    std::regular<K> && requires(const K k, void (&visit)(const char*, const Ref&, Access, const Elements&)) {
      { K::name } -> std::convertible_to<const char*>;
      { K::category } -> std::convertible_to<Category>;
      K::operands(k, visit);
      { k.work() } -> std::same_as<KernelWork>;
      { k.details() } -> std::same_as<std::string>;
    };

template <class K>
concept TakesWorkspace = requires(K k) { k.workspace; };

}  // namespace tessera::kernels
