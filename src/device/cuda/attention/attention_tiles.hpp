#pragma once

#include <functional>

#include "tessera/machine/attention_tiling.hpp"

namespace tessera::cuda {

// A backward pass as many small ones. Each has the whole row's output and statistics, so their gradients simply add up.
struct AttentionTiles {
  using Run = std::function<void(const kernels::AttentionBackward&)>;

  kernels::AttentionBackward whole;
  AttentionTiling tiling = tiling_of(whole.geometry(), whole.workspace.bytes);

  Ref in_workspace(int64_t offset) const { return Ref::at(whole.workspace.memory.as<std::byte>() + offset); }

  // Only a tile on the diagonal has a mask.
  kernels::AttentionBackward kernel(bool diagonal) const {
    const kernels::AttentionShape& shape = whole.shape;
    return {.shape = {1, tiling.tile, shape.heads / shape.kv_heads, 1, shape.head_width, shape.type},
            .qkv = in_workspace(tiling.qkv),
            .out = in_workspace(tiling.out),
            .statistics = in_workspace(tiling.statistics),
            .dout = in_workspace(tiling.dout),
            .dqkv = in_workspace(tiling.dqkv),
            .workspace = {in_workspace(tiling.library), whole.workspace.bytes - tiling.library},
            .form = {.causal = diagonal && whole.form.causal, .scale = whole.form.scale}};
  }
};

}  // namespace tessera::cuda
