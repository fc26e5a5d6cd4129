"""Missing values and data.loss_weights in the loss, its gradient, the statistics and the metrics, against NumPy."""

import h5py
import numpy as np
import pytest

from equivalence import pinned
from harness import checkpoint_path, read_metrics, read_tensors, relative_error, tessera, tessera_json, write_deck
from stored_layouts import write_pairs

RANDOM = np.random.default_rng(3)
KEYS = {
    "run.device": "cpu",
    "run.threads": 1,
    "model.family": "network",
    "layer.out.type": "conv2d",
    "layer.out.channels": 2,
    "layer.out.kernel": 1,
    "train.steps": 1,
    "train.batch_size": 7,
    # The weights stay as they are, and the first moment is the gradient itself.
    "optimizer.learning_rate": 1e-30,
    "optimizer.beta1": 0,
    "optimizer.clip_norm": 0,
}


def with_gaps(*shape):
    return np.where(RANDOM.random(shape) < 0.2, np.nan, RANDOM.normal(3, 2, size=shape))


def deck_for(folder, inputs, targets, weights, keys):
    file = write_pairs(folder / "pairs.h5", inputs, targets)
    with h5py.File(file, "a") as opened:
        opened["weights"] = weights
    files = {"data.train": file, "data.validation": file, "run.directory": folder / "run"}
    return write_deck(folder / "deck.ini", KEYS | files | keys)


def outputs_of(run, inputs):
    weights = read_tensors(checkpoint_path(run, 1))
    return np.einsum("oi,nihw->nohw", weights["out.weight"][:, :, 0, 0], inputs) + weights["out.bias"][:, None, None]


def loss_of(name, errors, targets, weights):
    if name == "relative_l2":
        return np.mean(np.sqrt(np.sum(weights * errors**2, (1, 2, 3)) / np.sum(weights * targets**2, (1, 2, 3))))
    return np.sum(weights * (errors**2 if name == "mse" else abs(errors))) / weights.sum()


@pytest.mark.parametrize(
    ("shape", "normalize", "ranks", "layout"),
    [
        (None, "none", None, ""),
        ((4,), "both", 2, "parallel.microbatch_size=3"),
        ((4, 5), "targets", 2, "parallel.tensor=2"),
        ((7, 2, 4, 5), "both", 2, "parallel.pipeline=2 parallel.microbatch_size=2"),
    ],
)
@pytest.mark.parametrize("loss", ["mse", "l1", "relative_l2"])
def test_a_regression_leaves_out_what_is_missing(tmp_path, loss, shape, normalize, ranks, layout):
    inputs, targets = with_gaps(7, 3, 4, 5), with_gaps(7, 2, 4, 5)
    stored = RANDOM.random(shape) * (np.arange(np.prod(shape)).reshape(shape) % 3 > 0) if shape else np.ones(1)
    keys = {"model.loss": loss, "data.normalize": normalize, "data.loss_weights": "weights" if shape else None}
    deck = deck_for(tmp_path, inputs, targets, stored, keys)
    tessera("train", deck, *pinned(layout).split(), ranks=ranks)

    weights = np.where(np.isnan(targets), 0, stored[:, None] if shape == (4,) else stored)
    targets, over = np.where(weights > 0, targets, np.nan), {"axis": (0, 2, 3), "keepdims": True}
    deviation = np.nanstd(targets, **over) if normalize != "none" else np.ones(2)
    if normalize != "none":
        targets = (targets - np.nanmean(targets, **over)) / deviation
    if normalize == "both":
        inputs = (inputs - np.nanmean(inputs, **over)) / np.nanstd(inputs, **over)
    inputs, targets = np.where(np.isnan(inputs), np.nanmean(inputs, **over), inputs), np.nan_to_num(targets)
    errors = outputs_of(tmp_path / "run", inputs) - targets

    metrics, evaluated = read_metrics(tmp_path / "run"), tessera_json("evaluate", deck, ranks=ranks)
    for found in (metrics["loss"][0], metrics["validation_loss"][0], evaluated["loss"]):
        assert found == pytest.approx(loss_of(loss, errors, targets, weights), rel=1e-5)
    assert evaluated["scored_targets"] == (7 if loss == "relative_l2" else np.count_nonzero(weights))
    rmse = np.sqrt(np.sum(weights * errors**2, (0, 2, 3)) / weights.sum((0, 2, 3))) * deviation.ravel()
    assert evaluated["rmse"] == pytest.approx(rmse, rel=1e-5)

    gradient = read_tensors(checkpoint_path(tmp_path / "run", 1), "optimizer/first_moment")["out.weight"]
    for output, channel in np.ndindex(2, 3):
        step = 1e-7 * inputs[:, channel, None] * (np.arange(2) == output)[:, None, None]
        slope = (loss_of(loss, errors + step, targets, weights) - loss_of(loss, errors - step, targets, weights)) / 2e-7
        assert gradient[output, channel, 0, 0] == pytest.approx(slope, rel=1e-3, abs=1e-5)


def test_a_classifier_leaves_out_missing_and_masked_pixels(tmp_path):
    inputs, mask = RANDOM.normal(size=(7, 3, 4, 5)), RANDOM.random((4, 5)) < 0.7
    classes = np.where(mask, np.where(RANDOM.random((7, 4, 5)) < 0.2, np.nan, RANDOM.integers(2, size=(7, 4, 5))), 255)
    keys = {"model.loss": "cross_entropy", "data.loss_weights": "weights", "data.axes": "weights:ss"}
    tessera("train", deck_for(tmp_path, inputs, classes, mask, keys))
    logits = outputs_of(tmp_path / "run", inputs)
    terms = np.logaddexp(logits[:, 0], logits[:, 1]) - np.where(classes == 1, logits[:, 1], logits[:, 0])
    assert read_metrics(tmp_path / "run")["loss"][0] == pytest.approx(terms[classes < 2].mean(), rel=1e-5)

    deck = deck_for(tmp_path, inputs, classes, mask / 2, keys | {"run.directory": tmp_path / "other"})
    assert "must be a mask of 0 and 1" in tessera("train", deck, status=2).stderr


@pytest.mark.parametrize(
    ("targets", "weights", "keys", "named"),
    [
        (0, np.ones(1), {"model.loss": "relative_l2"}, "has no relative error"),
        (np.nan, np.ones(1), {"data.normalize": "both"}, "no value that is neither missing nor masked"),
        (1, np.ones(4), {"data.loss_weights": "weights"}, "do not settle its place on the grid [4, 4]"),
        (1, np.ones(7), {"data.loss_weights": "weights"}, "give its letters in data.axes"),
        (1, np.ones((7, 4, 4)), {"data.loss_weights": "weights"}, "give its letters in data.axes"),
    ],
)
def test_what_has_no_meaning_is_refused(tmp_path, targets, weights, keys, named):
    deck = deck_for(
        tmp_path, np.ones((7, 3, 4, 4)), np.full((7, 2, 4, 4), targets), weights, {"model.loss": "mse"} | keys
    )
    assert named in tessera("train", deck, status=2).stderr


@pytest.mark.parametrize(("targets", "weight", "ranks"), [(np.nan, 1.0, None), (1.0, 0.0, 2)])
def test_evaluate_has_no_loss_where_nothing_is_scored(tmp_path, targets, weight, ranks):
    keys = {"model.loss": "mse", "data.loss_weights": "weights"}
    deck = deck_for(tmp_path, np.ones((7, 3, 4, 5)), np.full((7, 2, 4, 5), targets), np.full((4, 5), weight), keys)
    result = tessera("evaluate", deck, "--checkpoint", "initial", "--json", status=2, ranks=ranks)
    assert "every target of the 7 validation sample(s) is masked or missing" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("loss", "scale", "ranks"),
    [("mse", 1e37, None), ("mse", 1e-42, 2), ("l1", 1e300, None), ("relative_l2", 1e-60, None)],
)
def test_only_the_ratios_of_weights_matter(tmp_path, loss, scale, ranks):
    inputs, targets = RANDOM.normal(size=(40, 3, 4, 5)), RANDOM.normal(30, 2, size=(40, 2, 4, 5))
    weights = RANDOM.random(targets.shape)
    if scale < 1:  # A job's first look at the weights then finds only zeros.
        weights[::5] = weights[-1] = 0
    keys = {"model.loss": loss, "data.loss_weights": "weights", "train.batch_size": 40}
    found = {}
    for factor in (1, scale):
        run = tmp_path / str(factor)
        deck = deck_for(tmp_path, inputs, targets, weights * factor, keys | {"run.directory": run})
        tessera("train", deck, ranks=ranks)
        found[factor] = read_tensors(checkpoint_path(run, 1), "optimizer/first_moment")["out.weight"]
    assert relative_error(found[scale], found[1]) < 1e-5
    errors, scored = outputs_of(run, inputs) - targets, weights.any((1, 2, 3))
    expected = loss_of(loss, errors[scored], targets[scored], weights[scored])
    assert read_metrics(run)["loss"][0] == pytest.approx(expected, rel=1e-5)
    assert tessera_json("evaluate", deck)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_weight_out_of_all_proportion_is_refused(tmp_path):
    keys = {"model.loss": "mse", "data.loss_weights": "weights", "data.axes": "weights:n", "train.batch_size": 40}
    weights = np.where(np.arange(40) == 3, 1e37, 1)
    deck = deck_for(tmp_path, np.ones((40, 3, 4, 5)), np.ones((40, 2, 4, 5)), weights, keys)
    assert "weights[3] is 1e+37, over 1e16 times" in tessera("train", deck, status=2).stderr
