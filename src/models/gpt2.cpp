#include <fmt/core.h>

#include "families.hpp"
#include "transformer.hpp"

namespace tessera {
namespace {

class Gpt2Builder : TransformerBuilder {
 public:
  explicit Gpt2Builder(const ModelRequest& model) : TransformerBuilder(model) {}

  Graph build() {
    const TensorId table = embedding_table("transformer.wte.weight");
    const TensorId places =
        parameter("position_table", DType::f32,
                  {{"transformer.wpe.weight", {sizes.context_length, sizes.width}, 0, request.init_std}});
    TensorId x = ops::embedding(graph, "lookup", tokens, table);
    x = request.packed ? ops::add(graph, "placed", x, ops::embedding(graph, "position_lookup", positions, places))
                       : ops::add_positions(graph, "placed", x, places);
    x = dropout("input", x);
    for (int64_t layer = 0; layer < sizes.layers; ++layer) {
      graph.begin_section(fmt::format("block.{}", layer));
      x = block(fmt::format("transformer.h.{}.", layer), x);
    }
    graph.begin_section("head");
    return finish(norm("norm", "transformer.ln_f", x), table);
  }

 private:
  TensorId block(const std::string& stored, TensorId x) {
    TensorId branch = norm("attention.norm", stored + "ln_1", x);
    branch = affine("attention.qkv", stored + "attn.c_attn", branch, 3 * sizes.width, request.init_std, {1, 1, 1});
    branch = ops::attention(graph, "attention", branch, heads, {.positions = positions});
    branch = affine("attention.out", stored + "attn.c_proj", branch, sizes.width, residual_std);
    x = residual("attention", x, branch);

    branch = norm("ffn.norm", stored + "ln_2", x);
    branch = affine("ffn.up", stored + "mlp.c_fc", branch, sizes.ffn_width, request.init_std);
    branch = ops::activation(graph, "ffn.gelu", branch, ops::ActivationFunction::gelu_tanh);
    branch = affine("ffn.down", stored + "mlp.c_proj", branch, sizes.width, residual_std);
    return residual("ffn", x, branch);
  }

  TensorId norm(const std::string& name, const std::string& stored, TensorId x) {
    const TensorId scale = gain(name, stored);
    const TensorId shift = parameter(name + ".bias", DType::f32, {{stored + ".bias", {sizes.width}}});
    return ops::layer_norm(graph, name, x, scale, shift, sizes.norm_epsilon, request.compute);
  }

  // GPT-2's files hold weights as [in, out]. Computing with them that way round spares every transpose.
  TensorId affine(const std::string& name, const std::string& stored, TensorId x, int64_t out, double deviation,
                  const ops::Segments& segments = {1}) {
    const Shape shape = {graph.type(x).columns(), out};
    const TensorId weight = parameter(name + ".weight", request.compute, {{stored + ".weight", shape, 0, deviation}});
    const TensorId bias = parameter(name + ".bias", request.compute, {{stored + ".bias", {out}}});
    x = linear(name, x, weight, ops::WeightOrder::in_out, segments, {{stored, out, {0, std::ssize(segments)}}});
    return ops::bias(graph, name + ".biased", x, bias, segments);
  }
};

}  // namespace

Graph build_gpt2(const ModelRequest& request) { return Gpt2Builder(request).build(); }

}  // namespace tessera
