"""Networks give one rank's result when context ranks share each field."""

import functools
import json
import shutil

import h5py
import numpy as np
import pytest

from equivalence import TOLERANCE, differences, disagreements, pinned
from field_networks import conv, write_network
from harness import checkpoint_path, relative_error, tessera, tessera_json
from live_jobs import build_library
from tiny_networks import read_predictions

UNET = {
    "stem": conv(4, padding_mode="circular"),
    "norm": {"type": "group_norm", "groups": 2},
    "fine": {"type": "silu"},
    "down": conv(6, kernel=[5, 3], padding=[2, 1], stride=2),
    "batch": {"type": "batch_norm"},
    "middle": {"type": "gelu"},
    "most": {"type": "max_pool", "kernel": 3, "stride": 2, "padding": 1},
    "turned": conv(6, kernel=[3, 1], padding=[1, 0], padding_mode="reflect"),
    "wide": conv(6, dilation=2, padding=2, groups=3, bias=True),
    "mean": {"type": "avg_pool", "kernel": 3, "stride": 1, "padding": 1},
    "up": {"type": "conv_transpose2d", "channels": 4, "kernel": 4, "stride": 2, "padding": 1},
    "drop": {"type": "dropout", "rate": 0.2},
    "join": {"type": "concat", "inputs": ["drop", "middle"]},
    "smooth": {"type": "upsample", "scale": 2, "mode": "linear"},
    "mirrored": conv(4, padding_mode="reflect"),
    "squeezed": {"type": "adaptive_avg_pool", "size": 1},
    "sum": {"type": "add", "inputs": ["mirrored", "fine", "squeezed"]},
    "last": conv(2, kernel=1, padding=0, bias=True),
}
FNO = {
    "grid": {"type": "coordinates"},
    "located": {"type": "concat", "inputs": ["input", "grid"]},
    "lift": conv(4, kernel=1, padding=0),
    "modes": {"type": "spectral_conv", "channels": 4, "modes": 4},
    "gelu": {"type": "gelu"},
    "last": conv(2, padding_mode="circular"),
}
VOLUME = {
    "stem": conv(4, 3),
    "down": {"type": "max_pool", "kernel": 2},
    "strided": conv(4, 3, padding_mode="circular"),
    "edged": conv(4, 3, padding_mode="replicate", kernel=[5, 3, 1], padding=[2, 1, 0]),
    "tanh": {"type": "tanh"},
    "up": {"type": "upsample", "scale": 2},
    "last": conv(3, 3),
}
CLASSIFIER = {
    "halved": conv(4, 1, stride=2, padding_mode="reflect"),
    "stem": conv(4, 1, kernel=7, stride=2, padding=3),
    "norm": {"type": "batch_norm"},
    "most": {"type": "max_pool", "kernel": 2},
    "flat": {"type": "flatten"},
    "last": {"type": "linear", "features": 3},
}
# The layers, the grid and the loss. Ranks split the columns of a grid whose rows they cannot share.
MODELS = {
    "unet": (UNET, (48, 8), "mse"),
    "columns": (
        {"stem": conv(4), "norm": UNET["norm"]} | {name: FNO[name] for name in ("modes", "gelu")} | {"last": conv(2)},
        (7, 12),
        "l1",
    ),
    "fno": (FNO, (12, 5), "relative_l2"),
    "volume": (VOLUME, (24, 4, 6), "cross_entropy"),
    "line": (CLASSIFIER, (48,), "cross_entropy"),
}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    @functools.cache
    def deck(model):
        folder, (layers, grid, loss), random = tmp_path_factory.mktemp(model), MODELS[model], np.random.default_rng(0)
        with h5py.File(folder / "samples.h5", "w") as file:
            file["inputs"] = random.normal(size=(7, 3, *grid))
            classes = random.integers(3, size=(7, *grid) if model == "volume" else 7)
            file["targets"] = classes if loss == "cross_entropy" else random.normal(size=(7, 2, *grid))
        path = write_network(
            folder,
            layers,
            {"model.loss": loss} | dict.fromkeys(["data.train", "data.validation"], folder / "samples.h5"),
        )
        tessera("train", path)
        return path

    return deck


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("model", MODELS)
def test_context_alone_matches_one_rank(baseline, tmp_path, model, ranks):
    assert disagreements(baseline(model), tmp_path, ranks, pinned(f"parallel.context={ranks} run.scramble=1")) == {}


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (6, "parallel.context=3 memory.shard_param_frac=1 memory.recompute=selective"),
        (4, "parallel.context=2 parallel.tensor=2 memory.recompute=full"),
        (4, "parallel.context=2 parallel.pipeline=2 parallel.schedule=zb_h1"),
        (8, "parallel.context=2 parallel.tensor=2 parallel.random_strategies=2"),
    ],
)
@pytest.mark.parametrize("model", ["unet", "fno"])
def test_context_with_each_other_axis_matches_one_rank(baseline, tmp_path, model, ranks, overrides):
    assert disagreements(baseline(model), tmp_path, ranks, pinned(f"{overrides} run.scramble=2")) == {}


@pytest.mark.parametrize("model", ["unet", "columns", "fno", "volume"])
def test_the_layers_are_really_split(baseline, model):
    ops = tessera_json("plan", baseline(model), "--ranks", 4, "parallel.context=4")["ops"]
    kinds = ("conv", "max_pool", "avg_pool", "upsample", "group", "batch", "relative_error")
    on_grid = [op for op in ops if op["type"].startswith(kinds)]
    assert len(on_grid) > 1
    assert [op["name"] for op in on_grid if op["strategy"] == "_ _ _"] == []


def test_restart_and_prediction_on_another_context(baseline, tmp_path):
    deck = baseline("unet")
    shutil.copytree(deck.parent / "run", tmp_path / "run")
    for step in (2, 3):
        checkpoint_path(tmp_path / "run", step).unlink()
    line = [deck, f"run.directory={tmp_path}/run"]
    tessera("train", *line, "parallel.context=3", ranks=3)
    assert max(differences(tmp_path / "run", deck.parent / "run").values()) < TOLERANCE
    for ranks in (1, 4):
        files = ["--input", deck.parent / "samples.h5", "--output", tmp_path / f"{ranks}.h5"]
        tessera("predict", *line, f"parallel.context={ranks}", *files, ranks=ranks)
    assert relative_error(read_predictions(tmp_path / "4.h5"), read_predictions(tmp_path / "1.h5")) < TOLERANCE


@pytest.mark.parametrize(("model", "ranks"), [("unet", 2), ("fno", 3)])
def test_the_check_trains_a_miniature(baseline, model, ranks):
    report = tessera_json("check", baseline(model), f"parallel.context={ranks}", "run.precision=bf16", ranks=ranks)
    assert report["passed"]
    assert report["gradient_error"] > 0


@pytest.mark.parametrize(("fault", "model"), [("lost message", "volume"), ("lost sum", "columns")])
def test_a_lost_halo_or_sum_is_found(baseline, tmp_path, fault, model):
    env = {"LD_PRELOAD": str(build_library(tmp_path, "planted_faults", "-ldnnl")), "FAULT": fault}
    assert disagreements(baseline(model), tmp_path / "run", 2, pinned("parallel.context=2"), env)["grad_norm"] > 1e-3
    result = tessera("check", baseline(model), "parallel.context=2", "--json", ranks=2, env=env, status=1)
    assert "'context'" in json.loads(result.stdout)["failure"]


def test_much_repeated_work_is_named(baseline):
    line = ["plan", baseline("volume"), "--ranks", 2, "parallel.context=2"]
    assert "repeat" not in tessera(*line).stderr
    assert (
        "most of all stem"
        in tessera(*line, "layer.stem.padding=2", "layer.stem.kernel=4", "layer.last.kernel=3").stderr
    )
