#include "tessera/models/model.hpp"

#include <algorithm>

#include "catch.hpp"
#include "deck/decks.hpp"

namespace tessera::test {
namespace {

const std::string unet = R"([model]
family = network
loss = mse
[data]
input_shape = 2, 8, 12
target_shape = 3, 8, 12
[layer.down]
type = conv2d
channels = 6
kernel = 3
padding = 1
[layer.norm]
type = group_norm
groups = 2
[layer.pool]
type = max_pool
kernel = 2
[layer.up]
type = upsample
scale = 2
[layer.join]
type = concat
inputs = up, input
[layer.out]
type = conv2d
channels = 3
kernel = 1
bias = false
)";

const std::string regression = R"([model]
family = network
loss = mse
[data]
input_shape = 4
target_shape = scalar
[layer.out]
type = linear
features = 1
)";

Graph graph_of(const std::string& text, const Words& overrides = {}) {
  const Deck deck = deck_of(text, overrides);
  return build_model({.architecture = own_architecture(deck),
                      .samples = 5,
                      .sequence = 32,
                      .logit_bytes = 1 << 20,
                      .freeze = deck.settings(false).model.freeze});
}

Words frozen_in(const Graph& graph) {
  Words names;
  for (const Parameter& parameter : graph.parameters) {
    for (const Piece& piece : parameter.pieces) {
      if (parameter.gradient == no_tensor) names.push_back(piece.name);
    }
  }
  return names;
}

TEST_CASE("a network has a section for each layer, and the parameters of torch.nn", "[models]") {
  const Graph graph = graph_of(unet);
  CHECK(graph.sections == Words{"input", "down", "norm", "pool", "up", "join", "out", "loss"});
  CHECK((graph.full_name(graph.result(outputs_result).tensor) == "out" &&
         graph.type(graph.result(outputs_result).tensor).shape == Shape{5, 3, 8, 12}));
  Words pieces;
  for (const Parameter& parameter : graph.parameters) {
    const Piece& piece = parameter.pieces.at(0);
    pieces.push_back(fmt::format("{} {} {} {:.4f} {}", piece.name, describe(piece.shape), piece.constant,
                                 piece.deviation, piece.uniform));
  }
  // The bounds are 1/sqrt(18) and 1/sqrt(8).
  CHECK(pieces == Words{"down.weight [6, 2, 3, 3] 0 0.2357 true", "down.bias [6] 0 0.2357 true",
                        "norm.weight [6] 1 0.0000 false", "norm.bias [6] 0 0.0000 false",
                        "out.weight [3, 8, 1, 1] 0 0.3536 true"});
}

TEST_CASE("targets may lack an axis of size 1, or have one more", "[models]") {
  const Graph scalar = graph_of(regression);
  CHECK(scalar.type(scalar.feed("target_values")).shape == Shape{5, 1});
  CHECK(scalar.type(scalar.feed("targets")).shape == Shape{5});
  const Graph classes =
      graph_of(regression, {"model.loss=cross_entropy", "layer.out.features=7", "data.target_shape=1"});
  CHECK((classes.type(classes.feed("targets")).shape == Shape{5} && classes.feeds.size() == 3));
  const Graph pixels = graph_of(unet, {"model.loss=cross_entropy", "data.target_shape=1,8,12"});
  CHECK(pixels.type(pixels.feed("targets")).shape == Shape{5, 8, 12});
}

TEST_CASE("a shape error names the layer and both shapes", "[models]") {
  CHECK_ERROR(bad_input, graph_of(unet, {"layer.up.scale=3"}), "[layer.join]", "[6, 12, 18]", "[2, 8, 12]");
  CHECK_ERROR(bad_input, graph_of(unet, {"layer.join.type=add"}), "[layer.join]", "[6, 8, 12]", "[2, 8, 12]");
  CHECK_ERROR(bad_input, graph_of(unet, {"layer.pool.kernel=9"}), "my.ini:", "[layer.pool]", "[9, 9]", "[6, 8, 12]");
  CHECK_ERROR(bad_input, graph_of(unet, {"layer.norm.groups=4"}), "[layer.norm]", "groups = 4", "[6, 8, 12]");
  CHECK_ERROR(bad_input, graph_of(unet, {"data.input_shape=8,12"}), "[layer.down]", "[8, 12]", "channel_axis");
  CHECK_ERROR(bad_input, graph_of(unet, {"layer.out.channels=2"}), "[layer.out]", "[2, 8, 12]", "[3, 8, 12]");
  CHECK_ERROR(bad_input, graph_of(unet, {"model.loss=cross_entropy", "data.target_shape=scalar"}), "[layer.out]",
              "[3, 8, 12]", "shape []");
  for (const std::string dim : {"0", "4", "-4", "-5"}) {
    CHECK_ERROR(bad_input, graph_of(unet, {"layer.join.dim=" + dim}), "[layer.join]", "dim = " + dim, "from 1 to 3");
  }
  CHECK_ERROR(bad_input, graph_of(unet, {"layer.join.inputs=norm,input"}), "[layer.up]", "leads nowhere");
}

TEST_CASE("model.freeze takes the gradient of just the tensors that it names", "[models]") {
  CHECK(frozen_in(graph_of(unet, {"model.freeze=Down.*,*.bias"})) == Words{"down.weight", "down.bias", "norm.bias"});
  for (const std::string name : {"model.embed_tokens.weight", "model.layers.1.self_attn.k_proj.weight",
                                 "model.layers.0.self_attn.v_proj.bias", "model.layers.0.mlp.up_proj.weight"}) {
    const Graph graph = graph_of(small_deck, {"model.qkv_bias=on", "model.freeze=" + name});
    CHECK(frozen_in(graph) == Words{name});
    CHECK(std::ranges::count(graph.tensors, Role::parameter_gradient, &Tensor::role) ==
          std::ssize(graph.parameters) - 1);
  }
  CHECK(graph_of(small_deck, {"model.freeze=*.self_attn.*"}).nodes.size() == graph_of(small_deck).nodes.size());
  CHECK_ERROR(bad_input, graph_of(unet, {"model.freeze=norm.*,down"}), "down matches no parameter", "down.* would",
              "out.weight");
  CHECK_ERROR(bad_input, graph_of(small_deck, {"model.family=gpt2", "model.freeze=lm_head.*"}),
              "tied to transformer.wte.weight");
  CHECK_ERROR(bad_input, graph_of(unet, {"model.freeze=*.weight,*.bias"}), "every parameter");
}

}  // namespace
}  // namespace tessera::test
