#pragma once

#include <memory>

#include "tessera/device/device.hpp"

namespace tessera {

// A rank's share of its host's memory, and what is left of it.
class HostMemory {
 public:
  // Collective over the ranks of one host, which divide what is free now equally.
  explicit HostMemory(const Job& node, bool beside_gpus = false);

  // Falls with what is allocated, and with whatever else the process has made resident since.
  int64_t available_bytes() const;
  // The same memory, counted until it is released.
  Allocation counted(Allocation memory, int64_t bytes);

 private:
  int64_t share_, resident_at_start_;
  std::shared_ptr<int64_t> allocated_ = std::make_shared<int64_t>(0);  // An allocation may outlive this.
};

}  // namespace tessera
