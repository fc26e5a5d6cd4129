#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tessera/execute/ports.hpp"

namespace tessera {

// The host's part in per-tensor fp8. A tensor's scale follows its largest magnitude over whole earlier steps and all
// ranks, so it does not depend on the layout. A graph without ranges has none, and its steps simply run.
class TensorScales {
 public:
  // The magnitude that each tensor is expected to stay below, as checkpoints hold it.
  using Maxima = std::map<std::string, float>;

  TensorScales(const Graph& graph, const Ports& ports, const Job& job, const Maxima& earlier = {});

  // Collective. `run_step` runs the training program, which leaves the weights alone if a value exceeds its scale. It
  // is then run again with wider scales. Without earlier maxima, two more runs first find some.
  void run(const std::function<void()>& run_step);
  Maxima maxima() const;

 private:
  void stage(bool update) const;
  // Returns whether any rank overflowed.
  bool learn(float kept_share);

  const Graph& graph_;
  const Ports& ports_;
  const Job& job_;
  std::vector<std::string> names_;
  std::vector<float> expected_;  // 0 where nothing but zeros has been seen.
  bool calibrated_ = true;
};

}  // namespace tessera
