#include "tessera/setup/run_setup.hpp"

#include "network_data.hpp"
#include "tessera/checkpoint/checkpoint_choice.hpp"
#include "tessera/core/log.hpp"
#include "tessera/deck/keys.hpp"
#include "tessera/hub/pretrained.hpp"
#include "tessera/models/layers.hpp"
#include "tessera/setup/task.hpp"

namespace tessera {
namespace {

void supply_shapes(Deck& deck, const SampleShapes& shapes, const std::string& origin) {
  deck.supply("data.input_shape", shape_value(shapes.input), origin);
  deck.supply("data.target_shape", shape_value(shapes.target), origin);
}

// What targets are depends on the loss, which does not depend on the shapes.
LossKind loss_of(Deck deck) {
  supply_shapes(deck, {{1}, {1}}, "");
  return deck.architecture(std::nullopt, "").network.loss;
}

void complete_shapes(RunSetup& setup) {
  Deck& deck = setup.deck;
  if (deck.has("data.input_shape") && deck.has("data.target_shape")) return;
  if (setup.checkpoint) {
    const Architecture stored = architecture_of(setup.header.deck, layer_kinds());
    if (stored.family == Family::network) {
      supply_shapes(deck, {stored.network.input_shape, stored.network.target_shape}, setup.checkpoint->string());
      return;
    }
  }
  const LossKind loss = loss_of(deck);
  try {
    if (const auto shapes = shapes_in_files(setup, loss)) supply_shapes(deck, *shapes, "the data files");
  } catch (const Error&) {
    // A classifier of whole samples can be planned without its files. A run opens them again, and is refused then.
    if (loss != LossKind::cross_entropy || !deck.has("data.input_shape")) throw;
  }
}

// The data decides the shapes, where there is any.
Architecture rebuild_network(RunSetup& setup, const NetworkSource& source) {
  Deck& deck = setup.deck;
  const std::string name = source.file.string();
  if (!deck.lists_layers()) deck.adopt_layers(source.values, name);
  complete_shapes(setup);
  const auto stored = [&](const char* key) { return source.values.contains(key) ? source.values.at(key) : "auto"; };
  std::string target = stored("data.target_shape");
  // A network that has no loss yet gives its output's shape.
  if (!source.values.contains("model.loss") && loss_of(deck) == LossKind::cross_entropy && target != "auto")
    target = target.find(',') == std::string::npos ? shape_value({}) : target.substr(target.find(',') + 1);
  deck.supply("data.input_shape", stored("data.input_shape"), name);
  deck.supply("data.target_shape", target, name);
  Architecture model = deck.architecture(std::nullopt, "");
  const std::string found = shape_value(model.network.input_shape), wanted = stored("data.input_shape");
  if (model.network.fixed_grid && wanted != "auto" && found != wanted) {
    refuse("{}: a sample's inputs have shape [{}], but the layers of {} hold sizes that suit only [{}]",
           deck.origin("data.input_shape"), found, name, wanted);
  }
  return model;
}

Architecture settle_architecture(RunSetup& setup) {
  const std::optional<std::filesystem::path>& source = setup.settings.model.init_from;
  if (setup.checkpoint && (source || !setup.training)) {  // A run outlives the folder from which it started.
    return setup.deck.architecture(architecture_of(setup.header.deck, layer_kinds()), setup.checkpoint->string());
  }
  if (const auto network = source ? network_source(*source) : std::nullopt) {
    if (network->is_folder || setup.deck.amends_layers() || !setup.settings.model.reinitialize.empty())
      return rebuild_network(setup, *network);
  }
  if (const auto supplied =
          source ? supplied_architecture(setup.settings.model, setup.deck.is_network()) : std::nullopt) {
    return setup.deck.architecture(supplied, source->string());
  }
  if (setup.deck.is_network()) complete_shapes(setup);
  return setup.deck.architecture(std::nullopt, "");
}

}  // namespace

RunSetup read_deck(const std::filesystem::path& file, std::span<const std::string> overrides, bool training,
                   const Job& job) {
  RunSetup setup{.training = training};
  job.agree([&] {
    setup.deck = Deck::read(file, overrides, layer_kinds());
    setup.settings = setup.deck.settings(training);
    for (const std::string& warning : setup.deck.comment_warnings()) warn(warning);
  });
  return setup;
}

void take_hints(RunSetup& setup, const std::filesystem::path& source, bool lacks_weights) {
  if (setup.architecture.family == Family::network) return;
  TrainingHints hints = configured_hints(locate_pretrained(setup.settings.model).base);
  for (const std::string& key : setup.training ? hints.dropouts : std::vector<std::string>())
    warn(fmt::format("{}: the config's {} is not applied; only model.dropout sets a dropout", source.string(), key));
  if (setup.architecture.experts == 0) hints.balance_weight.reset();
  if (!lacks_weights) hints.init_std.reset();
  if (lacks_weights && setup.architecture.experts > 0 && !hints.balance_weight)
    hints.balance_weight = usual_balance_weight;
  for (const auto& [key, value] :
       {std::pair("model.init_std", hints.init_std), {"model.balance_weight", hints.balance_weight}}) {
    if (value) setup.deck.replace_default(key, fmt::format("{}", *value), source.string());
  }
  if (hints.padding_token)
    setup.deck.replace_default("model.padding_token", std::to_string(*hints.padding_token), source.string());
}

void choose_start(RunSetup& setup, const std::optional<std::filesystem::path>& checkpoint, const Job& job) {
  setup.checkpoint = checkpoint;
  job.agree([&] {
    if (checkpoint) {
      setup.header = read_checkpoint_header(*checkpoint);
      setup.deck.inherit(setup.header.deck, checkpoint->string());
    }
    setup.architecture = settle_architecture(setup);
    const std::optional<std::filesystem::path> source = setup.settings.model.init_from;
    const bool lacks_weights = source && !setup.settings.model.adapter && has_only_config(*source);
    if (source && !checkpoint) take_hints(setup, *source, lacks_weights);
    task_of(setup.architecture).inherit_settings(setup);
    setup.settings = setup.deck.settings(setup.training);
    setup.settings.model.lacks_weights = lacks_weights;
  });
  for (const std::string& warning : setup.deck.warnings(setup.architecture, setup.settings.model.lacks_weights))
    warn(warning);
  if (checkpoint) task_of(setup.architecture).complete_header(setup, job);
}

void choose_weights(RunSetup& setup, const std::optional<std::string>& named, const Job& job,
                    const std::optional<std::filesystem::path>& inputs) {
  const std::filesystem::path& directory = setup.settings.run.directory;
  std::optional<std::filesystem::path> checkpoint;
  if (const std::optional<WhichStep> which = which_step(named.value_or("last"))) {
    const bool none = checkpoint_steps(directory, job).empty();
    job.agree([&] {
      if (!none) return;
      refuse("{} holds no checkpoint; train first, or give --checkpoint FILE or --checkpoint initial",
             directory.string());
    });
    checkpoint = checkpoint_at(directory, *which, job);
  } else if (named != "initial") {
    checkpoint = checkpoint_at(named.value_or(""), WhichStep::last, job);
  }
  choose_start(setup, checkpoint, job);
  if (setup.architecture.family == Family::network) job.agree([&] { move_to_grid_of_files(setup, inputs); });
}

}  // namespace tessera
