#pragma once

#include <string>
#include <vector>

#include "tessera/models/model.hpp"
#include "tessera/ops/ops.hpp"

namespace tessera {

// A linear module of a block, whose outputs are these tensors side by side.
struct Module {
  std::string stored;
  Shape parts;
};

struct ProjectionOptions {
  bool biased = false;
  bool into_residual = false;  // It starts smaller, by the number of branches.
  bool narrow = false;         // Too few outputs for fp8's blocks, so it stays in bf16.
};

// Adds the blocks' projections to a graph, with their parameters, adapters and biases.
class Projections {
 public:
  Projections(Graph& graph, const ModelRequest& request, ops::WeightOrder order)
      : graph_(graph), request_(request), order_(order) {}

  // Modules of one input are fused into one matmul, unless only some of them are frozen.
  TensorId project(const std::string& name, const std::vector<Module>& modules, TensorId x,
                   ProjectionOptions options = {});
  // Of several tensors that share their other dimensions, stacked along the first.
  TensorId parameter(const std::string& name, DType type, std::vector<Piece> pieces);
  // Of a new matrix.
  double deviation(bool into_residual) const;

 private:
  // A module, and where it lies among the segments of a fused projection.
  struct Placed {
    std::string stored;
    int64_t out = 0;
    Range segments;
  };

  TensorId multiply(const std::string& name, const std::vector<Module>& modules, TensorId x, ProjectionOptions options);
  TensorId linear(const std::string& name, TensorId x, TensorId weight, const ops::Segments& segments,
                  const std::vector<Placed>& modules, bool fp8);
  void require_whole_blocks(int64_t in, const std::vector<Placed>& modules) const;
  ops::Adapters::Group adapters(const std::string& name, int64_t in, std::span<const Placed> modules);

  Graph& graph_;
  const ModelRequest& request_;
  ops::WeightOrder order_;
};

// The sizes in lowest terms.
ops::Segments segments_of(Shape sizes);

}  // namespace tessera
