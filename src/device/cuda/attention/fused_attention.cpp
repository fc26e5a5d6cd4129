#include "fused_attention.hpp"

#include <fmt/core.h>

#include "../launcher.hpp"
#include "ragged_trial.hpp"
#include "tessera/core/error.hpp"
#include "tessera/core/units.hpp"

namespace tessera::cuda {
namespace {

// Less is not worth the compilation of other plans.
constexpr double least_tuned_operations = 1e10;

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

AttentionOperands without_addresses(AttentionOperands operands) {
  AttentionOperands::operands(operands, [](const char*, Ref& ref, Access, const Elements&) {
    if (ref) ref = Ref::at(nullptr);
  });
  operands.workspace.memory = {};
  return operands;
}

const char* path_name(const AttentionOperands& operands) {
  return operands.dqkv ? "cuDNN's fused attention gradient" : "cuDNN's fused attention";
}

// They take the start of the workspace.
int64_t table_bytes(const AttentionOperands& operands) {
  return operands.form.positions ? document_table_bytes(operands.shape) : 0;
}

}  // namespace

FusedAttention::Choice& FusedAttention::choice_for(const AttentionOperands& operands) {
  const AttentionOperands form = without_addresses(operands);
  if (const auto known = std::ranges::find(choices_, form, &Choice::form); known != choices_.end()) return *known;
  const kernels::AttentionShape& shape = operands.shape;
  const auto packed = static_cast<bool>(operands.form.positions);
  Choice choice{.form = form};
  if (avoided_.contains(path_name(operands)))
    return choices_.emplace_back(Choice{.form = form, .obstacle = "the fused one has failed a check"});
  for (const LengthClass& documents : packed ? length_classes(shape.sequence) : std::vector<LengthClass>(1)) {
    GraphRequest request{.slice = {shape, shape.samples, shape.kv_heads, documents},
                         .backward = static_cast<bool>(operands.dqkv),
                         .deterministic = deterministic_,
                         .capability = capability_,
                         .form = operands.form};
    BuiltGraph built = build_to_fit(request, operands.workspace.bytes - table_bytes(operands));
    choice.obstacle = built.obstacle;
    if (!built.graph) break;
    choice.calls.push_back({request.slice, std::move(built.graph)});
  }
  if (const AttentionTiles tiles{operands}; !choice.obstacle.empty() && operands.dqkv && tiles.tiling.tile > 0) {
    choice.tiled = std::ranges::all_of(std::array{true, false},
                                       [&](bool diagonal) { return choice_for(tiles.kernel(diagonal)).admitted; });
    if (choice.tiled) choice.obstacle.clear();
  }
  choice.admitted = choice.obstacle.empty() && !packed;
  return choices_.emplace_back(std::move(choice));
}

void FusedAttention::run(const Choice& choice, const AttentionOperands& operands, cudaStream_t stream) {
  if (choice.tiled)
    return run_in_tiles({operands}, stream,
                        [&](const AttentionOperands& tile) { run(choice_for(tile), tile, stream); });
  std::vector<DocumentTable> tables;
  auto* next = operands.workspace.memory.as<int32_t>();
  for (const auto& [slice, graph] : choice.calls) {
    tables.push_back({slice.documents, slice.samples, next});
    if (slice.ragged()) next = tables.back().array(slice.whole.samples / slice.samples, DocumentTable::lengths);
  }
  if (operands.form.positions) fill_document_tables(operands.geometry(), tables, stream);
  std::byte* workspace = operands.workspace.memory.as<std::byte>() + table_bytes(operands);
  for (size_t call = 0; call < tables.size(); ++call) {
    const auto& [slice, graph] = choice.calls[call];
    for (int64_t index = 0; index < slice.count(); ++index) {
      DocumentTable table = tables[call];
      if (slice.ragged()) table.data = table.array(slice.first_sample(index) / slice.samples, DocumentTable::lengths);
      graph->run(addresses_of(slice, index, operands), table, workspace, stream);
    }
  }
}

// As a GEMM's algorithm is chosen.
void FusedAttention::tune(Choice& choice, const Kernel& kernel, cudaStream_t stream, const Launch& launch_blocked) {
  const AttentionOperands operands = *attention_in(kernel);
  if (std::exchange(choice.tuned, true) || operands.form.positions ||
      work_of(kernel).matmul_operations < least_tuned_operations)
    return;
  if (operands.workspace.bytes < digest_lanes * size_of(DType::i32)) return;
  AttentionGraph& graph = *choice.calls.front().graph;
  std::vector<Trial::Way> ways(graph.build_more_plans(operands.workspace.bytes));
  if (ways.size() == 1) return;
  for (int plan = 0; plan < std::ssize(ways); ++plan) {
    ways[plan] = [&, plan] {
      graph.choose(plan);
      try {
        run(choice, operands, stream);
      } catch (const Error&) {
        return false;  // If that is the first plan too, its launch reports the reason.
      }
      return true;
    };
  }
  const Trial trial(kernel, stream, [&] {
    if (operands.dqkv) launch_blocked(operands.forward());
  });
  graph.choose(trial.fastest(ways, deterministic_).value_or(0));
}

bool FusedAttention::launch(const Kernel& kernel, cudaStream_t stream) {
  const auto operands = attention_in(kernel);
  if (!operands || !fusion_obstacle(*operands).empty()) return false;
  const Choice& choice = choice_for(*operands);
  if (choice.admitted) run(choice, *operands, stream);
  return choice.admitted;
}

std::optional<std::string> FusedAttention::prepare(const Kernel& kernel, cudaStream_t stream,
                                                   const Launch& launch_blocked) {
  const auto operands = attention_in(kernel);
  if (!operands) return std::nullopt;
  const auto blocked = [&](const std::string& why) {
    return fmt::format("{} takes the blocked path: {}", name_of(kernel), why);
  };
  if (const std::string obstacle = fusion_obstacle(*operands); !obstacle.empty()) return blocked(obstacle);
  Choice& choice = choice_for(*operands);
  if (choice.obstacle.empty() && !choice.admitted) {
    choice.admitted = passes_ragged_trial(*operands, stream, launch_blocked, [&] { run(choice, *operands, stream); });
    if (!choice.admitted) choice.obstacle = "cuDNN's ragged form gave another result in a trial";
  }
  if (!choice.admitted) return blocked(choice.obstacle);
  if (choice.tiled)
    return fmt::format("{} is fused by cuDNN, in tiles of {} positions", name_of(kernel),
                       AttentionTiles{*operands}.tiling.tile);
  tune(choice, kernel, stream, launch_blocked);
  int64_t slices = 0;
  for (const Call& call : choice.calls) slices += call.slice.count();
  return fmt::format("{} is fused by cuDNN{}", name_of(kernel),
                     slices > 1 ? fmt::format(", in {} slices", slices) : "");
}

std::string FusedAttention::path_of(const Kernel& kernel) {
  const auto operands = attention_in(kernel);
  return operands && fusion_obstacle(*operands).empty() && choice_for(*operands).admitted ? path_name(*operands) : "";
}

void FusedAttention::avoid(const std::set<std::string>& paths) {
  avoided_ = paths;
  choices_.clear();
}

}  // namespace tessera::cuda
