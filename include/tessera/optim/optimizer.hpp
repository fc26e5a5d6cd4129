#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tessera/deck/settings.hpp"
#include "tessera/graph/tensor.hpp"
#include "tessera/machine/target.hpp"
#include "tessera/program/program.hpp"

namespace tessera {

// One rank's part of the parameters of one chunk. All operands are in the pool where the update runs.
struct Update {
  ParameterGroup group{};
  int64_t count = 0;
  Ref step, totals;  // StepValues and StepTotals.
  Ref gradient, weights;
  std::vector<Ref> slots;  // In the order of Optimizer::slots.
  Ref rounded;             // If present, it gets the weights as bf16.
  Ref direction;           // With a MatrixRule.
  DType direction_type{};
};

// For a group whose update needs each stored matrix whole. Lowering brings the matrix's direction to one device,
// transforms it there and hands it back, and only then runs Optimizer::kernels.
class MatrixRule {
 public:
  virtual ~MatrixRule() = default;

  // Writes Update::direction.
  virtual Kernel direction(const Update& update) const = 0;
  // Works in place on its first slot. Its second is scratch.
  virtual Routine transform(const Shape& matrix, DType type, const Target& target) const = 0;
};

// An update rule. Lowering shards, offloads and checkpoints its slots, and knows nothing else of them.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // The fp32 tensors that it keeps beside each weight of a trained group, by their names in checkpoints. They start
  // as zeros.
  virtual std::vector<std::string> slots(ParameterGroup group) const = 0;
  // The kernels must skip the update unless the totals are finite.
  virtual std::vector<Kernel> kernels(const Update& update) const = 0;
  // Null for a group that it steps element by element.
  virtual const MatrixRule* matrix_rule(ParameterGroup /*group*/) const { return nullptr; }
  // Fills in other values that its kernels read. `updates` counts from when the slots were zeros, this one included.
  virtual void complete(StepValues& /*values*/, int64_t /*updates*/) const {}
};

std::shared_ptr<const Optimizer> make_optimizer(const OptimizerSettings& settings);

// None for a frozen group, and none without an optimizer.
std::vector<std::string> slots_of(const Optimizer* optimizer, ParameterGroup group);

}  // namespace tessera
