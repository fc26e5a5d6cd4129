#include "tessera/execute/tensor_scales.hpp"

#include <algorithm>
#include <cmath>

#include "tessera/core/log.hpp"
#include "tessera/core/progress.hpp"
#include "tessera/kernels/fp8_scalar.hpp"

namespace tessera {
namespace {

constexpr float headroom = 2;
// A rare peak is forgotten slowly, so that the next one seldom costs another run.
constexpr float kept_each_step = 0.98F;
// The first run measures the gradients that the residual stream carries, and the second those within the branches.
constexpr int calibration_runs = 2;
// A step that still overflows then has diverged, and its gradient norm says so.
constexpr int most_runs = 8;

}  // namespace

TensorScales::TensorScales(const Graph& graph, const Ports& ports, const Job& job, const Maxima& earlier)
    : graph_(graph), ports_(ports), job_(job) {
  for (const auto& [tensor] : graph.ranges) {
    for (int64_t index = 0; index < graph.type(tensor).rows(); ++index) {
      const auto found = earlier.find(names_.emplace_back(fmt::format("{}.{}", graph.full_name(tensor), index)));
      expected_.push_back(found == earlier.end() ? 0 : found->second);
      calibrated_ = calibrated_ && found != earlier.end();
    }
  }
}

void TensorScales::run(const std::function<void()>& run_step) {
  if (names_.empty()) return run_step();
  const int trials = std::exchange(calibrated_, true) ? 0 : calibration_runs;
  for (int run = 0; run < trials + most_runs; ++run) {
    heartbeat();
    stage(run >= trials);
    run_step();
    if (!learn(run < trials ? 0 : kept_each_step)) return;
    if (run == trials) note("fp8     the next step exceeded a tensor's scale, and is computed again");
  }
}

TensorScales::Maxima TensorScales::maxima() const {
  Maxima all;
  for (size_t index = 0; calibrated_ && index < names_.size(); ++index) all[names_[index]] = expected_[index];
  return all;
}

void TensorScales::stage(bool update) const {
  auto expected = expected_.begin();
  for (const auto& [tensor] : graph_.ranges) {
    for (Fp8Range& range : ports_.ranges(tensor)) {
      const float largest = *expected++;
      range = {.scale = largest > 0 ? scalar::fp8_scale(headroom * largest) : 1, .overflow = update ? 0 : INFINITY};
    }
  }
}

bool TensorScales::learn(float kept_share) {
  std::vector<float> found = {0};
  for (const auto& [tensor] : graph_.ranges) {
    for (const Fp8Range& range : ports_.ranges(tensor)) {
      found.push_back(range.largest);
      found.front() = std::max(found.front(), range.overflow);
    }
  }
  job_.maximum(found);
  for (size_t index = 0; index < expected_.size(); ++index) {
    const float largest = found[index + 1];
    if (largest > 0 && largest < 1e30F) expected_[index] = std::max(largest, kept_share * expected_[index]);
  }
  return found.front() > 0;
}

}  // namespace tessera
