#pragma once

#include <list>

#include "attention_graph.hpp"
#include "tessera/kernels/kernel.hpp"

namespace tessera::cuda {

// Decides, once for each shape, whether attention runs through cuDNN, and in which slices it then fits its workspace.
class FusedAttention {
 public:
  FusedAttention(int capability, bool deterministic) : capability_(capability), deterministic_(deterministic) {}

  // False, with nothing queued, for a kernel that is not attention or that must take the blocked path.
  bool launch(const Kernel& kernel, cudaStream_t stream);
  // For the log. Empty for a kernel that is not attention.
  std::optional<std::string> describe_path(const Kernel& kernel);

 private:
  struct Choice {
    GraphRequest request;
    int64_t granted_bytes = 0;
    BuiltGraph built;
  };
  const Choice& choice_for(const AttentionOperands& operands);

  int capability_;
  bool deterministic_;
  std::list<Choice> choices_;
};

}  // namespace tessera::cuda
