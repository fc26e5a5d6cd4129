# shellcheck shell=bash
# How gpu-check.sh runs a check within its time, compares runs and records the outcome.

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
  # The parts before it have used its time up.
  if [[ $result == TIMEOUT ]] && ((deadline == total_seconds * patience && deadline < part_deadline)); then
    result=skipped && remark "the call ended while it ran"
  fi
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
  [[ $device != cuda || $1 == fp32 || $(<"$folder/log") == *"attention_backward is fused by cuDNN"* ]] ||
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
