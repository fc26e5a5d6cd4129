#pragma once

#include "tessera/execute/engine.hpp"
#include "tessera/graph/differentiate.hpp"

namespace tessera {

// The model's FLOPs in a step, for the MFU. Padding, and attention between documents, are not the model's work.
class StepWork {
 public:
  StepWork() = default;
  StepWork(const PlannedModel& model, const Settings& settings, bool counts_tokens) {
    const Graph& graph = model.compiled.graph;
    const std::vector<bool> needed = needs_gradients(graph);
    const auto samples = static_cast<double>(model.plan.microbatch_size * model.plan.mesh.data());
    const auto length = static_cast<double>(settings.row_length());
    for (const Node& node : graph.nodes) {
      const Cost cost = training_cost(graph, node, needed);
      const double of_sample = (cost.forward + cost.backward) / samples;
      if (!counts_tokens) {
        fixed_ += of_sample * static_cast<double>(settings.train.batch_size);
      } else if (node.op->type() == "attention") {
        of_score_ += of_sample / (length * (length + 1) / 2);
      } else {
        of_token_ += of_sample / length;
      }
    }
  }

  double operations(const BatchCounts& counts) const {
    return fixed_ + of_token_ * static_cast<double>(counts.tokens) + of_score_ * static_cast<double>(counts.attended);
  }

 private:
  double fixed_ = 0, of_token_ = 0, of_score_ = 0;
};

}  // namespace tessera
