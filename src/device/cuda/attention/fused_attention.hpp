#pragma once

#include <functional>
#include <list>
#include <set>

#include "../trial.hpp"
#include "attention_graph.hpp"

namespace tessera::cuda {

// Decides, once for each shape, whether attention runs through cuDNN, and in which slices it then fits its workspace.
class FusedAttention {
 public:
  FusedAttention(int capability, bool deterministic) : capability_(capability), deterministic_(deterministic) {}

  // False, with nothing queued, for a kernel that is not attention or that must take the blocked path.
  bool launch(const Kernel& kernel, cudaStream_t stream);
  // Returns a line for the log, or nothing for a kernel that is not attention. It overwrites the operands. Packed
  // attention is fused only if that gives the result of `launch_blocked`.
  std::optional<std::string> prepare(const Kernel& kernel, cudaStream_t stream, const Launch& launch_blocked);
  // As Device's.
  std::string path_of(const Kernel& kernel);
  void avoid(const std::set<std::string>& paths);

 private:
  struct Call {
    AttentionSlice slice;
    std::unique_ptr<AttentionGraph> graph;
  };
  struct Choice {
    AttentionOperands form;   // Without addresses.
    std::vector<Call> calls;  // One for each class of lengths.
    std::string obstacle;
    bool tiled = false;  // Then its tiles have choices of their own, and it has no calls.
    bool admitted = false, tuned = false;
  };
  Choice& choice_for(const AttentionOperands& operands);
  void run(const Choice& choice, const AttentionOperands& operands, cudaStream_t stream);
  void tune(Choice& choice, const Kernel& kernel, cudaStream_t stream, const Launch& launch_blocked);

  int capability_;
  bool deterministic_;
  std::list<Choice> choices_;
  std::set<std::string> avoided_;
};

}  // namespace tessera::cuda
