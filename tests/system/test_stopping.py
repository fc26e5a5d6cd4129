"""A job ends in order when its time is up or it is asked to, and only one at a time has a run directory."""

import re
import signal
import time
from pathlib import Path

import pytest

from harness import UNPRIVILEGED, finish, read_summary, tessera
from live_jobs import (
    ENDLESS,
    bad_disk,
    finish_and_compare,
    logged_steps,
    rank_processes,
    running,
    saved_steps,
    send,
    wait_until,
)
from tiny_runs import tiny_deck


@pytest.fixture
def deck(tmp_path):
    return tiny_deck(tmp_path, **ENDLESS)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def assert_ended_in_order(run, status, cause):
    summary = read_summary(run)
    assert (summary["status"], summary["cause"]) == (status, cause)
    assert summary["step"] == saved_steps(run)[-1] == logged_steps(run)
    assert not any(run.glob("running.*"))


def test_the_time_limit_ends_a_job_without_any_signal(deck, run):
    tessera("train", deck, "run.time_limit=2s", ranks=2, status=75)
    assert_ended_in_order(run, "interrupted", "the time limit")


def test_slurms_end_time_bounds_the_limit(deck, run):
    past = {"SLURM_JOB_END_TIME": str(int(time.time()))}
    assert "give jobs more time" in tessera("train", deck, env=past, status=75).stderr
    assert saved_steps(run) == [1]
    assert "by Slurm's limit" in tessera("train", deck, "run.time_limit=1h", env=past, status=75).stdout
    assert saved_steps(run) == [1, 2]
    tessera("train", deck, "train.steps=5", "run.time_limit=0", env=past)
    assert "is ignored" in tessera("train", deck, "train.steps=7", env={"SLURM_JOB_END_TIME": "N/A"}).stderr


def test_a_signal_to_any_rank_or_to_mpirun_stops_all_at_one_step(deck, run):
    for rank, number in ((1, signal.SIGTERM), (0, signal.SIGUSR1), (1, signal.SIGINT), (None, signal.SIGUSR1)):
        before = logged_steps(run)
        with running("train", deck, ranks=2) as job:
            wait_until(lambda before=before: logged_steps(run) > before, job)
            send([job.pid if rank is None else rank_processes(job)[rank]], number)
            finish(job, 75)
        assert_ended_in_order(run, "interrupted", number.name)
    finish_and_compare(deck, run, ranks=2)


def test_signals_from_the_start_to_the_end_of_the_save_do_no_harm(deck, run):
    def catches_sigterm(job):
        status = Path(f"/proc/{job.pid}/status").read_text()
        return int(re.findall(r"SigCgt:\s*(\w+)", status)[0], 16) >> (signal.SIGTERM - 1) & 1

    with running("train", deck) as job:
        wait_until(lambda: catches_sigterm(job), job)
        wait_until(lambda: job.terminate() or job.poll() is not None)
        finish(job, 75)
    assert_ended_in_order(run, "interrupted", "SIGTERM")
    finish_and_compare(deck, run)


def test_signals_in_the_middle_of_a_product_corrupt_nothing(tmp_path, run):
    # The weight gradients' long sums make oneDNN move its stack pointer into the heap.
    deck = tiny_deck(tmp_path, **ENDLESS, **{"train.batch_size": 64, "run.threads": 2})
    for _ in range(3):
        before = logged_steps(run)
        with running("train", deck) as job:
            wait_until(lambda before=before: logged_steps(run) > before, job)
            wait_until(lambda job=job: job.send_signal(signal.SIGUSR1) or job.poll() is not None, pause=1e-4)
            finish(job, 75)
    finish_and_compare(deck, run)


def test_save_goes_on_and_stop_holds_until_it_is_removed(deck, run):
    with running("train", deck, "checkpoint.keep=0", ranks=2) as job:
        wait_until(lambda: logged_steps(run), job)
        (run / "SAVE").touch()
        wait_until(lambda: not (run / "SAVE").exists(), job)
        [requested] = saved_steps(run)
        wait_until(lambda: logged_steps(run) > requested, job)
        (run / "STOP").touch()
        finish(job, 3)
    assert_ended_in_order(run, "stopped", "the STOP file")
    saved = saved_steps(run)
    assert len(saved) == 2
    assert f"remove {run}/STOP" in tessera("train", deck, "run.time_limit=0.001s", status=3).stdout
    assert saved_steps(run) == saved
    (run / "STOP").unlink()
    finish_and_compare(deck, run, ranks=2)
    (run / "STOP").touch()
    tessera("train", deck, f"train.steps={saved_steps(run)[-1]}")


def test_a_save_file_that_cannot_be_removed_is_obeyed_once(deck, run):
    (run / "SAVE/inside").mkdir(parents=True)
    assert tessera("train", deck, "train.steps=3").stderr.count("SAVE: cannot be removed") == 1
    assert saved_steps(run) == [0, 3]


def test_checkpoints_follow_the_clock(deck, run):
    tessera("train", deck, "train.steps=3", "checkpoint.every_time=1e-6s", "checkpoint.keep=0", ranks=2)
    assert saved_steps(run) == [1, 2, 3]


def test_a_second_job_is_refused_until_the_first_is_dead(deck, run):
    with running("train", deck, "checkpoint.every_steps=2") as first:
        wait_until(lambda: saved_steps(run), first)
        first.send_signal(signal.SIGSTOP)
        refusal = tessera("train", deck, ranks=2, status=2).stderr
        assert refusal.count(f"another job is running here (process {first.pid} ") == 1
        assert [path.name.split(".")[2] for path in run.glob("running.*")] == [str(first.pid)]
        first.kill()  # Nobody waits for it yet, so its process number stays taken.
        finish_and_compare(deck, run)
    assert not any(run.glob("running.*"))


def test_of_jobs_that_start_together_one_runs(deck, run):
    with running("train", deck) as one, running("train", deck) as two, running("train", deck) as three:
        jobs = (one, two, three)
        wait_until(lambda: sum(job.poll() is not None for job in jobs) >= 2)
        (run / "STOP").touch()
        assert sorted(job.wait(120) for job in jobs) == [2, 2, 3]
    assert_ended_in_order(run, "stopped", "the STOP file")


def test_a_job_that_was_taken_for_dead_writes_no_more(deck, run):
    with running("train", deck) as job:
        wait_until(lambda: logged_steps(run), job)
        [marker] = run.glob("running.*")
        marker.rename(run / "running.0123456789abcdef.1.1.elsewhere")
        assert finish(job, 1).stderr.count("taken the directory over") == 1
    assert saved_steps(run) == []
    assert not (run / "summary.json").exists()


def test_a_finished_run_may_be_read_only(deck, run):
    tessera("train", deck, "train.steps=1")
    run.chmod(0o555)
    assert "has finished" in tessera("train", deck, "train.steps=1", wrapper=UNPRIVILEGED).stdout


def test_a_job_that_loses_its_directory_in_a_save_renames_and_removes_nothing(tmp_path, deck, run):
    tessera("train", deck, "train.steps=1")
    with running("train", deck, "train.steps=2", "checkpoint.keep=1", env=bad_disk(tmp_path, "STOP_IN_A_SAVE")) as job:
        wait_until(lambda: Path(f"/proc/{job.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T", job)
        [marker] = run.glob("running.*")
        marker.rename(run / "running.0123456789abcdef.1.1.elsewhere")
        time.sleep(2.1)  # The marker is looked at every 2 s.
        job.send_signal(signal.SIGCONT)
        assert "marker is gone" in finish(job, 1).stderr
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step-00000001.h5", "step-00000002.h5.partial"]
