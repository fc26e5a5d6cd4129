# shellcheck shell=bash
# The checks of gpu-check.sh. Each runs in a folder of its own, and returns whether it passed.

against_cpu() {
  local family=$1 precision=$2 tolerance=$3
  shift 3
  train 1 device "$family" "run.precision=$precision" "$@" && fused "$precision" &&
    train 1 cpu "$family" "run.precision=$precision" "$@" run.device=cpu parallel.microbatch_size=7 &&
    agree "$tolerance" device cpu
}

weights_checksum() {
  on 1 export "$folder/$1" "$folder/$1/exported" >&2 && sha256sum <"$folder/$1/exported/model.safetensors"
}

same_bits() {
  local family=$1 keys=("run.precision=$2" "${@:3}") straight restarted
  # Sums in a varying order show only when many thread blocks share an output.
  [[ $device == cuda ]] && keys+=(model.width=512 model.heads=8 model.ffn_width=2048 data.sequence_length=1024
    train.batch_size=32 parallel.microbatch_size=16)
  train 1 straight "$family" "${keys[@]}" && fused "$2" &&
    train 1 restarted "$family" "${keys[@]}" train.steps=2 &&
    train 1 restarted "$family" "${keys[@]}" &&
    agree 0 restarted straight &&
    straight=$(weights_checksum straight) && restarted=$(weights_checksum restarted) || return
  remark "weights ${straight:0:12} and ${restarted:0:12}"
  [[ $straight == "$restarted" ]]
}

long_attention() {
  local keys=(model.layers=1 model.heads=4 model.kv_heads=1 train.steps=2 train.batch_size=1 parallel.microbatch_size=1
    run.precision=bf16 data.sequence_length=32768 model.dropout=0)
  [[ $device == cuda ]] || { skip "needs a GPU"; return; }
  train 1 tiled llama "${keys[@]}" && grep -q "fused by cuDNN, in tiles" "$folder/log" &&
    train 1 whole llama "${keys[@]}" run.deterministic=false && agree 2e-3 tiled whole
}

# sanitized TOOL COMMAND...: NVIDIA's own kernels are left out. They are slow to instrument, and racecheck reports
# cuDNN's barriers.
sanitized() {
  local tool=$1 sanitizer under
  shift
  [[ $device == cuda ]] || { skip "needs a GPU"; return; }
  sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer) ||
    { skip "compute-sanitizer is not installed"; return; }
  under="$sanitizer --tool $tool --error-exitcode 99 --report-api-errors no --print-limit 10 --kernel-name kns=tessera"
  "$@"
}

small_run() { train 1 run "$1" "run.precision=$2" model.layers=1 train.steps=2 train.batch_size=3; }

collectives() {
  local sharing=()
  [[ $device == cuda ]] && sharing=(--share-gpu)
  on "$1" selftest --device "$device" --sizes "$2" --only collectives "${sharing[@]}"
}

# What a job without a cluster file does, if it is long enough to be worth it. The STOP file ends it before step 1.
measures_rates() {
  local sharing=() status=0
  [[ $device == cuda ]] && sharing=(--share-gpu)
  on 2 profile --device "$device" --output "$folder/cluster.ini" "${sharing[@]}" || return
  mkdir -p "$folder/run" && touch "$folder/run/STOP"
  train 2 run gpt2 run.share_gpu=true train.steps=1e6 train.batch_size=4096 parallel.microbatch_size=16 \
    data.sequence_length=128 || status=$?
  ((status == 3)) && grep -q '"rates": "measured"' "$folder/run/plan.json"
}

against_one_rank() {
  train "$1" many "$2" run.precision=fp32 run.share_gpu=true "${@:3}" &&
    train 1 one "$2" run.precision=fp32 "${@:3}" parallel.tensor=1 parallel.expert=auto parallel.context=1 &&
    agree 1e-4 many one
}

# Four layers make the four stages of two ranks with two each, and small chunks give placements some to move.
layout_keys=(model.layers=4 train.steps=3 memory.chunk_size=1MiB run.share_gpu=true)

reference() {
  train 1 run "$1" "run.precision=$2" "${layout_keys[@]}" && cp -r "$folder/run" "$work/reference-$1-$2"
}

# layout RANKS FAMILY PRECISION KEY=VALUE...: against the reference of that family and precision.
layout() {
  local ranks=$1 family=$2 precision=$3 tolerance=1e-4
  shift 3
  [[ $precision == bf16 ]] && tolerance=1e-2
  ln -s "$work/reference-$family-$precision" "$folder/one"
  train "$ranks" run "$family" "run.precision=$precision" "${layout_keys[@]}" "$@" && fused "$precision" || return
  [[ $* != *offload_optim_frac=1* && $* != *device_budget* ]] || offloads run one || return
  agree "$tolerance" run one
}

# two_steps RUN KEY=VALUE...: a Llama on random tokens. It is killed then, since any other end writes a checkpoint.
two_steps() {
  local run=$folder/$1 command pid
  shift
  command=("$tessera" train "$root/inputs/check.ini" "run.directory=$run" "run.device=$device" run.precision=bf16
    "data.train=$work/tokens" data.format=uint16 model.family=llama model.dropout=0 model.init_std=0.02
    train.steps=1e6 optimizer.decay_end=1e6 checkpoint.every_time=0 "$@")
  # A rehearsal keeps the keys, and shrinks the model.
  [[ $device == cuda ]] || command+=(model.layers=2 model.width=64 model.heads=4 model.kv_heads=2 model.ffn_width=128
    model.vocab_size=65536 data.sequence_length=32 train.batch_size=8 memory.device_budget=1GB)
  echo "+ ${command[*]}"
  "${command[@]}" </dev/null &
  pid=$!
  until [[ -e $run/metrics.csv ]] && (($(wc -l <"$run/metrics.csv") > 2)); do
    kill -0 "$pid" 2>/dev/null || return
    ((SECONDS < deadline)) || break
    sleep 0.2
  done
  kill -KILL "$pid"
  wait "$pid" 2>/dev/null
  ((SECONDS < deadline)) && sed -i 3q "$run/metrics.csv" && cat "$run/metrics.csv"
}

# second_step RUN COLUMN
second_step() {
  awk -F, -v name="$2" 'NR == 1 { for (i = 1; i <= NF; i++) if ($i == name) column = i } NR == 3 { print $column }' \
    "$folder/$1/metrics.csv"
}

offloaded_speed() {
  local qwen=(model.layers=28 model.width=1536 model.heads=12 model.kv_heads=2 model.ffn_width=8960
    model.vocab_size=151936 model.qkv_bias=true model.tie_embeddings=true data.sequence_length=1024
    train.batch_size=512 parallel.microbatch_size=8)
  two_steps resident "${qwen[@]}" memory.offload_optim_frac=0 &&
    two_steps offloaded "${qwen[@]}" memory.offload_optim_frac=1 &&
    offloads offloaded resident && agree 1e-2 offloaded resident || return
  awk -v resident="$(second_step resident tokens_per_second)" \
    -v offloaded="$(second_step offloaded tokens_per_second)" \
    'BEGIN { printf "%.1f%% of %.0f tokens/s (goal 90%%)\n", 100 * offloaded / resident, resident }' >"$folder/remark"
}

larger_than_the_card() {
  two_steps run model.layers=32 model.width=4096 model.heads=32 model.kv_heads=8 model.ffn_width=14336 \
    model.vocab_size=128256 model.rope_theta=500000 data.sequence_length=2048 train.batch_size=4 \
    parallel.microbatch_size=auto memory.device_budget=80GB &&
    remark "$(printf '%.1f s a step, loss %.2f' "$(second_step run step_seconds)" "$(second_step run loss)")"
}

sharing_is_refused() {
  [[ $device == cuda && -z $exclusive ]] || { skip "needs a GPU that takes two processes"; return; }
  CUDA_VISIBLE_DEVICES=${cards[0]} train 2 run gpt2
  [[ $? == 2 && $(<"$folder/log") == *share_gpu* ]]
}

kernels_at_full_sizes() { on 1 selftest --device cuda --sizes full && takes_fast_paths; }

# checked RANKS DECK KEY=VALUE...
checked() {
  local keys=()
  [[ $device == cuda ]] || keys=(model.layers=2 data.sequence_length=16 model.vocab_size=512 train.batch_size=2)
  [[ $2 != surrogate ]] || keys=()
  on "$1" check "$root/inputs/$2.ini" "run.device=$device" "${@:3}" "${keys[@]}" && takes_fast_paths &&
    { [[ $2 == surrogate || $* == *=packed* ]] || fused bf16; } && remark "$(grep -o "passed in [0-9.]* s" "$folder/log")"
}

# A run's first job checks itself, and a restart on the same cards does not.
checks_once() {
  [[ $device == cuda ]] || { skip "needs a GPU"; return; }
  train 1 run llama run.check=auto train.steps=2 && train 1 run llama run.check=auto &&
    (($(grep -c "^check   passed" "$folder/log") == 1))
}

# same_validation TOLERANCE RUN REFERENCE
same_validation() {
  grep -h '^ "validation_loss"' "$folder/$2/summary.json" "$folder/$3/summary.json" | awk -v tolerance="$1" '
    { loss[NR] = $2 + 0 } END { exit !(NR == 2 && loss[2] > 0 && (loss[1] / loss[2] - 1) ^ 2 <= tolerance ^ 2) }' ||
    { remark "the validation losses differ" && false; }
}

# validated FAMILY KEY=VALUE...
validated() {
  against_cpu "$1" fp32 1e-4 "data.validation=$work/documents.bin" "${@:2}" && same_validation 1e-4 device cpu
}

# network DECK RANKS PRECISION TOLERANCE KEY=VALUE...: on twelve plates that prepare_heat.py made.
network() {
  local deck=$1 samples=$root/inputs/check-samples.h5 keys
  shift
  keys=("$root/inputs/$deck.ini" "data.train=$samples" "data.validation=$samples" "run.precision=$2" train.epochs=2
    train.batch_size=6 optimizer.warmup_steps=1 optimizer.epsilon=1e-5 run.threads=1 run.check=false
    "data.input_shape=3,16,16" "data.target_shape=1,16,16")
  on "$1" train "${keys[@]}" "run.directory=$folder/device" "run.device=$device" run.share_gpu=true "${@:4}" &&
    takes_fast_paths && on 1 train "${keys[@]}" "run.directory=$folder/cpu" run.device=cpu &&
    on 1 predict "${keys[@]}" "run.directory=$folder/device" "run.device=$device" --input "$samples" \
      --output "$folder/predictions.h5" && same_validation "$3" device cpu && agree "$3" device cpu
}

traced() {
  against_cpu llama bf16 1e-2 run.deterministic=false "run.trace=$folder/trace.json" && [[ -s $folder/trace.json ]]
}

# One of two ranks is suspended, and the other must end the job while its card waits for a collective.
stalled() {
  local job marker status=0
  train 2 run gpt2 run.share_gpu=true parallel.data=2 train.steps=1e6 run.stall_timeout=8s &
  job=$!
  until [[ -s $folder/run/metrics.csv ]] && (($(wc -l <"$folder/run/metrics.csv") > 3)); do
    kill -0 "$job" 2>/dev/null || { wait "$job"; return $(($? == skipped ? skipped : 1)); }
    sleep 0.2
  done
  marker=("$folder"/run/running.*) && IFS=. read -ra marker <<<"${marker[0]##*/}"
  kill -STOP "${marker[2]}"
  wait "$job" || status=$?
  ((status == 1)) && grep -q "^error on rank 1 .*run.stall_timeout" "$folder/log"
}

# An offloaded pipeline goes on from its checkpoint as tensor ranks.
moved_restart() {
  ln -s "$work/reference-llama-fp32" "$folder/one"
  train 2 run llama run.precision=fp32 "${layout_keys[@]}" train.steps=1 parallel.pipeline=2 memory.offload_optim_frac=1 &&
    train 2 run llama run.precision=fp32 "${layout_keys[@]}" parallel.tensor=2 && agree 1e-4 run one
}

# No link between two cards of one node carries under 2 GB/s, or over 2 TB/s.
plausible_links() {
  on "${#cards[@]}" profile --device cuda --output "$folder/cluster.ini" &&
    awk '/^\[/ { section = $1 } section == "[within_node]" && $1 == "bandwidth" { rate = $3; unit = $4 }
      END { print rate, unit; exit !(unit == "GB/s" && rate >= 2 && rate <= 2000) }' "$folder/cluster.ini" >"$folder/remark"
}

# in_fp8 FAMILY SCALING KEY=VALUE...
in_fp8() {
  local keys=(model.ffn_width=384 data.sequence_length=128 "run.fp8_scaling=$2" "${@:3}")
  against_cpu "$1" fp8 3e-2 "${keys[@]}" && native_fp8
}

# native_fp8: on Hopper, products that were widened would agree too.
native_fp8() {
  [[ $(<"$folder/log") != *sm_90*"fp8 products are widened"* ]] || { remark "fp8 products are widened" && false; }
}

times_fp8_products() {
  [[ $device == cuda ]] || { skip "needs a GPU"; return; }
  on 1 selftest --device cuda --time --only fp8_matmul &&
    remark "TFLOP/s: $(awk '/^fp8_matmul/ { printf "%s%.0f", $5 == "tensor" && !seen++ ? " by blocks, " : " ", $NF }' "$folder/log") by tensor"
}

# beside_pytorch MODEL PRECISION PACKAGE...
beside_pytorch() {
  local package
  [[ $device == cuda ]] || { skip "needs a GPU; make bench times the CPU"; return; }
  for package in torch "${@:3}"; do
    python3 -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$package" ||
      { skip "python3 has no $package"; return; }
  done
  limited python3 "$root/scripts/bench.py" --tessera "$tessera" --device cuda --models "$1" --precisions "$2" \
    --against compile ceiling grouped-compile --rounds 1 --summary "$folder/remark"
}
