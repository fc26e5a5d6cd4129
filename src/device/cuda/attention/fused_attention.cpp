#include "fused_attention.hpp"

#include <fmt/core.h>

#include "tessera/core/units.hpp"

namespace tessera::cuda {
namespace {

std::optional<AttentionOperands> attention_in(const Kernel& kernel) {
  if (const auto* forward = std::get_if<kernels::Attention>(&kernel)) return operands_of(*forward);
  if (const auto* backward = std::get_if<kernels::AttentionBackward>(&kernel)) return *backward;
  return std::nullopt;
}

// Only a built graph knows its workspace. This leaves the slice that fits in `request`.
BuiltGraph build_to_fit(GraphRequest& request, int64_t granted_bytes) {
  while (true) {
    BuiltGraph built = build_attention_graph(request);
    if (!built.graph || built.graph->workspace_bytes() <= granted_bytes) return built;
    const int64_t needed_bytes = built.graph->workspace_bytes();
    const auto smaller = shrink(request.slice, needed_bytes, granted_bytes);
    if (!smaller) {
      return {.obstacle = fmt::format("cuDNN needs {} of workspace and cannot be split to fit {}{}",
                                      format_bytes(needed_bytes), format_bytes(granted_bytes),
                                      request.deterministic ? "; run.deterministic=false needs less" : "")};
    }
    request.slice = *smaller;
  }
}

}  // namespace

const FusedAttention::Choice& FusedAttention::choice_for(const AttentionOperands& operands) {
  const kernels::AttentionShape& shape = operands.shape;
  const auto backward = static_cast<bool>(operands.dqkv);
  for (const Choice& choice : choices_) {
    const bool same_work = choice.request.slice.whole == shape && choice.request.backward == backward;
    if (same_work && choice.granted_bytes == operands.workspace.bytes) return choice;
  }
  GraphRequest request{{shape, shape.samples, shape.kv_heads}, backward, deterministic_, capability_};
  BuiltGraph built = build_to_fit(request, operands.workspace.bytes);
  return choices_.emplace_back(Choice{request, operands.workspace.bytes, std::move(built)});
}

bool FusedAttention::launch(const Kernel& kernel, cudaStream_t stream) {
  const auto operands = attention_in(kernel);
  if (!operands || !fusion_obstacle(*operands).empty()) return false;
  const Choice& choice = choice_for(*operands);
  if (!choice.built.graph) return false;
  const AttentionSlice& slice = choice.request.slice;
  for (int64_t index = 0; index < slice.count(); ++index) {
    choice.built.graph->run(addresses_of(slice, index, *operands), operands->workspace.memory.address, stream);
  }
  return true;
}

std::optional<std::string> FusedAttention::describe_path(const Kernel& kernel) {
  const auto operands = attention_in(kernel);
  if (!operands) return std::nullopt;
  std::string obstacle = fusion_obstacle(*operands);
  if (obstacle.empty()) obstacle = choice_for(*operands).built.obstacle;
  if (!obstacle.empty()) return fmt::format("{} takes the blocked path: {}", name_of(kernel), obstacle);
  const int64_t slices = choice_for(*operands).request.slice.count();
  return fmt::format("{} is fused by cuDNN{}", name_of(kernel),
                     slices > 1 ? fmt::format(", in {} slices", slices) : "");
}

}  // namespace tessera::cuda
