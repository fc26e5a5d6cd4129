"""data.weights, data.validation_fraction, a validation loss for each entry, and train.patience."""

import h5py
import numpy as np
import pytest

from harness import read_metrics, read_summary, tessera, tessera_json, write_deck, write_documents, write_tokens
from tiny_runs import SEQUENCE, assert_same_bits, random_chats, read_state, tiny_deck, write_samples


def chats_that_score(path, targets, count):
    """Each fills a row, and has so many scored targets."""
    return write_documents(path, [(np.arange(SEQUENCE + 1), np.arange(SEQUENCE + 1) > SEQUENCE - targets)] * count)


@pytest.mark.parametrize("packing", ["auto", "packed"])
def test_weights_are_the_shares_of_each_batch(tmp_path, packing):
    for name, targets, count in [("small-1", 1, 2), ("small-2", 1, 1), ("large", 10, 50), ("unused", 3, 5)]:
        chats_that_score(tmp_path / f"{name}.h5", targets, count)
    keys = {
        "data.train": [tmp_path / name for name in ("small-*.h5", "large.h5", "unused.h5")],
        "data.validation": None,
    }
    deck = tiny_deck(tmp_path, **keys, **{"data.weights": [3, 1, 0], "train.batch_size": 8, "data.packing": packing})
    log = tessera("train", deck, "optimizer.decay_end=5").stdout
    assert list(read_metrics(tmp_path / "run")["scored_targets"]) == [6 * 1 + 2 * 10] * 5
    assert "small-*.h5, which is 10 passes over its 3 samples" in log
    for steps in (2, 5):
        tessera("train", deck, "optimizer.decay_end=5", f"train.steps={steps}", f"run.directory={tmp_path}/halves")
    assert_same_bits(read_state(tmp_path / "halves", 5), read_state(tmp_path / "run", 5))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("data.weights=1,2", "data.weights has 2 numbers, but needs one for each of the 1 entries"),
        ("data.weights=0", "data.weights are all 0"),
        ("data.weights=-1", "data.weights is '-1'"),
        ("data.validation_fraction=0.1", "data.validation_fraction is set, and so is data.validation"),
        ("data.validation=none data.validation_fraction=1e-6", "leaves no sample of"),
    ],
)
def test_refusals(tmp_path, overrides, cause):
    assert cause in tessera("train", tiny_deck(tmp_path), *overrides.split(), status=2).stderr


@pytest.mark.parametrize("packing", ["auto", "packed", "stream"])
def test_a_fraction_holds_out_whole_documents_that_training_never_sees(tmp_path, packing):
    """Document n has only the token n, so the rows of the embedding that training moves show what it has seen."""
    file = write_documents(tmp_path / "all.h5", [(np.full(9, n), np.arange(9) > 1) for n in range(1, 101)])
    keys = {"data.train": file, "data.validation": None, "data.validation_fraction": 0.2, "data.packing": packing}
    deck = tiny_deck(tmp_path, **keys, **{"train.steps": None, "train.epochs": 1, "optimizer.beta1": 0.99})
    tessera("train", deck)
    summary = read_summary(tmp_path / "run")
    moments = read_state(tmp_path / "run", summary["step"])["optimizer/second_moment", "model.embed_tokens.weight"]
    unseen = np.flatnonzero(~moments[1:].any(axis=1))
    assert len(unseen) == 20
    assert list(unseen // 5) == list(range(20))
    found = tessera_json("evaluate", deck)
    assert found["scored_targets"] == 20 * 7
    assert found["loss"] == pytest.approx(summary["validation_loss"])


def test_a_split_cannot_move_unnoticed(tmp_path):
    files = [write_documents(tmp_path / f"chats-{n}.h5", random_chats(25, 12, n)) for n in (1, 2)]
    keys = {"data.train": files, "data.validation": None, "data.validation_fraction": 0.2, "checkpoint.keep_best": True}
    deck, together = tiny_deck(tmp_path, **keys), f"data.train={tmp_path}/chats-*.h5"
    assert "chats-1.h5 twice" in tessera("train", deck, f"{together},{files[0]}", status=2).stderr
    tessera("train", deck, "train.steps=2")
    assert "groups its files into other entries" in tessera("train", deck, together, status=2).stderr
    warnings = tessera("train", deck, together, "run.allow_change=data.train").stderr
    assert "may already have trained" in warnings
    assert "keep_best starts again" in warnings


def test_patience_starts_again_when_packing_changes_the_validation_targets(tmp_path):
    file = write_documents(tmp_path / "texts.h5", [(np.arange(40), np.ones(40, bool))] * 8)
    keys = {"data.train": file, "data.validation": file, "train.evaluate_every": 1, "train.patience": 2}
    deck = tiny_deck(tmp_path, **keys, **{"optimizer.learning_rate": 0, "train.steps": 9})
    tessera("train", deck, "data.packing=documents")
    assert read_summary(tmp_path / "run")["step"] == 3
    tessera("train", deck, "data.packing=packed", "run.allow_change=data.packing")
    assert read_summary(tmp_path / "run")["step"] == 6


def test_a_fraction_of_a_networks_samples(tmp_path):
    """Sample n has only input n, so the columns of the weight that training moves show what it has seen."""
    with h5py.File(tmp_path / "samples.h5", "w") as file:
        file["inputs"], file["targets"] = np.eye(40, dtype="f4"), np.full((40, 1), 5, "f4")
    keys = {"run.directory": tmp_path / "run", "run.device": "cpu", "model.family": "network", "model.loss": "mse"}
    keys |= {"data.train": tmp_path / "samples.h5", "data.validation_fraction": 0.25, "train.epochs": 1}
    keys |= {"train.batch_size": 6, "layer.out.type": "linear", "layer.out.features": 1}
    deck = write_deck(tmp_path / "deck.ini", keys)
    tessera("train", deck)
    state = read_state(tmp_path / "run", 5)
    unseen = state["optimizer/second_moment", "out.weight"][0] == 0
    assert unseen.sum() == 10
    errors = state["parameters", "out.weight"][0, unseen] + state["parameters", "out.bias"] - 5
    found = tessera_json("evaluate", deck)
    assert (found["samples"], found["loss"]) == (10, pytest.approx(np.mean(errors**2)))
    assert found["rmse"] == pytest.approx([np.sqrt(found["loss"])])


@pytest.mark.parametrize("packing", ["auto", "packed"])
def test_each_validation_entry_has_the_loss_that_it_has_alone(tmp_path, packing):
    files = [write_documents(tmp_path / f"{n}.h5", random_chats(count, 12, n)) for n, count in enumerate([9, 20, 3])]
    deck = tiny_deck(tmp_path, **{"data.train": files[0], "data.validation": files, "data.packing": packing})
    log = tessera("train", deck, ranks=2).stdout
    alone = [tessera_json("evaluate", deck, f"data.validation={file}") for file in files]
    metrics = read_metrics(tmp_path / "run")
    losses = [found["loss"] for found in alone]
    assert [metrics[f"validation_loss_{n}"][-1] for n in (1, 2, 3)] == pytest.approx(losses)
    assert metrics["validation_loss"][-1] == pytest.approx(
        np.average(losses, weights=[found["scored_targets"] for found in alone])
    )
    assert tessera_json("evaluate", deck)["entry_losses"] == pytest.approx(losses)
    assert f"validation loss {losses[1]:.4f} on {files[1]}" in log


def test_patience_ends_a_run_that_overfits_and_its_count_outlasts_a_restart(tmp_path):
    keys = {"data.train": write_samples(tmp_path / "few.h5", 7, 3), "train.steps": 60, "train.evaluate_every": 2}
    deck = tiny_deck(tmp_path, **keys, **{"optimizer.schedule": "constant", "checkpoint.keep_best": True})
    tessera("train", deck, "train.steps=20", f"run.directory={tmp_path}/patient")
    losses = read_metrics(tmp_path / "patient")["validation_loss"][1::2]
    best = 2 * (1 + int(np.argmin(losses)))
    assert best <= 10

    tessera("train", deck, "train.patience=3", f"train.steps={best + 3}")
    assert "3 validation(s) without a lower loss" in tessera("train", deck, "train.patience=3").stdout
    summary = read_summary(tmp_path / "run")
    assert (summary["status"], summary["step"]) == ("finished", best + 6)
    assert summary["loss"] == pytest.approx(read_metrics(tmp_path / "run")["loss"][-1])
    assert summary["best_step"] in (best, best + 3)
    assert f"has finished at step {best + 6}" in tessera("train", deck, "train.patience=3").stdout
    tessera("train", deck, "train.patience=4")
    assert read_summary(tmp_path / "run")["step"] == best + 8


def test_small_losses_keep_their_digits(tmp_path):
    file = write_tokens(tmp_path / "same.h5", np.ones(200, int))
    keys = {"data.train": file, "data.validation": file, "train.steps": 20, "optimizer.learning_rate": 0.03}
    log = tessera("train", tiny_deck(tmp_path, **keys, **{"model.dropout": 0})).stdout
    loss = read_summary(tmp_path / "run")["validation_loss"]
    assert 0 < loss < 0.01
    assert f"validation loss {loss:#.4g}" in log
