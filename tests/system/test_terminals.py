"""Ctrl-C, a terminal that goes away, and readers of the log that leave or pause."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import DEFAULT_ENVIRONMENT, MPIRUN, TESSERA, finish, read_metrics, read_summary, tessera
from live_jobs import ENDLESS, bad_disk, finish_and_compare, logged_steps, running, saved_steps, wait_until
from tiny_runs import tiny_deck

TALKATIVE = ("train.steps=30", "train.evaluate_every=1")  # Every step prints a line.


@pytest.fixture
def deck(tmp_path):
    return tiny_deck(tmp_path, **ENDLESS)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@contextlib.contextmanager
def training(deck, *overrides, launcher=(), **streams):
    line = [*launcher, TESSERA, "train", deck, *overrides]
    job = subprocess.Popen(line, env=DEFAULT_ENVIRONMENT | os.environ, **{"stdin": subprocess.DEVNULL} | streams)
    try:
        yield job
    finally:
        job.kill()
        job.wait()


@contextlib.contextmanager
def full_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    with os.fdopen(reader) as source, os.fdopen(writer, "w") as sink:
        yield source, sink


def assert_saved(run, cause):
    summary = read_summary(run)
    assert (summary["status"], summary["cause"]) == ("interrupted", cause)
    assert summary["step"] == saved_steps(run)[-1] == logged_steps(run) > 0


def assert_finished(run):
    assert (read_summary(run)["status"], saved_steps(run)) == ("finished", [30])
    assert read_metrics(run)["step"].tolist() == list(range(1, 31))


@pytest.mark.parametrize("cause", ["SIGINT", "SIGHUP"])
def test_ctrl_c_and_a_closed_terminal_save(deck, run, cause):
    keyboard, terminal = os.openpty()
    session = ["env", "--default-signal=INT,HUP", "setsid", "--ctty"]
    with training(deck, launcher=session, stdin=terminal, stdout=terminal, stderr=terminal) as job:
        os.close(terminal)
        wait_until(lambda: logged_steps(run), job)
        with os.fdopen(keyboard, "wb", buffering=0) as keys:
            if cause == "SIGINT":
                keys.write(b"\x03")
                job.wait(120)
        assert job.wait(120) == 75
    assert_saved(run, cause)
    finish_and_compare(deck, run)


def test_a_second_ctrl_c_ends_a_job_that_is_stuck_in_its_save(tmp_path, deck, run):
    with running("train", deck, env=bad_disk(tmp_path, "HANG_IN_A_SAVE")) as job:
        wait_until(lambda: logged_steps(run), job)
        job.send_signal(signal.SIGINT)
        wait_until(lambda: any(run.glob("checkpoints/*.partial")), job)
        wait_until(lambda: job.send_signal(signal.SIGINT) or job.poll() is not None, pause=0.05)
        assert "another Ctrl-C" in finish(job, -signal.SIGINT).stdout
    assert saved_steps(run) == []


def test_a_background_job_under_nohup_outlives_ctrl_c_and_its_terminal(deck, run):
    keyboard, terminal = os.openpty()
    session = ["env", "--ignore-signal=INT,HUP", "setsid", "--ctty"]
    with training(deck, launcher=session, stdin=terminal, stdout=terminal, stderr=terminal) as job:
        os.close(terminal)
        wait_until(lambda: logged_steps(run), job)
        os.write(keyboard, b"\x03")
        for disturb in (lambda: job.send_signal(signal.SIGHUP), lambda: os.close(keyboard)):
            disturb()
            later = logged_steps(run) + 10
            wait_until(lambda later=later: logged_steps(run) > later, job)
        job.send_signal(signal.SIGINT)
        assert job.wait(120) == 75
    assert_saved(run, "SIGINT")


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">&-", ">/dev/full 2>&1"])
def test_closed_and_full_streams_change_no_status_and_no_file(deck, run, redirection):
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    tessera("train", deck, *TALKATIVE, wrapper=shell)
    assert_finished(run)
    tessera("train", deck, "train.steps=many", wrapper=shell, status=2)
    with running("train", deck, wrapper=shell) as job:
        wait_until(lambda: logged_steps(run) > 30, job)
        assert Path(f"/proc/{job.pid}/fd/1").readlink().parent == Path("/dev")


@pytest.mark.parametrize("launcher", [[], [*MPIRUN, "-n", "2"]], ids=["alone", "mpirun"])
def test_a_run_outlives_the_reader_of_its_pipe(deck, run, launcher):
    with training(deck, *TALKATIVE, launcher=launcher, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        job.stdout.readline()
        job.stdout.close()
        assert job.wait(120) == 0
    assert_finished(run)


def test_a_reader_that_never_reads_holds_up_neither_the_run_nor_its_end(deck, run):
    with full_pipe() as (_, sink), training(deck, *TALKATIVE, stdout=sink, stderr=sink) as job:
        assert job.wait(120) == 0
    assert_finished(run)


def test_a_reader_that_pauses_misses_nothing(deck, run):
    with full_pipe() as (source, sink), training(deck, "train.evaluate_every=1", stdout=sink) as job:
        sink.close()
        wait_until(lambda: logged_steps(run) > 20, job)
        lines = (line for line in source if line.startswith("step") and "loss" in line)
        steps = [next(lines)]
        job.terminate()
        steps += lines
        assert job.wait(120) == 75
    assert [int(line.split()[1].split("/")[0]) for line in steps] == read_metrics(run)["step"].tolist()
