#pragma once

#include <nccl.h>

#include <vector>

#include "runtime.hpp"
#include "tessera/device/device.hpp"

namespace tessera::cuda {

// A receive spins on these until its data comes. Two carry about as much as a network port.
inline constexpr int multiprocessors_of_link = 2;

// What a device and its communicators have in common.
struct Queues {
  std::vector<OwnedStream> streams;
  std::vector<ncclComm_t> communicators;
  int pipeline_links = 0;  // Those of them that carry a pipeline's messages.

  // Makes a stream that does not exist yet.
  cudaStream_t stream(Stream number);
  // Judges what a query of a stream or an event returned. NCCL has no timeouts, and a failed operation never ends,
  // so waits must poll, and this asks for NCCL's errors meanwhile.
  bool finished(cudaError_t queried) const;
  void synchronize() const;
};

// Refuses a library that is missing or too old.
void load_nccl();
int nccl_version();

// Collective over the group.
std::unique_ptr<Communicator> connect_nccl(const Job& group, CommunicatorUse use, std::shared_ptr<Queues> queues);

}  // namespace tessera::cuda
