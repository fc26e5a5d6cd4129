#!/bin/bash
# Trains on the GPUs of many nodes, as a chain of jobs that requeues itself until the run has finished. The run
# directory must be on a file system that all nodes share.
#
#     sbatch jobs/gpu-nodes.sbatch my.ini [KEY=VALUE...]
#
# Options before the script's name override those below; add your site's --account and --partition there or here.
# docs/guide/slurm.md explains submitting, watching and stopping.

#SBATCH --job-name=tessera
# A later job of the same run may take any other number of nodes.
#SBATCH --nodes=8
#SBATCH --exclusive
# One rank a GPU. --gpus-per-task would hide the other cards from a rank, which can keep NCCL from reaching them.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
# The cores and the memory serve the data reader, and any model state that is offloaded.
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=4:00:00
# A requeued job keeps its number, and so its log.
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.log

set -u
: "${1:?usage: sbatch jobs/gpu-nodes.sbatch DECK [KEY=VALUE...]}"

# Load the modules that Tessera was built with here.
tessera=${TESSERA:-build/bin/tessera}

# In a job array, a plain number can stand for all of its tasks.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# Tessera saves and stops ahead of this time. Slurm sets it only from 23.02 on, and squeue may answer with a word.
if end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format=%e) && [[ $end =~ ^[0-9]+$ ]]; then
  export SLURM_JOB_END_TIME=$end
fi

# A cancelled or preempted job gets SIGTERM. The shell must outlive it, to give the ranks time to save.
terminated=
trap 'terminated=yes' TERM INT HUP

# INFO also logs which network NCCL has chosen. If it is the wrong one, set NCCL_SOCKET_IFNAME or NCCL_IB_HCA.
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}

# --wait ends the other ranks if one dies. --kill-on-bad-exit would too, but it takes 75 for a failure.
srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=8 \
  "$tessera" train "$@" run.device=cuda
status=$?

# 75 means "saved; run the same line again". Any other status would only repeat itself, and after SIGTERM it is for
# Slurm to say whether the job comes back.
if ((status == 75)) && [[ -z $terminated ]]; then
  scontrol requeue "$job"
fi
exit "$status"
