#include "transformer.hpp"

#include <cmath>
#include <numeric>

#include "freeze.hpp"
#include "tessera/models/lora.hpp"

namespace tessera {

TransformerBuilder::TransformerBuilder(const ModelRequest& model)
    : request(model),
      sizes(model.architecture),
      heads{sizes.heads / sizes.kv_heads, sizes.head_width},
      residual_std(model.init_std / std::sqrt(2 * static_cast<double>(sizes.layers))),
      graph(model.samples, "embedding"),
      tokens(ops::token_feed(graph, model.sequence, sizes.vocab_size)),
      positions(model.packed ? ops::position_feed(graph, model.sequence) : no_tensor) {}

TensorId TransformerBuilder::parameter(const std::string& name, DType type, std::vector<Piece> pieces) {
  Shape shape = pieces.front().shape;
  for (const Piece& piece : std::span(pieces).subspan(1)) shape[0] += piece.shape[0];
  const TensorId tensor = add_parameter(graph, request, name, {shape, type}, std::move(pieces));
  ParameterGroup& group = graph.parameters.back().group;
  // The head's only matrix is a vocabulary table.
  if (request.hidden_group && group == ParameterGroup::matrices && graph.sections.size() > 1)
    group = ParameterGroup::hidden;
  return tensor;
}

TensorId TransformerBuilder::vocabulary_table(const std::string& name, const std::string& stored_name, DType type) {
  const int64_t tile = std::lcm(128, 8 * request.vocabulary_parts);
  return add_parameter(graph, request, name, {{round_up(sizes.vocab_size, tile), sizes.width}, type},
                       {{stored_name, {sizes.vocab_size, sizes.width}, 0, request.init_std}});
}

TensorId TransformerBuilder::embedding_table(const std::string& stored_name) {
  const bool is_base = request.lora.rank > 0 && is_frozen(request, stored_name);
  return vocabulary_table("table", stored_name, sizes.tie_embeddings || is_base ? request.compute : DType::f32);
}

TensorId TransformerBuilder::gain(const std::string& name, const std::string& stored_name) {
  return parameter(name + ".gain", DType::f32, {{stored_name + ".weight", {sizes.width}, 1}});
}

// They start as in PEFT: A as nn.Linear's weight does, and B at 0.
ops::Adapters::Group TransformerBuilder::adapters(const std::string& name, int64_t in,
                                                  std::span<const Module> modules) {
  const int64_t rank = request.lora.rank;
  const auto own_name = [&](const Module& module) { return name + module.stored.substr(module.stored.rfind('.')); };
  std::vector<Piece> downs;
  for (const Module& module : modules)
    downs.push_back({lora_a_name(module.stored), {rank, in}, 0, 1 / std::sqrt(static_cast<double>(in)), true});
  const std::string first = own_name(modules.front());
  ops::Adapters::Group group{.down = parameter(first + ".lora_A", request.compute, std::move(downs)),
                             .dropout_name = first + ".lora_dropout"};
  for (const Module& module : modules) {
    const Piece up = {lora_b_name(module.stored), {module.out, rank}};
    group.ups.push_back({parameter(own_name(module) + ".lora_B", request.compute, {up}), module.segments});
  }
  return group;
}

void TransformerBuilder::require_whole_blocks(const std::vector<Module>& modules) const {
  const auto require = [](int64_t size, const std::string& what) {
    if (size % fp8_block != 0)
      refuse("run.precision = fp8 needs multiples of {}, but {} is {}. Use bf16 for this model", fp8_block, what, size);
  };
  require(request.sequence, "data.sequence_length");
  require(sizes.width, "model.width");
  require(sizes.ffn_width, "model.ffn_width");
  require(sizes.heads * sizes.head_width, "model.heads times model.head_width");
  int64_t out = 0;
  for (const Module& module : modules) out += module.out;
  require(out, modules.size() > 1 ? "the width of the queries, keys and values together (see model.kv_heads)"
                                  : "the width of " + modules.front().stored);
}

TensorId TransformerBuilder::linear(const std::string& name, TensorId x, TensorId weight, ops::WeightOrder order,
                                    const ops::Segments& segments, const std::vector<Module>& modules) {
  std::vector<Module> adapted;
  std::ranges::copy_if(modules, std::back_inserter(adapted),
                       [&](const Module& module) { return is_adapted(request, module.stored); });
  const ops::FactorType factors = !request.fp8                       ? ops::FactorType::as_given
                                  : request.fp8 == Fp8Scaling::block ? ops::FactorType::fp8_blocks
                                                                     : ops::FactorType::fp8_tensors;
  if (request.fp8) require_whole_blocks(modules);
  if (adapted.empty()) return ops::linear(graph, name, x, weight, order, segments, factors);
  ops::Adapters all{.scale = request.lora.scale(), .dropout = request.lora.dropout, .seed = request.seed};
  // Each module draws a dropout mask of its own.
  const size_t together = request.lora.dropout > 0 ? 1 : adapted.size();
  for (size_t first = 0; first < adapted.size(); first += together)
    all.groups.push_back(adapters(name, graph.type(x).columns(), std::span(adapted).subspan(first, together)));
  return ops::adapted_linear(graph, name, x, weight, order, segments, all, factors);
}

TensorId TransformerBuilder::dropout(const std::string& name, TensorId x) {
  return request.dropout > 0 ? ops::dropout(graph, name + ".dropout", x, request.dropout, request.seed) : x;
}

TensorId TransformerBuilder::residual(const std::string& name, TensorId x, TensorId branch) {
  return ops::add(graph, name + ".residual", x, dropout(name, branch));
}

Graph TransformerBuilder::finish(TensorId normalised, TensorId table) {
  const TensorId weight = sizes.tie_embeddings ? table : vocabulary_table("weight", "lm_head.weight", request.compute);
  const ops::Vocabulary vocabulary = {sizes.vocab_size, request.logit_bytes, request.skips_unscored};
  switch (request.objective) {
    case Objective::next_token: ops::output_head(graph, "loss", normalised, weight, vocabulary, request.z_loss); break;
    case Objective::dpo: ops::preference_head(graph, "loss", normalised, weight, vocabulary, request.dpo_beta); break;
  }
  return std::move(graph);
}

}  // namespace tessera
