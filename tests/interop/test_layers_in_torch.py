"""Every type of layer and every key against PyTorch: five steps under each kind of plan, and the way back."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from neuralop.layers.spectral_convolution import SpectralConv
from safetensors.torch import load_file, save_file
from torch import nn

from export_torch import export, load_network
from harness import read_metrics, relative_error, tessera, tessera_json
from layer_networks import NETWORKS, OTHER_GRIDS, layers
from networks.layer_table import DEFAULTS, REQUIRED, complete_keys
from networks.layers_file import read_description, value_text
from networks.torch_network import TorchNetwork
from tiny_networks import BATCH, Network, read_predictions
from torch_networks import Reference, description_of, real

TOLERANCE = 1e-4
LAYOUTS = {
    "microbatches": (None, "parallel.microbatch_size={microbatch} memory.recompute=full run.scramble=1"),
    "data": (3, "parallel.data=3 parallel.sharding=megatron"),
    "tensor": (2, "parallel.tensor=2 parallel.sharding=megatron memory.recompute=selective"),
    "pipeline": (3, "parallel.pipeline=3 parallel.schedule=zb_h1 run.scramble=2"),
    "random": (4, "parallel.tensor=2 parallel.data=2 parallel.random_strategies=1 run.scramble=3"),
    "random-thirds": (3, "parallel.tensor=3 parallel.random_strategies=2"),
}


def exported(run: Path, folder: Path) -> dict[str, torch.Tensor]:
    tessera("export", run, folder)
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def initial_tensors(network: Network, folder: Path) -> dict[str, torch.Tensor]:
    tessera("train", network.deck(folder), "train.steps=0", f"run.directory={folder / 'untrained'}")
    return exported(folder / "untrained", folder / "start")


def unsettled(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Gains of 1 and shifts of 0 would hide faults, and so would a signal that fades from layer to layer."""
    if tensor.dtype == torch.int64:
        return tensor + 3
    if (tensor == tensor.flatten()[0]).all():
        return tensor + torch.rand(tensor.shape, generator=generator) - 0.4
    return tensor * 1.5 if tensor.is_floating_point() else tensor


@dataclass
class Case:
    deck: Path
    initial: dict[str, np.ndarray]
    trained: Reference
    metrics: dict[str, tuple[float, ...]]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A network's deck and starting point, and where PyTorch gets from there."""

    @functools.cache
    def of(name):
        folder, network = tmp_path_factory.mktemp(name), NETWORKS[name]
        generator = torch.Generator().manual_seed(1)
        tensors = {key: unsettled(own, generator) for key, own in sorted(initial_tensors(network, folder).items())}
        for file in (folder / "start").glob("*.safetensors"):
            save_file({key: tensors[key] for key in load_file(file)}, file)
        deck = network.deck(folder, **{"model.init_from": folder / "start", "data.shuffle": False})
        reference = Reference(network, tensors)
        return Case(deck, reference.weights(), reference, reference.train())

    return of


def check_five_steps(case: Case, folder: Path, ranks=None, overrides=""):
    tessera("train", case.deck, f"run.directory={folder / 'run'}", *overrides.split(), ranks=ranks)
    metrics = read_metrics(folder / "run")
    for column, expected in case.metrics.items():
        assert metrics[column] == pytest.approx(expected, rel=TOLERANCE, nan_ok=True), column
    assert metrics["validation_loss"][-1] == pytest.approx(case.trained.evaluation()["loss"], rel=TOLERANCE)
    weights = {key: real(tensor) for key, tensor in exported(folder / "run", folder / "export").items()}
    assert weights.keys() == case.initial.keys()
    for key, expected in case.trained.weights().items():
        assert relative_error(weights[key], expected) < TOLERANCE, key
        assert relative_error(weights[key] - case.initial[key], expected - case.initial[key]) < 10 * TOLERANCE, key


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NETWORKS)
def test_five_steps_under_each_plan(case, tmp_path, name, layout):
    ranks, overrides = LAYOUTS[layout]
    smallest = BATCH if name == "signals" else 3  # Its batch norm needs the whole batch at once.
    check_five_steps(case(name), tmp_path, ranks, overrides.format(microbatch=smallest))


def predicted(deck: Path, network: Network, folder: Path, inputs: np.ndarray, *overrides: str) -> np.ndarray:
    files = ["--input", network.write_samples(folder / "new.h5", inputs), "--output", folder / "out.h5"]
    tessera("predict", deck, f"run.directory={folder / 'run'}", *overrides, *files)
    return read_predictions(folder / "out.h5")


@pytest.mark.parametrize("name", NETWORKS)
def test_five_steps_then_evaluate_predict_and_the_way_back(case, tmp_path, name):
    check_five_steps(case(name), tmp_path)
    deck, reference, network = case(name).deck, case(name).trained, NETWORKS[name]
    found = tessera_json("evaluate", deck, f"run.directory={tmp_path / 'run'}")
    assert found == {key: pytest.approx(value, rel=TOLERANCE) for key, value in reference.evaluation().items()}

    module = load_network(tmp_path / "export")
    assert module.network.state_dict().keys() == load_file(tmp_path / "export/model.safetensors").keys()
    batches = [network.samples("validation")[0]]
    if name in OTHER_GRIDS:
        batches.append(replace(network, input_shape=(network.input_shape[0], *OTHER_GRIDS[name])).samples("train")[0])
    for inputs in batches:
        predictions = predicted(deck, network, tmp_path, inputs)
        assert relative_error(predictions, reference.predictions(inputs)) < TOLERANCE
        assert relative_error(real(module(torch.from_numpy(inputs))), predictions) < TOLERANCE

    export(tmp_path / "export", tmp_path / "network.onnx", list(inputs.shape[2:]))
    [outputs] = onnxruntime.InferenceSession(tmp_path / "network.onnx").run(None, {"inputs": inputs})
    assert relative_error(outputs, predictions) < TOLERANCE


def test_another_grid_is_refused_where_the_layers_hold_its_size(case, tmp_path):
    source = NETWORKS["tokens"].write_samples(tmp_path / "new.h5", np.ones((2, 2, 6, 6), np.float32))
    files = ["--input", source, "--output", tmp_path / "out.h5"]
    assert "[2, 6, 6]" in tessera("predict", case("tokens").deck, "--checkpoint", "initial", *files, status=2).stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("name", NETWORKS)
def test_an_export_spells_out_every_key(case, name):
    written = read_description(case(name).deck.parent / "start/network.ini")
    for layer, wanted in zip(written.layers, description_of(NETWORKS[name]).layers, strict=True):
        assert (layer.name, layer.type, layer.inputs) == (wanted.name, wanted.type, wanted.inputs)
        assert layer.keys.keys() == DEFAULTS[layer.type].keys()
        keys = complete_keys(layer.type, layer.keys)
        assert {key: keys[key] for key in wanted.keys} == wanted.keys


def test_the_table_is_that_of_the_executable():
    def text(default):
        return None if default is REQUIRED else value_text(default)

    ours = {name: {key: text(default) for key, default in keys.items()} for name, keys in DEFAULTS.items()}
    assert {entry["name"]: entry["keys"] for entry in tessera_json("keys")["layer_types"]} == ours


def test_the_networks_have_every_type_and_every_key_off_its_default():
    def family(layer_type):
        return layer_type.rstrip("123d")  # Convolutions share their keys, whatever their number of axes.

    every = [layer for network in NETWORKS.values() for layer in network.layers.values()]
    assert {layer["type"] for layer in every} == DEFAULTS.keys()
    changed = {
        (family(layer["type"]), key)
        for layer in every
        for key, default in DEFAULTS[layer["type"]].items()
        if layer.get(key, default) not in (default, [default])
    }
    wanted = {(family(name), key) for name, keys in DEFAULTS.items() for key in keys.keys() - {"tensors", "frozen"}}
    assert wanted - changed == set()


@pytest.mark.parametrize(("modes", "grid"), [((9,), (6,)), ((4, 6), (7, 9)), ((8, 5), (5, 8)), ((3, 6, 4), (6, 4, 5))])
def test_spectral_conv_is_neuraloperator_s(tmp_path, modes, grid):
    torch.manual_seed(1)
    theirs = SpectralConv(2, 3, modes)
    layer = {"type": "spectral_conv", "channels": 3, "modes": list(modes), "odd_shift": True}
    network = Network({"waves": layer}, (2, *grid), (3, *grid), keys={"data.shuffle": False})
    initial = {"waves.weight": theirs.weight.to_tensor().detach().clone(), "waves.bias": theirs.bias.detach().clone()}
    (tmp_path / "start").mkdir()
    save_file(initial, tmp_path / "start/model.safetensors")
    reference = Reference(network, initial)
    inputs = torch.from_numpy(network.samples("validation")[0])
    for reference.module.for_onnx in (False, True):
        assert relative_error(real(reference.module(inputs)), real(theirs(inputs))) < TOLERANCE

    reference.module = theirs
    losses = reference.train()["loss"]
    tessera("train", network.deck(tmp_path), f"model.init_from={tmp_path / 'start'}")
    assert read_metrics(tmp_path / "run")["loss"] == pytest.approx(losses, rel=TOLERANCE)
    trained = exported(tmp_path / "run", tmp_path / "export")
    for key, expected in {"waves.weight": theirs.weight.to_tensor(), "waves.bias": theirs.bias}.items():
        assert relative_error(real(trained[key] - initial[key]), real(expected - initial[key])) < TOLERANCE, key


def test_tensors_start_as_in_torch(tmp_path):
    text = """
        grouped conv3d channels=32 kernel=3,1,2 groups=2
        wider conv_transpose3d channels=48 kernel=2,1,1 groups=4
        norm batch_norm
        waves spectral_conv channels=64 modes=2
        rms rms_norm axes=2
        free parameter shape=64,1,1,1 deviation=0.5
        fixed constant shape=1 value=-3
        sum add inputs=rms,free,fixed
    """
    ours = initial_tensors(Network(layers(text), (8, 4, 2, 4), (64, 3, 2, 3)), tmp_path)
    torch.manual_seed(1)
    modules = {"grouped": nn.Conv3d(8, 32, (3, 1, 2), groups=2), "norm": nn.BatchNorm3d(48), "rms": nn.RMSNorm((2, 3))}
    theirs = nn.ModuleDict(modules | {"wider": nn.ConvTranspose3d(32, 48, (2, 1, 1), groups=4)}).state_dict()
    waves = SpectralConv(48, 64, (2, 2, 2))
    theirs |= {"waves.weight": waves.weight.to_tensor(), "waves.bias": waves.bias}
    theirs |= {"free": 0.5 * torch.randn(64, 1, 1, 1), "fixed": torch.tensor([-3.0])}
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert (ours[key].shape, ours[key].dtype) == (tensor.shape, tensor.dtype), key
        found, expected = real(ours[key]), real(tensor)
        allowed = 4 * expected.std() / np.sqrt(expected.size)  # Nothing, for a tensor that is not random.
        assert abs(found.mean() - expected.mean()) <= 1.5 * allowed, key
        assert abs(found.std() - expected.std()) <= allowed, key


@pytest.mark.parametrize("program", ["tessera", "torch"])
def test_a_dropout_mask_varies_along_the_first_axes(tmp_path, program):
    shape, choices = (16, 6, 4), ["0", "1", "2", "auto"]
    text = "".join(f"p{n} parameter shape=16,6,4 value=1\nd{n} dropout rate=0.5 mask_axes={n}\n" for n in choices)
    text += "joined concat inputs=d0,d1,d2,dauto\nsum add inputs=joined,input"
    network = Network(layers(text), (1,), (4 * shape[0], *shape[1:]))
    inputs, targets = np.zeros((BATCH, 1), np.float32), np.zeros((BATCH, *network.target_shape), np.float32)
    if program == "tessera":
        deck = network.deck(tmp_path, **{"train.steps": 1, "optimizer.weight_decay": 0, "optimizer.clip_norm": 0})
        network.write_samples(tmp_path / "train.h5", inputs, targets)
        tessera("train", deck, "optimizer.learning_rate=100", "parallel.tensor=2", ranks=2)
        gradients = {key: (1 - own) / 100 for key, own in exported(tmp_path / "run", tmp_path / "export").items()}
    else:
        description = description_of(network)
        for layer in description.layers[1:8:2]:
            layer.keys["rate"] = 0.5
        torch.manual_seed(1)
        module = TorchNetwork(description, {f"p{n}": torch.ones(shape) for n in choices})
        module(torch.from_numpy(inputs)).square().mean().backward()
        gradients = {key: tensor.grad for key, tensor in module.stored().items()}
    for axes, choice in enumerate(choices):
        # Each sample that keeps an element doubles it, and adds 2 * 2 * 2 to the gradient of the squares' sum.
        kept = gradients[f"p{choice}"].numpy() * targets.size / 8
        np.testing.assert_allclose(kept, kept.round(), atol=1e-3)
        assert 0 < kept.round().mean() < BATCH
        assert [np.diff(kept.round(), axis=axis).any() for axis in range(3)] == [axis < axes for axis in range(3)]
