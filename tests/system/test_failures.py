"""A rank that fails or stalls must end the whole job, and say where."""

import re
import signal
import socket
import time

import pytest

from harness import TESSERA, finish, read_summary, tessera
from live_jobs import ENDLESS, bad_disk, build_library, has_ended, logged_steps, running, wait_until
from tiny_runs import tiny_deck

HOST = socket.gethostname()


@pytest.fixture(scope="module")
def failing_mpi(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("failing_mpi"), "failing_mpi")


@pytest.fixture(scope="module")
def hanging_mpi(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("hanging_mpi"), "hanging_mpi")


def fail(folder, library, failure, status, *overrides):
    """Returns the job's output, and the seconds from the failure to the job's end."""
    deck = tiny_deck(folder, **ENDLESS, **{"parallel.data": 2})
    environment = {"LD_PRELOAD": str(library), "FAILURE": failure}
    with running("train", deck, *overrides, ranks=2, env=environment, wrapper=["prlimit", "--core=0"]) as job:
        result = finish(job, status)
    process, moment = map(int, re.search(r"process (\d+) fails at (\d+)", result.stderr).groups())
    wait_until(lambda: has_ended(process), seconds=10)
    return result.stdout + result.stderr, time.time() - moment


@pytest.mark.parametrize(
    ("failure", "status", "report"),
    [
        ("exception", 1, rf"error on rank 1 \({HOST}\): the library broke"),
        (
            "fault",
            128 + signal.SIGSEGV,
            rf"rank 1 \({HOST}\): segmentation fault \(signal 11\) at step [1-9]\d*, train",
        ),
        ("abort", 128 + signal.SIGABRT, rf"rank 1 \({HOST}\): aborted \(signal 6\) at step [1-9]"),
        ("kill", 128 + signal.SIGKILL, r"rank 1 with PID \d+ on node\s+\S+\s+exited\s+on\s+signal\s+9"),
    ],
    ids=["exception", "fault", "abort", "kill"],
)
def test_a_failing_rank_ends_the_job(tmp_path, failing_mpi, failure, status, report):
    output, seconds = fail(tmp_path, failing_mpi, failure, status)
    assert re.search(report, output), output
    assert seconds < 10


def test_a_stopped_rank_trips_the_watchdog(tmp_path, failing_mpi):
    output, seconds = fail(tmp_path, failing_mpi, "stop", 1, "run.stall_timeout=4s")
    stalled = rf"error on rank 0 \({HOST}\): nothing has advanced for 4 s \(run.stall_timeout\): at step [1-9]\d*, "
    assert re.search(stalled + r"training, in instruction \d+ \(comm\d+: reduce_scatter ", output), output
    assert 4 <= seconds < 4 + 10
    summary = read_summary(tmp_path / "run")
    assert (summary["status"], summary["step"]) == ("failed", logged_steps(tmp_path / "run"))
    assert "nothing has advanced for 4 s" in summary["cause"]


@pytest.mark.parametrize("command", ["train", "evaluate", "profile"])
def test_the_watchdog_covers_the_start_of_mpi(tmp_path, hanging_mpi, command):
    environment = {"LD_PRELOAD": str(hanging_mpi), "HANG": "MPI_Init_thread"}
    arguments = ["--output", tmp_path / "cluster.ini"] if command == "profile" else [tiny_deck(tmp_path)]
    result = tessera(command, *arguments, env=environment, status=1)
    assert f"({HOST}): nothing has advanced for 600 s (run.stall_timeout): starting MPI" in result.stderr


def test_a_job_that_hangs_as_it_leaves_keeps_its_status(tmp_path, hanging_mpi):
    environment = {"LD_PRELOAD": str(hanging_mpi), "HANG": "MPI_Finalize"}
    result = tessera("train", tiny_deck(tmp_path), "run.time_limit=0.001s", env=environment, status=75)
    assert "leaving with its status, 75" in result.stderr
    assert read_summary(tmp_path / "run")["status"] == "interrupted"


def test_a_save_that_fails_on_one_rank_names_it_and_waits_for_no_slow_one(tmp_path):
    deck, run = tiny_deck(tmp_path, **{"parallel.data": 2, "train.steps": 1}), tmp_path / "run"
    with running("train", deck, ranks=2, env=bad_disk(tmp_path, "FULL_BESIDE_MICROSECONDS=500000")) as job:
        wait_until(lambda: logged_steps(run) == 1, job)
        began = time.monotonic()
        result = finish(job, 1)
    assert time.monotonic() - began < 10
    assert re.search(rf"step 1 was not saved.*: rank 1 \({HOST}\): .*No space left", result.stderr), result.stderr
    assert read_summary(run)["status"] == "failed"
    assert not any(run.glob("checkpoints/*"))


def test_a_failed_rank_ends_the_job_alone_if_another_is_stuck_in_one_call(tmp_path):
    deck = tiny_deck(tmp_path, **{"parallel.pipeline": 2, "parallel.schedule": "1f1b", "train.steps": 1})
    result = tessera("train", deck, ranks=2, env=bad_disk(tmp_path, "FULL_BESIDE_MICROSECONDS=600000000"), status=1)
    assert re.search(rf"error on rank 1 \({HOST}\): .*No space left", result.stderr), result.stderr


def test_data_that_only_some_ranks_lack_names_the_first_of_them(tmp_path):
    deck = tiny_deck(tmp_path)
    (tmp_path / "empty").mkdir()
    line = ("train", deck, "data.train=train.h5")
    elsewhere = (":", "-n", 1, "--wdir", tmp_path / "empty", TESSERA, *line)
    assert f"error: rank 1 ({HOST}): " in tessera(*line, *elsewhere, ranks=1, cwd=tmp_path, status=2).stderr
    assert f"({HOST})" not in tessera(*line, ranks=2, cwd=tmp_path / "empty", status=2).stderr


def test_tasks_that_did_not_join_one_job_are_refused(tmp_path):
    result = tessera("train", tiny_deck(tmp_path), status=2, env={"SLURM_STEP_NUM_TASKS": "4"})
    assert "4 tasks" in result.stderr
    assert "srun --mpi=pmix" in result.stderr
    assert not (tmp_path / "run").exists()
    tessera("keys", env={"SLURM_STEP_NUM_TASKS": "1"})
    tessera("keys", env={"SLURM_STEP_NUM_TASKS": "2"}, ranks=2)


def test_commands_run_in_a_slurm_step_that_has_no_process_manager(tmp_path):
    step = {"SLURM_JOBID": "1", "SLURM_JOB_ID": "1", "SLURM_NODELIST": "localhost", "SLURM_STEP_ID": "0"}
    tessera("--version", env=step)
    tessera("train", tiny_deck(tmp_path), env=step | {"SLURM_STEP_NUM_TASKS": "1"})
    assert "2 tasks" in tessera("keys", env=step | {"SLURM_STEP_NUM_TASKS": "2"}, status=2).stderr
