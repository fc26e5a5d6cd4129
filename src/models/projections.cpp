#include "projections.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "freeze.hpp"
#include "tessera/models/lora.hpp"
#include "tessera/ops/arrays.hpp"

namespace tessera {

ops::Segments segments_of(Shape sizes) {
  const int64_t common = std::reduce(sizes.begin(), sizes.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
  for (int64_t& size : sizes) size /= common;
  return sizes;
}

TensorId Projections::parameter(const std::string& name, DType type, std::vector<Piece> pieces) {
  Shape shape = pieces.front().shape;
  for (const Piece& piece : std::span(pieces).subspan(1)) shape[0] += piece.shape[0];
  const bool of_matrices = pieces.front().matrix_shape().size() == 2;
  const TensorId tensor = add_parameter(graph_, request_, name, {shape, type}, std::move(pieces));
  ParameterGroup& group = graph_.parameters.back().group;
  // The first section's matrices are tables, and a convolution's taps are no matrix.
  if (request_.hidden_group && group == ParameterGroup::matrices && graph_.sections.size() > 1 && of_matrices)
    group = ParameterGroup::hidden;
  return tensor;
}

double Projections::deviation(bool into_residual) const {
  const auto branches = 2 * static_cast<double>(request_.architecture.layers);
  return into_residual ? request_.init_std / std::sqrt(branches) : request_.init_std;
}

TensorId Projections::project(const std::string& name, const std::vector<Module>& modules, TensorId x,
                              ProjectionOptions options) {
  const auto frozen = [&](const Module& module) {
    return std::pair(is_frozen(request_, module.stored + ".weight"),
                     options.biased && is_frozen(request_, module.stored + ".bias"));
  };
  if (std::ranges::all_of(modules, [&](const Module& module) { return frozen(module) == frozen(modules.front()); }))
    return multiply(name, modules, x, options);
  std::vector<TensorId> results;
  results.reserve(modules.size());
  for (const Module& module : modules)
    results.push_back(multiply(name + module.stored.substr(module.stored.rfind('.')), {module}, x, options));
  return ops::concat(graph_, name, results, 2);
}

TensorId Projections::multiply(const std::string& name, const std::vector<Module>& modules, TensorId x,
                               ProjectionOptions options) {
  const int64_t in = graph_.type(x).columns();
  std::vector<Piece> weights, biases;
  std::vector<Placed> placed;
  Shape sizes;
  for (const auto& [stored, parts] : modules) {
    const int64_t out = std::reduce(parts.begin(), parts.end());
    weights.push_back({stored + ".weight", order_ == ops::WeightOrder::out_in ? Shape{out, in} : Shape{in, out}, 0,
                       deviation(options.into_residual)});
    weights.back().is_projection = true;
    biases.push_back({stored + ".bias", {out}});
    placed.push_back({stored, out, {std::ssize(sizes), std::ssize(sizes) + std::ssize(parts)}});
    sizes.insert(sizes.end(), parts.begin(), parts.end());
  }
  const ops::Segments segments = segments_of(sizes);
  x = linear(name, x, parameter(name + ".weight", request_.compute, std::move(weights)), segments, placed,
             request_.fp8 && !options.narrow);
  if (!options.biased) return x;
  return ops::bias(graph_, name + ".biased", x, parameter(name + ".bias", request_.compute, std::move(biases)),
                   segments);
}

// They start as in PEFT: A as nn.Linear's weight does, and B at 0.
ops::Adapters::Group Projections::adapters(const std::string& name, int64_t in, std::span<const Placed> modules) {
  const int64_t rank = request_.lora.rank;
  const auto own_name = [&](const Placed& module) { return name + module.stored.substr(module.stored.rfind('.')); };
  std::vector<Piece> downs;
  for (const Placed& module : modules)
    downs.push_back({lora_a_name(module.stored), {rank, in}, 0, 1 / std::sqrt(static_cast<double>(in)), true});
  const std::string first = own_name(modules.front());
  ops::Adapters::Group group{.down = parameter(first + ".lora_A", request_.compute, std::move(downs)),
                             .dropout_name = first + ".lora_dropout"};
  for (const Placed& module : modules) {
    const Piece up = {lora_b_name(module.stored), {module.out, rank}};
    group.ups.push_back({parameter(own_name(module) + ".lora_B", request_.compute, {up}), module.segments});
  }
  return group;
}

void Projections::require_whole_blocks(int64_t in, const std::vector<Placed>& modules) const {
  const auto require = [](int64_t size, const std::string& what) {
    if (size % fp8_block != 0)
      refuse("run.precision = fp8 needs multiples of {}, but {} is {}. Use bf16 for this model", fp8_block, what, size);
  };
  const Architecture& sizes = request_.architecture;
  require(request_.sequence, "data.sequence_length");
  require(sizes.width, "model.width");
  if (sizes.experts == 0) require(sizes.ffn_width, "model.ffn_width");
  require(sizes.heads * sizes.head_width, "model.heads times model.head_width");
  require(in, "the input of " + modules.front().stored);
  int64_t out = 0;
  for (const Placed& module : modules) out += module.out;
  require(out, modules.size() > 1 ? "the width of the queries, keys and values together (see model.kv_heads)"
                                  : "the width of " + modules.front().stored);
}

TensorId Projections::linear(const std::string& name, TensorId x, TensorId weight, const ops::Segments& segments,
                             const std::vector<Placed>& modules, bool fp8) {
  const int64_t in = graph_.type(x).columns();
  std::vector<Placed> adapted;
  std::ranges::copy_if(modules, std::back_inserter(adapted),
                       [&](const Placed& module) { return is_adapted(request_, module.stored); });
  const ops::FactorType factors = !fp8                                ? ops::FactorType::as_given
                                  : request_.fp8 == Fp8Scaling::block ? ops::FactorType::fp8_blocks
                                                                      : ops::FactorType::fp8_tensors;
  if (fp8) require_whole_blocks(in, modules);
  if (adapted.empty()) return ops::linear(graph_, name, x, weight, order_, segments, factors);
  ops::Adapters all{.scale = request_.lora.scale(), .dropout = request_.lora.dropout, .seed = request_.seed};
  // Each module draws a dropout mask of its own.
  const size_t together = request_.lora.dropout > 0 ? 1 : adapted.size();
  for (size_t first = 0; first < adapted.size(); first += together)
    all.groups.push_back(adapters(name, in, std::span(adapted).subspan(first, together)));
  return ops::adapted_linear(graph_, name, x, weight, order_, segments, all, factors);
}

}  // namespace tessera
