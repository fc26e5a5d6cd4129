#pragma once

#include <map>
#include <string>
#include <vector>

#include "tessera/execute/model_state.hpp"
#include "tessera/execute/ports.hpp"
#include "tessera/planner/planner.hpp"

namespace tessera::checking {

// What a rank sees of two steps and an evaluation on one batch.
struct Trial {
  std::vector<double> losses;
  double gradient_norm = 0;
  // Of the first step, by tensor and up to a factor that all runs share: the runs that the rank holds, end to end.
  std::vector<std::vector<float>> gradients;

  bool operator==(const Trial&) const = default;
};

// A miniature on made-up data, under its plan or as the reference. All calls are collective over `job`.
class MiniatureRun {
 public:
  MiniatureRun(const Miniature& miniature, bool is_reference, Device& device, Executor& executor, const Job& job);

  // The seed gives the weights and the samples. Each weight is then off by about the share `noise`.
  Trial train(uint64_t seed, double noise = 0);
  const ModelState& state() const { return state_; }

 private:
  const Program& own(const char* entry_point) const;
  Range whole(size_t tensor) const;
  std::vector<float> read(size_t tensor, const std::string& slot) const;
  void disturb(uint64_t seed, double noise);
  Batch batch_of(uint64_t seed) const;

  const Miniature& miniature_;
  const Plan& plan_;
  const CompiledModel& model_;
  Executor& executor_;
  const Job& job_;
  int rank_;
  ModelState state_;
  Ports ports_;
};

}  // namespace tessera::checking
