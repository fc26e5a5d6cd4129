#!/bin/bash
# shellcheck disable=SC2317,SC2329 # Parts and checks are called by name.
set -uo pipefail

usage() {
  cat <<'END'
Usage: gpu-check.sh [--device cuda|cpu] [--out DIR] [--patience N] [CALL | PART...]

Checks Tessera on every visible GPU of this node, from an unpacked bundle or a built repository. Each call takes under
ten minutes. The default is the first.

  correctness
    selftest   every kernel against the reference
    check      `tessera check` at the sizes of real models
    train      training against the CPU's; a restarted run against a straight one, bit for bit
    models     a network and each model family, with validation, against the CPU's; tracing and the watchdog
    gpus       collectives, layouts and link rates with a card for each rank; needs two cards
    ranks      two and four ranks against one rank, sharing cards if they must
    layouts    tensor and pipeline parallelism, recomputation and placements against one rank
    sanitizer  compute-sanitizer's memcheck and racecheck on a small run
  speed
    speed      tokens/s beside PyTorch
    lora       tokens/s of a packed LoRA tune of Llama 3 8B beside transformers; needs an 80 GB card
  large
    offload    large models with their state on the host; needs an 80 GB card and 128 GiB of host memory

  --device cpu  rehearse without a GPU
  --out DIR     where each part's log goes (default: gpu-check)
  --patience N  multiply every time limit by N
END
}

# The likeliest to find a fault come first, since a part that gets no time is skipped.
declare -A calls=([correctness]="selftest check train models gpus ranks layouts sanitizer" [speed]="speed lora"
  [large]=offload)
declare -A part_seconds=([selftest]=180 [check]=90 [train]=120 [models]=90 [gpus]=120 [ranks]=120 [layouts]=150
  [sanitizer]=90 [speed]=270 [offload]=560 [lora]=460)
total_seconds=560

device=cuda out=gpu-check patience=1 parts=()
while (($#)); do
  case "$1 ${2:-}" in
    "--device cpu" | "--device cuda") device=$2 && shift ;;
    "--out "?*) out=$2 && shift ;;
    "--patience "[1-9] | "--patience "[1-9][0-9]) patience=$2 && shift ;;
    "--help "* | "-h "*) usage && exit 0 ;;
    *)
      read -ra named <<<"${calls[${1:-none}]:-$1}"
      [[ ${part_seconds[${named[0]:-none}]:-} ]] || { echo "error: cannot use '$1'" && usage && exit 2; } >&2
      parts+=("${named[@]}")
      ;;
  esac
  shift
done
((${#parts[@]})) || read -ra parts <<<"${calls[correctness]}"

root=$(realpath "$(dirname "$0")/..")
if [[ -d $root/libexec ]]; then
  bundle=$root tessera=$root/bin/tessera mpirun=$root/bin/mpirun
  # shellcheck source=scripts/bundle/environment.sh
  source "$bundle/libexec/environment.sh"
else
  tessera=${TESSERA:-$root/build/bin/tessera} mpirun=mpirun
fi

# Containers may forbid the single-copy transfers between ranks.
export OMPI_MCA_btl_vader_single_copy_mechanism=none
cards=(0) exclusive=
if [[ $device == cuda ]]; then
  IFS=, read -ra cards <<<"${CUDA_VISIBLE_DEVICES:-$(nvidia-smi --query-gpu=uuid --format=csv,noheader | paste -sd,)}"
  ((${#cards[@]})) || { echo "error: no GPU is visible; --device cpu rehearses without one" >&2 && exit 2; }
  # Such a card takes one process at a time.
  [[ $(nvidia-smi --query-gpu=compute_mode --format=csv,noheader) != *Exclusive* ]] || exclusive=yes
fi
turn=0 side_by_side=$((${#cards[@]} + 5))
[[ -z $exclusive ]] || side_by_side=1

mkdir -p "$out" || exit 2
work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
for _ in {1..8}; do cat "$0"; done >"$work/text"

# little_endian BYTES NUMBER...
little_endian() {
  local number byte escape
  for number in "${@:2}"; do
    for ((byte = 0; byte < $1; byte++)); do
      printf -v escape '\\x%02x' $((number >> 8 * byte & 255)) && printf '%b' "$escape"
    done
  done
}

# The text as documents of 2 to 200 bytes, in Megatron's format, which a shell can write.
lengths=() starts=() end=0
for ((index = 0; index < 1000; index++)); do
  starts+=("$end") lengths+=($((2 + index * 73 % 199))) end=$((end + lengths[index]))
done
head -c "$end" "$work/text" >"$work/documents.bin"
{
  printf 'MMIDIDX\0\0' && little_endian 8 1 && little_endian 1 1 && little_endian 8 1000 1001
  little_endian 4 "${lengths[@]}" && little_endian 8 "${starts[@]}" {0..1000}
} >"$work/documents.idx"
packed=("data.train=$work/documents" data.format=megatron data.packing=packed)

# --- Running and recording ---

skipped=77 timed_out=124

# limited COMMAND...: runs it within what is left of the part's time.
limited() {
  local left=$((deadline - SECONDS))
  ((left > 0)) || return "$timed_out"
  echo "+ $*"
  timeout --kill-after=5 "$left" "$@" </dev/null
}

# on RANKS ARGUMENT...: runs tessera, under the words of $under if there are any.
on() {
  local ranks=$1 launcher=()
  shift
  if [[ $exclusive ]] && ((ranks > ${#cards[@]})); then
    skip "ranks cannot share a card in exclusive-process mode"
    return
  elif ((ranks > 1)); then
    # Launchers that start together race to make their session folders, unless each has its own.
    launcher=(env "TMPDIR=$folder" "$mpirun" --allow-run-as-root --oversubscribe --bind-to none
      --mca mpi_yield_when_idle 1 -n "$ranks")
  elif [[ -n ${bundle:-} ]]; then
    launcher=(env "TESSERA_UNDER=${under:-}")
  else
    read -ra launcher <<<"${under:-}"
  fi
  limited "${launcher[@]}" "$tessera" "$@"
}

# train RANKS RUN FAMILY KEY=VALUE...: trains in the current check's folder.
train() {
  local ranks=$1 run=$2 family=$3 grouped=()
  shift 3
  [[ $family == llama ]] && grouped=(model.kv_heads=2)
  on "$ranks" train "$root/inputs/check.ini" "run.directory=$folder/$run" "data.train=$work/text" \
    "run.device=$device" run.threads=1 run.check=false "model.family=$family" "${grouped[@]}" "$@"
}

remark() { echo "$*" >"$folder/remark"; }
skip() { remark "$*" && return "$skipped"; }

# check TITLE COMMAND...: one row of the table. The cards take turns to be a check's first.
check() {
  local title=$1 began=$SECONDS result folder order=("${cards[@]:turn % ${#cards[@]}}" "${cards[@]::turn % ${#cards[@]}}")
  shift
  folder=$work/$part/${title//[^a-z0-9]/-} turn=$((turn + 1))
  mkdir -p "$folder" && remark ""
  # Most checks take seconds, so one that began in the call's last moments would only report a timeout.
  if ((SECONDS + 10 > total_seconds * patience || SECONDS >= deadline)); then
    skip "no time was left" >"$folder/log"
  else
    CUDA_VISIBLE_DEVICES=$(IFS=, && echo "${order[*]}") "$@" >"$folder/log" 2>&1
  fi
  case $? in
    0) result=passed ;;
    "$skipped") result=skipped ;;
    *) ((SECONDS < deadline)) && result=FAILED || result=TIMEOUT ;;
  esac
  printf '%-10s %-31s %-8s %4d s  %s\n' "$part" "$title" "$result" $((SECONDS - began)) "$(<"$folder/remark")" >"$folder/row"
  [[ $result == passed || $result == skipped ]] || : >"$folder/failed"
  [[ $result != skipped ]] || : >"$folder/skipped"
}

# queued TITLE COMMAND...: a check in the background. Small ones run side by side, since start-up is all they cost.
queued() {
  while (($(jobs -pr | wc -l) >= side_by_side)); do wait -n; done
  check "$@" &
  turn=$((turn + 1))
}

# takes_fast_paths: a library that refuses its work, or fails a check, leaves a right result that is far too slow.
takes_fast_paths() {
  local slow
  slow=$(grep -m 1 -oE "(cuDNN|cuBLASLt) has no algorithm.*|The job does without.*" "$folder/log") || return 0
  remark "$slow" && false
}

# fused PRECISION: a bf16 check that fell back to the blocked attention would pass without testing cuDNN.
fused() {
  [[ $device != cuda || $1 != bf16 || $(<"$folder/log") == *"attention_backward is fused by cuDNN"* ]] ||
    { remark "attention_backward is not fused" && false; }
}

host_bytes() { grep -o '"host_bytes": *[0-9]*' "$folder/$1/plan.json" | tr -dc '0-9\n' | sort -n | tail -n 1; }

# offloads RUN RESIDENT: a run that kept its state on the device would agree too.
offloads() { (($(host_bytes "$1") > $(host_bytes "$2") + 2 ** 20)) || { remark "nothing is on the host" && false; }; }

# agree TOLERANCE RUN REFERENCE: the loss and gradient norm of every step.
agree() {
  awk -F, -v tolerance="$1" '
    FNR == 1 { for (i = 1; i <= NF; i++) if ($i == "loss" || $i == "grad_norm") compared[i] = $i; next }
    FILENAME == ARGV[1] { steps++; for (i in compared) found[FNR, i] = $i; next }
    {
      expected_steps++
      for (i in compared) {
        if (found[FNR, i] !~ /^[0-9]/ || $i !~ /^[0-9]/ || $i == 0) { broken = 1; continue }
        difference = sqrt((found[FNR, i] / $i - 1) ^ 2)
        if (difference > worst[compared[i]]) worst[compared[i]] = difference
        pairs++
      }
    }
    END {
      if (broken || !pairs || pairs != 2 * steps || steps != expected_steps) { print "missing or non-finite steps"; exit 1 }
      printf "loss %.1e, grad_norm %.1e (limit %s)\n", worst["loss"], worst["grad_norm"], tolerance
      exit worst["loss"] > tolerance + 0 || worst["grad_norm"] > tolerance + 0
    }' "$folder/$2/metrics.csv" "$folder/$3/metrics.csv" >"$folder/remark"
}

# --- The checks ---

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
    train 1 one "$2" run.precision=fp32 "${@:3}" &&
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
    model.vocab_size=65536 data.sequence_length=32 train.batch_size=8)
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
    remark "$(grep -o "passed in [0-9.]* s" "$folder/log")"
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

# network RANKS PRECISION TOLERANCE KEY=VALUE...: the surrogate on twelve plates that prepare_heat.py made.
network() {
  local samples=$root/inputs/check-samples.h5 keys
  keys=("$root/inputs/surrogate.ini" "data.train=$samples" "data.validation=$samples" "run.precision=$2" train.epochs=2
    train.batch_size=6 optimizer.warmup_steps=1 optimizer.epsilon=1e-5 run.threads=1 run.check=false)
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

# beside_pytorch MODEL PACKAGE...
beside_pytorch() {
  local package
  [[ $device == cuda ]] || { skip "needs a GPU; make bench times the CPU"; return; }
  for package in torch "${@:2}"; do
    python3 -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$package" ||
      { skip "python3 has no $package"; return; }
  done
  limited python3 "$root/scripts/bench.py" --tessera "$tessera" --device cuda --models "$1" --precisions bf16 \
    --against compile ceiling grouped-compile --rounds 1 --summary "$folder/remark"
}

# --- The parts ---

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
  check "surrogate" checked 1 surrogate data.input_shape=3,256,256 data.target_shape=1,256,256 run.precision=bf16
  check "only in a first job" checks_once
}

part_models() {
  queued "network fp32" network 1 fp32 1e-4
  queued "network bf16" network 1 bf16 2e-2
  queued "network on 2 tensor ranks" network 2 fp32 1e-4 parallel.tensor=2
  queued "gpt2 with frozen tensors" validated gpt2 "model.freeze=transformer.h.0.*"
  queued "llama" validated llama
  queued "qwen2" validated llama model.qkv_bias=true model.tie_embeddings=true
  queued "qwen3" validated llama model.qk_norm=true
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

part_speed() {
  check "gpt2-124m" beside_pytorch gpt2-124m
  check "qwen2.5-1.5b" beside_pytorch qwen2.5-1.5b
}

part_offload() {
  head -c 4M /dev/urandom >"$work/tokens"
  check "qwen2.5-1.5b offloaded" offloaded_speed
  check "llama-3-8b" larger_than_the_card
}

part_lora() { check "llama3-8b-lora" beside_pytorch llama3-8b-lora transformers peft h5py; }

[[ $device == cuda ]] && nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
status=0 skips=0
: >"$work/table"
for part in "${parts[@]}"; do
  deadline=$((SECONDS + part_seconds[$part] * patience))
  ((deadline < total_seconds * patience)) || deadline=$((total_seconds * patience))
  echo "$part, for at most $((deadline > SECONDS ? deadline - SECONDS : 0)) s"
  "part_$part"
  wait
  for folder in "$work/$part"/*; do cat "$folder/row" "$folder/log"; done >"$out/$part.log"
  for folder in "$work/$part"/*; do
    [[ -e $folder/skipped ]] && ((++skips))
    [[ -e $folder/failed ]] && status=1 && cat "$folder/row" && tail -n 12 "$folder/log"
  done
  cat "$work/$part"/*/row >>"$work/table"
  rm -rf "${work:?}/$part"
done

((status == 0)) && verdict="nothing failed" || verdict="FAILED"
printf '\n%s\n\n%s on %s after %d s, with %d of %d checks skipped; the logs are in %s\n' "$(<"$work/table")" \
  "$verdict" "$device" $SECONDS "$skips" "$(wc -l <"$work/table")" "$out" | tee "$out/table.txt"
exit $status
