#pragma once

#include "matmuls.hpp"

namespace tessera::ops {

// y = x w, for an op whose first inputs are x and w, and whose first output is y.
class Projection {
 public:
  // The op's node, to which it may append operands of its own.
  struct Draft {
    std::vector<TensorId> inputs;
    std::vector<TensorType> outputs;
    std::string operands, results;  // The two sides of its rule.
    std::string tokens, in;         // The dimensions of x before its last, and that one.
    char out = 'o';                 // The factor of y's features,
    Segments segments;              // and how many of them each segment has for each of that.

    std::string rule() const { return operands + " -> " + results; }
  };
  static Draft draft(Graph& graph, const std::string& name, TensorId x, TensorId weight, WeightOrder order,
                     const Segments& segments, FactorType factors);

  Projection(WeightOrder order, FactorType factors) : order_(order), factors_(factors) {}

  LinearMatmuls matmuls(const TensorType& x, const TensorType& weight) const { return matmuls_of(x, weight, order_); }
  LinearMatmuls matmuls(const Emitter& at) const { return matmuls(at.input(0).type, at.input(1).type); }

  void forward(Emitter& at) const;
  void input_gradient(Emitter& at) const;
  void weight_gradient(Emitter& at) const;

 private:
  enum class Factor : uint8_t { x, weight, dy };

  Fp8Scales scales_of(const Emitter& at, Factor factor) const;
  // Into `copy`, or else into a temporary. Lowering joins the kernels that make the two copies of one factor.
  Ref rounded(Emitter& at, Factor factor, bool transposed, Ref copy = {}) const;

  WeightOrder order_;
  FactorType factors_;
};

}  // namespace tessera::ops
