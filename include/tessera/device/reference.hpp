#pragma once

#include "tessera/kernels/kernel.hpp"

namespace tessera {

// Host memory of any element type, read and written as double.
class HostArray {
 public:
  HostArray(void* data, DType type) : data_(data), type_(type) {}
  HostArray(const Ref& bound, DType type) : HostArray(bound.address, type) {}

  double operator[](int64_t index) const {
    switch (type_) {
      case DType::f32: return static_cast<const float*>(data_)[index];
      case DType::bf16: return static_cast<float>(static_cast<const BFloat16*>(data_)[index]);
      case DType::f64: return static_cast<const double*>(data_)[index];
      case DType::i32: return static_cast<const int32_t*>(data_)[index];
      case DType::e4m3: break;
    }
    unsupported(type_);
  }

  void set(int64_t index, double value) const {
    switch (type_) {
      case DType::f32: static_cast<float*>(data_)[index] = static_cast<float>(value); return;
      case DType::bf16: static_cast<BFloat16*>(data_)[index] = BFloat16(static_cast<float>(value)); return;
      case DType::f64: static_cast<double*>(data_)[index] = value; return;
      case DType::i32: static_cast<int32_t*>(data_)[index] = static_cast<int32_t>(value); return;
      case DType::e4m3: break;
    }
    unsupported(type_);
  }

 private:
  void* data_;
  DType type_;
};

// The values of an 8-bit matrix on the host, row after row.
std::vector<float> fp8_values(const Fp8Matrix& matrix, void* data);

// What each kernel means, as plain loops in double that share no arithmetic with the back ends.
// The operands are bound to host addresses. No workspace is needed.
void run_reference(const Kernel& kernel);

}  // namespace tessera
