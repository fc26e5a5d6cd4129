#!/bin/bash
# shellcheck disable=SC2317,SC2329 # Parts and checks are called by name.
set -uo pipefail

usage() {
  cat <<'END'
Usage: gpu-check.sh [--device cuda|cpu] [--out DIR] [--patience N] [PART...]

Checks Tessera on one GPU, from an unpacked bundle or a built repository, in under eight minutes.
Without a PART, it runs all but the last two.

  selftest   every kernel against the reference
  train      training against the CPU's; a restarted run against a straight one, bit for bit
  sanitizer  compute-sanitizer's memcheck and racecheck on a small run
  ranks      two and four ranks on one card against one rank
  layouts    tensor and pipeline parallelism, recomputation and placements against one rank
  speed      tokens/s beside PyTorch
  offload    large models with their state on the host; needs an 80 GB card and 128 GiB of host memory
  lora       tokens/s of a packed LoRA tune of Llama 3 8B beside transformers; needs an 80 GB card

  --device cpu  rehearse without a GPU
  --out DIR     where each part's log goes (default: gpu-check)
  --patience N  multiply every time limit by N
END
}

default_parts=(selftest train sanitizer ranks layouts speed)
all_parts=("${default_parts[@]}" offload lora)
declare -A part_seconds=([selftest]=180 [train]=120 [sanitizer]=90 [ranks]=120 [layouts]=150 [speed]=270
  [offload]=460 [lora]=460)
total_seconds=460

device=cuda out=gpu-check patience=1 parts=()
while (($#)); do
  case "$1 ${2:-}" in
    "--device cpu" | "--device cuda") device=$2 && shift ;;
    "--out "?*) out=$2 && shift ;;
    "--patience "[1-9] | "--patience "[1-9][0-9]) patience=$2 && shift ;;
    "--help "* | "-h "*) usage && exit 0 ;;
    *)
      [[ " ${all_parts[*]} " == *" $1 "* ]] || { echo "error: cannot use '$1'" && usage && exit 2; } >&2
      parts+=("$1")
      ;;
  esac
  shift
done
((${#parts[@]})) || parts=("${default_parts[@]}")

root=$(realpath "$(dirname "$0")/..")
if [[ -d $root/libexec ]]; then
  bundle=$root tessera=$root/bin/tessera mpirun=$root/bin/mpirun
  # shellcheck source=scripts/bundle/environment.sh
  source "$bundle/libexec/environment.sh"
else
  tessera=${TESSERA:-$root/build/bin/tessera} mpirun=mpirun
fi

# One card, however many the node has. Containers may forbid the single-copy transfers between ranks.
visible=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*} OMPI_MCA_btl_vader_single_copy_mechanism=none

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
  if ((ranks > 1)); then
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
    "run.device=$device" run.threads=1 "model.family=$family" "${grouped[@]}" "$@"
}

remark() { echo "$*" >"$folder/remark"; }
skip() { remark "$*" && return "$skipped"; }

# check TITLE COMMAND...: one row of the table. A part runs small checks side by side, since start-up is all they cost.
check() {
  local title=$1 began=$SECONDS result folder
  shift
  folder=$work/$part/${title//[^a-z0-9]/-}
  mkdir -p "$folder" && remark ""
  "$@" >"$folder/log" 2>&1
  case $? in
    0) result=passed ;;
    "$skipped") result=skipped ;;
    *) ((SECONDS < deadline)) && result=FAILED || result=TIMEOUT ;;
  esac
  printf '%-10s %-31s %-8s %4d s  %s\n' "$part" "$title" "$result" $((SECONDS - began)) "$(<"$folder/remark")" >"$folder/row"
  [[ $result == passed || $result == skipped ]] || : >"$folder/failed"
  [[ $result != skipped ]] || : >"$folder/skipped"
}

# queued TITLE COMMAND...: a check in the background, with at most four at a time.
queued() {
  while (($(jobs -pr | wc -l) >= 4)); do wait -n; done
  check "$@" &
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
  [[ $* != *offload_optim_frac=1* ]] || offloads run one || return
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
  [[ $device == cuda ]] || { skip "needs a GPU"; return; }
  train 2 run gpt2
  [[ $? == 2 && $(<"$folder/log") == *share_gpu* ]]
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
  local sizes=awkward
  [[ $device == cuda ]] && sizes=awkward,full,huge
  check "kernels" on 1 selftest --device "$device" --sizes "$sizes"
}

part_train() {
  for family in gpt2 llama; do
    check "$family fp32 against the cpu" against_cpu "$family" fp32 1e-4 &
    check "$family bf16 restart" same_bits "$family" bf16 &
  done
  # Dropout changes which kernels are fused, and published models train without it.
  check "gpt2 bf16 against the cpu" against_cpu gpt2 bf16 1e-2 model.dropout=0 &
  check "llama bf16 against the cpu" against_cpu llama bf16 1e-2 &
  check "llama fp32 restart" same_bits llama fp32 &
  wait
  check "packed fp32 against the cpu" against_cpu gpt2 fp32 1e-4 "${packed[@]}" train.z_loss=1e-2 &
  check "packed bf16 against the cpu" against_cpu llama bf16 1e-2 "${packed[@]}" model.dropout=0 &
  check "packed bf16 restart" same_bits llama bf16 "${packed[@]}" model.dropout=0 &
  check "lora fp32 against the cpu" against_cpu llama fp32 1e-4 lora.rank=6 lora.dropout=0.1 &
  check "lora bf16 against the cpu" against_cpu gpt2 bf16 1e-2 lora.rank=16 model.dropout=0 &
}

part_sanitizer() {
  for family in gpt2 llama; do
    check "memcheck $family bf16" sanitized memcheck small_run "$family" bf16 &
    check "memcheck $family fp32" sanitized memcheck small_run "$family" fp32 &
    check "racecheck $family fp32" sanitized racecheck small_run "$family" fp32 &
  done
  # With a filter on kernel names, racecheck faults inside cuBLASLt's bf16 product, as it does under PyTorch. So the
  # kernels that use shared memory are taken alone, in both types.
  for kernels in norm sum cross_entropy; do
    check "racecheck $kernels" sanitized racecheck on 1 selftest --device cuda --sizes awkward --only "$kernels" &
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
  check "1 rank: gpt2" reference gpt2 fp32 &
  check "1 rank: llama" reference llama fp32 &
  check "1 rank: llama bf16" reference llama bf16 &
  wait
  queued "random strategies on 2 x 2" layout 4 llama fp32 parallel.data=2 parallel.tensor=2 parallel.random_strategies=1
  queued "the solver on 2 x 2" layout 4 gpt2 fp32 parallel.data=2 parallel.tensor=2 parallel.sharding=solver
  queued "tensor" layout 2 gpt2 fp32 "${tensor[@]}" parallel.sequence_parallel=false
  queued "tensor and sequence" layout 2 llama fp32 "${tensor[@]}" parallel.sequence_parallel=true
  queued "tensor in bf16" layout 2 llama bf16 "${tensor[@]}"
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

[[ $device == cuda ]] && nvidia-smi --id="$CUDA_VISIBLE_DEVICES" --query-gpu=name,driver_version --format=csv,noheader
status=0 skips=0
: >"$work/table"
for part in "${parts[@]}"; do
  deadline=$((SECONDS + part_seconds[$part] * patience))
  ((deadline < total_seconds * patience)) || deadline=$((total_seconds * patience))
  echo "$part, for at most $((deadline - SECONDS)) s"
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
