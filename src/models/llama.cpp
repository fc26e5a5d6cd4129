#include <fmt/core.h>

#include <algorithm>

#include "families.hpp"
#include "freeze.hpp"
#include "rotary.hpp"
#include "tessera/ops/arrays.hpp"
#include "transformer.hpp"

namespace tessera {
namespace {

class LlamaBuilder : TransformerBuilder {
 public:
  explicit LlamaBuilder(const ModelRequest& model) : TransformerBuilder(model) {}

  Graph build() {
    const TensorId table = embedding_table("model.embed_tokens.weight");
    const TensorId angles = ops::rope_table(graph, request.sequence, rotary_frequencies(sizes));
    TensorId x = dropout("input", ops::embedding(graph, "lookup", tokens, table));
    for (int64_t layer = 0; layer < sizes.layers; ++layer) {
      graph.begin_section(fmt::format("block.{}", layer));
      const std::string stored = fmt::format("model.layers.{}.", layer);
      x = residual("attention", x, attention(stored, x, angles));
      x = residual("ffn", x, feed_forward(stored, x));
    }
    graph.begin_section("head");
    return finish(norm("norm", "model.norm", x), table);
  }

 private:
  struct Projection {
    std::string stored;
    int64_t out;
    bool biased = false;
  };

  TensorId attention(const std::string& stored, TensorId x, TensorId angles) {
    const std::vector<Projection> qkv = {
        {stored + "self_attn.q_proj", sizes.heads * sizes.head_width, sizes.qkv_bias},
        {stored + "self_attn.k_proj", sizes.kv_heads * sizes.head_width, sizes.qkv_bias},
        {stored + "self_attn.v_proj", sizes.kv_heads * sizes.head_width, sizes.qkv_bias}};
    x = project("attention.qkv", qkv, norm("attention.norm", stored + "input_layernorm", x), request.init_std);
    if (sizes.qk_norm) x = norm_heads(stored + "self_attn.", x);
    x = ops::rope(graph, "attention.rope", x, angles, heads, positions);
    x = ops::attention(graph, "attention", x, heads, {.positions = positions});
    return project("attention.out", {{stored + "self_attn.o_proj", sizes.width}}, x, residual_std);
  }

  TensorId feed_forward(const std::string& stored, TensorId x) {
    x = norm("ffn.norm", stored + "post_attention_layernorm", x);
    x = project("ffn.up", {{stored + "mlp.gate_proj", sizes.ffn_width}, {stored + "mlp.up_proj", sizes.ffn_width}}, x,
                request.init_std);
    x = ops::swiglu(graph, "ffn.swiglu", x);
    return project("ffn.down", {{stored + "mlp.down_proj", sizes.width}}, x, residual_std);
  }

  TensorId norm(const std::string& name, const std::string& stored, TensorId x) {
    return ops::rms_norm(graph, name, x, gain(name, stored), sizes.norm_epsilon, request.compute);
  }

  TensorId norm_heads(const std::string& stored, TensorId qkv) {
    const auto head_gain = [&](const std::string& name) {
      return parameter("attention." + name + ".gain", DType::f32, {{stored + name + ".weight", {sizes.head_width}, 1}});
    };
    const TensorId query_gain = head_gain("q_norm");
    const TensorId key_gain = head_gain("k_norm");
    return ops::qk_norm(graph, "attention.qk_norm", qkv, query_gain, key_gain, heads, sizes.norm_epsilon);
  }

  // Projections of one input are fused into one matmul, unless only some of them are frozen.
  TensorId project(const std::string& name, const std::vector<Projection>& parts, TensorId x, double deviation) {
    const auto frozen = [&](const Projection& part) {
      return std::pair(is_frozen(request, part.stored + ".weight"),
                       part.biased && is_frozen(request, part.stored + ".bias"));
    };
    if (std::ranges::all_of(parts, [&](const Projection& part) { return frozen(part) == frozen(parts.front()); })) {
      return multiply(name, parts, x, deviation);
    }
    std::vector<TensorId> results;
    results.reserve(parts.size());
    for (const Projection& part : parts) {
      results.push_back(multiply(name + part.stored.substr(part.stored.rfind('.')), {part}, x, deviation));
    }
    return ops::concat(graph, name, results, 2);
  }

  TensorId multiply(const std::string& name, const std::vector<Projection>& parts, TensorId x, double deviation) {
    std::vector<Piece> pieces;
    pieces.reserve(parts.size());
    const int64_t in = graph.type(x).columns();
    for (const Projection& part : parts) pieces.push_back({part.stored + ".weight", {part.out, in}, 0, deviation});
    const TensorId weight = parameter(name + ".weight", request.compute, std::move(pieces));
    std::vector<Module> modules;
    modules.reserve(parts.size());
    for (const Projection& part : parts)
      modules.push_back({part.stored, part.out, {std::ssize(modules), std::ssize(modules) + 1}});
    x = linear(name, x, weight, ops::WeightOrder::out_in, segments_of(parts), modules);
    return parts.front().biased ? add_bias(name, parts, x) : x;
  }

  TensorId add_bias(const std::string& name, const std::vector<Projection>& parts, TensorId x) {
    std::vector<Piece> pieces;
    pieces.reserve(parts.size());
    for (const Projection& part : parts) pieces.push_back({part.stored + ".bias", {part.out}});
    return ops::bias(graph, name + ".biased", x, parameter(name + ".bias", request.compute, std::move(pieces)),
                     segments_of(parts));
  }

  // The last projection is the smallest, and divides the others.
  static ops::Segments segments_of(const std::vector<Projection>& parts) {
    ops::Segments segments;
    for (const Projection& part : parts) segments.push_back(part.out / parts.back().out);
    return segments;
  }
};

}  // namespace

Graph build_llama(const ModelRequest& request) { return LlamaBuilder(request).build(); }

}  // namespace tessera
