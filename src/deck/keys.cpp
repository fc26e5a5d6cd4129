#include "tessera/deck/keys.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "tessera/deck/settings.hpp"

namespace tessera {
namespace {

// Kernels compute in fp32, so a number must neither overflow nor vanish there.
constexpr double largest_real = 3e38;
constexpr double smallest_real = 1e-37;
constexpr double most_steps = 1e9;
constexpr double most_features = 1 << 24;

ValueType count(double minimum, double maximum) { return {ValueKind::count, minimum, maximum}; }
ValueType real(double minimum) { return {ValueKind::real, minimum, largest_real}; }
ValueType one_of(std::vector<std::string_view> words) {
  return {.kind = ValueKind::keyword, .keywords = std::move(words)};
}
template <class Enum>
ValueType one_of(std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  ValueType type{ValueKind::keyword};
  for (const auto& [keyword, value] : choices) {
    type.keywords.push_back(keyword);
    type.enumerators.push_back(static_cast<int>(value));
  }
  return type;
}

std::vector<Key> make_keys() {
  using enum KeyRole;
  const ValueType boolean{ValueKind::boolean};
  const ValueType seed{ValueKind::seed};
  const ValueType path{ValueKind::path};
  const ValueType paths{ValueKind::paths};
  const ValueType names{ValueKind::names};
  const ValueType shape{ValueKind::shape, 1, 1 << 30};
  const ValueType factor{.kind = ValueKind::real, .maximum = 1e6, .above_minimum = true};
  const ValueType size{ValueKind::size, 4, 0x1p50};
  const ValueType fraction{.kind = ValueKind::real, .maximum = 1, .below_maximum = true};
  const ValueType share{.kind = ValueKind::real, .maximum = 1};
  const ValueType duration{ValueKind::duration, 0, 1e9};
  const ValueType step = count(0, most_steps);
  const ValueType features = count(1, most_features);
  const auto devices = one_of<DeviceChoice>(
      {{"auto", DeviceChoice::automatic}, {"cpu", DeviceChoice::cpu}, {"cuda", DeviceChoice::cuda}});
  const auto precisions = one_of<Precision>(
      {{"auto", Precision::automatic}, {"fp32", Precision::fp32}, {"bf16", Precision::bf16}, {"fp8", Precision::fp8}});
  const auto fp8_scalings = one_of<Fp8Scaling>({{"block", Fp8Scaling::block}, {"tensor", Fp8Scaling::tensor}});
  const auto families = one_of<Family>({{"gpt2", Family::gpt2},
                                        {"llama", Family::llama},
                                        {"mistral", Family::mistral},
                                        {"gemma3", Family::gemma3},
                                        {"olmo2", Family::olmo2},
                                        {"olmo3", Family::olmo3},
                                        {"olmoe", Family::olmoe},
                                        {"smollm3", Family::smollm3},
                                        {"granite", Family::granite},
                                        {"phi3", Family::phi3},
                                        {"qwen3_5", Family::qwen3_5},
                                        {"network", Family::network}});
  const auto rope_scalings = one_of<RopeScaling::Kind>({{"none", RopeScaling::Kind::none},
                                                        {"linear", RopeScaling::Kind::linear},
                                                        {"llama3", RopeScaling::Kind::llama3},
                                                        {"yarn", RopeScaling::Kind::yarn},
                                                        {"longrope", RopeScaling::Kind::longrope}});
  const auto activations = one_of<Activation>({{"silu", Activation::silu},
                                               {"gelu_tanh", Activation::gelu_tanh},
                                               {"gelu", Activation::gelu},
                                               {"relu", Activation::relu}});
  const ValueType factors{.kind = ValueKind::reals, .maximum = 1e6, .above_minimum = true};
  const ValueType part{.kind = ValueKind::real, .maximum = 1, .above_minimum = true};
  const auto losses = one_of<LossKind>({{"cross_entropy", LossKind::cross_entropy},
                                        {"mse", LossKind::mse},
                                        {"l1", LossKind::l1},
                                        {"relative_l2", LossKind::relative_l2}});
  const auto formats = one_of<DataFormat>({{"auto", DataFormat::automatic},
                                           {"text", DataFormat::text},
                                           {"uint16", DataFormat::uint16},
                                           {"uint32", DataFormat::uint32},
                                           {"hdf5", DataFormat::hdf5},
                                           {"llmc", DataFormat::llmc},
                                           {"megatron", DataFormat::megatron}});
  const auto packings = one_of<Packing>({{"auto", Packing::automatic},
                                         {"stream", Packing::stream},
                                         {"documents", Packing::documents},
                                         {"packed", Packing::packed}});
  const auto objectives = one_of<Objective>({{"next_token", Objective::next_token}, {"dpo", Objective::dpo}});
  const auto channel_axes =
      one_of<ChannelAxis>({{"first", ChannelAxis::first}, {"last", ChannelAxis::last}, {"none", ChannelAxis::none}});
  const auto normalized = one_of<Normalize>({{"none", Normalize::none},
                                             {"inputs", Normalize::inputs},
                                             {"targets", Normalize::targets},
                                             {"both", Normalize::both}});
  const auto optimizers = one_of<OptimizerKind>(
      {{"adamw", OptimizerKind::adamw}, {"sgd", OptimizerKind::sgd}, {"muon", OptimizerKind::muon}});
  const auto rate_schedules = one_of<RateSchedule>(
      {{"cosine", RateSchedule::cosine}, {"linear", RateSchedule::linear}, {"constant", RateSchedule::constant}});
  const auto shardings = one_of<ShardingChoice>({{"auto", ShardingChoice::automatic},
                                                 {"megatron", ShardingChoice::megatron},
                                                 {"solver", ShardingChoice::solver}});
  const auto reductions = one_of<ReduceGradients>({{"auto", ReduceGradients::automatic},
                                                   {"step", ReduceGradients::step},
                                                   {"microbatch", ReduceGradients::microbatch}});
  const auto recomputations = one_of<Recompute>({{"auto", Recompute::automatic},
                                                 {"none", Recompute::none},
                                                 {"selective", Recompute::selective},
                                                 {"full", Recompute::full}});
  // clang-format off
  return {
      {"run.directory", path, "auto", free, "Where everything is written", "runs/<deck name>"},
      {"run.seed", seed, "1", mathematics,
       "Initial weights, sample order and dropout are functions of it and of global positions"},
      {"run.allow_change", {ValueKind::keys}, "none", free, "Keys that may differ from the checkpoint's"},
      {"run.device", devices, "auto", free,
       "The choice is logged. auto fails where the job was given GPUs that do not work"},
      {"run.deterministic", boolean, "true", free, "False allows faster GPU algorithms whose bits vary"},
      {"run.share_gpu", boolean, "false", free, "Let several ranks use one GPU on purpose: slow, for tests"},
      {"run.check", boolean, "auto", free,
       "Check the job against the reference before its first step. auto does so on CUDA, in a run's first job and whenever the plan, executable, cards or libraries have changed"},
      {"run.precision", precisions, "auto", free,
       "bf16 keeps master weights, gradient sums and optimizer state in fp32. fp8 is bf16 with 8-bit factors in the "
       "blocks' products. auto is bf16 for language models on CUDA, else fp32"},
      {"run.fp8_scaling", fp8_scalings, "block", free,
       "With fp8: a scale for each block of 128, or one for each tensor, which is faster and less accurate"},
      {"run.threads", count(1, 4096), "auto", free,
       "Per rank. auto shares the cores that the ranks may use, never oversubscribing"},
      {"run.time_limit", duration, "auto", free,
       "Save and exit with status 75 before this much time has passed since the process started; 0 is off",
       "Slurm's, else none"},
      {"run.stall_timeout", duration, "10m", free, "End the job when nothing has advanced for this long; 0 is off"},
      {"run.trace", path, "none", free, "Write a Chrome/Perfetto trace of one step, on all ranks, to this file"},
      {"run.scramble", seed, "none", free,
       "A CPU test mode: run the streams in a random legal order from this seed, and fill dead memory with NaN"},

      {"model.family", families, "", architecture,
       "llama also covers Qwen2 and Qwen3. A network is the deck's [layer.NAME] sections"},
      {"model.init_from", path, "none", mathematics,
       "A Hugging Face folder or a Tessera checkpoint: weights only. It supplies the whole architecture, and a value "
       "in the deck that contradicts it is an error"},
      {"model.adapter", path, "none", mathematics,
       "A PEFT folder with a LoRA adapter for init_from. It is trained further with lora.rank, and otherwise merged",
       "init_from's"},
      {"model.extend", names, "none", mathematics,
       "Keys that may differ from init_from's: the RoPE keys, context_length, and a larger vocab_size"},
      {"model.reinitialize", names, "none", mathematics,
       "Glob patterns of tensors that start fresh although init_from is set, such as a new head"},
      {"model.tokenizer", path, "none", free, "A folder whose tokenizer files are kept in checkpoints, for export",
       "init_from's"},
      {"model.layers", count(1, 4096), "", architecture, "Transformer blocks"},
      {"model.width", count(1, 1 << 20), "", architecture, "The hidden size"},
      {"model.heads", count(1, 1 << 14), "", architecture, "Attention heads"},
      {"model.kv_heads", count(1, 1 << 14), "auto", architecture,
       "Key and value heads; must divide heads. GPT-2 cannot have fewer", "heads"},
      {"model.head_width", count(1, 1 << 14), "auto", architecture,
       "The head dimension. GPT-2 cannot have another, and RoPE needs an even one", "width/heads"},
      {"model.ffn_width", features, "auto", architecture, "The intermediate size of the MLP",
       "GPT-2: 4*width. Others: 8/3*width, rounded up to a multiple of 256"},
      {"model.vocab_size", count(1, 1 << 30), "", architecture, "Every token must be below this; text needs 256"},
      {"model.context_length", features, "auto", architecture, "The longest sequence that the model can take",
       "data.sequence_length"},
      {"model.qkv_bias", boolean, "false", architecture, "Llama: biases on queries, keys and values, as in Qwen2"},
      {"model.qk_norm", boolean, "false", architecture, "Llama: an RMS norm on each query and key head, as in Qwen3"},
      {"model.tie_embeddings", boolean, "auto", architecture, "The output head shares the token embedding's weights",
       "the family's"},
      {"model.attention_bias", boolean, "false", architecture, "Biases on all four projections of attention"},
      {"model.mlp_bias", boolean, "false", architecture, "Biases on the MLP's projections"},
      {"model.activation", activations, "silu", architecture, "On the MLP's gate, and on DeltaNet's convolution", "the family's"},
      {"model.layer_types", names, "full", architecture,
       "A pattern that repeats over the layers, of full and sliding, or in qwen3_5 of full and linear", "the family's, or else sliding if there is a window"},
      {"model.window", count(0, most_features), "0", architecture,
       "The tokens that a sliding layer's query sees, its own included. 0 makes those layers full", "the family's"},
      {"model.query_scalar", count(1, most_features), "auto", architecture, "gemma3: scores are divided by its square root", "head_width"},
      {"model.logit_cap", real(0), "0", architecture, "gemma3: above 0, each logit z becomes cap*tanh(z/cap)"},
      {"model.attention_multiplier", factor, "auto", architecture, "granite: the factor on scores", "1/sqrt(head_width)"},
      {"model.embedding_multiplier", factor, "1", architecture, "granite: the factor on the embedding"},
      {"model.residual_multiplier", factor, "1", architecture, "granite: the factor on each branch"},
      {"model.logit_divisor", factor, "1", architecture, "granite: logits are divided by it"},
      {"model.linear_key_heads", count(1, 1 << 14), "16", architecture, "qwen3_5: DeltaNet's query and key heads; must divide linear_value_heads"},
      {"model.linear_value_heads", count(1, 1 << 14), "32", architecture, "qwen3_5: DeltaNet's value heads"},
      {"model.linear_key_width", count(1, 1024), "128", architecture, "qwen3_5: the width of DeltaNet's query and key heads"},
      {"model.linear_value_width", count(1, 1024), "128", architecture, "qwen3_5: the width of DeltaNet's value heads"},
      {"model.linear_taps", count(1, 16), "4", architecture, "qwen3_5: the tokens that DeltaNet's convolution sees"},
      {"model.experts", count(0, 4096), "0", architecture, "Above 0: each block's MLP is a mixture of so many experts", "0, or 64 in olmoe"},
      {"model.active_experts", count(0, 4096), "0", architecture, "Required with experts: how many of them each token takes", "0, or 8 in olmoe"},
      {"model.expert_width", count(0, most_features), "0", architecture, "Each expert's hidden features. 0 stands for ffn_width"},
      {"model.shared_expert_width", count(0, most_features), "0", architecture,
       "qwen3_5: the hidden features of the expert that every token takes. 0 stands for expert_width"},
      {"model.normalize_experts", boolean, "true", architecture, "A token's weights for its experts add up to 1", "true, or false in olmoe"},
      {"model.expert_layers", {ValueKind::counts, 0, 1}, "1", architecture,
       "With qk_norm: a pattern that repeats over the layers, with 0 where one has a plain MLP"},
      {"model.balance_weight", real(0), "auto", mathematics, "The weight of the experts' balance loss",
       "0.01. With init_from's weights 0, unless its config sets output_router_logits"},
      {"model.qkv_clip", real(0), "0", architecture, "olmoe: above 0, queries, keys and values are clamped to this size"},
      {"model.rope_theta", real(smallest_real), "10000", architecture, "The base of the rotary positions", "the family's"},
      {"model.window_rope_theta", real(smallest_real), "10000", architecture,
       "gemma3 and olmo3: the base in sliding layers, whose RoPE is never scaled", "the family's"},
      {"model.rope_fraction", part, "1", architecture, "phi3 and qwen3_5: the share of each head that RoPE turns", "the family's"},
      {"model.rope_layers", {ValueKind::counts, 0, 1}, "1", architecture,
       "smollm3: a pattern that repeats over the layers, with 0 where one has no RoPE", "1, 1, 1, 0"},
      {"model.rope_scaling", rope_scalings, "none", architecture,
       "linear divides every rotary frequency by rope_factor, llama3 and yarn only the low ones, and longrope each by a factor of its own"},
      {"model.rope_factor", factor, "none", architecture, "Required with rope_scaling"},
      {"model.rope_original_context", features, "8192", architecture,
       "The context before it was stretched. yarn and longrope need it, or take init_from's context_length"},
      {"model.rope_attention_factor", factor, "auto", architecture, "yarn and longrope: the factor on cosines and sines", "from rope_factor, as in transformers"},
      {"model.rope_beta_fast", factor, "32", architecture, "yarn: frequencies with more turns in the original context are kept"},
      {"model.rope_beta_slow", factor, "1", architecture, "yarn: frequencies with fewer turns in the original context are divided in full"},
      {"model.rope_truncate", boolean, "true", architecture, "yarn: the range between those two is widened to whole pairs of features"},
      {"model.rope_short_factors", factors, "none", architecture,
       "longrope: a divisor for each frequency, in a document no longer than the original context"},
      {"model.rope_long_factors", factors, "none", architecture, "longrope: those for a longer document"},
      {"model.rope_low_frequency_factor", factor, "1", architecture,
       "llama3 scaling: frequencies with fewer turns in the original context are divided in full"},
      {"model.rope_high_frequency_factor", factor, "4", architecture,
       "llama3 scaling: frequencies with more turns in the original context are kept"},
      {"model.norm_epsilon", real(smallest_real), "1e-5", architecture, "Added under the square root in every norm"},
      {"model.init_std", real(0), "0.02", mathematics,
       "Normal weights, zero biases, unit gains; projections into the residual are divided by sqrt(2*layers). Networks "
       "start as in torch.nn"},
      {"model.dropout", fraction, "0", mathematics, "On embeddings and residual branches. Never taken from init_from"},
      {"model.padding_token", {ValueKind::integer, -1, 1 << 30}, "auto", mathematics,
       "Its embedding gets no gradient from the input, as with PyTorch's padding_idx. -1 stands for none",
       "The pad_token_id of init_from's config, or -1"},
      {"model.freeze", names, "none", mathematics,
       "Glob patterns of parameter names, such as model.layers.0.*. These get no gradient and no optimizer state"},
      {"model.loss", losses, "none", architecture,
       "Required for a network: logits against class numbers, the mean square or absolute error over all elements, or the mean over samples of the error's norm over the target's. Each is after normalisation"},
      {"model.norm_group", count(1, 1 << 24), "auto", mathematics,
       "Batch norm takes its statistics over each run of so many samples of the global batch", "train.batch_size"},
      {"model.fixed_grid", boolean, "false", architecture,
       "Networks: refuse inputs on another grid than data.input_shape's, as the layers hold its sizes"},

      {"lora.rank", count(0, 1 << 14), "0", mathematics, "Above 0: train LoRA adapters of this rank, and freeze all else"},
      {"lora.alpha", factor, "auto", mathematics, "An adapter's output is multiplied by alpha/rank", "2*rank"},
      {"lora.dropout", fraction, "0", mathematics, "On each adapter's input"},
      {"lora.rslora", boolean, "false", mathematics, "Multiply by alpha/sqrt(rank) instead"},
      {"lora.targets", names, "auto", mathematics, "Module names as PEFT takes them, such as q_proj, v_proj",
       "every projection in the blocks"},
      {"lora.also_train", names, "none", mathematics,
       "Glob patterns of parameter names, such as *norm.weight. These are trained whole"},

      {"data.train", paths, "", free,
       "Each pattern's matches are sorted bytewise, and none is an error. A pattern leaves out validation files. A restart "
       "compares the data, not its names"},
      {"data.weights", {ValueKind::reals, 0, 1e15}, "auto", mathematics,
       "One number for each entry of data.train: its share of the samples", "by size"},
      {"data.validation", paths, "none", free,
       "Files on which the validation loss is measured. With several entries, each also gets a loss of its own"},
      {"data.validation_fraction", fraction, "0", mathematics,
       "Hold out this share of data.train for validation, in whole documents or trajectories where there are any"},
      {"data.format", formats, "auto", free,
       "In text each byte is a token; uint16 and uint32 have no header. For megatron, name the .bin, the .idx or "
       "their prefix. auto goes by a file's signature or a text extension"},
      {"data.sequence_length", features, "", mathematics, "Language models: tokens in one sample"},
      {"data.packing", packings, "auto", mathematics,
       "stream cuts samples from all tokens end to end. documents makes one padded sample of each document, and longer "
       "ones lose their end. packed fills each sample with whole documents that do not see one another. auto makes one of each conversation, and cuts all text into as many as it needs"},
      {"data.shuffle", boolean, "true", mathematics, "A new permutation of the samples in each epoch"},
      {"data.skip_steps", {ValueKind::ranges, 1, most_steps}, "none", free,
       "Steps, such as 8100-8200, that draw their batches from a second sample order, to get round a loss spike"},
      {"data.inputs", names, "/inputs", mathematics,
       "Networks: HDF5 datasets. Several are joined as channels, in order, and one scalar a sample is broadcast. With a "
       "*, as in /*/data, each matching group is a sample or a trajectory"},
      {"data.targets", names, "/targets", mathematics, "Networks: like inputs"},
      {"data.channel_axis", channel_axes, "first", mathematics,
       "Networks: where the files have a sample's channels. With none, each dataset is one channel"},
      {"data.axes", names, "none", mathematics,
       "Networks: entries such as /u:ntssc, with a letter for each axis of a dataset: n counts samples or trajectories, t "
       "time, s space and c channels. Other datasets have their samples first, and go by channel_axis"},
      {"data.history", count(1, 4096), "1", mathematics, "With a t axis: the inputs are so many consecutive frames"},
      {"data.lead", count(0, 1 << 24), "1", mathematics, "With a t axis: the target is so many frames after the last input"},
      {"data.loss_weights", names, "none", mathematics,
       "Networks: a dataset that weighs each target element, such as a land mask or latitude weights"},
      {"data.input_shape", shape, "auto", architecture,
       "Networks: one sample's shape with channels first, such as 1,28,28, so that `tessera plan` needs no file",
       "from the files"},
      {"data.target_shape", shape, "auto", architecture, "Networks: like input_shape. One class number is scalar",
       "from the files"},
      {"data.normalize", normalized, "none", mathematics,
       "Networks: standardise each channel with the training files' mean and deviation, which checkpoints keep. A "
       "constant channel becomes 0"},

      {"train.steps", step, "none", free, "The last step; 0 only saves the initial weights. Training needs this or epochs"},
      {"train.epochs", {.kind = ValueKind::real, .maximum = 1e6, .above_minimum = true}, "none", free,
       "Passes over the data, rounded up to whole steps"},
      {"train.batch_size", count(1, 1 << 24), "", mathematics,
       "The global batch in samples. Never altered; it need not be a multiple of the rank count"},
      {"train.evaluate_every", step, "0", free,
       "Steps between validations; one always follows the last step if there is validation data"},
      {"train.patience", step, "0", free, "Finish after so many validations in a row without a lower loss; 0 is off"},
      {"train.objective", objectives, "next_token", mathematics,
       "Language models: dpo trains on pairs of a chosen and a rejected reply, and a sample is then a pair"},
      {"train.dpo_beta", factor, "0.1", mathematics, "DPO: the larger, the closer the model stays to its initial weights"},
      {"train.z_loss", {ValueKind::real, 0, 1}, "0", mathematics,
       "Also minimise this factor times the mean square of the logits' log-sum-exp"},

      {"optimizer.type", optimizers, "adamw", mathematics, "The updates of torch.optim. muon takes the matrices of a language model's blocks, and leaves the rest to AdamW"},
      {"optimizer.learning_rate", real(0), "3e-4", mathematics, "The peak rate"},
      {"optimizer.min_learning_rate", real(0), "0", mathematics, "The rate from decay_end on"},
      {"optimizer.schedule", rate_schedules, "cosine", mathematics,
       "How the rate falls between decay_start and decay_end"},
      {"optimizer.warmup_steps", step, "0", mathematics, "Up to here, step k uses learning_rate*k/warmup_steps"},
      {"optimizer.decay_start", step, "auto", mathematics, "The last step at the peak rate", "warmup_steps"},
      {"optimizer.decay_end", step, "auto", mathematics,
       "The first step at the lowest rate. auto moves to the new end of a run whose added steps would have a rate of 0",
       "the last step as of the run's first job"},
      {"optimizer.beta1", fraction, "0.9", mathematics, "AdamW: decay of the gradient's mean"},
      {"optimizer.beta2", fraction, "0.95", mathematics, "AdamW: decay of the gradient's mean square"},
      {"optimizer.epsilon", real(smallest_real), "1e-8", mathematics, "AdamW: added to the denominator"},
      {"optimizer.momentum", fraction, "0", mathematics, "SGD: decay of the velocity"},
      {"optimizer.weight_decay", real(0), "0", mathematics, "Applies to tensors of two or more dimensions"},
      {"optimizer.clip_norm", real(0), "1", mathematics, "The gradient's largest global L2 norm; 0 is off"},

      {"parallel.pipeline", count(1, 4096), "auto", free, "Ranks that hold different layers"},
      {"parallel.data", count(1, 1 << 24), "auto", free,
       "Ranks that share out the batch. The product of pipeline, data, context and tensor is the rank count"},
      {"parallel.tensor", count(1, 1 << 14), "auto", free, "Ranks that share each layer"},
      {"parallel.context", count(1, 1 << 14), "auto", free, "Ranks that share each sample, along its sequence or an axis of its grid"},
      {"parallel.expert", count(1, 1 << 14), "auto", free, "Ranks among which a block's experts are dealt out. They are data ranks, or else also tensor ranks, and no further factor of the rank count"},
      {"parallel.sharding", shardings, "auto", free,
       "megatron splits samples on the data axis, and heads, features and vocabulary on the tensor axis. solver, like "
       "auto, chooses each op's strategy freely"},
      {"parallel.sequence_parallel", boolean, "auto", free,
       "Split norms and residuals along the sequence on the tensor axis. Setting it implies megatron, unless sharding is solver"},
      {"parallel.tensor_chunks", count(1, 16), "1", free,
       "The chunks of tokens in which a forward product and its tensor-parallel collective overlap"},
      {"parallel.random_strategies", seed, "none", free,
       "A test mode: give each op a random legal strategy from this seed, in place of parallel.sharding"},
      {"parallel.schedule", one_of({"auto", "fill_drain", "1f1b", "interleaved", "chimera", "zb_h1", "zb_v"}), "auto",
       free, "The order of microbatches in the pipeline"},
      {"parallel.virtual_stages", count(1, 4096), "auto", free,
       "Stages on each pipeline rank, for interleaved and fill_drain"},
      {"parallel.microbatch_size", count(1, 1 << 24), "auto", free,
       "The most samples in one microbatch of one data rank"},
      {"parallel.stage_layers", {ValueKind::counts, 0, 4096}, "auto", free,
       "Blocks in each stage, or a network's layers, such as 2,3,3,2. The first stage also holds the embedding, and the last the head",
       "balanced by cost"},
      {"parallel.cluster", path, "auto", free,
       "A cluster file, such as `tessera profile` writes. It gives the planner its rates, and `tessera plan` the "
       "device and the budgets", "measured"},
      {"parallel.plan", path, "none", free,
       "A plan that `tessera plan --save` wrote. One made for another model or rank count is refused"},

      {"memory.device_budget", size, "auto", free, "Per rank; more than there is, is an error", "what the job may use"},
      {"memory.host_budget", size, "auto", free, "Per rank; more than there is, is an error", "what the job may use"},
      {"memory.placement", one_of({"auto", "static"}), "auto", free,
       "The policy that places model state. Setting any of the three fractions implies static"},
      {"memory.shard_param_frac", share, "auto", free, "Static: the share of weights gathered only while in use", "1"},
      {"memory.offload_optim_frac", share, "auto", free,
       "Static: the share of optimizer state that lives, and is stepped, on the host", "0"},
      {"memory.offload_param_frac", share, "auto", free,
       "Static: the share of weight shards on the host. Needs the other two fractions at 1", "0"},
      {"memory.warmup_non_model_data_ratio", share, "0.8", free,
       "Auto: the share of the budget that the rehearsal keeps free of model state, as far as it can"},
      {"memory.steady_cuda_cap_ratio", {.kind = ValueKind::real, .maximum = 1, .above_minimum = true}, "0.9", free,
       "Auto: the share of the budget that a step may fill. Unless it is set, a step may take more where it must"},
      {"memory.reduce_gradients", reductions, "auto", free,
       "step holds whole gradients and reduces them once. microbatch reduces them each time and holds shards"},
      {"memory.max_prefetch", count(0, 1 << 16), "auto", free, "Chunks that may be fetched ahead of their use"},
      {"memory.chunk_size", size, "auto", free, "The most bytes of weights in one chunk of model state"},
      {"memory.recompute", recomputations, "auto", free,
       "selective computes the outputs of norms and activations again. full keeps only the input of each block, or of "
       "each run of a network's layers. auto decides for each"},

      {"checkpoint.every_steps", step, "0", free,
       "Steps between checkpoints; 0 is off. One is always written after the last step and on an early stop"},
      {"checkpoint.every_time", duration, "30m", free, "Time between checkpoints; 0 is off"},
      {"checkpoint.keep", step, "2", free, "Keep the newest so many; 0 keeps all. A job that omits it keeps no fewer than the one before"},
      {"checkpoint.keep_every", step, "0", free, "Also save and keep each multiple of this step; 0 is off"},
      {"checkpoint.keep_best", boolean, "false", free, "Also save and keep the step with the lowest validation loss. A job that omits it does as the one before"},
      {"checkpoint.background", boolean, "auto", free, "Write periodic checkpoints while training goes on. auto does so where the host has room for the snapshot"},
      {"checkpoint.restart_from", path, "none", free,
       "Branch from this checkpoint's weights, optimizer and step into a new run directory. An error in a directory "
       "that began otherwise"},
  };
  // clang-format on
}

}  // namespace

std::span<const Key> deck_keys() {
  static const std::vector<Key> keys = make_keys();
  return keys;
}

std::vector<Key> layer_keys(LayerKinds kinds) {
  constexpr KeyRole role = KeyRole::architecture;
  std::vector<Key> keys{
      {"layer.NAME.type", {ValueKind::keyword}, "", role, "What the layer computes. Each type takes only its own keys"},
      {"layer.NAME.inputs",
       {ValueKind::names},
       "auto",
       role,
       "Earlier layers, or input for the data",
       "the previous layer"}};
  for (const LayerKind& kind : kinds) {
    keys.front().type.keywords.push_back(kind.name);
    // Backwards, so that a new key goes in before the one that follows it in its own type.
    auto next = keys.end();
    for (const Key& key : std::views::reverse(kind.keys)) {
      const auto listed = std::ranges::find(keys, key.name, &Key::name);
      next = listed != keys.end() ? listed : keys.insert(next, {key.name, key.type, "", role, key.meaning, "by type"});
    }
  }
  return keys;
}

std::vector<Key> all_keys(LayerKinds kinds) {
  std::vector<Key> keys = layer_keys(kinds);
  keys.insert(keys.begin(), deck_keys().begin(), deck_keys().end());
  return keys;
}

const Key* find_key(std::string_view name, std::span<const Key> of_layers) {
  if (const size_t dot = name.rfind('.'); name.starts_with("layer.") && dot > name.find('.')) {
    const auto found = std::ranges::find(of_layers, name.substr(dot + 1), &Key::leaf);
    return found == of_layers.end() ? nullptr : &*found;
  }
  const auto keys = deck_keys();
  const auto found = std::ranges::find(keys, name, &Key::name);
  return found == keys.end() ? nullptr : &*found;
}

}  // namespace tessera
