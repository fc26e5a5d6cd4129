#pragma once

#include <cstdint>

#include "tessera/core/dtype.hpp"
#include "tessera/core/portable.hpp"
#include "tessera/kernels/fp8_matrix.hpp"
#include "tessera/kernels/step_values.hpp"

namespace tessera {

// Every buffer starts on this boundary. An operand inside a buffer is only aligned to its element.
inline constexpr int64_t buffer_alignment = 256;

// Where an operand is: a byte offset into a slot, and, once the executor has bound it, an address.
struct Ref {
  static constexpr int32_t absent = -1;

  int32_t slot = absent;
  int64_t offset = 0;
  void* address = nullptr;

  static Ref at(void* address) { return {.slot = 0, .address = address}; }

  TESSERA_SHARED explicit operator bool() const { return slot != absent; }
  Ref advanced(int64_t bytes) const { return {.slot = slot, .offset = offset + bytes}; }
  // Null for an absent operand.
  template <class T>
  TESSERA_SHARED T* as() const {
    return static_cast<T*>(address);
  }
  bool operator==(const Ref&) const = default;
};

// Ranks that hold different shards run the same program, so a kernel reads its shard's position from an i32 operand.
// An absent one means 0.
TESSERA_SHARED int64_t part_number(const Ref& part) { return part ? *part.as<int32_t>() : 0; }

enum class Access : uint8_t {
  read,
  write,    // Every byte is replaced, and none is read first.
  update,   // Read, then written.
  scratch,  // Holds nothing before the kernel, and nothing after it.
};

enum class Content : uint8_t {
  real,
  index,        // i32, which may decide what memory the kernel touches.
  part,         // A shard's position, as for part_number.
  bytes,        // Moved or cleared, whatever their type. They are aligned to 2.
  step_values,  // StepValues
  scalars,      // Any other struct, or a key. It is aligned to 8.
  fp8,          // An Fp8Matrix.
  range,        // An Fp8Range.
};

// What an operand holds.
struct Elements {
  Content content = Content::bytes;
  DType type = DType::bf16;  // Where the content has none, one of its alignment.
  int64_t count = 0;         // For bytes, in bytes.
  int64_t limit = 0;         // Indices are below it.
  Fp8Matrix matrix;

  int64_t bytes() const { return content == Content::bytes ? count : count * size_of(type); }
};

namespace kernels {

constexpr Elements reals(DType type, int64_t count) { return {Content::real, type, count}; }
constexpr Elements floats(int64_t count) { return reals(DType::f32, count); }
constexpr Elements indices(int64_t count, int64_t limit = INT32_MAX) {
  return {Content::index, DType::i32, count, limit};
}
constexpr Elements raw_bytes(int64_t count) { return {.content = Content::bytes, .count = count}; }
inline Elements fp8_elements(const Fp8Matrix& matrix) { return {Content::fp8, DType::e4m3, matrix.bytes(), 0, matrix}; }
inline constexpr Elements fp8_range{Content::range, DType::f32, sizeof(Fp8Range) / sizeof(float)};
template <class T>
inline constexpr Elements scalars{Content::scalars, DType::f64, sizeof(T) / sizeof(double)};
inline constexpr Elements step_values{Content::step_values, DType::f64, scalars<StepValues>.count};
inline constexpr Elements shard_position{Content::part, DType::i32, 1};

}  // namespace kernels

// Memory granted by the plan. A back end must fit its work into it.
struct Workspace {
  Ref memory;
  int64_t bytes = 0;
  bool operator==(const Workspace&) const = default;
};

}  // namespace tessera
