#include "tessera/deck/settings.hpp"

#include <cmath>

#include "tessera/core/ascii.hpp"
#include "tessera/core/error.hpp"
#include "values.hpp"

namespace tessera {
namespace {

using deck::Values;

constexpr int64_t most_batch_tokens = INT32_MAX;

template <class Value, class Result>
void read_optional(const Values& values, const std::string& key, Result (Values::*read)(const std::string&) const,
                   std::optional<Value>& field) {
  if (values.has(key)) field = static_cast<Value>((values.*read)(key));
}

RunSettings run_settings(const Values& values) {
  RunSettings run;
  run.directory = values.path("run.directory");
  run.seed = values.seed("run.seed");
  run.allow_change = values.list("run.allow_change");
  run.device = values.choice<DeviceChoice>("run.device");
  run.deterministic = values.flag("run.deterministic");
  run.share_gpu = values.flag("run.share_gpu");
  read_optional(values, "run.check", &Values::flag, run.check);
  run.precision = values.choice<Precision>("run.precision");
  if (run.precision == Precision::fp8) run.fp8 = values.choice<Fp8Scaling>("run.fp8_scaling");
  read_optional(values, "run.threads", &Values::count, run.threads);
  read_optional(values, "run.time_limit", &Values::seconds, run.time_limit);
  run.stall_timeout = values.seconds("run.stall_timeout");
  read_optional(values, "run.trace", &Values::path, run.trace);
  read_optional(values, "run.scramble", &Values::seed, run.scramble);
  return run;
}

ModelSettings model_of(const Values& values, const std::string& origin_of_extend) {
  ModelSettings model;
  read_optional(values, "model.init_from", &Values::path, model.init_from);
  read_optional(values, "model.adapter", &Values::path, model.adapter);
  read_optional(values, "model.tokenizer", &Values::path, model.tokenizer);
  model.init_std = values.real("model.init_std");
  model.dropout = values.real("model.dropout");
  model.freeze = values.list("model.freeze");
  model.extend = deck::extended_keys(values, origin_of_extend);
  if (model.init_from) model.reinitialize = values.list("model.reinitialize");
  read_optional(values, "model.norm_group", &Values::count, model.norm_group);
  if (values.has("model.padding_token")) model.padding_token = values.counts("model.padding_token").front();
  model.balance_weight = values.has("model.balance_weight") || model.init_from ? values.real("model.balance_weight")
                                                                               : usual_balance_weight;
  return model;
}

LoraSettings lora_of(const Values& values) {
  const int64_t rank = values.count("lora.rank");
  if (rank == 0) return {};
  return {.rank = rank,
          .alpha = values.has("lora.alpha") ? values.real("lora.alpha") : 2 * static_cast<double>(rank),
          .dropout = values.real("lora.dropout"),
          .rslora = values.flag("lora.rslora"),
          .targets = values.list("lora.targets"),
          .also_train = values.list("lora.also_train")};
}

SampleAxes sample_axes(const Deck& source, const Values& values) {
  SampleAxes axes{.history = values.count("data.history"), .lead = values.count("data.lead")};
  const std::vector<std::string> weights = values.list("data.loss_weights");
  if (weights.size() > 1) refuse("{}: data.loss_weights must name one dataset", source.origin("data.loss_weights"));
  if (!weights.empty()) axes.loss_weights = weights.front();
  for (const std::string& entry : values.list("data.axes")) {
    const size_t colon = entry.rfind(':');
    std::string letters = lower_case(entry.substr(colon + 1));
    std::erase(letters, ' ');
    if (colon == std::string::npos || colon == 0 || entry.find(" /") < colon ||
        letters.find_first_not_of("ntsc") != std::string::npos || std::ranges::count(letters, 'n') > 1 ||
        std::ranges::count(letters, 't') > 1) {
      refuse(
          "{}: data.axes has '{}'; each entry is DATASET:LETTERS, such as /u:ntssc, with a letter for each axis: n for "
          "samples, t for time (each at most once), s for space and c for channels",
          source.origin("data.axes"), entry);
    }
    if (!axes.letters.emplace(full_dataset_name(entry.substr(0, colon)), letters).second)
      refuse("{}: data.axes names {} twice", source.origin("data.axes"), entry.substr(0, colon));
  }
  return axes;
}

DataSettings data_settings(const Deck& source, const Values& values, bool network) {
  return {.train = values.list("data.train"),
          .validation = values.list("data.validation"),
          .format = values.choice<DataFormat>("data.format"),
          .sequence_length = network ? 1 : values.count("data.sequence_length"),
          .shuffle = values.flag("data.shuffle"),
          .skip_steps = values.ranges("data.skip_steps"),
          .packing = network ? Packing::automatic : values.choice<Packing>("data.packing"),
          .inputs = values.list("data.inputs"),
          .targets = values.list("data.targets"),
          .channel_axis = values.choice<ChannelAxis>("data.channel_axis"),
          .axes = sample_axes(source, values),
          .normalize = values.choice<Normalize>("data.normalize"),
          .weights = values.reals("data.weights"),
          .validation_fraction = values.real("data.validation_fraction")};
}

TrainSettings train_settings(const Values& values) {
  TrainSettings train;
  read_optional(values, "train.steps", &Values::count, train.steps);
  read_optional(values, "train.epochs", &Values::real, train.epochs);
  train.batch_size = values.has("train.batch_size") ? values.count("train.batch_size") : 1;
  train.evaluate_every = values.count("train.evaluate_every");
  train.patience = values.count("train.patience");
  train.objective = values.choice<Objective>("train.objective");
  train.dpo_beta = values.real("train.dpo_beta");
  train.z_loss = values.real("train.z_loss");
  return train;
}

OptimizerSettings optimizer_settings(const Values& values) {
  OptimizerSettings optimizer;
  optimizer.kind = values.choice<OptimizerKind>("optimizer.type");
  optimizer.learning_rate = values.real("optimizer.learning_rate");
  optimizer.min_learning_rate = values.real("optimizer.min_learning_rate");
  optimizer.schedule = values.choice<RateSchedule>("optimizer.schedule");
  optimizer.warmup_steps = values.count("optimizer.warmup_steps");
  read_optional(values, "optimizer.decay_start", &Values::count, optimizer.decay_start);
  read_optional(values, "optimizer.decay_end", &Values::count, optimizer.decay_end);
  optimizer.beta1 = values.real("optimizer.beta1");
  optimizer.beta2 = values.real("optimizer.beta2");
  optimizer.epsilon = values.real("optimizer.epsilon");
  optimizer.momentum = values.real("optimizer.momentum");
  optimizer.weight_decay = values.real("optimizer.weight_decay");
  optimizer.clip_norm = values.real("optimizer.clip_norm");
  return optimizer;
}

ParallelSettings parallel_settings(const Values& values) {
  ParallelSettings parallel;
  read_optional(values, "parallel.pipeline", &Values::count, parallel.pipeline);
  read_optional(values, "parallel.data", &Values::count, parallel.data);
  read_optional(values, "parallel.tensor", &Values::count, parallel.tensor);
  read_optional(values, "parallel.context", &Values::count, parallel.context);
  read_optional(values, "parallel.expert", &Values::count, parallel.expert);
  read_optional(values, "parallel.sequence_parallel", &Values::flag, parallel.sequence_parallel);
  read_optional(values, "parallel.random_strategies", &Values::seed, parallel.random_strategies);
  read_optional(values, "parallel.schedule", &Values::text, parallel.schedule);
  read_optional(values, "parallel.virtual_stages", &Values::count, parallel.virtual_stages);
  read_optional(values, "parallel.microbatch_size", &Values::count, parallel.microbatch_size);
  read_optional(values, "parallel.cluster", &Values::path, parallel.cluster);
  read_optional(values, "parallel.plan", &Values::path, parallel.plan);
  parallel.sharding = values.choice<ShardingChoice>("parallel.sharding");
  parallel.tensor_chunks = static_cast<int>(values.count("parallel.tensor_chunks"));
  parallel.stage_layers = values.counts("parallel.stage_layers");
  // Keys that are overruled must pin nothing. Deck::warnings names them.
  if (parallel.random_strategies) parallel.sharding = ShardingChoice::automatic;
  if (parallel.random_strategies || parallel.sharding == ShardingChoice::solver) parallel.sequence_parallel.reset();
  return parallel;
}

MemorySettings memory_settings(const Values& values) {
  MemorySettings memory;
  read_optional(values, "memory.device_budget", &Values::count, memory.device_budget);
  read_optional(values, "memory.host_budget", &Values::count, memory.host_budget);
  const auto fraction = [&](const std::string& key, double unless_set) {
    if (!values.has(key)) return unless_set;
    memory.placement = "static";
    return values.real(key);
  };
  memory.placement = values.text("memory.placement");
  memory.shard_param_frac = fraction("memory.shard_param_frac", 1);
  memory.offload_optim_frac = fraction("memory.offload_optim_frac", 0);
  memory.offload_param_frac = fraction("memory.offload_param_frac", 0);
  if (memory.shard_param_frac < 1 || memory.offload_optim_frac < 1) memory.offload_param_frac = 0;
  memory.warmup_non_model_data_ratio = values.real("memory.warmup_non_model_data_ratio");
  memory.steady_cuda_cap_ratio = values.real("memory.steady_cuda_cap_ratio");
  memory.reduce_gradients = values.choice<ReduceGradients>("memory.reduce_gradients");
  read_optional(values, "memory.max_prefetch", &Values::count, memory.max_prefetch);
  read_optional(values, "memory.chunk_size", &Values::count, memory.chunk_size);
  memory.recompute = values.choice<Recompute>("memory.recompute");
  return memory;
}

CheckpointSettings checkpoint_settings(const Values& values) {
  CheckpointSettings checkpoint{.every_steps = values.count("checkpoint.every_steps"),
                                .every_seconds = values.seconds("checkpoint.every_time"),
                                .keep = values.count("checkpoint.keep"),
                                .keep_every = values.count("checkpoint.keep_every"),
                                .keep_best = values.flag("checkpoint.keep_best")};
  read_optional(values, "checkpoint.restart_from", &Values::path, checkpoint.restart_from);
  read_optional(values, "checkpoint.background", &Values::flag, checkpoint.background);
  return checkpoint;
}

void check_length(const Deck& source, const Settings& settings, bool training) {
  const TrainSettings& train = settings.train;
  if (train.steps && train.epochs) {
    refuse("{}: train.epochs is set, and so is train.steps ({}); keep one of the two", source.origin("train.epochs"),
           source.origin("train.steps"));
  }
  if (training && !train.steps && !train.epochs) {
    refuse("{}: train.steps or train.epochs is missing; set one of the two", source.origin("train.steps"));
  }
  if (const int64_t tokens = train.batch_size * settings.row_length(); tokens > most_batch_tokens) {
    refuse("{}: train.batch_size ({}) times data.sequence_length ({}) is {} tokens a step; the most is {}",
           source.origin("train.batch_size"), train.batch_size, settings.data.sequence_length, tokens,
           most_batch_tokens);
  }
}

void check_decay(const Deck& source, const OptimizerSettings& optimizer) {
  const int64_t start = optimizer.decay_start.value_or(optimizer.warmup_steps);
  if (optimizer.decay_end && *optimizer.decay_end < start) {
    refuse("{}: optimizer.decay_end is {}, but must not come before optimizer.{} ({})",
           source.origin("optimizer.decay_end"), *optimizer.decay_end,
           optimizer.decay_start ? "decay_start" : "warmup_steps", start);
  }
}

void check_data(const Deck& source, const DataSettings& data) {
  if (data.validation_fraction > 0 && !data.validation.empty()) {
    refuse("{}: data.validation_fraction is set, and so is data.validation ({}); keep one of the two",
           source.origin("data.validation_fraction"), source.origin("data.validation"));
  }
  if (data.weights.empty() || data.train.empty()) return;
  if (data.weights.size() != data.train.size()) {
    refuse("{}: data.weights has {} numbers, but needs one for each of the {} entries of data.train",
           source.origin("data.weights"), data.weights.size(), data.train.size());
  }
  if (std::ranges::max(data.weights) == 0)
    refuse("{}: data.weights are all 0; at least one must be above 0", source.origin("data.weights"));
}

void check_recipe(const Deck& source, const Settings& settings) {
  const auto exclude = [&](bool both, const char* key, const char* rest) {
    if (both) refuse("{}: {} {}", source.origin(key), key, rest);
  };
  const bool dpo = settings.train.objective == Objective::dpo;
  exclude(settings.model.adapter && !settings.model.init_from, "model.adapter",
          "needs its base model in model.init_from");
  exclude(settings.lora.rank > 0 && !settings.model.freeze.empty(), "model.freeze",
          "cannot be used with lora.rank, which freezes all but the adapters; choose those with lora.targets");
  exclude(dpo && settings.train.z_loss > 0, "train.z_loss", "cannot be used with train.objective = dpo");
  exclude(dpo && settings.run.fp8 == Fp8Scaling::tensor, "run.fp8_scaling",
          "must be block with train.objective = dpo, so that the policy and its reference round alike");
  exclude(dpo && settings.data.packing != Packing::automatic, "data.packing",
          "cannot be set with train.objective = dpo, where each sample is one pair");
}

}  // namespace

std::string full_dataset_name(const std::string& name) {
  return (std::filesystem::path("/") / name).lexically_normal();
}

bool has_batch_statistics(const Network& network) {
  return std::ranges::any_of(network.layers, [](const Layer& layer) {
    return layer.type == "batch_norm" && std::get<bool>(layer.attributes.at("training"));
  });
}

double LoraSettings::scale() const {
  return alpha / (rslora ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
}

LoraSettings lora_settings(const DeckValues& resolved) { return lora_of(Values(resolved)); }

Settings Deck::settings(bool training) const {
  const Values values(written());
  // Only init_from can tell whether such a deck is a network's; `architecture` refuses it if not.
  const bool undecided =
      values.has("model.init_from") && !values.has("model.family") && !values.has("data.sequence_length");
  const bool network = is_network() || undecided;
  std::vector<std::string> required;
  if (!network) required.emplace_back("data.sequence_length");
  if (training) required.insert(required.end(), {"data.train", "train.batch_size"});
  const bool empty = entries_.size() == 1;  // run.directory is always supplied.
  deck::require_values(values, required, file_.string(),
                       empty ? "the deck sets no key at all" : "there is no default, so the deck must give a value");
  Settings result{run_settings(values),
                  model_of(values, origin("model.extend")),
                  data_settings(*this, values, network),
                  train_settings(values),
                  optimizer_settings(values),
                  parallel_settings(values),
                  memory_settings(values),
                  checkpoint_settings(values),
                  lora_of(values)};
  check_length(*this, result, training);
  check_decay(*this, result.optimizer);
  check_data(*this, result.data);
  check_recipe(*this, result);
  return result;
}

}  // namespace tessera
