"""Batch norm and the other layers of inputs/check-layers.ini under every kind of plan, across restarts and as a source.

tests/interop has their mathematics.
"""

import h5py
import numpy as np
import pytest

from equivalence import disagreements
from harness import ROOT, checkpoint_path, read_metrics, read_tensors, relative_error, tessera, tessera_json, write_deck
from tiny_runs import assert_same_bits

SAMPLES = ROOT / "inputs/check-samples.h5"
STEPS = 3
DATA = {
    "data.train": SAMPLES,
    "data.validation": SAMPLES,
    "data.inputs": ["/conductivity", "/source", "/ambient"],
    "data.channel_axis": "none",
}


@pytest.fixture(scope="module")
def deck(tmp_path_factory):
    """Its run on one rank is beside it. The batch of 11 has groups of 4, 4 and 3."""
    folder = tmp_path_factory.mktemp("layers")
    shipped = (ROOT / "inputs/check-layers.ini").read_text()
    keys = {"run.directory": folder / "run", "model.family": "network", "model.loss": "mse", "model.norm_group": 4}
    keys |= DATA | {"data.targets": "/temperature", "data.normalize": "both"}
    keys |= {"train.batch_size": 11, "train.steps": STEPS, "train.evaluate_every": 2}
    keys |= {"optimizer.type": "sgd", "optimizer.momentum": 0.5, "optimizer.learning_rate": 0.05}
    keys |= {"optimizer.schedule": "constant", "checkpoint.every_steps": 1, "checkpoint.keep": 0}
    path = write_deck(folder / "layers.ini", keys)
    path.write_text(path.read_text() + shipped[shipped.index("[layer.") :])
    tessera("train", path)
    assert read_tensors(checkpoint_path(folder / "run", STEPS))["norm.num_batches_tracked"] == [3 * STEPS]
    return path


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, "parallel.microbatch_size=5 memory.recompute=full"),
        (3, "parallel.data=3 parallel.sharding=megatron"),  # Each rank has a whole group.
        (3, "parallel.data=3 parallel.sharding=megatron parallel.microbatch_size=2 memory.recompute=full"),
        (3, "parallel.data=3 parallel.sharding=megatron parallel.microbatch_size=3 memory.recompute=selective"),
        (2, "parallel.tensor=2 parallel.sharding=megatron"),
        (2, "parallel.tensor=2 parallel.sharding=solver memory.offload_optim_frac=1 memory.offload_param_frac=1"),
        (4, "parallel.tensor=2 parallel.data=2 parallel.random_strategies=1"),
        (4, "parallel.tensor=2 parallel.data=2 parallel.random_strategies=2 parallel.microbatch_size=2"),
        (4, "parallel.pipeline=2 parallel.data=2 parallel.schedule=zb_v parallel.microbatch_size=2"),
        (3, "parallel.pipeline=3 parallel.schedule=interleaved parallel.virtual_stages=3 memory.recompute=full"),
    ],
)
def test_every_plan_gives_one_rank_s_result(deck, tmp_path, ranks, overrides):
    assert disagreements(deck, tmp_path, ranks, f"{overrides} run.scramble={ranks}") == {}


def test_a_restart_keeps_the_running_statistics(deck, tmp_path):
    tessera("train", deck, f"run.directory={tmp_path}", "train.steps=1")
    tessera("train", deck, f"run.directory={tmp_path}")
    assert_same_bits(*(read_tensors(checkpoint_path(run, STEPS)) for run in (tmp_path, deck.parent / "run")))
    refusal = tessera("train", deck, f"run.directory={tmp_path}", "train.steps=9", "model.norm_group=2", status=2)
    assert "model.norm_group changes from 4 to 2" in refusal.stderr


def test_evaluation_couples_no_samples(deck):
    found = tessera_json("evaluate", deck, "parallel.pipeline=2", "parallel.microbatch_size=1", ranks=2)
    assert found["loss"] == pytest.approx(read_metrics(deck.parent / "run")["validation_loss"][-1], rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "overrides"), [(1, "run.precision=bf16"), (3, "parallel.data=3"), (2, "parallel.pipeline=2")]
)
def test_the_check_trains_a_miniature(deck, ranks, overrides):
    report = tessera_json("check", deck, overrides, ranks=ranks)
    assert report["passed"], report
    assert report["gradient_error"] > 0


def test_bf16_stays_near_fp32(deck, tmp_path):
    tessera("train", deck, f"run.directory={tmp_path}", "run.precision=bf16")
    assert read_metrics(tmp_path)["loss"] == pytest.approx(read_metrics(deck.parent / "run")["loss"], rel=2e-2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("parallel.microbatch_size=3", "over 4 samples, which 1 data rank(s) must hold at once; raise it to 4"),
        ("--ranks 2 parallel.schedule=chimera", "running statistics need one"),
        ("layer.down.groups=3", "[layer.down] (conv2d) has groups = 3, which must divide its 16 input"),
        ("layer.down.kernel=3,3,3", "has 3 numbers for kernel"),
        ("layer.up.output_padding=2", "must be below its stride"),
        ("layer.attended.heads=5", "for its 5 heads"),
        ("layer.smooth.size=16", "needs either scale or size"),
        ("layer.places.inputs=tokens", "takes no input"),
        ("layer.mixed.inputs=rows,attended,rows", "takes two inputs"),
        ("layer.stem.tensors=a,b", "has 2 name(s) in tensors, but 1 tensor(s): weight"),
        ("layer.stem.tensors=a/b", "cannot store"),
        ("layer.qkv.tensors=stem.weight", "shares stem.weight with [layer.stem], which needs another shape"),
        ("layer.stem.frozen=bias", "has bias in frozen"),
    ],
)
def test_what_cannot_be_planned_is_refused(deck, words, message):
    assert message in tessera("plan", deck, *words.split(), *["--ranks", 1] * ("--ranks" not in words), status=2).stderr


def test_a_saved_plan_must_hold_a_group(deck, tmp_path):
    tessera("plan", deck, "parallel.microbatch_size=4", "--ranks", 1, "--save", tmp_path / "plan.json")
    refusal = tessera(
        "plan", deck, f"parallel.plan={tmp_path / 'plan.json'}", "model.norm_group=5", "--ranks", 1, status=2
    )
    assert "too small for batch norm's groups of 5" in refusal.stderr


@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_a_new_head_starts_fresh_on_other_targets(deck, tmp_path, kind):
    source = checkpoint_path(deck.parent / "run", STEPS)
    trained = read_tensors(source)
    if kind == "export":
        tessera("export", source, source := tmp_path / "export")
    keys = {"run.directory": tmp_path / "run", "model.init_from": source, "layer.out.channels": 2}
    keys |= DATA | {"data.targets": ["/source", "/temperature"], "train.batch_size": 4, "train.steps": 0}
    tune = write_deck(tmp_path / "tune.ini", keys)
    assert "matches no parameter" in tessera("train", tune, "model.reinitialize=head.*", status=2).stderr
    tessera("train", tune, "model.reinitialize=out.*")
    started = read_tensors(checkpoint_path(tmp_path / "run", 0))
    assert started.keys() == trained.keys()
    assert {name for name in trained if not np.array_equal(started[name], trained[name])} == {"out.weight", "out.bias"}
    bound = started["out.weight"][0].size ** -0.5
    assert 0.8 * bound < np.abs(started["out.weight"]).max() <= bound

    tessera("train", tune, "model.reinitialize=out.*", "train.steps=2")
    tessera("predict", tune, "--input", SAMPLES, "--output", tmp_path / "out.h5")
    with h5py.File(SAMPLES) as samples, h5py.File(tmp_path / "out.h5") as predicted:
        for channel, name in enumerate(["source", "temperature"]):  # Each in its own units.
            truth = samples[name][...]
            assert abs(predicted["predictions"][:, channel].mean() - truth.mean()) < truth.std()


def test_a_periodic_network_repeats_its_prediction_on_a_tiled_grid(tmp_path):
    field = np.random.default_rng(0).normal(size=(4, 2, 6, 5)).astype(np.float32)
    for name, inputs in {"small": field, "tiled": np.tile(field, (2, 3))}.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["inputs"], file["targets"] = inputs, inputs[:, :1]
    keys = {"run.directory": tmp_path / "run", "model.family": "network", "model.loss": "mse"}
    keys |= {"data.train": tmp_path / "small.h5", "train.batch_size": 4, "train.steps": 1}
    keys |= {f"layer.c.{key}": value for key, value in {"type": "conv2d", "channels": 1, "kernel": 3}.items()}
    own = write_deck(tmp_path / "own.ini", keys | {"layer.c.padding": 1, "layer.c.padding_mode": "circular"})
    tessera("train", own)

    def predict(name, *words, status=0):
        files = ["--input", tmp_path / f"{name}.h5", "--output", tmp_path / f"{name}-out.h5"]
        return tessera("predict", own, *files, *words, status=status)

    assert [predict(name).stderr.count("warning") for name in ("small", "tiled")] == [0, 0]
    with h5py.File(tmp_path / "small-out.h5") as small, h5py.File(tmp_path / "tiled-out.h5") as tiled:
        assert relative_error(tiled["predictions"], np.tile(small["predictions"], (2, 3))) < 1e-6
    losses = [tessera_json("evaluate", own, f"data.validation={tmp_path / name}.h5") for name in ("small", "tiled")]
    assert losses[1]["loss"] == pytest.approx(losses[0]["loss"], rel=1e-6)
    fixed = ["--checkpoint", "initial", "model.fixed_grid=true"]
    assert "cannot take that grid: its layers hold the sizes" in predict("tiled", *fixed, status=2).stderr


def small_deck(folder, layers, **keys):
    """From one field to another, both positive."""
    with h5py.File(folder / "fields.h5", "w") as file:
        file["x"] = np.random.default_rng(1).uniform(1, 2, (10, 1, 4, 4))
        file["y"], file["large"] = file["x"][:] ** 2, 5000 + file["x"][:]
    keys = {"run.directory": folder / "run", "model.family": "network", "model.loss": "mse"} | keys
    keys |= {"data.train": folder / "fields.h5", "data.inputs": "/x", "data.targets": "/y"}
    keys |= {"train.batch_size": 5, "train.steps": 2, "optimizer.type": "sgd", "optimizer.learning_rate": 0.01}
    path = write_deck(folder / "small.ini", keys)
    path.write_text(path.read_text() + layers)
    return path


def test_padding_stays_finite_in_logarithms_and_roots(tmp_path):
    layers = "[layer.a]\ntype = conv2d\nchannels = 2\nkernel = 1\nbias = false\n[layer.b]\ntype = abs\n"
    layers += "[layer.c]\ntype = power\nexponent = 0.5\n[layer.d]\ntype = log\n"
    deck = small_deck(tmp_path, layers + "[layer.e]\ntype = conv2d\nchannels = 1\nkernel = 1\n")
    tessera("train", deck)
    tessera("train", deck, f"run.directory={tmp_path}/padded", "parallel.microbatch_size=3")
    padded, whole = read_metrics(tmp_path / "padded"), read_metrics(tmp_path / "run")
    assert padded["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-5)


def test_a_fresh_start_keeps_constants_and_measures_the_new_targets(tmp_path):
    layers = "[layer.head]\ntype = conv2d\nchannels = 1\nkernel = 1\n[layer.scale]\ntype = constant\nshape = 1\n"
    layers += "value = VALUE\n[layer.out]\ntype = multiply\ninputs = head, scale\n"
    tessera("train", small_deck(tmp_path, layers.replace("VALUE", "3"), **{"data.normalize": "both"}))
    tessera("export", tmp_path / "run", tmp_path / "export")
    deck = small_deck(tmp_path, layers.replace("VALUE", "0"), **{"model.init_from": tmp_path / "export"})
    for name, pattern in [("head", "head.*"), ("all", "*")]:
        run = tmp_path / name
        tessera("train", deck, f"run.directory={run}", f"model.reinitialize={pattern}", "data.targets=/large")
        assert read_tensors(checkpoint_path(run, 2))["scale"] == [3]
        assert read_metrics(run)["loss"][0] < 100
