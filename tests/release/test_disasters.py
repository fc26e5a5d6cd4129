"""Nothing but the steps since the last checkpoint is lost."""

import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from harness import TESSERA, checkpoint_path, read_summary, tessera
from live_jobs import (
    ENDLESS,
    assert_same_run,
    bad_disk,
    finish_and_compare,
    kill_again_and_again,
    peak_memory,
    saved_steps,
)
from tiny_runs import tiny_deck, write_samples


def test_200_kills(tmp_path):
    keys = {"run.precision": "bf16", "checkpoint.every_steps": 2, "train.evaluate_every": 3}
    deck = tiny_deck(tmp_path, **ENDLESS, **keys)
    cut_saves = kill_again_and_again(deck, tmp_path / "run", kills=200, interval=2)
    print(f"{cut_saves} kills left a partial checkpoint; the run reached step {saved_steps(tmp_path / 'run')[-1]}")
    assert cut_saves >= 60
    finish_and_compare(deck, tmp_path / "run", ranks=2)


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 8 MiB, mounted where only its holder sees it and reached through that process."""
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m small "$1" && echo mounted && read -r _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", tmp_path / "disk"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "mounted\n"
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")


def test_a_full_disk(tmp_path, small_disk):
    run = small_disk / "run"
    deck = tiny_deck(tmp_path, **ENDLESS, **{"run.directory": run, "checkpoint.keep": 1, "data.validation": None})
    tessera("train", deck, "train.steps=2", ranks=2)
    saved = checkpoint_path(run, 2).read_bytes()
    ballast = small_disk / "ballast"
    for room in (0, 4096, 16384, 65536, len(saved) // 2, len(saved) - 8192):
        ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
        refusal = tessera("train", deck, "train.steps=4", ranks=2, status=2).stderr
        assert "but the disk has" in refusal
        assert [path.read_bytes() for path in (run / "checkpoints").iterdir()] == [saved]
        ballast.unlink()
    finish_and_compare(deck, run, ranks=2)


def test_a_truncation_or_a_flipped_byte_costs_one_checkpoint(tmp_path):
    deck, straight = tiny_deck(tmp_path, **{"checkpoint.every_steps": 3}), tmp_path / "run"
    tessera("train", deck)
    sound = checkpoint_path(straight, 5).read_bytes()
    chance = random.Random(2)
    cuts = [sound[:length] for length in (0, 7, 100, len(sound) // 2, len(sound) - 1)]
    offsets = [0, len(sound) - 1, *chance.sample(range(4096), 10), *chance.sample(range(len(sound)), 30)]
    flips = [sound[:at] + bytes([sound[at] ^ 1 << chance.randrange(8)]) + sound[at + 1 :] for at in offsets]
    for number, damaged in enumerate(cuts + flips):
        run = shutil.copytree(straight, tmp_path / f"copy-{number}")
        checkpoint_path(run, 5).write_bytes(damaged)
        warned = "skipping a damaged checkpoint" in tessera("train", deck, f"run.directory={run}").stderr
        # A flip of a byte that no structure uses may pass, so there the result is what counts.
        assert warned or damaged not in cuts
        if warned:
            assert checkpoint_path(run, 5).with_suffix(".h5.damaged").read_bytes() == damaged
        assert_same_run(run, straight, 5)


def test_every_byte_of_a_file_is_checked_or_unused():
    result = subprocess.run([TESSERA.parent / "unit-tests", "[every-byte]"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "in 1 test case" in result.stdout


def test_a_job_is_gone_before_its_time_limit(tmp_path):
    deck = tiny_deck(tmp_path, **ENDLESS)
    end = int(time.time()) + 20
    tessera("train", deck, env={"SLURM_JOB_END_TIME": str(end)}, status=75)
    assert time.time() < end
    assert saved_steps(tmp_path / "run")[-1] > 1


def test_a_slow_save_in_short_writes_is_no_stall(tmp_path):
    deck = tiny_deck(tmp_path, **{"run.stall_timeout": "3s"})
    tessera("train", deck, ranks=2, env=bad_disk(tmp_path, "WRITE_MICROSECONDS=80000"))
    assert read_summary(tmp_path / "run")["save_seconds"] > 6
    tessera("train", deck, f"run.directory={tmp_path}/straight", ranks=2)
    assert_same_run(tmp_path / "run", tmp_path / "straight", 5)


def test_memory_does_not_grow_with_steps_saves_or_validation_samples(tmp_path):
    # Without a cluster file the long run alone would measure rates, and that passing peak would be all that is seen.
    cluster = tmp_path / "cluster.ini"
    tessera("profile", "--output", cluster)
    deck = tiny_deck(tmp_path, **{"checkpoint.every_steps": 10, "parallel.cluster": cluster})
    short = peak_memory("train", deck, "train.steps=20", f"run.directory={tmp_path}/short")
    many = write_samples(tmp_path / "many.h5", 10000, 3)
    assert peak_memory("train", deck, "train.steps=2000", f"data.validation={many}") < short + (8 << 20)
