#pragma once

#include <memory>
#include <string>

#include "../runtime.hpp"
#include "attention_slices.hpp"

// cuDNN's fused attention. Without cudnn-frontend, a stub is linked that refuses every graph.
namespace tessera::cuda {

struct GraphRequest {
  AttentionSlice slice;
  bool backward = false;
  bool deterministic = true;
  int capability = 0;  // 90 is sm_90.
  kernels::AttentionForm form;
};

class AttentionGraph {
 public:
  virtual ~AttentionGraph() = default;
  virtual int64_t workspace_bytes() const = 0;
  // It starts with plan 0, cuDNN's first choice. This builds those of the next few that fit, and returns how many there
  // are.
  virtual int build_more_plans(int64_t workspace_bytes) = 0;
  virtual void choose(int plan) = 0;
  // `documents` is this slice's table, as its first. A graph that is not ragged ignores it.
  virtual void run(const PortAddresses& addresses, const DocumentTable& documents, void* workspace,
                   cudaStream_t stream) const = 0;
};

struct BuiltGraph {
  std::unique_ptr<AttentionGraph> graph;
  std::string obstacle;  // Why there is none.
};

// Slow: cuDNN compiles a kernel.
BuiltGraph build_attention_graph(const GraphRequest& request);

// What cuDNN finds wrong with the graph's description, if anything. It needs no GPU.
std::string validate_attention_graph(const GraphRequest& request);

}  // namespace tessera::cuda
