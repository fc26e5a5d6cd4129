#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/graph/factor_rule.hpp"
#include "tessera/graph/layout.hpp"
#include "tessera/graph/tensor.hpp"
#include "tessera/program/program.hpp"

namespace tessera {

// How one dimension is split over ranks. They share a program, so a rank's part index is a run-time value.
struct Split {
  Axes axes = 0;
  int64_t parts = 1;
  Ref part;  // An i32 on the device: this rank's. Absent where the dimension is whole.
};

// One rank's shard of a tensor.
struct View {
  Ref ref;
  TensorType type;
  std::vector<Split> splits;  // By dimension.
  int64_t run_samples = 0;    // For a derived feed: the number of consecutive samples that are derived together.
};

// Where an op finds its operands and puts its kernels.
class Emitter {
 public:
  virtual ~Emitter() = default;

  // Without training there are no gradients.
  virtual bool training() const = 0;
  virtual View input(int index) const = 0;
  virtual View output(int index) const = 0;
  // False for data, for a frozen parameter, and for what is computed from those alone.
  virtual bool needs_gradient(int index) const = 0;
  // An activation's gradient is written; a parameter's is added to.
  virtual View input_gradient(int index) = 0;
  virtual View output_gradient(int index) const = 0;

  virtual Ref temporary(const std::string& name, int64_t bytes) = 0;
  virtual void emit(Kernel kernel) = 0;
  // Runs among the ranks that hold the split's parts. `count` is as in Collective. The result is a temporary, or `in`
  // itself where there is only one part.
  Ref collective(CollectiveKind kind, DType type, int64_t count, Ref in, const Split& among);
  // `result` is `source` under another name, at no cost.
  virtual void alias(const View& result, const View& source) = 0;

 private:
  virtual void communicate(const Collective& collective, const CollectiveSides& sides, Axes axes) = 0;
};

// Floating-point operations, with a multiply-add as two.
struct Cost {
  double forward = 0;
  double backward = 0;
};

// Where an op's reported memory follows a convention, and not its kernels.
struct Accounting {
  bool in_place = false;            // Its result takes its input's bytes.
  bool backward_temporary = false;  // Its backward pass is charged one more tensor like its input.
};

// An op is written for one device, and takes its sizes from the views, so that it also runs on any shard that its
// rule allows. Only its first output has a gradient; the others are what it saves for the backward pass.
class Op {
 public:
  virtual ~Op() = default;

  virtual std::string_view type() const = 0;
  // See FactorRule.
  virtual std::string rule() const = 0;
  virtual Cost cost(std::span<const TensorType> inputs) const = 0;
  // The part of the backward cost that one input's gradient takes. 0 stands for equal parts, as in a GEMM.
  virtual double gradient_share(std::span<const TensorType> /*inputs*/, size_t /*input*/) const { return 0; }
  virtual Accounting accounting() const { return {}; }
  // How many of its first outputs cost so much that a recomputed section keeps them.
  virtual size_t costly_outputs() const { return 0; }
  // What context ranks split if the op needs whole samples.
  virtual char context_factor() const { return FactorRule::whole; }

  virtual void forward(Emitter& at) const = 0;
  // The two halves of the backward pass are independent, so that a schedule may put off the second.
  virtual void input_gradient(Emitter& /*at*/) const {}
  virtual void weight_gradient(Emitter& /*at*/) const {}
};

}  // namespace tessera
