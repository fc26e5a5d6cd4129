"""The scripts that judge Tessera must be able to say no."""

import os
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
    for name, body in {"squeue": f"echo {answer}", "scontrol": "", "srun": 'echo "end $SLURM_JOB_END_TIME"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1", "SLURM_JOB_END_TIME": "1000"}
    command = ["bash", ROOT / f"jobs/{script}.sbatch", "my.ini"]
    environment = slurm | {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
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
