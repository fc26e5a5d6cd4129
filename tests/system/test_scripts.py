"""The scripts that judge Tessera must be able to say no."""

import os
import re
import subprocess
import sys

import pytest

from bench import Turn, verdict
from harness import ROOT
from preparation.new_file import new_file

# Stands in for mpirun and the executable: a run on several ranks ends its metrics with $LAST_ROW.
FAKE = r"""#!/bin/bash
row=2,4.5,1.5
[[ $0 == *mpirun ]] && row=$LAST_ROW
for word in "$@"; do
  [[ $word == run.directory=* ]] || continue
  mkdir -p "${word#*=}"
  echo '{"rates": "measured"}' >"${word#*=}/plan.json"
  [[ ! -e ${word#*=}/STOP ]] || exit 3
  printf 'step,loss,grad_norm\n1,5.5,2.5\n%b' "${row:+$row\n}" >"${word#*=}/metrics.csv"
done
"""


@pytest.mark.parametrize(
    ("last_row", "status"), [("2,4.5001,1.5", 0), ("2,4.501,1.5", 1), ("2,4.5,1.499", 1), ("2,nan,1.5", 1), ("", 1)]
)
def test_gpu_check_compares_every_step(tmp_path, last_row, status):
    for name in ("tessera", "mpirun"):
        (tmp_path / name).write_text(FAKE)
        (tmp_path / name).chmod(0o755)
    environment = {
        "TESSERA": str(tmp_path / "tessera"),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "LAST_ROW": last_row,
    }
    command = [ROOT / "scripts/gpu-check.sh", "--device", "cpu", "--out", tmp_path / "out", "ranks"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    rows = [row for row in (tmp_path / "out/table.txt").read_text().splitlines() if "against 1 rank" in row]
    assert ["FAILED" in row for row in rows] == [status == 1] * 2


def test_benchmark_compares_with_the_faster_mode_round_by_round():
    def heat(*seconds):
        return [(Turn(ours, memory=0), Turn(theirs, memory=0)) for ours, theirs in zip((1, 2, 1), seconds, strict=True)]

    heats = {"eager": heat(3, 6, 3), "compile": heat(1.5, 3, 9)}
    assert verdict(heats) == "1.50x PyTorch"
    heats["compile"] = [(Turn(1, 0), Turn(0, 0, unfinished=True))]
    assert verdict(heats) == "3.00x PyTorch"
    heats["eager"] = [(Turn(1, 0), Turn(40, 0, unfinished=True))]
    assert verdict(heats) == "over 40.00x PyTorch"
    assert verdict({"eager": [(Turn(10, 0, unfinished=True), Turn(1, 0))]}) == "no ratio"


def test_setup_names_what_is_missing_and_installs_nothing(tmp_path):
    environment = os.environ | {"TESSERA_CACHE": str(tmp_path)}
    result = subprocess.run(
        [ROOT / "scripts/setup.sh", "--check", "test"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "pytest" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("script", ["cpu", "gpu-node", "gpu-nodes"])
@pytest.mark.parametrize(("answer", "used"), [("2000", "2000"), ("NONE", "1000"), ("", "1000")])
def test_a_job_script_takes_only_a_number_for_its_end_time(tmp_path, script, answer, used):
    environment = stand_ins(tmp_path, squeue=f"echo {answer}", scontrol="", srun='echo "end $SLURM_JOB_END_TIME"')
    slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "2", "SLURM_JOB_END_TIME": "1000"}
    command = ["bash", ROOT / f"jobs/{script}.sbatch", "my.ini"]
    result = subprocess.run(command, cwd=tmp_path, env=environment | slurm, capture_output=True, text=True)
    assert result.stdout == f"end {used}\n", result.stderr


def test_a_data_script_replaces_no_file(tmp_path):
    command = [sys.executable, ROOT / "scripts/prepare_heat.py", tmp_path, "--train=1", "--test=1", "--size=4"]
    for name in ("train.h5.partial", "test.h5"):
        (tmp_path / name).write_text("mine")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "test.h5 exists" in result.stderr
    assert [(tmp_path / name).read_text() for name in ("train.h5.partial", "test.h5")] == ["mine", "mine"]


def test_a_file_that_appears_during_the_work_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(FileExistsError), new_file(tmp_path / "a") as partial:
        partial.write_text("ours")
        (tmp_path / "a").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def stand_ins(folder, **programs):
    for name, body in programs.items():
        (folder / name.replace("_", "-")).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name.replace("_", "-")).chmod(0o755)
    return {"TESSERA": str(folder / "tessera"), "PATH": f"{folder}:/usr/bin:/bin"}


def gpu_check(folder, *parts, tessera, mode="Default", before=""):
    """The rows of its table, on three stand-in cards."""
    smi = f'[[ $1 == *uuid ]] && printf "A\\nB\\nC\\n" || echo {mode}'
    environment = stand_ins(folder, nvidia_smi=smi, tessera=tessera, mpirun='echo "$*"')
    command = ["bash", "-c", f'{before} source "$0"', ROOT / "scripts/gpu-check.sh", "--out", folder / "out", *parts]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.returncode, [" ".join(row.split()) for row in (folder / "out/table.txt").read_text().splitlines()]


def test_gpu_check_uses_every_card_and_fails_when_cudnn_refuses_full_sizes(tmp_path):
    tessera = 'echo "on $CUDA_VISIBLE_DEVICES"; echo "in 1 case, cuDNN has no algorithm for pooling"'
    status, rows = gpu_check(tmp_path, "selftest", tessera=tessera)
    assert status == 1
    assert [row.split()[1] for row in rows if "FAILED" in row and "selftest" in row] == ["full"]
    assert sorted(re.findall(r"^on (\S+)", (tmp_path / "out/selftest.log").read_text(), re.M)) == [
        "A,B,C",
        "B,C,A",
        "C,A,B",
    ]


def test_gpu_check_skips_what_gets_no_time_or_cannot_share_a_card(tmp_path):
    status, rows = gpu_check(tmp_path, "selftest", tessera="", before="SECONDS=600;")
    assert (status, sum("skipped 0 s no time was left" in row for row in rows)) == (0, 3)
    _, rows = gpu_check(tmp_path, "ranks", tessera="", mode="Exclusive_Process")
    assert all("skipped" in row and "exclusive-process" in row for row in rows if "4 ranks" in row)


INTERRUPTED = 'mkdir -p run; printf \'{\\n "status": "interrupted"\\n}\' >run/new; mv run/new run/summary.json;'
STALLED = 'echo "error on rank 1 (a): nothing has advanced for 600 s (run.stall_timeout): at step 3" >&2; exit 1'


def job_script(folder, srun, default="none", version="Open MPI v5", script="gpu-nodes", **slurm):
    """Returns its status, and whether it requeued the job."""
    scontrol = f'[[ $1 == show ]] && echo "MpiDefault = {default}" || echo requeued >>log'
    tessera = f'[[ $1 == directory ]] && echo run || echo "{version}"'
    environment = stand_ins(
        folder, srun=f'echo "$*" >arguments; {srun}', scontrol=scontrol, squeue="echo RUNNING", tessera=tessera
    )
    stand_ins(folder, lscpu="echo 0; echo 1")
    environment |= {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_ON_NODE": "96",
        "SLURM_GPUS_ON_NODE": "8",
    }
    with (folder / "log").open("a") as log:
        start = log.tell()
        command = ["bash", ROOT / f"jobs/{script}.sbatch", "my.ini"]
        status = subprocess.run(command, cwd=folder, env=environment | slurm, stderr=log).returncode
    return status, "requeued" in (folder / "log").read_text()[start:]


def test_a_job_script_requeues_by_its_own_jobs_summary(tmp_path):
    assert job_script(tmp_path, INTERRUPTED + "exit 137") == (75, True)
    assert job_script(tmp_path, "exit 2") == (2, False)
    assert job_script(tmp_path, "exit 137") == (137, False)
    assert not list(tmp_path.glob("*.failures"))


def test_a_job_script_retries_a_stall_three_times_in_a_row(tmp_path):
    saves = "mkdir -p run/checkpoints; touch run/checkpoints/step-00000005.h5;"
    requeued = [job_script(tmp_path, srun)[1] for srun in [STALLED, STALLED, saves + STALLED, *[STALLED] * 4]]
    assert requeued == [True] * 6 + [False]
    assert "4 jobs in a row have failed" in (tmp_path / "log").read_text()
    assert job_script(tmp_path, "exit 1") == (1, False)  # The log's earlier stalls are not this job's.


@pytest.mark.parametrize(
    ("site", "mpi"),
    [
        ({}, "pmix"),
        ({"version": "MPICH 4"}, "pmi2"),
        ({"default": "cray_shasta"}, "cray_shasta"),
        ({"default": "pmi2", "SLURM_MPI_TYPE": "pmix_v4"}, "pmix_v4"),
    ],
)
def test_a_job_script_follows_the_site_and_the_allocation(tmp_path, site, mpi):
    assert job_script(tmp_path, "", **site) == (0, False)
    shape = "--ntasks=16 --ntasks-per-node=8 --cpus-per-task=12 --gpus-per-node=8"
    assert (tmp_path / "arguments").read_text().startswith(f"--mpi={mpi} {shape} ")


@pytest.mark.parametrize(
    ("asked", "shape"),
    [
        ({}, (4, 2, 48)),
        ({"SLURM_CPUS_PER_TASK": "96"}, (2, 1, 96)),
        ({"SLURM_CPUS_ON_NODE": "1"}, (2, 1, 1)),
        ({"SLURM_NTASKS": "7"}, (7, 4, 24)),
        ({"SLURM_NTASKS_PER_NODE": "3"}, (6, 3, 32)),
    ],
)
def test_the_cpu_script_asks_for_no_more_than_its_allocation(tmp_path, asked, shape):
    assert job_script(tmp_path, "", script="cpu", **asked) == (0, False)
    assert "--ntasks={} --ntasks-per-node={} --cpus-per-task={} ".format(*shape) in (tmp_path / "arguments").read_text()


def test_a_job_that_slurm_has_taken_back_counts_as_failed_whatever_srun_says(tmp_path):
    lost = "printf '#!/bin/sh\\necho PENDING' >squeue; exit 0"
    assert [job_script(tmp_path, lost)[0] for _ in range(5)] == [0] * 4 + [1]


def test_a_chain_ends_if_its_jobs_always_run_out_of_time_before_they_save(tmp_path):
    srun = "kill -TERM $PPID; sleep 0.1;" + INTERRUPTED + "exit 75"
    outcomes = [job_script(tmp_path, srun, SLURM_JOB_END_TIME="1") for _ in range(5)]
    assert outcomes == [(75, True)] * 4 + [(1, False)]
