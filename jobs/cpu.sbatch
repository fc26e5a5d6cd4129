#!/bin/bash
# Trains on CPU nodes, as a chain of jobs that requeues itself until the run has finished.
#
#     sbatch jobs/cpu.sbatch my.ini [KEY=VALUE...]
#
# Options before the script's name override those below; add your site's --account and --partition there or here.
# docs/guide/slurm.md explains submitting, watching and stopping.

#SBATCH --job-name=tessera
#SBATCH --nodes=2
# Whole nodes, with all of their cores and memory.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
# A requeued job keeps its number, and so its log.
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.log

# Load the modules that Tessera was built with here.

set -u
: "${1:?usage: sbatch jobs/cpu.sbatch DECK [KEY=VALUE...]}"

tessera=${TESSERA:-build/bin/tessera}
# So many jobs in a row may follow one that stalled or lost a node, without a new checkpoint between them.
retries=${TESSERA_RETRIES:-3}

nodes=${SLURM_JOB_NUM_NODES:-1}
# One rank a socket, with all of that socket's cores as its threads. A share of a node may have room for fewer.
ranks=$(lscpu --parse=SOCKET | grep -v '^#' | sort -u | wc -l)
room=$((SLURM_CPUS_ON_NODE / ${SLURM_CPUS_PER_TASK:-1}))
ranks=$((ranks < room ? ranks : room))
placement=(--distribution=block:cyclic)
# sbatch --ntasks and --ntasks-per-node override that.
ranks=${SLURM_NTASKS_PER_NODE:-$((${SLURM_NTASKS:-0} > 0 ? (SLURM_NTASKS - 1) / nodes + 1 : ranks))}
cores=${SLURM_CPUS_PER_TASK:-$((SLURM_CPUS_ON_NODE > ranks ? SLURM_CPUS_ON_NODE / ranks : 1))}

# The site's way to start MPI ranks, if it has one.
mpi=${SLURM_MPI_TYPE:-$(scontrol show config | awk '$1 == "MpiDefault" { print $3 }')}
if [[ $mpi =~ ^(|none|\(null\))$ && -z ${SLURM_MPI_TYPE:-} ]]; then
  [[ $("$tessera" --version) == *"Open MPI"* ]] && mpi=pmix || mpi=pmi2
fi

# In a job array, a plain number can stand for all of its tasks.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# Tessera saves and stops ahead of this time. Slurm sets it only from 23.02 on, and squeue may answer with a word.
if end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format=%e) && [[ $end =~ ^[0-9]+$ ]]; then
  export SLURM_JOB_END_TIME=$end
fi

# Training names any fault in the deck.
run=$("$tessera" directory "$@" 2>/dev/null)
summary_stamp() { stat --format='%i %y' "$run/summary.json" 2>/dev/null; }
earlier_summary=$(summary_stamp)
log_start=$(stat --dereference --format=%s "/proc/$$/fd/2")

# A job that loses its node cannot count itself afterwards, so each counts itself as failed until it knows better.
failures_file=tessera-$job.failures
count_failures() {
  local checkpoints=("$run"/checkpoints/step-*.h5) before
  newest=${checkpoints[-1]##*/} failures=0
  [[ ! -e $failures_file ]] || read -r failures before <"$failures_file"
  [[ ${before:-} == "$newest" ]] || failures=0
}
end_after_too_many() {
  count_failures
  ((failures > retries)) || return 0
  echo "error: $failures jobs in a row have failed without a new checkpoint, so the chain ends here" >&2
  rm "$failures_file"
  exit 1
}
end_after_too_many
echo "$((failures + 1)) $newest" >"$failures_file"

# A job that is cancelled, preempted or out of time gets SIGTERM. The shell must outlive it, to give the ranks time to
# save. Slurm itself decides whether a preempted job comes back, but never requeues one that is out of time.
terminated=
# shellcheck disable=SC2317,SC2329 # The trap calls it.
on_termination() {
  if [[ -z $terminated && ${SLURM_JOB_END_TIME:-} ]] && (($(date +%s) >= SLURM_JOB_END_TIME)); then
    scontrol requeue "$job"
  fi
  terminated=yes
}
trap on_termination TERM INT HUP

# --wait ends the other ranks if one dies. --kill-on-bad-exit would too, but it takes 75 for a failure.
srun --mpi="$mpi" --ntasks="${SLURM_NTASKS:-$((nodes * ranks))}" --ntasks-per-node="$ranks" --cpus-per-task="$cores" \
  "${placement[@]}" --kill-on-bad-exit=0 --wait=60 "$tessera" train "$@" run.device=cpu &
step=$!
# A signal ends a wait, but not the step.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# The summary outranks srun's status, which one rank that is slow to leave can spoil.
if [[ $(summary_stamp) != "$earlier_summary" ]] && grep -qs '^ "status": "interrupted"' "$run/summary.json"; then
  status=75
fi
# Slurm may have taken the job back for a lost node before its signal has come, and srun's status can then be 0. Either
# way the count stays, so jobs that are always cut off before they save do not go on for ever.
state=$(squeue --noheader --jobs="$job" --format=%T)
[[ -z $terminated && ($state == RUNNING || $status == 75) ]] || exit "$status"
# Any rank may be the one that reports a stall or a lost peer. Other failures would only repeat themselves.
if ((status != 0 && status != 75)) &&
  tail --bytes=+$((log_start + 1)) "/proc/$$/fd/2" | grep -E '^error.*(\(run.stall_timeout\)|NCCL failed)' >/dev/null; then
  end_after_too_many
  echo "The job has stalled or lost a peer, and is requeued"
  scontrol requeue "$job"
else
  rm "$failures_file"
  ((status != 75)) || scontrol requeue "$job"
fi
exit "$status"
