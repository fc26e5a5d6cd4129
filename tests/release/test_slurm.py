"""The shipped job scripts under a real Slurm. Needs root."""

import re

import pytest

from harness import DEFAULT_ENVIRONMENT, ROOT, TESSERA, read_summary, tessera
from live_jobs import ENDLESS, assert_same_run, logged_steps, saved_steps, wait_until
from private_slurm import private_slurm
from tiny_runs import tiny_deck

SIZE = ("--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1")
GPUS = 6

# The GPUs are stand-ins, so the ranks train on the CPU. Each first says what Slurm has given it.
ON_THE_CPU = f"""#!/bin/bash
[[ $1 != train ]] || echo "rank $SLURM_PROCID has $SLURM_CPUS_PER_TASK cores and sees $SLURM_GPUS_ON_NODE GPUs"
exec {TESSERA} "${{@/run.device=cuda/run.device=cpu}}"
"""


@pytest.fixture
def slurm(tmp_path):
    wrapper = tmp_path / "tessera"
    wrapper.write_text(ON_THE_CPU)
    wrapper.chmod(0o755)
    environment = DEFAULT_ENVIRONMENT | {"TESSERA": str(wrapper), "OMPI_MCA_mpi_yield_when_idle": "1"}
    with private_slurm(tmp_path / "slurm", environment, cpus=2 * GPUS, gpus=GPUS) as run:
        yield run


class Job:
    def __init__(self, slurm, deck, *options, script="cpu", size=SIZE):
        self.slurm = slurm
        self.number = slurm("sbatch", "--parsable", *size, *options, ROOT / f"jobs/{script}.sbatch", deck)
        self.log_file = deck.with_name(f"tessera-{self.number}.log")

    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def field(self, name):
        return re.findall(rf"\b{name}=(\S+)", self.slurm("scontrol", "show", "job", self.number))[0]

    def has_ended(self):
        return not self.slurm("squeue", "--noheader")

    def wait_for(self, condition):
        wait_until(lambda: self.has_ended() or condition(), seconds=300, pause=0.5)
        assert condition(), self.log()

    def outcome(self):
        self.wait_for(self.has_ended)
        return self.field("JobState"), self.field("ExitCode"), int(self.field("Restarts"))


def test_time_limits_and_requeues_give_the_straight_runs_result(tmp_path, slurm):
    keys = ENDLESS | {"train.evaluate_every": 50}
    deck, run = tiny_deck(tmp_path, **keys), tmp_path / "run"
    job = Job(slurm, deck, "--time=1")  # Slurm's shortest.
    job.wait_for(lambda: "because of the time limit" in job.log())
    job.wait_for(lambda: logged_steps(run) > saved_steps(run)[-1] and job.log().count("by Slurm's limit") == 2)

    slurm("scontrol", "requeuehold", job.number)  # As preemption does.
    job.wait_for(lambda: "because of SIGTERM" in job.log() and job.field("JobState") == "PENDING")
    slurm("scontrol", "release", job.number)
    job.wait_for(lambda: logged_steps(run) > saved_steps(run)[-1] and job.log().count("by Slurm's limit") == 3)

    slurm("scontrol", "update", "PartitionName=only", "State=DOWN")  # No job starts until the deck has been edited.
    slurm("scancel", "--signal=USR1", job.number)
    job.wait_for(lambda: "because of SIGUSR1" in job.log())
    last = saved_steps(run)[-1] + 2
    tiny_deck(tmp_path, **keys | {"train.steps": last, "run.time_limit": "1s"})  # Time for one step a job.
    slurm("scontrol", "update", "PartitionName=only", "State=UP")

    assert job.outcome() == ("COMPLETED", "0:0", 4), job.log()
    assert "TIME LIMIT" not in job.log()
    tessera("train", deck, f"run.directory={tmp_path}/straight", "run.time_limit=0", ranks=2, timeout=900)
    assert_same_run(run, tmp_path / "straight", last)


def test_no_other_ending_is_requeued(tmp_path, slurm):
    deck, run = tiny_deck(tmp_path, **ENDLESS), tmp_path / "run"

    def training_job():
        before = logged_steps(run)
        job = Job(slurm, deck)
        job.wait_for(lambda: logged_steps(run) > before)
        return job

    job = training_job()
    (run / "STOP").touch()
    assert job.outcome() == ("FAILED", "3:0", 0)
    (run / "STOP").unlink()

    job = training_job()
    slurm("scancel", job.number)
    assert job.outcome()[::2] == ("CANCELLED", 0)
    assert (read_summary(run)["cause"], saved_steps(run)[-1]) == ("SIGTERM", logged_steps(run))

    job = training_job()
    [marker] = run.glob("running.*")
    slurm("sh", "-c", f"kill -9 {marker.name.split('.')[2]}")
    assert job.outcome()[::2] == ("FAILED", 0)

    assert Job(slurm, tmp_path / "absent.ini").outcome() == ("FAILED", "2:0", 0)


@pytest.mark.parametrize("script", ["gpu-node", "gpu-nodes"])
def test_a_gpu_script_takes_every_gpu_and_core_of_its_node(tmp_path, slurm, script):
    job = Job(slurm, tiny_deck(tmp_path), script=script, size=["--nodes=1"])
    assert job.outcome() == ("COMPLETED", "0:0", 0), job.log()
    assert read_summary(tmp_path / "run")["ranks"] == GPUS
    assert job.log().count(f"has 2 cores and sees {GPUS} GPUs") == GPUS
    assert not list(tmp_path.glob("*.failures"))


def rank_zero(run):
    return next(run.glob("running.*")).name.split(".")[2]


def test_a_chain_survives_a_timeout_and_a_stall(tmp_path, slurm):
    # Blind to the limit, as when a save takes far longer than the ones before.
    keys = ENDLESS | {"run.time_limit": 0, "run.stall_timeout": "5s", "train.evaluate_every": 50}
    deck, run = tiny_deck(tmp_path, **keys), tmp_path / "run"
    job = Job(slurm, deck, "--time=1", script="gpu-node")
    job.wait_for(lambda: "DUE TO TIME LIMIT" in job.log() and job.field("Restarts") == "1")
    slurm("scontrol", "update", f"JobId={job.number}", "TimeLimit=10")
    job.wait_for(lambda: saved_steps(run) and logged_steps(run) > saved_steps(run)[-1])

    last = saved_steps(run)[-1] + 2
    tiny_deck(tmp_path, **keys | {"train.steps": last})
    slurm("sh", "-c", f"kill -STOP {rank_zero(run)}")  # The rank that would write the summary.
    assert job.outcome() == ("COMPLETED", "0:0", 2), job.log()
    assert "(run.stall_timeout)" in job.log()
    tessera("train", deck, f"run.directory={tmp_path}/straight", ranks=2, timeout=900)
    assert_same_run(run, tmp_path / "straight", last)


def test_a_chain_ends_when_it_keeps_losing_its_node(tmp_path, slurm):
    deck = tiny_deck(tmp_path, **ENDLESS)
    job = Job(slurm, deck, "--export=ALL,TESSERA_RETRIES=1", script="gpu-nodes")
    for attempt in (1, 2):
        job.wait_for(lambda attempt=attempt: job.log().count("step       1/") == attempt)
        slurm("scontrol", "update", "PartitionName=only", "State=DOWN")
        # The cluster has processes of its own, and its ranks are the only ones of that name. A dead node saves nothing.
        ranks = slurm("pidof", "tessera")
        slurm("sh", "-c", f"kill -STOP {ranks}")
        slurm("scontrol", "update", "NodeName=localhost", "State=DOWN", "Reason=test")
        slurm("sh", "-c", f"kill -KILL {ranks} || true")
        # This node is not really dead, and would refuse the job again while it still has the old one.
        wait_until(lambda: not slurm("sh", "-c", "pidof slurmstepd || true"), seconds=120, pause=0.5)
        slurm("sh", "-c", "scontrol update NodeName=localhost State=RESUME || true")  # It may be back already.
        slurm("scontrol", "update", "PartitionName=only", "State=UP")
    assert job.outcome() == ("FAILED", "1:0", 2), job.log()
    assert "2 jobs in a row have failed without a new checkpoint" in job.log()


@pytest.mark.parametrize("manager", ["none", "pmix"])
def test_commands_work_in_an_interactive_shell(tmp_path, slurm, manager):
    deck = tiny_deck(tmp_path)
    lines = [
        f"{TESSERA} --version",
        f"{TESSERA} plan {deck} --ranks 2",
        f"{TESSERA} train {deck} train.steps=2",
        f"srun --overlap --mpi=pmix --ntasks=2 {TESSERA} train {deck}",
        "echo all is well",
        "scancel $SLURM_JOB_ID",  # With PMIx, srun would wait for the tasks that have no terminal.
    ]
    (tmp_path / "typed").write_text("set -e\n" + "\n".join(lines) + "\n")
    shell = f"srun --mpi={manager} --ntasks=2 --pty bash {tmp_path}/typed"
    assert "all is well" in slurm("timeout", "20", "script", "--quiet", "--command", shell, tmp_path / "screen")
    assert read_summary(tmp_path / "run")["ranks"] == 2


@pytest.mark.parametrize("script", sorted((ROOT / "jobs").glob("gpu*.sbatch")), ids=lambda script: script.name)
def test_the_gpu_scripts_differ_only_in_what_they_ask_for(script):
    def commands(file):
        lines = file.read_text().replace(file.name, "").replace("=cuda", "=cpu").splitlines()
        own = ("#", "export NCCL", "gpus=", "room=", "ranks=", "placement=")
        return [line for line in lines if line and not line.startswith(own)]

    assert commands(script) == commands(ROOT / "jobs/cpu.sbatch")
