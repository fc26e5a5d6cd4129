#pragma once

#include "tessera/kernels/sequences/attention.hpp"

// How the CUDA back end runs attention: fused by cuDNN, or else blocked, from matmuls and row kernels.
namespace tessera {

// The blocked path takes so many queries of one head at a time, in so many samples.
struct AttentionBlocking {
  int64_t queries = 0, samples = 0;
  int64_t workspace_bytes = 0;
};
AttentionBlocking blocking_of(const kernels::AttentionGeometry& geometry, bool backward);

int64_t attention_grant(const kernels::AttentionGeometry& geometry, bool backward, bool deterministic);

// Whether cuDNN has a fused pass for this type and form.
bool is_fusible(const kernels::AttentionGeometry& geometry);
// Whether `granted`, a result of `attention_grant` for the backward pass, is only the blocked path's.
bool lacks_fused_workspace(const kernels::AttentionGeometry& geometry, int64_t granted);

}  // namespace tessera
