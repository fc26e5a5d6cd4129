"""Watches, signals and kills jobs while they run."""

import contextlib
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

from harness import checkpoint_path, finish, read_metrics, start, tessera
from tiny_runs import assert_same_bits, read_state

# A run that only ends when it is made to, and whose rates do not depend on where that is.
ENDLESS = {"train.steps": 10**6, "optimizer.decay_end": 1000, "optimizer.min_learning_rate": 0.001}
RESULTS = ("step", "loss", "grad_norm", "learning_rate", "validation_loss")


@contextlib.contextmanager
def running(*arguments, **options):
    """A started command that does not outlive a failed test."""
    with start(*arguments, **options) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                send([*rank_processes(job).values(), job.pid], signal.SIGKILL)


def wait_until(condition, job=None, seconds=120, pause=0.002):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert job is None or job.poll() is None, f"ended early, with {job.returncode}: {job.communicate()}"
        assert time.monotonic() < deadline, f"nothing happened in {seconds} s"
        time.sleep(pause)
    return result


def rank_processes(mpirun):
    """The process of each rank that has been started, by rank."""
    found = {}
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{mpirun.pid}/task").glob("*/children"):
            for child in children.read_text().split():
                if rank := re.search(rb"OMPI_COMM_WORLD_RANK=(\d+)", Path(f"/proc/{child}/environ").read_bytes()):
                    found[int(rank[1])] = int(child)
    return found


def send(processes, number):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


def has_ended(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


def peak_memory(*arguments):
    """Of the command alone: a child's count starts at its parent's size, so a small process launches it."""
    with start(*arguments, wrapper=["time", "--format=%M"]) as job:
        report = job.communicate(timeout=600)[1]
    assert job.returncode == 0, report
    return int(report.split()[-1]) << 10


def build_library(folder, name, *flags):
    """Compiles NAME.cpp, beside this file, for LD_PRELOAD."""
    library = folder / f"{name}.so"
    source = Path(__file__).with_name(f"{name}.cpp")
    subprocess.run(["mpicxx", "-DOMPI_SKIP_MPICXX", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
    return library


def bad_disk(folder, fault):
    """The environment in which a command meets this fault of bad_disk.cpp."""
    return {"LD_PRELOAD": str(build_library(folder, "bad_disk", "-Wl,--as-needed", f"-D{fault}"))}


def logged_steps(run):
    file = run / "metrics.csv"
    return max(file.read_text().count("\n") - 1, 0) if file.exists() else 0


def saved_steps(run):
    return sorted(int(path.stem.removeprefix("step-")) for path in run.glob("checkpoints/step-*.h5"))


def assert_same_run(run, straight, step):
    assert_same_bits(read_state(run, step), read_state(straight, step))
    found, wanted = read_metrics(run), read_metrics(straight)
    for column in RESULTS:
        assert found[column].tobytes() == wanted[column].tobytes(), column


def finish_and_compare(deck, run, ranks=None):
    """Takes an endless run a little further, and compares it with one that was never disturbed."""
    last = max(saved_steps(run), default=0) + 2
    straight = run.with_name("straight")
    for directory in (run, straight):
        tessera("train", deck, f"train.steps={last}", f"run.directory={directory}", ranks=ranks, timeout=900)
    assert_same_run(run, straight, last)


def freeze_in_a_save(job, run, processes, delay):
    """Returns with every rank suspended while a checkpoint is half made."""

    def frozen():
        partial = checkpoint_path(run, logged_steps(run)).with_suffix(".h5.partial")
        if not partial.exists():
            return False
        time.sleep(delay * random.random())
        send(processes, signal.SIGSTOP)
        if partial.exists():
            return True
        send(processes, signal.SIGCONT)
        return False

    wait_until(frozen, job, pause=0.0005)


def kill_again_and_again(deck, run, kills, interval, ranks=2):
    """Kills one rank or all, in turn during a save, a step, a save and the start. Returns how many saves were cut."""
    chance = random.Random(8)
    cut_saves = 0
    for kill in range(kills):
        moment = ("save", "step", "save", "start")[kill % 4]
        victims = chance.choice([[rank] for rank in range(ranks)] + [range(ranks)])
        before, logged, delay = max(saved_steps(run), default=0), logged_steps(run), chance.random()
        with running("train", deck, ranks=ranks, env={"OMPI_MCA_odls_base_sigkill_timeout": "0"}) as job:
            wait_until(lambda job=job: len(rank_processes(job)) == ranks and is_claimed(run, job), job)
            processes = rank_processes(job)
            if moment != "start":
                wait_until(lambda logged=logged: logged_steps(run) > logged, job)
            if moment == "save":
                freeze_in_a_save(job, run, processes.values(), 0.03 * delay)
            else:
                time.sleep(0.05 * delay)
            send([processes[rank] for rank in victims], signal.SIGKILL)
            send(processes.values(), signal.SIGCONT)
            result = finish(job, status=128 + signal.SIGKILL)
        newest = max(saved_steps(run), default=0)
        assert "damaged" not in result.stderr
        assert newest >= max([before, *map(int, re.findall(r"saved \S+step-(\d+)\.h5", result.stdout))])
        assert (
            0 <= logged_steps(run) - newest <= 2 * interval
        )  # One save may be in the background when the next is due.
        cut_saves += checkpoint_path(run, newest + interval).with_suffix(".h5.partial").exists() and moment == "save"
    return cut_saves


def is_claimed(run, mpirun):
    return any(run.glob(f"running.*.{rank_processes(mpirun).get(0)}.*"))
