"""A regression's errors by channel and its pictures in the report, against NumPy and `tessera predict`."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest

from equivalence import pinned
from harness import checkpoint_path, tessera, tessera_json, write_deck
from report_pages import MARKUP, Page
from stored_layouts import write_pairs
from tiny_networks import NETWORKS, read_predictions

RANDOM = np.random.default_rng(5)
GREY = (137, 146, 163)
ERRORS = "Error by channel"
KEYS = {
    "run.device": "cpu",
    "run.threads": 1,
    "model.family": "network",
    "model.loss": "mse",
    "train.steps": 2,
    "train.batch_size": 4,
    "optimizer.learning_rate": 0.01,
    "data.normalize": "both",
}


def linear_deck(folder, targets, keys=None):
    """Two layers along the last axis, which suit a grid of any rank."""
    file = write_pairs(folder / "data.h5", RANDOM.normal(size=targets.shape), targets)
    layers = {"layer.first.type": "linear", "layer.first.features": 4}
    layers |= {"layer.out.type": "linear", "layer.out.features": targets.shape[-1]}
    files = {"data.train": file, "data.validation": file, "run.directory": folder / "run"}
    return write_deck(folder / "deck.ini", KEYS | layers | files | (keys or {}))


def predictions_of(deck, *words, file="data.h5"):
    tessera("predict", deck, *words, "--input", deck.parent / file, "--output", deck.parent / "out.h5")
    return read_predictions(deck.parent / "out.h5")


def record_of(run):
    return json.loads((run / "channels.json").read_text())


def assert_table(page, names, targets, predictions, weights=1):
    weights = np.where(np.isnan(targets), 0, weights)
    for channel, name in enumerate(names):
        truth, weight = np.nan_to_num(targets[:, channel]), weights[:, channel]
        rmse = np.sqrt(np.average((predictions[:, channel] - truth) ** 2, weights=weight))
        deviation = np.sqrt(np.average((truth - np.average(truth, weights=weight)) ** 2, weights=weight))
        found = [float(cell) for cell in page.row(ERRORS, name)[1:4]]
        assert found == pytest.approx([rmse, deviation, rmse / deviation], rel=6e-4)  # Four digits.


def scales_of(page, sample):
    """The two ends of each scale on a sample's card, in the order in which they are printed."""
    card = page.source.split(f"<h2>Validation sample {sample}</h2>")[1].split("</section>")[0]
    return np.array(re.findall(r"<span(?: class='end')?>([^<]+)</span>", card), dtype=float).reshape(-1, 2, 2)


def expected_scales(truth, prediction):
    largest = np.nanmax(abs(prediction - truth))
    return np.array([[np.nanmin([truth, prediction]), np.nanmax([truth, prediction])], [-largest, largest]])


def assert_images(page, sample, truths, predictions):
    """Reads each pixel off its colour bar, as a person would."""
    images, scales = page.images(f"Validation sample {sample}"), scales_of(page, sample)
    assert len(images) == 5 * len(truths)
    for channel, (truth, prediction) in enumerate(zip(truths, predictions, strict=True)):
        prediction = np.where(np.isnan(truth), np.nan, prediction)
        ends = expected_scales(truth, prediction)
        assert (abs(scales[channel] - ends) < 1e-3 * np.diff(ends)).all()
        for place, (expected, scale) in enumerate([(truth, 0), (prediction, 0), (prediction - truth, 1)]):
            image, bar = images[5 * channel + place], images[5 * channel + 3 + scale][0]
            assert np.array_equal((image == GREY).all(-1), np.isnan(truth))
            shades = (image[:, :, None] == bar).all(-1).argmax(-1)
            found = np.linspace(*ends[scale], len(bar))[shades]
            assert np.nanmax(abs(found - expected)) < 0.55 * np.ptp(ends[scale]) / (len(bar) - 1)


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    """A pressure with a large mean and gaps, and a velocity, under a mask."""
    folder = tmp_path_factory.mktemp("flow")
    targets = RANDOM.normal(size=(7, 3, 6, 5)) * np.reshape([0.5, 2, 30], (3, 1, 1))
    targets[:, 0] += np.where(RANDOM.random((7, 6, 5)) < 0.2, np.nan, 1e5)
    weights = RANDOM.random((6, 5)) * (RANDOM.random((6, 5)) < 0.8)
    keys = {"data.targets": ["/alice/p", "/v"], "data.axes": ["/alice/p:nss", "/v:nssc", "w:ss"]}
    deck = linear_deck(folder, targets, keys | {"data.loss_weights": "w", "layer.first.features": 6})
    with h5py.File(folder / "data.h5", "a") as file:
        file["alice/p"], file["v"], file["w"] = targets[:, 0], np.moveaxis(targets[:, 1:], 1, -1), weights
        file["alice/p"].attrs["_FillValue"] = np.nan
    tessera("train", deck)
    return deck, np.where(weights > 0, targets, np.nan), weights, predictions_of(deck)


@pytest.fixture
def run(flow, tmp_path):
    return shutil.copytree(flow[0].parent / "run", tmp_path / "run")


def test_errors_and_images_are_those_of_the_predictions(flow, run):
    _, targets, weights, predictions = flow
    page = Page(run)
    assert_table(page, ["/alice/p", "/v[0]", "/v[1]"], targets, predictions, weights)
    assert page.says("Over 7 validation sample(s) after step 2,")
    for sample in (0, 6):
        assert_images(page, sample, targets[sample], predictions[sample])


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, "parallel.microbatch_size=1"),
        (2, "parallel.tensor=2 run.scramble=1"),
        (2, "parallel.pipeline=2 parallel.microbatch_size=1"),
        (2, "parallel.pipeline=2 parallel.microbatch_size=1 parallel.schedule=chimera"),
    ],
)
def test_any_layout_leaves_the_same_record(flow, tmp_path, ranks, layout):
    deck, targets, _, predictions = flow
    tessera("train", deck, f"run.directory={tmp_path}", *pinned(layout).split(), ranks=ranks)
    for found, expected in zip(*(record_of(run)["channels"] for run in (tmp_path, deck.parent / "run")), strict=True):
        assert found == expected | {key: pytest.approx(expected[key], rel=1e-5) for key in ("rmse", "deviation")}
    page = Page(tmp_path)
    for sample in (0, 6):
        assert_images(page, sample, targets[sample], predictions[sample])


def test_the_last_validation_of_several_entries_stands_alone(flow, tmp_path):
    deck, targets, weights, predictions = flow
    other = shutil.copy(deck.parent / "data.h5", tmp_path / "other.h5")
    words = [
        f"run.directory={tmp_path}/run",
        f"data.validation={deck.parent}/data.h5,{other}",
        "train.evaluate_every=1",
    ]
    tessera("train", deck, *words)
    page = Page(tmp_path / "run")
    assert_table(page, ["/alice/p", "/v[0]", "/v[1]"], targets, predictions, weights)
    assert_images(page, 13, targets[6], predictions[6])


def test_a_large_volume_is_sliced_and_reduced(tmp_path):
    targets = RANDOM.normal(size=(2, 1, 5, 100, 200))
    targets[RANDOM.random(targets.shape) < 0.2] = targets[..., 10:20, 30:45] = np.nan
    deck = linear_deck(tmp_path, targets)
    tessera("train", deck)
    predictions = predictions_of(deck)

    def reduced(field):
        blocks = np.pad(field[1, 0, 2], [(0, 0), (0, 1)], constant_values=np.nan).reshape(50, 2, 67, 3)
        return np.ma.masked_invalid(blocks).mean((1, 3)).filled(np.nan)[None]

    page = Page(tmp_path / "run")
    assert_table(page, ["/targets"], targets, predictions)
    assert_images(page, 1, reduced(targets), reduced(np.where(np.isnan(targets), np.nan, predictions)))
    assert page.says("slice [2, :, :]. Each point is the mean of 2 \N{MULTIPLICATION SIGN} 3 cells.")


@pytest.mark.parametrize("grid", [(16,), (1, 16)])
def test_a_line_is_drawn_as_curves_that_break_at_gaps(tmp_path, grid):
    targets = RANDOM.normal(280, 1, size=(3, 1, *grid))
    targets[..., [4, 5, 7]] = np.nan
    deck = linear_deck(tmp_path, targets, {"data.normalize": "none"})
    tessera("train", deck)
    truth, prediction = targets[2].ravel(), predictions_of(deck)[2].ravel()
    page, scored = Page(tmp_path / "run"), ~np.isnan(truth)
    ends = expected_scales(truth[scored], prediction[scored])
    assert scales_of(page, 2)[0, :, ::-1] == pytest.approx(ends, rel=6e-4)
    paths = page.find("Validation sample 2", "path")
    lines = [path["d"] for path in paths if "curve" in path["class"]]
    for line, expected, scale in zip(lines, [truth, prediction, prediction - truth], ends[[0, 0, 1]], strict=True):
        x, y = np.array(re.findall(r"([\d.]+),([\d.]+)", line), dtype=float).T
        assert line.count("M") == 3
        assert np.array_equal(x // 32, np.flatnonzero(scored))
        assert np.interp(y, [4, 196], scale[::-1]) == pytest.approx(expected[scored], abs=1e-3 * np.ptp(scale))
    assert re.findall(r"M(\d+)", paths[0]["d"]) == ["128", "160", "224"]


def test_channels_that_were_constant_or_are_not_scored(tmp_path):
    trained, targets = RANDOM.normal(size=(2, 3, 4, 4, 5))
    trained[:, 0], trained[:, 2], targets[:, 2], targets[:, 3] = 7, -2, -2, np.nan
    other = write_pairs(tmp_path / "other.h5", trained, targets)
    deck = linear_deck(tmp_path, trained, {"data.validation": other})
    tessera("train", deck)
    page, predictions = Page(tmp_path / "run"), predictions_of(deck, file="other.h5")
    assert_table(page, ["/targets[0]", "/targets[1]"], targets, predictions)
    assert page.row(ERRORS, "/targets[2]")[1:4] == ["0", "0", ""]
    assert page.row(ERRORS, "/targets[3]")[1] == "nothing is scored"
    assert scales_of(page, 0)[0] == pytest.approx(expected_scales(targets[0, 0], predictions[0, 0]), rel=6e-4)
    assert page.says("Every cell here is missing or masked.")
    rmse = np.sqrt(np.mean((predictions - targets) ** 2, (0, 2, 3)))
    assert tessera_json("evaluate", deck)["rmse"] == [*map(pytest.approx, rmse[:3]), None]


def test_the_record_and_the_page_are_bounded(tmp_path):
    tessera("train", linear_deck(tmp_path, RANDOM.normal(size=(2, 203, 96, 96))), "train.steps=1", "train.batch_size=1")
    page = Page(tmp_path / "run")
    assert len(page.images("Validation sample 1")) == 5 * 8
    assert page.says("Only the first 8 of 203 channels") and page.row(ERRORS, "and 3 more")
    assert (tmp_path / "run/channels.json").stat().st_size < 2e6 and len(page.source) < 1e6


def test_a_vector_has_no_pictures_and_a_classifier_no_record(tmp_path):
    deck = NETWORKS["mlp"].deck(tmp_path)
    tessera("train", deck)
    page, (_, targets) = Page(tmp_path / "run"), NETWORKS["mlp"].samples("validation")
    assert_table(
        page, [f"/targets[{index}]" for index in range(3)], targets, predictions_of(deck, file="validation.h5")
    )
    assert not page.says("Validation sample")
    tessera("train", NETWORKS["segmenter"].deck(tmp_path), f"run.directory={tmp_path}/other")
    assert not (tmp_path / "other/channels.json").exists()


def test_the_record_follows_the_run_across_jobs(flow, run):
    words, before = ["train", flow[0], f"run.directory={run}"], record_of(run)
    (run / "STOP").touch()
    tessera(*words, "train.steps=3", status=3)
    assert record_of(run) == before
    (run / "STOP").unlink()
    (run / "channels.json").write_text("mine")
    tessera(*words, "train.steps=3")
    assert record_of(run)["step"] == 3 and (run / "channels.json.old").read_text() == "mine"
    checkpoint_path(run, 3).unlink()
    (run / "STOP").touch()
    tessera(*words, "train.steps=3", status=3)
    assert Page(run).says("after step 3, which is past the end of the curves")
    (run / "STOP").unlink()
    shutil.rmtree(run / "checkpoints")
    tessera(*words, "data.validation=none")
    assert (run / "channels.json.old-2").exists()
    page = Page(run)
    assert not page.says(ERRORS) and page.result.stderr == ""


def test_names_are_escaped_and_pictures_can_be_left_out(run, monkeypatch):
    monkeypatch.setenv("USER", "alice")
    record = record_of(run)
    record["channels"][1]["dataset"] = MARKUP
    (run / "channels.json").write_text(json.dumps(record))
    page = Page(run)
    assert page.row(ERRORS, "/user/p") and page.row(ERRORS, MARKUP + "[0]") and "alice" not in page.source
    assert "--no-pictures" in page.result.stdout
    for runs in ([run], [run, run]):
        page = Page(*runs, cwd=run.parent, options=["--no-pictures"])
        assert page.row(ERRORS, "/user/p") and not page.says("Validation sample") and "<image" not in page.source


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"(?s)(?<=.{900}).*", ""),
        ('"tessera_channels":1', '"tessera_channels":2'),
        ('"step":2', '"step":"2"'),
        (r'"grid":\[6,5\]', '"grid":[6]'),
        (r'"grid":\[6,5\]', '"grid":[6,4]'),
        (r'"grid":\[6,5\]', '"grid":[4000000000,4000000000]'),
        (r'"block":\[1,1\]', '"block":[0,1]'),
        ('"channel":2', '"channel":3'),
        ('"dataset":"/v"', '"dataset":7'),
        ('"rmse":', '"rmse":-'),
        ('"low":[^,]*', '"low":-1e308'),
        ('"high":[^,]*', '"high":1e999'),
        (r'"levels":\[[^,]*', '"levels":[10000'),
        (r'"pictures":\[', '"pictures":[[],'),
    ],
)
def test_a_damaged_record_is_named_and_left_out(run, old, new):
    (run / "channels.json").write_text(re.sub(old, new, (run / "channels.json").read_text(), count=1))
    page = Page(run)
    assert (
        page.says("channels.json: ") and page.says("the report leaves it out") and "channels.json" in page.result.stderr
    )
    assert page.find("Loss", "polyline") and not page.says(ERRORS)
