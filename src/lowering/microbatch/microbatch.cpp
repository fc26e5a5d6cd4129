#include "kernel_list.hpp"

namespace tessera::lowering {

OutlinedCode outline_of(const ShardedGraph& sharded, Backward backward) {
  KernelList list = emit_kernels(sharded, backward);
  if (backward != Backward::none) {
    recompute_sections(list, sharded);
    remake_values(list, sharded);
  }
  fuse_kernels(list, sharded.stage_of, sharded.plan.target);
  fuse_quantizers(list, sharded.stage_of);
  overlap_in_chunks(list, sharded.plan);
  cut_stages(list, sharded.stage_of);
  work_in_place(list);
  grant_workspaces(list, sharded.plan.target);
  return outline_routines(std::move(list), sharded.graph);
}

OutlinedCode lower_microbatch(Graph graph, const Plan& plan, Backward backward) {
  const Gradients gradients = differentiate(graph);
  return outline_of(shard_graph(graph, gradients, plan), backward);
}

}  // namespace tessera::lowering
