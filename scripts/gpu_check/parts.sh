# shellcheck shell=bash
# The parts of gpu-check.sh: the checks that each makes.

part_selftest() {
  check "awkward sizes" on 1 selftest --device "$device" --sizes awkward
  [[ $device == cuda ]] || return
  check "full sizes" kernels_at_full_sizes
  check "huge sizes" on 1 selftest --device cuda --sizes huge
}

part_check() {
  check "gpt2-124m on every card" checked "${#cards[@]}" gpt2-124m
  check "packed gpt2-124m" checked 1 gpt2-124m data.packing=packed
  [[ $device != cuda ]] || check "two layers of llama3-8b" checked 1 llama3-8b model.layers=2 train.batch_size=2
  [[ $device != cuda ]] || check "gpt2-124m in fp8" checked 1 gpt2-124m run.precision=fp8
  check "surrogate" checked 1 surrogate data.input_shape=3,256,256 data.target_shape=1,256,256 run.precision=bf16
  check "only in a first job" checks_once
}

part_models() {
  # A layer of each kind. The window is shorter than the sequence, which ends within DeltaNet's third chunk.
  local gemma3=(model.kv_heads=2 "model.layer_types=sliding,full" model.window=29 model.logit_cap=5)
  local qwen3_5=(model.kv_heads=2 "model.layer_types=linear,full" model.linear_key_heads=2 model.linear_value_heads=4
    model.linear_key_width=32 model.linear_value_width=48 data.sequence_length=150)
  # In bf16 a token takes every expert, so that rounding cannot change its choice.
  local sparse=(model.experts=6 model.active_experts=2 model.expert_width=40)
  queued "network fp32" network surrogate 1 fp32 1e-4
  queued "network bf16" network surrogate 1 bf16 2e-2
  queued "network on 2 tensor ranks" network surrogate 2 fp32 1e-4 parallel.tensor=2
  queued "every layer fp32" network check-layers 1 fp32 1e-4
  queued "every layer bf16" network check-layers 1 bf16 2e-2
  queued "every layer on 2 data ranks" network check-layers 2 fp32 1e-4 parallel.data=2
  queued "gpt2 with frozen tensors" validated gpt2 "model.freeze=transformer.h.0.*"
  queued "llama" validated llama
  queued "qwen2" validated llama model.qkv_bias=true model.tie_embeddings=true
  queued "qwen3" validated llama model.qk_norm=true
  queued "gemma3" validated gemma3 "${gemma3[@]}"
  queued "gemma3 bf16" against_cpu gemma3 bf16 1e-2 "${gemma3[@]}" model.dropout=0
  queued "packed gemma3" against_cpu gemma3 fp32 1e-4 "${gemma3[@]}" "${packed[@]}"
  queued "qwen3.5" validated qwen3_5 "${qwen3_5[@]}"
  queued "qwen3.5 bf16" against_cpu qwen3_5 bf16 1e-2 "${qwen3_5[@]}" model.dropout=0
  queued "packed qwen3.5" against_cpu qwen3_5 fp32 1e-4 "${qwen3_5[@]}" "${packed[@]}"
  queued "experts" validated llama "${sparse[@]}"
  queued "experts bf16" against_cpu llama bf16 1e-2 "${sparse[@]}" model.active_experts=6 model.dropout=0
  queued "experts bf16 restart" same_bits llama bf16 "${sparse[@]}"
  queued "experts dealt to 2 ranks" against_one_rank 2 llama "${sparse[@]}" parallel.expert=2
  queued "traced and not deterministic" traced
  queued "a stall" stalled
}

# One job at a time, so that each rank has its card to itself.
part_gpus() {
  local all=${#cards[@]}
  ((all > 1)) || { check "several cards" skip "needs two GPUs" && return; }
  check "collectives" on "$all" selftest --device cuda --sizes awkward,full --only collectives
  check "link rates" plausible_links
  check "data parallelism" against_one_rank "$all" llama
  check "sharded weights" checked "$all" gpt2-124m "parallel.data=$all" memory.shard_param_frac=1
  check "tensor parallelism" checked $((all / 2 * 2)) gpt2-124m parallel.tensor=2
  check "a pipeline" checked $((all / 2 * 2)) gpt2-124m parallel.pipeline=2 parallel.schedule=zb_v
}

part_train() {
  for family in gpt2 llama; do
    queued "$family fp32 against the cpu" against_cpu "$family" fp32 1e-4
    queued "$family bf16 restart" same_bits "$family" bf16
  done
  # Dropout changes which kernels are fused, and published models train without it.
  queued "gpt2 bf16 against the cpu" against_cpu gpt2 bf16 1e-2 model.dropout=0
  queued "llama bf16 against the cpu" against_cpu llama bf16 1e-2
  queued "llama fp32 restart" same_bits llama fp32
  wait
  queued "packed fp32 against the cpu" against_cpu gpt2 fp32 1e-4 "${packed[@]}" train.z_loss=1e-2
  queued "packed bf16 against the cpu" against_cpu llama bf16 1e-2 "${packed[@]}" model.dropout=0
  queued "packed bf16 restart" same_bits llama bf16 "${packed[@]}" model.dropout=0
  queued "lora fp32 against the cpu" against_cpu llama fp32 1e-4 lora.rank=6 lora.dropout=0.1
  queued "lora bf16 against the cpu" against_cpu gpt2 bf16 1e-2 lora.rank=16 model.dropout=0
}

part_sanitizer() {
  for family in gpt2 llama; do
    queued "memcheck $family bf16" sanitized memcheck small_run "$family" bf16
    queued "memcheck $family fp32" sanitized memcheck small_run "$family" fp32
    queued "racecheck $family fp32" sanitized racecheck small_run "$family" fp32
  done
  # With a filter on kernel names, racecheck faults inside cuBLASLt's bf16 product, as it does under PyTorch. So the
  # kernels that use shared memory are taken alone, in both types.
  for kernels in norm sum cross_entropy; do
    queued "racecheck $kernels" sanitized racecheck on 1 selftest --device cuda --sizes awkward --only "$kernels"
  done
}

# One job at a time: NCCL's kernels spin, and so would take each other's turns on the card.
part_ranks() {
  check "accidental sharing is refused" sharing_is_refused
  check "2 ranks: collectives" collectives 2 awkward,full
  check "2 ranks: gpt2 against 1 rank" against_one_rank 2 gpt2 model.dropout=0
  check "2 ranks: measuring rates" measures_rates
  check "4 ranks: collectives" collectives 4 awkward
  check "4 ranks: llama against 1 rank" against_one_rank 4 llama
}

# These send so little that start-up is most of their time, and so they gain from sharing the card.
part_layouts() {
  local schedule family=gpt2 stages tensor=(parallel.tensor=2 parallel.sharding=megatron)
  local sharded=(parallel.data=2 memory.shard_param_frac=1)
  queued "1 rank: gpt2" reference gpt2 fp32
  queued "1 rank: llama" reference llama fp32
  queued "1 rank: llama bf16" reference llama bf16
  wait
  queued "random strategies on 2 x 2" layout 4 llama fp32 parallel.data=2 parallel.tensor=2 parallel.random_strategies=1
  queued "the solver on 2 x 2" layout 4 gpt2 fp32 parallel.data=2 parallel.tensor=2 parallel.sharding=solver
  queued "tensor" layout 2 gpt2 fp32 "${tensor[@]}" parallel.sequence_parallel=false
  queued "tensor and sequence" layout 2 llama fp32 "${tensor[@]}" parallel.sequence_parallel=true
  queued "tensor in bf16" layout 2 llama bf16 "${tensor[@]}"
  queued "tensor and pipeline" layout 4 llama fp32 "${tensor[@]}" parallel.pipeline=2 parallel.microbatch_size=1
  queued "a restart on another mesh" moved_restart
  queued "automatic offload" layout 1 llama fp32 memory.device_budget=24MiB
  queued "recompute" layout 1 gpt2 fp32 memory.recompute=full
  queued "placement 1,0,0" layout 2 gpt2 fp32 "${sharded[@]}"
  queued "placement 1,1,0" layout 2 llama fp32 "${sharded[@]}" memory.offload_optim_frac=1
  queued "placement 1,1,1" layout 2 gpt2 fp32 "${sharded[@]}" memory.offload_optim_frac=1 memory.offload_param_frac=1
  # With several threads, so that the host's optimizer starts a team.
  queued "offload in bf16" layout 1 llama bf16 memory.offload_optim_frac=1 run.threads=auto
  for schedule in fill_drain 1f1b interleaved chimera zb_h1 zb_v; do
    stages=()
    [[ $schedule == interleaved ]] && stages=(parallel.virtual_stages=2)
    queued "pipeline $schedule" layout 2 "$family" fp32 parallel.pipeline=2 "parallel.schedule=$schedule" \
      parallel.microbatch_size=1 "${stages[@]}"
    [[ $family == gpt2 ]] && family=llama || family=gpt2
  done
}

# Two ranks trade heads. Three gather the keys, and deal out their queries in stripes.
part_context() {
  local row=(data.sequence_length=72 model.heads=4 model.kv_heads=2)
  queued "by heads" against_one_rank 2 llama "${row[@]}" parallel.context=2
  queued "by stripes" against_one_rank 3 gpt2 "${row[@]}" model.kv_heads=4 parallel.context=3
  queued "packed, with experts" against_one_rank 3 llama "${packed[@]}" "${row[@]}" model.experts=4 model.active_experts=2 \
    parallel.context=3
  queued "halos fp32" network check-layers 2 fp32 1e-4 parallel.context=2
  queued "halos bf16" network surrogate 2 bf16 2e-2 parallel.context=2
}

part_families() {
  for model in sparse gemma3 qwen3_5; do check "$model" beside_pytorch "$model" bf16 transformers; done
}

part_speed() {
  check "gpt2-124m" beside_pytorch gpt2-124m bf16
  check "qwen2.5-1.5b" beside_pytorch qwen2.5-1.5b bf16
}

part_products() { check "fp8 products" times_fp8_products; }

part_fp8_speed() {
  check "qwen2.5-1.5b by blocks" beside_pytorch qwen2.5-1.5b fp8 torchao
  check "qwen2.5-1.5b by tensor" beside_pytorch qwen2.5-1.5b fp8-tensor torchao
}

part_recipes() {
  queued "llama fp8 by blocks" in_fp8 llama block model.dropout=0
  queued "gpt2 fp8 by tensor" in_fp8 gpt2 tensor
  queued "lora fp8 by tensor" in_fp8 llama tensor lora.rank=16
  queued "fp8 restart" same_bits llama fp8 run.fp8_scaling=tensor model.ffn_width=384 data.sequence_length=128
  queued "muon fp32" against_cpu llama fp32 1e-4 optimizer.type=muon
  queued "muon bf16 offloaded" against_cpu gpt2 bf16 1e-2 optimizer.type=muon memory.offload_optim_frac=1
  queued "muon on 2 x 2" against_one_rank 4 llama parallel.tensor=2 optimizer.type=muon
  queued "tensor chunks" against_one_rank 2 llama parallel.tensor=2 parallel.tensor_chunks=2 parallel.microbatch_size=1
  queued "attention in tiles" long_attention
}

part_offload() {
  head -c 4M /dev/urandom >"$work/tokens"
  check "qwen2.5-1.5b offloaded" offloaded_speed
  check "llama-3-8b" larger_than_the_card
}

part_lora() { check "llama3-8b-lora" beside_pytorch llama3-8b-lora bf16 transformers peft h5py; }
