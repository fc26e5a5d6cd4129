#include "catch.hpp"
#include "decks.hpp"
#include "tessera/deck/keys.hpp"

namespace tessera::test {
namespace {

// The names are out of alphabetical order.
const std::string network_deck = R"([model]
family = network
loss = cross_entropy
[data]
input_shape = 1,28,28
[layer.Stem]
type = conv2d
channels = 4
kernel = 3, 5
[layer.pool]
type = MAX_POOL
kernel = 2
[layer.block.drop]
type = dropout
[layer.join]
type = concat
inputs = Pool, block.drop
[layer.head]
type = linear
features = 10
)";

Deck network_with(const Words& overrides) { return deck_of(network_deck, overrides); }
std::vector<Layer> layers_with(const Words& overrides) {
  return own_architecture(network_with(overrides)).network.layers;
}

TEST_CASE("layers keep the file's order and get the defaults of torch.nn", "[deck]") {
  const Architecture model = own_architecture(network_with({}));
  CHECK((model.family == Family::network && model.layers == 5 && model.norm_epsilon == 1e-5));
  const std::vector<Layer>& layers = model.network.layers;
  const Attribute automatic = std::string("auto"), none = std::string("none");
  CHECK(model.network == Network{layers, LossKind::cross_entropy, {1, 28, 28}, {}});
  REQUIRE(layers.size() == 5);
  CHECK(layers[0] == Layer{"stem",
                           "conv2d",
                           {"input"},
                           {{"channels", 4},
                            {"kernel", Shape{3, 5}},
                            {"stride", Shape{1}},
                            {"padding", Shape{0}},
                            {"dilation", Shape{1}},
                            {"groups", 1},
                            {"padding_mode", std::string("zeros")},
                            {"bias", true},
                            {"tensors", automatic},
                            {"frozen", none}}});
  CHECK(layers[1] == Layer{"pool",
                           "max_pool",
                           {"stem"},
                           {{"kernel", Shape{2}},
                            {"stride", Shape{2}},
                            {"padding", Shape{0}},
                            {"dilation", Shape{1}},
                            {"ceil_mode", false}}});
  CHECK(layers[2] == Layer{"block.drop", "dropout", {"pool"}, {{"rate", 0.5}, {"mask_axes", automatic}}});
  CHECK(layers[3] == Layer{"join", "concat", {"pool", "block.drop"}, {{"dim", 1}}});
  CHECK(
      layers[4] ==
      Layer{"head", "linear", {"join"}, {{"features", 10}, {"bias", true}, {"tensors", automatic}, {"frozen", none}}});
  CHECK(layers_with({"layer.block.drop.type=softmax"})[2].attributes.at("dim") == Attribute{-1});
  CHECK(layers_with({"layer.STEM.padding=1,2"})[0].attributes.at("padding") == Attribute{Shape{1, 2}});
  CHECK(layers_with({"layer.join.inputs=\"stem, input\""})[3].inputs == Words{"stem", "input"});
}

TEST_CASE("a type of layer that the caller defines is parsed, checked and stored by its own keys", "[deck]") {
  std::vector<LayerKind> kinds(layer_kinds().begin(), layer_kinds().end());
  kinds.push_back(
      {"novel",
       "",
       {{"layer.NAME.slope", {ValueKind::real, -1, 1}, "0.01"}, {"layer.NAME.kernel", {ValueKind::counts, 1, 9}}}});
  const auto with = [&](const Words& overrides) {
    return Deck::parse(network_deck + "[layer.last]\ntype = novel\nkernel = 1,2,3", "my.ini", overrides, kinds);
  };
  const Architecture model = own_architecture(with({}));
  CHECK(model.network.layers.back() == Layer{"last", "novel", {"head"}, {{"slope", 0.01}, {"kernel", Shape{1, 2, 3}}}});
  CHECK(own_architecture(with({"layer.last.kernel=3"})).network.layers.back().attributes.at("kernel") ==
        Attribute{Shape{3}});
  CHECK_ERROR(bad_input, with({"layer.last.slope=2"}), "layer.last.slope", "from -1 to 1");

  const DeckValues stored = resolve(with({}));
  CHECK(architecture_of(stored, kinds) == model);
  CHECK_ERROR(bad_input, check_restart(stored, resolve(with({"layer.last.slope=-.5"})), {}, kinds),
              "from 0.01 to -0.5");
  CHECK_ERROR(bad_input, check_restart(stored, stored, {}, layer_kinds()), "layer.last.slope", "newer version");
}

TEST_CASE("a network's data keys reach their fields", "[deck]") {
  const DataSettings plain = network_with({}).settings(false).data;
  CHECK((plain.sequence_length == 1 && plain.inputs == Words{"/inputs"} && plain.targets == Words{"/targets"}));
  CHECK((plain.channel_axis == ChannelAxis::first && plain.normalize == Normalize::none));
  const Settings set = network_with({"data.inputs=/U,/V", "data.targets=p", "data.channel_axis=none",
                                     "data.normalize=targets", "model.freeze=stem.*,'h[e,a]*'"})
                           .settings(false);
  CHECK((set.data.inputs == Words{"/U", "/V"} && set.data.targets == Words{"p"}));
  CHECK((set.data.channel_axis == ChannelAxis::none && set.data.normalize == Normalize::targets));
  CHECK(set.model.freeze == Words{"stem.*", "h[e,a]*"});

  CHECK_ERROR(bad_input, network_with({"data.input_shape=1e9,1e9,1e9"}), "data.input_shape", "2^40 elements");
  CHECK_ERROR(bad_input, network_with({"data.target_shape=1,1,1,1,1,1,1,1,1"}), "data.target_shape", "8 axes");

  Deck deck = network_with({"model.loss=mse", "data.input_shape=auto"});
  CHECK_ERROR(bad_input, own_architecture(deck), "data.input_shape and data.target_shape are missing");
  deck.supply("data.input_shape", shape_value({2, 3}), "a.h5");
  deck.supply("data.target_shape", shape_value({}), "a.h5");
  const Network network = own_architecture(deck).network;
  CHECK((network.input_shape == Shape{2, 3} && network.target_shape.empty()));
}

TEST_CASE("a fault in a layer is refused with its line", "[deck]") {
  const auto with_more = [](const std::string& text) { return deck_of(network_deck + text); };
  CHECK_ERROR(bad_input, with_more("feature = 3"), "my.ini:21", "layer.head.feature", "did you mean features?");
  CHECK_ERROR(bad_input, with_more("kernel = 3"), "my.ini:21", "layer.head.kernel", "type linear");
  CHECK_ERROR(bad_input, with_more("features = 3"), "my.ini:21", "repeated", "my.ini:20");
  CHECK_ERROR(bad_input, with_more("[layer.POOL]"), "my.ini:21", "repeated", "my.ini:10");
  CHECK_ERROR(bad_input, with_more("[layer.last]"), "my.ini:21", "layer.last.type is missing");
  CHECK_ERROR(bad_input, with_more("[layer.last]\ntype = conv2d\nchannels = 1"), "my.ini:21",
              "layer.last.kernel is missing");
  CHECK_ERROR(bad_input, with_more("[layer.last]\ntype = add"), "two inputs or more");
  CHECK_ERROR(bad_input, with_more("[layer.input]"), "reserved");
  CHECK_ERROR(bad_input, with_more("[layer.a/b]"), "'a/b'", "letters");
  CHECK_ERROR(bad_input, with_more("[layer.]"), "letters");
  CHECK_ERROR(bad_input, with_more("[layer last]"), "[layer.NAME]");
  CHECK_ERROR(bad_input, network_with({"layer.stem.type=conv2dd"}), "layer.stem.type", "Did you mean conv2d?");
  CHECK_ERROR(bad_input, network_with({"layer.stem.kernel=1,2,3,4"}), "layer.stem.kernel", "up to three axes");
  CHECK_ERROR(bad_input, network_with({"layer.stem.stride=0"}), "from 1");
  CHECK_ERROR(bad_input, network_with({"layer.stem.inputs=head"}), "'head'", "before this one");
  CHECK_ERROR(bad_input, network_with({"layer.head.inputs=stem,pool"}), "one input");
  CHECK_ERROR(bad_input, network_with({"layer.steam.channels=3"}), "no [layer.steam]", "did you mean stem?");
  CHECK_ERROR(bad_input, network_with({"layer.order=head"}), "unknown key");
  CHECK_ERROR(bad_input, own_architecture(deck_with({"model.family=network"})), "no [layer.NAME]");
  CHECK_ERROR(bad_input, own_architecture(deck_of(std::string(small_deck) + "[layer.a]\ntype = relu")), "my.ini:13",
              "family = network");
}

TEST_CASE("a stored deck gives the whole network back, and a restart refuses any change to it", "[deck]") {
  const DeckValues stored = resolve(network_with({}));
  CHECK(architecture_of(stored, layer_kinds()) == own_architecture(network_with({})));
  CHECK(check_restart(stored, resolve(network_with({"layer.pool.stride=2,2", "model.width=3"})), {}, layer_kinds())
            .empty());
  for (const std::string word :
       {"layer.stem.channels=5", "layer.stem.bias=no", "layer.pool.type=avg_pool", "layer.join.inputs=block.drop,pool",
        "layer.block.drop.rate=0.1", "data.input_shape=1,28,29"}) {
    const Words key{word.substr(0, word.find('='))};
    CHECK_ERROR(bad_input, check_restart(stored, resolve(network_with({word})), key, layer_kinds()),
                key[0] + " changes from", "never");
  }
  CHECK_ERROR(bad_input,
              check_restart(stored, resolve(deck_of(network_deck + "[layer.a]\ntype = relu")), {}, layer_kinds()),
              "join, head, a", "never");
}

TEST_CASE("a supplied network holds, unless the deck contradicts it", "[deck]") {
  const Architecture model = own_architecture(network_with({}));
  const Deck bare = deck_of("", {"model.init_from=a.h5"});
  CHECK(bare.settings(false).data.sequence_length == 1);
  CHECK(bare.architecture(model, "a.h5") == model);
  CHECK(network_with({}).architecture(model, "a.h5") == model);
  CHECK_ERROR(bad_input, network_with({"layer.head.features=3"}).architecture(model, "a.h5"),
              "layer.head.features is 3, but a.h5 has 10");
  CHECK_ERROR(bad_input, network_with({"model.loss=mse"}).architecture(model, "a.h5"), "a.h5 has cross_entropy");
  CHECK_ERROR(bad_input, bare.architecture(own_architecture(deck_with({})), "a.h5"), "data.sequence_length is missing");
}

TEST_CASE("a checkpoint from before a layer had a key holds that key at its default", "[deck]") {
  DeckValues stored = resolve(network_with({}));
  stored.erase("layer.stem.dilation");
  stored["layer.pool.kernel"] = "2, 2";
  CHECK(check_restart(stored, resolve(network_with({})), {}, layer_kinds()).empty());
  CHECK_ERROR(bad_input, check_restart(stored, resolve(network_with({"layer.stem.dilation=2"})), {}, layer_kinds()),
              "layer.stem.dilation changes from 1 to 2");
}

TEST_CASE("sections without a type amend the layers of model.init_from", "[deck]") {
  const Architecture model = own_architecture(network_with({}));
  const DeckValues source = Deck::parse(network_as_deck(model), "network.ini", {}, layer_kinds()).written();
  const auto amended = [&](const Words& overrides) {
    Deck deck =
        deck_of("[model]\ninit_from = folder\n[data]\ninput_shape = 1,28,28\n[layer.head]\nfeatures = 3\n", overrides);
    deck.adopt_layers(source, "network.ini");
    return own_architecture(deck);
  };
  CHECK(amended({"layer.head.features=10"}) == model);
  CHECK(amended({}) == own_architecture(network_with({"layer.head.features=3"})));
  CHECK(amended({"layer.block.drop.type=relu"}).network.layers[2] ==
        Layer{"block.drop", "relu", {"pool"}, {{"inplace", false}}});
  CHECK_ERROR(bad_input, amended({"layer.haed.bias=no"}), "network.ini has no [layer.haed]", "did you mean head?");
  CHECK_ERROR(bad_input, amended({"layer.head.kernel=2"}), "command line", "type linear");
  CHECK_ERROR(bad_input, deck_of("", {"model.init_from=folder", "layer.head.features=3"}).architecture(model, "a.h5"),
              "layer.head.features is 3, but a.h5 has 10");
}

TEST_CASE("a key that a network does not use gets a warning", "[deck]") {
  const Architecture model = own_architecture(network_with({}));
  CHECK(network_with({"data.format=hdf5", "data.normalize=both"}).warnings(model).empty());
  const Deck normed = deck_of(network_deck + "[layer.norm]\ntype = layer_norm", {"model.norm_epsilon=1e-3"});
  CHECK(normed.warnings(own_architecture(normed)).empty());
  for (const std::string word :
       {"model.layers=2", "model.dropout=0.1", "model.init_std=1", "data.sequence_length=3", "data.format=text",
        "model.norm_epsilon=1e-3", "data.normalize=targets", "model.norm_group=2", "model.reinitialize=head.*"}) {
    CHECK(network_with({word}).warnings(model).size() == 1);
  }
}

}  // namespace
}  // namespace tessera::test
