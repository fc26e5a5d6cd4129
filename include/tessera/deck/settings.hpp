#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tessera/core/arithmetic.hpp"
#include "tessera/families/architecture.hpp"

// A deck's values with their types. An empty optional is `auto` or `none`. The defaults are in the key table.
namespace tessera {

enum class DeviceChoice : uint8_t { automatic, cpu, cuda };
enum class Precision : uint8_t { automatic, fp32, bf16, fp8 };
enum class Fp8Scaling : uint8_t { block, tensor };

struct RunSettings {
  std::filesystem::path directory;
  uint64_t seed = 0;
  std::vector<std::string> allow_change;
  DeviceChoice device{};
  bool deterministic = false;
  bool share_gpu = false;
  std::optional<bool> check;
  Precision precision{};
  std::optional<Fp8Scaling> fp8;  // Present with Precision::fp8.
  std::optional<int> threads;
  std::optional<double> time_limit;  // Seconds.
  double stall_timeout = 0;          // Seconds; 0 is off.
  std::optional<std::filesystem::path> trace;
  std::optional<uint64_t> scramble;  // A test mode: seeds a random legal order of streams, and poisons dead memory.
};

// Whether a layer couples the samples of a batch.
bool has_batch_statistics(const Network& network);

inline constexpr double usual_balance_weight = 0.01;  // For a model that starts from random weights.

struct ModelSettings {
  std::optional<std::filesystem::path> init_from, adapter;
  std::optional<std::filesystem::path> tokenizer;
  double init_std = 0;
  double dropout = 0;
  std::vector<std::string> freeze;        // Glob patterns of parameter names.
  std::vector<std::string> extend;        // Full keys.
  std::vector<std::string> reinitialize;  // Glob patterns of stored names.
  std::optional<int64_t> norm_group;
  double balance_weight = 0;
  int64_t padding_token = -1;
  bool lacks_weights = false;  // init_from has only a configuration. That is found when a run starts.

  bool is_pretrained() const { return init_from && !lacks_weights; }
};

struct LoraSettings {
  int64_t rank = 0;  // 0 is off.
  double alpha = 0, dropout = 0;
  bool rslora = false;
  std::vector<std::string> targets;     // Empty for every projection in the blocks.
  std::vector<std::string> also_train;  // Glob patterns of parameter names.

  // The factor on B A.
  double scale() const;
};

enum class DataFormat : uint8_t { automatic, text, uint16, uint32, hdf5, llmc, megatron };
enum class Packing : uint8_t { automatic, stream, documents, packed };
enum class ChannelAxis : uint8_t { first, last, none };
enum class Normalize : uint8_t { none, inputs, targets, both };

// How samples are cut from datasets.
struct SampleAxes {
  std::map<std::string, std::string> letters;  // By dataset, from the root: one of n, t, s and c for each axis.
  int64_t history = 1, lead = 1;
  std::string loss_weights;  // A dataset, or empty.
};
// The datasets /u and u are the same.
std::string full_dataset_name(const std::string& name);

struct DataSettings {
  std::vector<std::string> train, validation;
  DataFormat format{};
  int64_t sequence_length = 0;  // 1 for a network.
  bool shuffle = false;
  std::vector<Range> skip_steps;
  Packing packing{};
  std::vector<std::string> inputs, targets;  // A network's HDF5 datasets.
  ChannelAxis channel_axis{};
  SampleAxes axes;
  Normalize normalize{};
  std::vector<double> weights;  // One for each entry of `train`, or none.
  double validation_fraction = 0;

  bool has_validation() const { return !validation.empty() || validation_fraction > 0; }
};

enum class Objective : uint8_t { next_token, dpo };

struct TrainSettings {
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  int64_t batch_size = 0;
  int64_t evaluate_every = 0;
  int64_t patience = 0;  // 0 is off.
  Objective objective{};
  double dpo_beta = 0, z_loss = 0;
};

enum class OptimizerKind : uint8_t { adamw, sgd, muon };
enum class RateSchedule : uint8_t { cosine, linear, constant };

struct OptimizerSettings {
  OptimizerKind kind{};
  double learning_rate = 0, min_learning_rate = 0;
  RateSchedule schedule{};
  int64_t warmup_steps = 0;
  std::optional<int64_t> decay_start, decay_end;
  double beta1 = 0, beta2 = 0, epsilon = 0, momentum = 0, weight_decay = 0, clip_norm = 0;
};

enum class ShardingChoice : uint8_t { automatic, megatron, solver };

struct ParallelSettings {
  std::optional<int> pipeline, data, tensor, context, expert;
  ShardingChoice sharding{};
  std::optional<bool> sequence_parallel;
  int tensor_chunks = 1;
  std::optional<uint64_t> random_strategies;  // A test mode: seeds a legal strategy for each op.
  std::optional<std::string> schedule;
  std::optional<int> virtual_stages;
  std::optional<int64_t> microbatch_size;
  std::vector<int64_t> stage_layers;
  std::optional<std::filesystem::path> cluster, plan;
};

enum class ReduceGradients : uint8_t { automatic, step, microbatch };
enum class Recompute : uint8_t { automatic, none, selective, full };

struct MemorySettings {
  std::optional<int64_t> device_budget, host_budget;
  std::string placement;
  double shard_param_frac = 0, offload_optim_frac = 0, offload_param_frac = 0;
  double warmup_non_model_data_ratio = 0, steady_cuda_cap_ratio = 0;
  ReduceGradients reduce_gradients{};
  std::optional<int> max_prefetch;
  std::optional<int64_t> chunk_size;
  Recompute recompute{};
};

struct CheckpointSettings {
  int64_t every_steps = 0;
  double every_seconds = 0;  // 0 is off.
  int64_t keep = 0;
  int64_t keep_every = 0;
  bool keep_best = false;
  std::optional<std::filesystem::path> restart_from;
  std::optional<bool> background;
};

struct Settings {
  RunSettings run;
  ModelSettings model;
  DataSettings data;
  TrainSettings train;
  OptimizerSettings optimizer;
  ParallelSettings parallel;
  MemorySettings memory;
  CheckpointSettings checkpoint;
  LoraSettings lora;

  // Of a sample. A pair has data.sequence_length tokens for each of its replies.
  int64_t row_length() const { return data.sequence_length * (train.objective == Objective::dpo ? 2 : 1); }
  // Whether a sample holds several documents.
  bool has_positions() const { return data.packing == Packing::packed || train.objective == Objective::dpo; }
};

}  // namespace tessera
