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
    recipes    fp8, Muon, chunked collectives and attention over long sequences
    gpus       collectives, layouts and link rates with a card for each rank; needs two cards
    ranks      two and four ranks against one rank, sharing cards if they must
    layouts    tensor and pipeline parallelism, recomputation and placements against one rank
    context    sequences and fields that several ranks share, against one rank
    sanitizer  compute-sanitizer's memcheck and racecheck on a small run
  speed
    speed      tokens/s beside PyTorch
    lora       tokens/s of a packed LoRA tune of Llama 3 8B beside transformers; needs an 80 GB card
  fp8
    products   the three 8-bit products under each kind of scale, in under a minute
    fp8-speed  tokens/s in fp8 beside PyTorch with torchao
  transformers
    families   tokens/s of a sparse model, Gemma 3 and Qwen3.5 beside transformers
  large
    offload    large models with their state on the host; needs an 80 GB card and 128 GiB of host memory

  --device cpu  rehearse without a GPU
  --out DIR     where each part's log goes (default: gpu-check)
  --patience N  multiply every time limit by N
END
}

# The likeliest to find a fault come first, since a part that gets no time is skipped.
declare -A calls=([correctness]="selftest check train models recipes gpus ranks layouts context sanitizer" [speed]="speed lora"
  [fp8]="products fp8-speed" [large]=offload [transformers]=families)
declare -A part_seconds=([selftest]=180 [check]=90 [train]=120 [models]=90 [gpus]=120 [ranks]=120 [layouts]=150
  [sanitizer]=90 [speed]=270 [offload]=550 [lora]=460 [recipes]=90 [products]=60 [fp8-speed]=490
  [context]=90 [families]=550)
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
for _ in {1..8}; do cat "$root"/scripts/gpu_check/*.sh; done >"$work/text"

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

# shellcheck source=scripts/gpu_check/harness.sh
source "$root/scripts/gpu_check/harness.sh"
# shellcheck source=scripts/gpu_check/checks.sh
source "$root/scripts/gpu_check/checks.sh"
# shellcheck source=scripts/gpu_check/parts.sh
source "$root/scripts/gpu_check/parts.sh"

[[ $device == cuda ]] && nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
status=0 skips=0
: >"$work/table"
for part in "${parts[@]}"; do
  part_deadline=$((SECONDS + part_seconds[$part] * patience)) deadline=$part_deadline
  ((deadline < total_seconds * patience)) || deadline=$((total_seconds * patience))
  echo "$part, for at most $((deadline > SECONDS ? deadline - SECONDS : 0)) s"
  "part_${part//-/_}"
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
