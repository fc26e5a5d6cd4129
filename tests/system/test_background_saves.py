"""A save in the background holds what the step's own save would, and keeps every guarantee of one."""

import re

import pytest

from harness import checkpoint_path, finish, read_summary, tessera, tessera_json
from live_jobs import ENDLESS, bad_disk, logged_steps, running, saved_steps, wait_until
from tiny_runs import assert_same_bits, read_state, tiny_deck

WAITED = r"saved \S+step-0*(\d+)\.h5 in [\d.]+ s, of which training waited"


def background_steps(log):
    return [int(step) for step in re.findall(WAITED, log)]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "lora.rank=2"),
        (3, "parallel.data=3 memory.shard_param_frac=1 memory.offload_optim_frac=0.5"),
        (4, "parallel.tensor=2 parallel.pipeline=2 parallel.schedule=chimera parallel.sharding=megatron"),
    ],
)
def test_every_checkpoint_has_the_bits_of_one_saved_in_the_foreground(tmp_path, ranks, layout):
    deck = tiny_deck(tmp_path, **{"checkpoint.every_steps": 1, "checkpoint.keep": 0, "parallel.microbatch_size": 1})
    assert background_steps(tessera("train", deck, *layout.split(), ranks=ranks).stdout) == [1, 2, 3, 4]
    keys = [*layout.split(), "checkpoint.background=false", f"run.directory={tmp_path}/plain"]
    assert background_steps(tessera("train", deck, *keys, ranks=ranks).stdout) == []
    for step in range(1, 6):
        assert_same_bits(read_state(tmp_path / "run", step), read_state(tmp_path / "plain", step))
    planned = tessera_json("plan", deck, *layout.split(), "--ranks", ranks)["snapshot_bytes"]
    assert read_summary(tmp_path / "run")["snapshot_bytes"] == pytest.approx(planned, rel=0.4)
    assert read_summary(tmp_path / "plain")["snapshot_bytes"] == 0


def test_training_goes_on_while_the_disk_is_busy_and_a_stop_waits_for_it(tmp_path):
    deck, run = tiny_deck(tmp_path, **ENDLESS, **{"checkpoint.every_steps": 10, "checkpoint.keep": 0}), tmp_path / "run"
    with running("train", deck, ranks=2, env=bad_disk(tmp_path, f'GATE="{tmp_path}/gate"')) as job:
        wait_until(lambda: logged_steps(run) == 20, job)
        assert saved_steps(run) == []
        (run / "STOP").touch()
        (tmp_path / "gate").touch()
        finish(job, status=3)
    assert saved_steps(run)[:2] == [10, 20]
    assert saved_steps(run)[-1] == logged_steps(run)
    assert not list(run.glob("checkpoints/*.partial"))
    tessera("train", deck, "train.steps=10", f"run.directory={tmp_path}/straight", ranks=2)
    assert_same_bits(read_state(run, 10), read_state(tmp_path / "straight", 10))


def test_a_byte_that_the_disk_loses_fails_the_job_and_leaves_the_earlier_checkpoint(tmp_path):
    deck, run = tiny_deck(tmp_path, **ENDLESS, **{"checkpoint.keep": 1}), tmp_path / "run"
    tessera("train", deck, "train.steps=2", ranks=2)
    env = bad_disk(tmp_path, "LOST_IN_THE_BACKGROUND")
    result = tessera("train", deck, "checkpoint.every_steps=4", ranks=2, env=env, status=1)
    assert "step 4 was not saved, and earlier checkpoints are untouched" in result.stderr
    assert list((run / "checkpoints").iterdir()) == [checkpoint_path(run, 2)]
    assert read_summary(run)["status"] == "failed"


def test_a_run_that_diverges_first_ends_its_pending_save(tmp_path):
    keys = {"optimizer.type": "sgd", "optimizer.learning_rate": 1e15, "optimizer.clip_norm": 0}
    deck = tiny_deck(tmp_path, **keys, **{"checkpoint.every_steps": 1, "checkpoint.keep": 0, "train.steps": 50})
    tessera("train", deck, status=4)
    tessera("train", deck, "checkpoint.background=false", f"run.directory={tmp_path}/plain", status=4)
    assert saved_steps(tmp_path / "run") == saved_steps(tmp_path / "plain") != []


def test_a_disk_that_never_answers_is_a_stall(tmp_path):
    deck = tiny_deck(tmp_path, **ENDLESS, **{"checkpoint.every_steps": 3, "run.stall_timeout": "2s"})
    result = tessera("train", deck, ranks=2, env=bad_disk(tmp_path, f'GATE="{tmp_path}/gate"'), status=1)
    assert "saving a checkpoint" in result.stderr


def test_the_snapshot_counts_against_the_host_budget(tmp_path):
    deck = tiny_deck(tmp_path, **{"checkpoint.every_steps": 2, "memory.host_budget": "300KiB"})
    assert tessera_json("plan", deck, "--ranks", 1)["snapshot_bytes"] == 0
    refusal = tessera("train", deck, "checkpoint.background=true", status=2).stderr
    assert re.search(r"checkpoint.background is true, but a rank's snapshot takes \d+ KiB", refusal)
    log = tessera("train", deck).stdout
    assert "saves   hold training up" in log
    assert (background_steps(log), saved_steps(tmp_path / "run")) == ([], [4, 5])
