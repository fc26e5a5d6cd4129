#include "host_memory.hpp"

#include <algorithm>

#include "host_limits.hpp"

namespace tessera {

HostMemory::HostMemory(const Job& node, bool beside_gpus)
    : share_(available_host_bytes("/", beside_gpus) / node.size()), resident_at_start_(resident_bytes()) {
  node.barrier();  // No rank allocates before all have read the free memory.
}

int64_t HostMemory::available_bytes() const {
  // Allocations are resident too, unless they are swapped out or a driver holds them.
  return std::max<int64_t>(share_ - std::max(*allocated_, resident_bytes() - resident_at_start_), 0);
}

Allocation HostMemory::counted(Allocation memory, int64_t bytes) {
  const auto release = [bytes, allocated = allocated_, free = memory.get_deleter()](std::byte* start) {
    free(start);
    *allocated -= bytes;
  };
  *allocated_ += bytes;
  return {memory.release(), release};
}

}  // namespace tessera
