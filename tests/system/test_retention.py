"""Which checkpoints a run keeps, and which of them a command takes."""

import re

import numpy as np
import pytest

from harness import checkpoint_path, read_metrics, read_summary, tessera, tessera_json, write_tokens
from live_jobs import saved_steps
from tiny_runs import tiny_deck, write_samples


def test_multiples_of_keep_every_are_saved_and_outlast_rotation(tmp_path):
    keys = {"train.steps": 11, "checkpoint.every_steps": 2, "checkpoint.keep_every": 3, "checkpoint.keep": 2}
    tessera("train", tiny_deck(tmp_path, **keys))
    assert saved_steps(tmp_path / "run") == [3, 6, 9, 10, 11]


def overfitting_deck(folder, **keys):
    """The model first learns which tokens occur, and then an order of them that validation does not have."""
    base = {
        "data.train": write_tokens(folder / "up.h5", np.arange(600) % 5),
        "data.validation": write_tokens(folder / "down.h5", -np.arange(100) % 5),
        "train.evaluate_every": 1,
        "optimizer.schedule": "constant",
        "checkpoint.keep": 1,
    }
    return tiny_deck(folder, **base, **keys)


def test_the_best_step_is_kept_across_jobs_until_the_validation_data_changes(tmp_path):
    deck, run = overfitting_deck(tmp_path, **{"checkpoint.keep_best": True}), tmp_path / "run"
    for steps in (10, 12):
        tessera("train", deck, f"train.steps={steps}")
        best = np.argmin(read_metrics(run)["validation_loss"]) + 1
        assert best < 10
        assert saved_steps(run) == [best, steps]
    other = f"data.validation={write_samples(tmp_path / 'other.h5', 5, 3)}"
    assert f"step {best}, the best on the old ones, is kept" in tessera("train", deck, "train.steps=13", other).stderr
    assert saved_steps(run) == [best, 13]


def test_milestones_and_the_best_step_outlive_their_keys(tmp_path):
    deck, run = overfitting_deck(tmp_path), tmp_path / "run"
    tessera("train", deck, "train.steps=10", "checkpoint.keep_best=true", "checkpoint.keep_every=9")
    best = np.argmin(read_metrics(run)["validation_loss"]) + 1
    assert best < 9
    for steps, key, kept in (
        (11, "keep_every=5", [best, 9, 10, 11]),
        (12, "keep_every=0", [best, 9, 10, 12]),
        (13, "keep_best=true", [best, 9, 10, 13]),
    ):
        tessera("train", deck, f"train.steps={steps}", f"checkpoint.{key}")
        assert saved_steps(run) == kept


def test_a_job_that_omits_keep_keeps_as_the_one_before(tmp_path):
    deck, run = tiny_deck(tmp_path, **{"checkpoint.every_steps": 1}), tmp_path / "run"
    for steps, keys, first in ((4, ["keep=0"], 1), (5, [], 1), (6, [], 1), (7, ["keep=4"], 4), (8, [], 5)):
        tessera("train", deck, f"train.steps={steps}", *(f"checkpoint.{key}" for key in keys))
        assert saved_steps(run) == list(range(first, steps + 1))


def test_a_forgotten_override_of_keep_removes_nothing(tmp_path):
    deck, run = tiny_deck(tmp_path, **{"checkpoint.every_steps": 1, "checkpoint.keep": 1}), tmp_path / "run"
    tessera("train", deck, "train.steps=3", "checkpoint.keep=0")
    for steps in (5, 6):
        tessera("train", deck, f"train.steps={steps}")
        assert saved_steps(run) == [1, 2, 3, steps]


@pytest.mark.parametrize(("keep", "ranks"), [(1, None), (2, 2)])
def test_the_last_checkpoint_from_before_a_blow_up_stays(tmp_path, keep, ranks):
    keys = {"checkpoint.every_steps": 1, "checkpoint.keep": keep, "optimizer.schedule": "constant"}
    deck, run = tiny_deck(tmp_path, **keys, **{"optimizer.weight_decay": 0}), tmp_path / "run"
    assert "blew up" not in tessera("train", deck, ranks=ranks).stderr
    assert saved_steps(run) == [4, 5][-keep:]
    for steps in (10, 12):
        too_fast = ("optimizer.learning_rate=3", "run.allow_change=optimizer.learning_rate")
        result = tessera("train", deck, f"train.steps={steps}", *too_fast, ranks=ranks)
        assert saved_steps(run) == [5, *range(steps - keep + 1, steps + 1)]
        assert "the loss blew up at step 7" in result.stderr
        assert "Step 5, the last checkpoint from before, is kept" in read_summary(run)["cause"]
    losses = read_metrics(run)["loss"]
    assert losses[5] < 6 < 10 < losses[6:].min()
    assert "blew up" in tessera("export", run, tmp_path / "export").stderr


def test_export_takes_the_best_step_and_never_another_unasked(tmp_path):
    deck, run = overfitting_deck(tmp_path, **{"train.steps": 10}), tmp_path / "run"
    tessera("train", deck, "checkpoint.keep_best=true")
    tessera("train", deck, "train.steps=11")
    best = np.argmin(read_metrics(run)["validation_loss"]) + 1
    folders = (tmp_path / f"export-{number}" for number in range(20))

    def export(source, *options):
        folder = next(folders)
        tessera("export", source, folder, *options)
        return (folder / "model.safetensors").read_bytes()

    of_best, of_last = export(checkpoint_path(run, best)), export(checkpoint_path(run, 11))
    assert export(run) == export(run, "--checkpoint", "best") == of_best != of_last
    assert export(run, "--checkpoint", "last") == of_last
    assert f"step {best}, the best" in tessera("export", run, next(folders)).stdout
    found = tessera_json("evaluate", deck, "--checkpoint", "best")
    assert (found["step"], found["loss"]) == (best, pytest.approx(read_metrics(run)["validation_loss"].min()))
    assert tessera_json("evaluate", deck)["step"] == 11
    (tmp_path / "words").mkdir()
    (tmp_path / "words/tokenizer.json").write_text("{}")
    tessera("train", deck, "train.steps=11", f"model.tokenizer={tmp_path}/words")
    tessera("export", run, tmp_path / "with-words")
    assert (tmp_path / "with-words/tokenizer.json").exists()

    tessera("train", deck, "train.steps=12", "checkpoint.keep_best=false")
    assert export(run) == export(checkpoint_path(run, 12))
    checkpoint_path(run, best).rename(tmp_path / "best.h5")
    assert "is gone" in tessera("export", run, next(folders), "--checkpoint", "best", status=2).stderr
    (tmp_path / "best.h5").rename(checkpoint_path(run, best))
    checkpoint_path(run, 12).write_bytes(checkpoint_path(run, 12).read_bytes()[:-1000])
    for line in (("export", run, next(folders)), ("evaluate", deck)):
        assert f"such as {checkpoint_path(run, best)}" in tessera(*line, status=2).stderr


def test_a_checkpoint_that_cannot_fit_is_refused_before_step_1(tmp_path):
    deck = tiny_deck(tmp_path, **{"model.width": 240, "model.ffn_width": 2000})
    result = tessera("train", deck, wrapper=["prlimit", "--fsize=40000000"], status=2)
    size = re.search(r"a checkpoint takes (\S+) MiB, but a file may have at most 38.1 MiB", result.stderr)[1]
    assert not (tmp_path / "run/metrics.csv").exists()
    tessera("train", deck, "train.steps=0", f"run.directory={tmp_path}/fits")
    assert float(size) == pytest.approx(checkpoint_path(tmp_path / "fits", 0).stat().st_size / 2**20, rel=0.01)
    for saves in ("every_steps=1", "every_time=1s", "keep_best=true"):
        many = ("train.steps=1e9", "train.evaluate_every=1", "checkpoint.every_time=0", "checkpoint.keep=1e9")
        assert "but the disk has" in tessera("train", deck, *many, f"checkpoint.{saves}", status=2, ranks=2).stderr
    assert list((tmp_path / "run/checkpoints").iterdir()) == []
