"""Kills, and the hostile corners of a cluster. tests/release has the long versions."""

import os
import subprocess

import h5py
import pytest

from harness import UNPRIVILEGED, checkpoint_path, read_summary, tessera
from live_jobs import ENDLESS, bad_disk, finish_and_compare, kill_again_and_again, peak_memory, saved_steps
from tiny_runs import STATE_GROUPS, tiny_deck


def test_kills_lose_only_the_steps_since_the_last_checkpoint(tmp_path):
    deck = tiny_deck(tmp_path, **ENDLESS, **{"checkpoint.every_steps": 2, "train.evaluate_every": 3})
    assert kill_again_and_again(deck, tmp_path / "run", kills=6, interval=2) > 0
    finish_and_compare(deck, tmp_path / "run", ranks=2)
    assert not any((tmp_path / "run").rglob("*partial"))


def test_a_save_without_room_fails_the_job_and_costs_no_checkpoint(tmp_path):
    deck, run = tiny_deck(tmp_path, **ENDLESS, **{"data.validation": None}), tmp_path / "run"
    tessera("train", deck, "train.steps=1")
    limit = ["prlimit", f"--fsize={checkpoint_path(run, 1).stat().st_size // 2}"]
    assert "a checkpoint takes" in tessera("train", deck, "train.steps=2", wrapper=limit, status=2).stderr
    fills_up = bad_disk(tmp_path, "FULL_BESIDE_MICROSECONDS=0")
    assert "step 2 was not saved" in tessera("train", deck, "train.steps=2", ranks=2, env=fills_up, status=1).stderr
    assert read_summary(run)["status"] == "failed"
    assert list((run / "checkpoints").iterdir()) == [checkpoint_path(run, 1)]
    finish_and_compare(deck, run)


@pytest.mark.parametrize("error", [38, 524])
def test_no_file_lock_is_needed(tmp_path, error):
    environment = bad_disk(tmp_path, f"LOCK_ERROR={error}")
    assert subprocess.run(["flock", tmp_path, "true"], env=os.environ | environment, capture_output=True).returncode
    deck = tiny_deck(tmp_path, **ENDLESS)
    for steps in (1, 2):
        tessera("train", deck, f"train.steps={steps}", ranks=2, env=environment)
    assert saved_steps(tmp_path / "run") == [1, 2]


def test_no_two_ranks_write_within_one_page(tmp_path):
    tessera("train", tiny_deck(tmp_path), "train.steps=1", ranks=2)
    with h5py.File(checkpoint_path(tmp_path / "run", 1)) as file:
        offsets = [tensor.id.get_offset() for group in STATE_GROUPS for tensor in file[group].values()]
    assert {offset % os.sysconf("SC_PAGESIZE") for offset in offsets} == {0}


def test_a_checkpoint_that_cannot_be_removed_only_gives_a_warning(tmp_path):
    deck = tiny_deck(tmp_path, **{"checkpoint.every_steps": 1, "checkpoint.keep": 1})
    result = tessera("train", deck, env=bad_disk(tmp_path, 'UNREMOVABLE_STEP="step-00000002.h5"'))
    assert "step-00000002.h5: cannot be removed" in result.stderr
    assert saved_steps(tmp_path / "run") == [2, 5]


def test_read_only_data_no_home_and_no_tools_are_enough(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    deck = tiny_deck(data, **{"run.directory": tmp_path / "run"})
    for path in (*data.iterdir(), data):
        path.chmod(0o555)
    sanitizers = [f"{name}={value}" for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")]
    tessera("train", deck, cwd=data, wrapper=[*UNPRIVILEGED, "env", "-i", f"HOME={data}", f"PATH={data}", *sanitizers])
    assert saved_steps(tmp_path / "run") == [5]


def test_saving_resuming_and_exporting_need_no_second_copy_of_a_tensor(tmp_path, monkeypatch):
    # AddressSanitizer would hold on to freed memory.
    monkeypatch.setenv("ASAN_OPTIONS", os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=0")
    deck = tiny_deck(tmp_path, "qwen", **ENDLESS, **{"train.batch_size": 1, "data.validation": None})
    small = peak_memory("train", deck, "train.steps=1", f"run.directory={tmp_path}/small")
    large = ("train", deck, "model.vocab_size=350000")  # An embedding of 64 MiB.
    slack = 32 << 20
    imported = (f"model.init_from={tmp_path}/export", f"run.directory={tmp_path}/imported")
    fresh, resumed = (peak_memory(*large, f"train.steps={steps}") for steps in (1, 2))
    assert peak_memory("export", tmp_path / "run", tmp_path / "export") < small + slack
    summary = read_summary(tmp_path / "run")
    planned = small + summary["device_bytes"] + summary["host_bytes"]
    assert max(fresh, resumed, peak_memory(*large, "train.steps=1", *imported)) < planned + slack
