#pragma once

#include <memory>
#include <optional>
#include <string>

#include "tessera/kernels/kernel.hpp"

namespace tessera::cpu {

// Convolution and pooling. Convolutions without code of their own, poolings other than 2x2, and with
// `bf16_in_library` bf16 convolutions, go through oneDNN's primitives, which are kept for each shape and run on the
// whole team.
class Windows {
 public:
  explicit Windows(bool bf16_in_library);
  ~Windows();

  // Takes any kernel. Returns a line for the log if this one will be slow.
  std::optional<std::string> prepare(const Kernel& kernel);
  // Takes any kernel.
  bool uses_library(const Kernel& kernel);
  // Only for a windowed kernel.
  void run(const Kernel& kernel);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera::cpu
