"""Networks under every kind of plan, across restarts, and given bad input. tests/interop has their mathematics."""

import functools
import shutil

import numpy as np
import pytest

from equivalence import TOLERANCE, disagreements
from harness import checkpoint_path, read_metrics, read_tensors, relative_error, tessera, tessera_json
from tiny_networks import NETWORKS, STEPS, read_predictions
from tiny_runs import assert_same_bits, read_state, tiny_deck

SAVING = {"train.evaluate_every": 2, "checkpoint.every_steps": 1, "checkpoint.keep": 0}
OFFLOADED = "memory.offload_optim_frac=1 memory.offload_param_frac=1"


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """A network's deck, whose run on one rank is beside it."""

    @functools.cache
    def deck(name):
        path = NETWORKS[name].deck(tmp_path_factory.mktemp(name), **SAVING)
        assert "samples/s" in tessera("train", path).stdout
        return path

    return deck


def predict(deck, output, *words, source=None, ranks=None, status=0):
    files = ["--input", source or deck.parent / "validation.h5", "--output", output]
    result = tessera("predict", deck, *words, *files, ranks=ranks, status=status)
    return result.stderr if status else read_predictions(output)


@pytest.mark.parametrize(
    ("name", "ranks", "overrides"),
    [
        ("mlp", 4, "parallel.tensor=2 parallel.data=2 parallel.random_strategies=1"),
        ("resnet", 4, "parallel.tensor=2 parallel.data=2 parallel.random_strategies=2 memory.recompute=full"),
        ("unet", 4, "parallel.tensor=2 parallel.data=2 parallel.random_strategies=3"),
        ("segmenter", 4, "parallel.tensor=2 parallel.pipeline=2 parallel.random_strategies=4"),
        ("mlp", 4, "parallel.pipeline=4 parallel.schedule=interleaved parallel.virtual_stages=3"),
        ("resnet", 3, f"parallel.pipeline=3 parallel.schedule=zb_h1 {OFFLOADED}"),
        ("unet", 4, "parallel.pipeline=4 parallel.schedule=chimera memory.recompute=full"),
        ("unet", 3, "parallel.pipeline=3 parallel.schedule=zb_v memory.recompute=full"),
        ("unet", 1, "memory.recompute=full"),
        ("unet", 2, "parallel.pipeline=2 parallel.schedule=zb_h1 memory.recompute=selective"),
        ("resnet", 2, "parallel.tensor=2 parallel.random_strategies=5 memory.recompute=selective"),
    ],
)
def test_every_plan_gives_one_rank_s_result(baseline, tmp_path, name, ranks, overrides):
    overrides += f" parallel.microbatch_size=2 run.scramble={ranks}"
    assert disagreements(baseline(name), tmp_path, ranks, overrides) == {}
    for column in ("accuracy", "validation_accuracy"):
        np.testing.assert_equal(read_metrics(tmp_path)[column], read_metrics(baseline(name).parent / "run")[column])


@pytest.fixture(scope="module")
def predictions(baseline, tmp_path_factory):
    return predict(baseline("unet"), tmp_path_factory.mktemp("predictions") / "out.h5")


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (4, "parallel.pipeline=2 parallel.data=2 parallel.schedule=chimera"),
        (4, "parallel.tensor=2 parallel.data=2 parallel.random_strategies=1"),
        *[(2, f"parallel.pipeline=2 parallel.schedule={name}") for name in ("fill_drain", "1f1b", "interleaved")],
        *[(2, f"parallel.pipeline=2 parallel.schedule={name}") for name in ("zb_h1", "zb_v")],
    ],
)
def test_predictions_are_in_input_order(baseline, predictions, tmp_path, ranks, overrides):
    words = [*overrides.split(), "parallel.microbatch_size=2", "run.scramble=1"]
    assert relative_error(predict(baseline("unet"), tmp_path / "out.h5", *words, ranks=ranks), predictions) < TOLERANCE


def test_rmse_is_that_of_the_predictions_even_for_a_constant_channel(tmp_path):
    network = NETWORKS["unet"]
    deck = network.deck(tmp_path, **{"run.precision": "bf16"})
    inputs, targets = network.samples("train")
    targets[:, 1] = 3
    network.write_samples(tmp_path / "train.h5", inputs, targets)
    tessera("train", deck)
    (tmp_path / "train.h5").unlink()  # The checkpoint has the statistics.
    found = predict(deck, tmp_path / "out.h5")
    assert (found[..., 1] == 3).all()
    errors = found - np.moveaxis(network.samples("validation")[1], 1, -1)
    result = tessera_json("evaluate", deck, "parallel.pipeline=2", "parallel.data=2", ranks=4)
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2, (0, 1, 2))), rel=1e-3)


def test_a_restart_repeats_the_bits(baseline, tmp_path):
    deck = baseline("resnet")
    tessera("train", deck, f"run.directory={tmp_path}", "train.steps=2")
    tessera("train", deck, f"run.directory={tmp_path}")
    assert_same_bits(read_state(tmp_path, STEPS), read_state(deck.parent / "run", STEPS))
    for column in ("loss", "accuracy", "validation_loss", "validation_accuracy"):
        np.testing.assert_equal(read_metrics(tmp_path)[column], read_metrics(deck.parent / "run")[column])


def test_other_data_is_normalised_as_the_weights_know_it(baseline, predictions, tmp_path):
    network, source = NETWORKS["unet"], checkpoint_path(baseline("unet").parent / "run", STEPS)
    deck = network.deck(tmp_path, **{"model.init_from": source, "data.normalize": None, "train.steps": 0})
    inputs, targets = network.samples("train")
    network.write_samples(tmp_path / "train.h5", 3 * inputs + 1, 2 * targets - 5)
    tessera("train", deck)
    assert (predict(deck, tmp_path / "out.h5") == predictions).all()
    tessera("export", source, tmp_path / "export")
    exported = [f"model.init_from={tmp_path}/export", "--checkpoint", "initial"]
    assert (predict(deck, tmp_path / "out.h5", *exported) == predictions).all()

    network.write_samples(tmp_path / "train.h5", inputs[:20], targets[:20])
    assert "holds 20 samples, and held 30" in tessera("train", deck, "train.steps=1", status=2).stderr
    tessera("train", deck, "train.steps=1", "run.allow_change=data.train")
    stored = [read_tensors(file, "run")["normalization"] for file in (source, checkpoint_path(tmp_path / "run", 1))]
    assert stored[0].tobytes() == stored[1].tobytes()


@pytest.mark.parametrize(
    "overrides",
    ["run.precision=bf16 memory.shard_param_frac=1 parallel.data=2", f"parallel.schedule=chimera {OFFLOADED}"],
)
def test_frozen_tensors_keep_their_bits_and_have_no_optimizer_state(tmp_path, overrides):
    deck = tiny_deck(tmp_path, "qwen", **{"model.freeze": ["model.embed_tokens.weight", "model.layers.[01].*"]})
    line = ["train", deck, *overrides.split(), "checkpoint.keep=0", "run.scramble=1", "parallel.tensor=1"]
    for steps in (0, 2):
        tessera(*line, f"train.steps={steps}", ranks=2)
    before, after = (read_state(tmp_path / "run", step) for step in (0, 2))
    changed = {name for group, name in after if after[group, name].tobytes() != before[group, name].tobytes()}
    trained = {name for _, name in after if name.startswith(("model.layers.2.", "model.norm."))}
    assert changed == trained == {name for group, name in after if group != "parameters"}


def test_a_restart_may_freeze_and_thaw(baseline, tmp_path):
    deck, run = baseline("resnet"), tmp_path / "run"
    shutil.copytree(deck.parent / "run", run)
    line, allowed = ["train", deck, f"run.directory={run}"], "run.allow_change=model.freeze"
    assert allowed in tessera(*line, "train.steps=6", "model.freeze=stem.*", status=2).stderr
    assert "moments" not in tessera(*line, "train.steps=6", "model.freeze=stem.*", allowed).stderr
    assert "stem.weight, which was frozen" in tessera(*line, "train.steps=7", allowed).stderr
    first, frozen, thawed = (read_state(run, step) for step in (5, 6, 7))
    assert {name for _, name in first.keys() - frozen.keys()} == {"stem.weight", "stem.bias"}
    assert (frozen["parameters", "stem.weight"] == first["parameters", "stem.weight"]).all()
    for name in ("stem.bias", "last.bias"):  # A new AdamW's first step is the rate times g / (|g| + epsilon).
        gradient = thawed["optimizer/first_moment", name] / 0.1
        update = thawed["parameters", name] - frozen["parameters", name]
        assert relative_error(update, -0.01 * gradient / (np.abs(gradient) + 1e-4)) < 1e-4


def test_shapes_come_from_the_files_and_are_checked_against_them(baseline, tmp_path):
    deck = baseline("resnet")
    stored = tessera_json("inspect", checkpoint_path(deck.parent / "run", STEPS))["deck"]
    assert stored["data.input_shape"] == "3, 10, 8"
    line = ["train", deck, f"run.directory={tmp_path}/run", "train.steps=0"]
    assert "train.h5" in tessera(*line, "data.input_shape=3,10,7", status=2).stderr
    tessera(*line, "data.input_shape=3,10,8", "data.target_shape=1")


def test_predict_refuses_what_it_cannot_do_and_leaves_no_file(baseline, tmp_path):
    deck, network, output = baseline("resnet"), NETWORKS["resnet"], tmp_path / "out.h5"
    inputs, _ = network.samples("validation")
    assert "--input" in tessera("predict", deck, "--output", output, status=2).stderr
    assert "holds no checkpoint" in predict(deck, output, f"run.directory={tmp_path}", status=2)
    assert "missing" in predict(deck, tmp_path / "missing/out.h5", status=2)
    assert "would replace" in predict(deck, deck.parent / "validation.h5", status=2)
    narrow = network.write_samples(tmp_path / "narrow.h5", inputs[..., :3])
    assert "narrow.h5" in predict(deck, output, source=narrow, status=2)
    inputs[16, 1, 2, 3] = np.nan
    holed = network.write_samples(tmp_path / "holed.h5", inputs)
    assert "holed.h5" in predict(deck, output, source=holed, ranks=2, status=2)
    assert "model.family" in predict(tiny_deck(tmp_path), output, "--checkpoint", "initial", status=2)
    assert list(tmp_path.glob("out*")) == []
