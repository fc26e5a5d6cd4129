#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tessera/data/data_source.hpp"
#include "tessera/execute/executor.hpp"
#include "tessera/lowering/lower.hpp"

namespace tessera {

using Sums = std::map<std::string, double>;

// The host's side of a graph's feeds and results on one rank. It is used between programs, never during one.
class Ports {
 public:
  Ports(const CompiledModel& model, const Mesh& mesh, int rank, const Executor& executor);

  // Adds to a batch the feeds that the graph derives from others. It may outlive the model, on any thread.
  std::function<void(Batch&)> derivation() const;
  // Fails on a feed that the batch lacks, or holds in another size or type.
  void stage(const Batch& batch, const StepValues& values) const;

  // The host's copy, which a training program reads at its start and replaces at its end.
  std::span<Fp8Range> ranges(TensorId tensor) const;

  // Of the last program, over all ranks.
  Sums sums() const;
  // Each sum of this name that has several numbers. `sums` leaves those out.
  std::vector<std::vector<double>> lists(const std::string& result) const;
  double gradient_squares() const;
  // These rows of a result, counted through the rank's microbatches.
  std::vector<float> rows(const std::string& result, Range wanted) const;

 private:
  // Null where this rank does not use the buffer.
  std::byte* address(int buffer) const;
  std::byte* host_address(TensorId tensor) const;

  const CompiledModel& model_;
  const Mesh& mesh_;
  int rank_;
  const Executor& executor_;
};

}  // namespace tessera
