#include "warnings.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "names.hpp"
#include "transformer.hpp"
#include "values.hpp"

namespace tessera {
namespace {

class Warnings {
 public:
  Warnings(const Deck& deck, const DeckValues& written) : deck_(deck), written_(written), values_(written) {}

  void of_run() {
    unused(is("run.device", "cpu"), {"run.deterministic", "run.share_gpu"}, "on the CPU");
    unused(is("run.device", "cuda"), {"run.scramble"}, "on a GPU");
    unused(values_.has("parallel.random_strategies"), {"parallel.sharding", "parallel.sequence_parallel"},
           "with parallel.random_strategies");
    unused(!is("run.precision", "fp8"), {"run.fp8_scaling"}, "unless run.precision is fp8");
    unused(is("parallel.sharding", "solver"), {"parallel.sequence_parallel"}, "when parallel.sharding is solver");
    for (const std::string& name : values_.list("run.allow_change")) {
      unused(name.starts_with(deck::layer_prefix) || find_key(name)->role == KeyRole::architecture,
             {"run.allow_change"}, fmt::format("on {}, as the architecture can never change", name));
    }
  }

  void of_model(const Architecture& model, bool lacks_weights) {
    for (const auto& [keys, reason] : deck::unused_keys(model)) unused(true, keys, reason);
    unused(!values_.has("model.init_from"), {"model.reinitialize"}, "without model.init_from");
    if (model.family == Family::network) return of_network(model.network);
    unused(values_.has("model.init_from") && !lacks_weights && !values_.has("model.reinitialize"), {"model.init_std"},
           "when the weights come from model.init_from");
    unused(!values_.has("model.init_from"), {"model.extend"}, "without model.init_from");
    unused(!is("train.objective", "dpo"), {"train.dpo_beta"}, "unless train.objective is dpo");
    if (model.active_experts == 1 && model.experts > 1 && model.normalizes_experts)
      add("model.active_experts",
          "= 1 gives each token the weight 1 under model.normalize_experts, so only the balance loss trains the "
          "routers");
    if (model.family == Family::gpt2 && spells_default("model.qkv_bias")) {
      add("model.qkv_bias", "= false has no effect on GPT-2, which has every bias");
    }
  }

  void of_data() {
    const bool validates = values_.has("data.validation") || values_.real("data.validation_fraction") > 0;
    unused(!validates, {"train.evaluate_every", "train.patience", "checkpoint.keep_best"}, "without data.validation");
    unused(validates && is("train.evaluate_every", "0"), {"train.patience"}, "without train.evaluate_every");
  }

  void of_lora() {
    unused(is("lora.rank", "0"), {"lora.alpha", "lora.dropout", "lora.rslora", "lora.targets", "lora.also_train"},
           "without lora.rank");
  }

  void of_later_steps() {
    if (!values_.has("train.steps")) return;
    const int64_t last = values_.count("train.steps");
    const std::string reason = fmt::format("on a run that ends at step {}", last);
    const auto comes_later = [&](Range steps) { return steps.begin > last; };
    unused(std::ranges::all_of(values_.ranges("data.skip_steps"), comes_later), {"data.skip_steps"}, reason);
    for (const char* key : {"train.evaluate_every", "checkpoint.every_steps", "checkpoint.keep_every"}) {
      unused(values_.count(key) > last, {key}, reason);
    }
    if (values_.count("optimizer.decay_start") >= last && !is("optimizer.schedule", "constant")) {
      add("optimizer.decay_start", "keeps the rate from ever decaying " + reason);
    }
  }

  void of_optimizer() {
    const bool sgd = is("optimizer.type", "sgd");
    const bool constant = is("optimizer.schedule", "constant");
    unused(sgd, {"optimizer.beta1", "optimizer.beta2", "optimizer.epsilon"}, "with SGD");
    unused(is("optimizer.type", "adamw"), {"optimizer.momentum"}, "with AdamW, which uses optimizer.beta1");
    unused(is("optimizer.type", "muon"), {"optimizer.momentum"}, "with Muon, whose momentum is always 0.95");
    unused(constant, {"optimizer.min_learning_rate", "optimizer.decay_start", "optimizer.decay_end"},
           "with the constant schedule");
    if (!constant && values_.real("optimizer.min_learning_rate") > values_.real("optimizer.learning_rate")) {
      add("optimizer.min_learning_rate", "is above optimizer.learning_rate, so the rate rises");
    }
  }

  void of_memory() {
    const bool all_sharded = !values_.has("memory.shard_param_frac") || values_.real("memory.shard_param_frac") == 1;
    const bool all_offloaded = values_.real("memory.offload_optim_frac") == 1;
    unused(values_.real("memory.offload_param_frac") > 0 && !(all_sharded && all_offloaded),
           {"memory.offload_param_frac"}, "unless memory.shard_param_frac and memory.offload_optim_frac are both 1");
    const bool is_static = is("memory.placement", "static") || values_.has("memory.shard_param_frac") ||
                           values_.has("memory.offload_optim_frac") || values_.has("memory.offload_param_frac");
    if (is_static && spells_default("memory.placement")) {
      add("memory.placement", "= auto has no effect, since setting a fraction implies static");
    }
    unused(is_static, {"memory.warmup_non_model_data_ratio", "memory.steady_cuda_cap_ratio"}, "with static placement");
  }

  std::vector<std::string> sentences;

 private:
  void of_network(const Network& network) {
    const auto has_norm = [](const Layer& layer) { return layer.attributes.contains("epsilon"); };
    unused(std::ranges::none_of(network.layers, has_norm), {"model.norm_epsilon"}, "on a network without a norm");
    unused(!has_batch_statistics(network), {"model.norm_group"}, "on a network without a batch norm that trains");
    unused(!is("data.format", "hdf5"), {"data.format"}, "on a network, whose samples are in HDF5");
    unused(network.loss == LossKind::cross_entropy && is("data.normalize", "targets"), {"data.normalize"},
           "on class numbers; inputs may be what is meant");
    std::set<std::string> used;
    for (const char* key : {"data.inputs", "data.targets", "data.loss_weights"}) {
      for (const std::string& name : values_.list(key)) used.insert(full_dataset_name(name));
    }
    for (const std::string& entry : values_.list("data.axes")) {
      const std::string name = entry.substr(0, entry.rfind(':'));
      if (!used.contains(full_dataset_name(name)))
        add("data.axes", fmt::format("describes {}, which is no input, target or weight", name));
    }
  }

  bool is(const char* key, std::string_view value) const { return values_.text(key) == value; }
  bool has_default(const char* key) const { return is(key, deck::default_value(*find_key(key))); }
  bool spells_default(const char* key) const { return written_.contains(key) && has_default(key); }

  void add(const char* key, std::string_view rest) {
    sentences.push_back(fmt::format("{}: {} {}", deck_.origin(key), key, rest));
  }

  // A key that is set to its default gets no warning.
  void unused(bool condition, const std::vector<const char*>& keys, std::string_view reason) {
    for (const char* key : keys) {
      if (condition && !has_default(key)) add(key, fmt::format("has no effect {}", reason));
    }
  }

  const Deck& deck_;
  DeckValues written_;
  deck::Values values_;
};

}  // namespace

std::vector<deck::UnusedKeys> deck::unused_keys(const Architecture& model) {
  std::vector<UnusedKeys> unused = unused_transformer_keys(model);
  if (model.family == Family::network) {
    unused.push_back({{"model.tokenizer", "model.extend", "data.sequence_length", "data.packing", "train.dpo_beta"},
                      "on a network"});
    unused.push_back({{"model.init_std"}, "on a network, which starts as in torch.nn"});
    unused.push_back({{"model.dropout"}, "on a network; add layers of type dropout"});
  } else {
    unused.push_back({{"model.loss", "model.norm_group", "model.fixed_grid", "data.inputs", "data.targets",
                       "data.channel_axis", "data.input_shape", "data.target_shape", "data.normalize", "data.axes",
                       "data.history", "data.lead", "data.loss_weights"},
                      "on a language model"});
  }
  return unused;
}

std::vector<std::string> Deck::warnings(const Architecture& architecture, bool lacks_weights) const {
  Warnings found(*this, written());
  found.of_run();
  found.of_model(architecture, lacks_weights);
  found.of_lora();
  found.of_data();
  found.of_later_steps();
  found.of_optimizer();
  found.of_memory();
  return found.sentences;
}

}  // namespace tessera
