"""Which checkpoints a run keeps, and the ways of going on from an earlier one."""

import shutil

import pytest

from harness import checkpoint_path, read_metrics, tessera
from live_jobs import saved_steps
from tiny_runs import assert_same_bits, read_state, tiny_deck


@pytest.fixture
def trunk(tmp_path):
    """A deck, and step 2 of its finished run."""
    deck = tiny_deck(tmp_path, **{"checkpoint.keep_every": 2})
    tessera("train", deck)
    return deck, checkpoint_path(tmp_path / "run", 2)


def test_a_branch_follows_its_trunk_and_outlives_its_source(tmp_path, trunk):
    deck, source = trunk
    branch = tmp_path / "branch"
    line = ("train", deck, f"run.directory={branch}")
    branch.mkdir()
    shutil.copy(tmp_path / "run/metrics.csv", branch)
    (branch / "STOP").touch()
    tessera(*line, f"checkpoint.restart_from={source}", status=3)
    assert saved_steps(branch) == [2]
    (branch / "STOP").unlink()
    source.unlink()
    tessera(*line, "train.steps=3")
    tessera(*line, f"checkpoint.restart_from={source.relative_to(tmp_path)}", cwd=tmp_path)
    assert_same_bits(read_state(branch, 5), read_state(tmp_path / "run", 5))
    assert read_metrics(branch)["loss"].tolist() == read_metrics(tmp_path / "run")["loss"][2:].tolist()
    assert str(source) in tessera("inspect", checkpoint_path(branch, 5)).stdout


def test_a_branch_is_held_to_the_rules_of_a_restart(tmp_path, trunk):
    deck, source = trunk
    branch = (f"run.directory={tmp_path}/branch", f"checkpoint.restart_from={source}")
    for overrides, message in {
        (f"checkpoint.restart_from={source}",): "began at step 0",
        (*branch, "optimizer.learning_rate=0.1"): "run.allow_change=optimizer.learning_rate",
        (*branch, "train.steps=1"): "past this run's last step",
        (*branch, "checkpoint.restart_from=absent.h5"): "checkpoint.restart_from: absent.h5: cannot be read",
        (*branch, f"checkpoint.restart_from={tmp_path}/run"): "a directory, not a file",
    }.items():
        assert message in tessera("train", deck, *overrides, status=2).stderr
    assert not (tmp_path / "branch").exists()

    change = ("optimizer.learning_rate=0.1", "run.allow_change=optimizer.learning_rate")
    assert "learning_rate changes from 0.01 to 0.1" in tessera("train", deck, *branch, *change).stdout
    other = f"checkpoint.restart_from={checkpoint_path(tmp_path / 'run', 4)}"
    assert f"began from {source}" in tessera("train", deck, *branch, *change, other, status=2).stderr


def test_skipped_steps_get_other_batches_and_the_rest_their_own(tmp_path, trunk):
    deck, source = trunk
    branch = (f"run.directory={tmp_path}/branch", f"checkpoint.restart_from={source}")
    assert "data.skip_steps changes" in tessera("train", deck, *branch, "data.skip_steps=3-4", ranks=2).stdout
    usual, skipping = (read_metrics(tmp_path / run)["scored_targets"][-3:] for run in ("run", "branch"))
    assert (usual == skipping).tolist() == [False, False, True]
