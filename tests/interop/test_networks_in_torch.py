"""Networks against the same layers in torch.nn: five steps, evaluation and predictions."""

import fnmatch
import functools

import numpy as np
import pytest
from safetensors.torch import load_file
from torch import nn

from harness import checkpoint_path, read_metrics, read_tensors, relative_error, tessera, tessera_json
from tiny_networks import NETWORKS, STEPS, read_predictions
from torch_networks import Reference

TOLERANCE = 1e-4
LAYOUTS = {
    "one": (None, "parallel.microbatch_size=3"),
    "data": (3, "parallel.data=3 parallel.sharding=megatron"),
    "tensor": (2, "parallel.tensor=2 parallel.sharding=megatron"),
    "pipeline": (3, "parallel.pipeline=3 parallel.microbatch_size=2"),
}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A network's deck, and the weights that it starts with."""

    @functools.cache
    def deck_and_weights(name):
        folder, network = tmp_path_factory.mktemp(name), NETWORKS[name]
        no_dropout = {"layer.drop.rate": 0} if "drop" in network.layers else {}
        deck = network.deck(folder, **no_dropout, **{"data.shuffle": False})
        tessera("train", deck, "train.steps=0")
        return deck, read_tensors(checkpoint_path(folder / "run", 0))

    return deck_and_weights


def check_five_steps(start, run, name, layout, frozen=()):
    deck, initial = start(name)
    ranks, overrides = LAYOUTS[layout]
    freeze = [f"model.freeze={','.join(frozen)}"] if frozen else []
    tessera("train", deck, f"run.directory={run}", *overrides.split(), *freeze, ranks=ranks)
    model = Reference(NETWORKS[name], initial)
    for key, tensor in model.module.stored().items():
        tensor.requires_grad = not any(fnmatch.fnmatch(key, pattern) for pattern in frozen)
    metrics = read_metrics(run)
    for column, expected in model.train().items():
        assert metrics[column] == pytest.approx(expected, rel=TOLERANCE, nan_ok=True), column
    weights = read_tensors(checkpoint_path(run, STEPS))
    assert weights.keys() == initial.keys()
    for key, expected in model.weights().items():
        assert relative_error(weights[key], expected) < TOLERANCE, key
        assert relative_error(weights[key] - initial[key], expected - initial[key]) < 10 * TOLERANCE, key
    moments = read_tensors(checkpoint_path(run, STEPS), "optimizer/first_moment")
    assert set(moments) == {key for key, tensor in model.module.stored().items() if tensor.requires_grad}
    return model


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
@pytest.mark.parametrize("name", ["mlp", "resnet", "unet"])
def test_five_steps_in_parallel(start, tmp_path, name, layout):
    check_five_steps(start, tmp_path, name, layout)


@pytest.mark.parametrize(
    ("name", "layout", "frozen"),
    [
        ("mlp", "one", ["first.*", "norm.weight", "last.bias"]),
        ("resnet", "data", ["*.weight"]),
        ("unet", "pipeline", ["fine.*", "middle.*", "coarse.*"]),
        ("resnet", "tensor", ["stem.*", "norm.bias", "outer.*", "last.*"]),
    ],
)
def test_freezing_is_requires_grad_false(start, tmp_path, name, layout, frozen):
    check_five_steps(start, tmp_path, name, layout, frozen)


@pytest.mark.parametrize("name", NETWORKS)
def test_five_steps_then_evaluate_predict_and_export(start, tmp_path, name):
    model = check_five_steps(start, tmp_path, name, "one")
    deck, network = start(name)[0], model.network
    inputs = network.samples("validation")[0]
    in_own_units, expected = model.predictions(inputs), model.evaluation()

    found = tessera_json("evaluate", deck, f"run.directory={tmp_path}")
    assert found == {key: pytest.approx(value, rel=TOLERANCE) for key, value in expected.items()}
    last_row = [read_metrics(tmp_path)[f"validation_{key}"][-1] for key in ("loss", "accuracy")]
    assert last_row == pytest.approx([found["loss"], found.get("accuracy", np.nan)], nan_ok=True)

    files = ["--input", network.write_samples(tmp_path / "new.h5", inputs), "--output", tmp_path / "out.h5"]
    tessera("predict", deck, f"run.directory={tmp_path}", *files)
    as_stored = np.moveaxis(in_own_units, 1, -1) if network.channels_last else in_own_units
    assert relative_error(read_predictions(tmp_path / "out.h5"), as_stored) < TOLERANCE

    tessera("export", tmp_path, tmp_path / "export")
    exported = Reference(network, load_file(tmp_path / "export/model.safetensors"))
    assert relative_error(exported.predictions(inputs), in_own_units) < TOLERANCE


def test_weights_start_as_in_torch(start):
    modules = {"stem": nn.Conv2d(3, 8, 3), "norm": nn.GroupNorm(2, 8), "inner": nn.Conv2d(8, 6, 3, bias=False)}
    modules |= {"outer": nn.Conv2d(6, 8, (1, 3)), "strided": nn.Conv2d(8, 8, 3), "last": nn.Linear(16, 6)}
    ours = dict(start("resnet")[1])
    theirs = {key: tensor.numpy() for key, tensor in nn.ModuleDict(modules).state_dict().items()}
    assert {key: values.shape for key, values in ours.items()} == {key: values.shape for key, values in theirs.items()}
    for key in ("norm.weight", "norm.bias"):
        assert (ours.pop(key) == theirs[key]).all()
    bounds = {key: theirs[key.replace("bias", "weight")][0].size ** -0.5 for key in ours}
    for weights in (ours, theirs):
        shares = np.sort(np.concatenate([weights[key].ravel() / bound for key, bound in bounds.items()]))
        assert np.abs(shares).max() <= 1
        assert np.abs(shares - np.linspace(-1, 1, len(shares))).max() < 0.15  # Kolmogorov's test, at one in a million.
