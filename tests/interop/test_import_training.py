"""Imported modules in Tessera against the same modules in PyTorch: five steps, predictions, and the way back."""

import copy
import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

import h5py
import httpx
import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from harness import read_metrics, relative_error, tessera, tessera_json, write_deck
from tiny_networks import read_predictions
from torch_models import CosmoFlow, Formula, UNet, fno, import_module, vit

TOLERANCE, STEPS, BATCH, NORM_GROUP = 1e-4, 5, 8, 4
LAYOUTS = {
    "one": (None, []),
    "data": (2, ["parallel.data=2"]),
    "tensor": (2, ["parallel.tensor=2", "parallel.sharding=megatron"]),
    "pipeline": (2, ["parallel.pipeline=2", f"parallel.microbatch_size={NORM_GROUP}"]),
}
# The module, one sample's shape, the loss and the learning rate.
MODELS = {
    "resnet18": (lambda: timm.create_model("resnet18", num_classes=4), (3, 48, 48), "cross_entropy", 0.005),
    "vit": (vit, (3, 16, 16), "cross_entropy", 0.05),
    "convnext_block": (lambda: timm.models.convnext.ConvNeXtBlock(8, ls_init_value=0.5), (8, 7, 9), "mse", 0.1),
    "unet2d": (lambda: UNet(2, nn.BatchNorm2d, "circular"), (2, 8, 12), "mse", 0.1),
    "unet3d": (lambda: UNet(3, functools.partial(nn.GroupNorm, 2), "replicate"), (2, 8, 4, 8), "mse", 0.1),
    "cosmoflow": (CosmoFlow, (4, 16, 8, 8), "mse", 0.1),
    "fno": (lambda: fno((6, 4), hidden_channels=8), (2, 9, 8), "mse", 0.1),
}


@dataclass
class Case:
    deck: Path
    initial: nn.Module
    trained: nn.Module
    losses: list[float]
    shape: tuple[int, ...]


def write_samples(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update({name: values.numpy() for name, values in datasets.items()})
    return path


def write_job(folder, inputs, targets, loss, rate, **keys):
    """SGD shows errors of scale, which Adam would hide."""
    base = {
        "run.device": "cpu",
        "run.threads": 1,
        "model.init_from": folder / "imported",
        "model.loss": loss,
        "data.train": write_samples(folder / "train.h5", inputs=inputs, targets=targets),
        "data.shuffle": False,
        "train.steps": STEPS,
        "train.batch_size": BATCH,
        "optimizer.type": "sgd",
        "optimizer.momentum": 0.5,
        "optimizer.learning_rate": rate,
        "optimizer.schedule": "constant",
        "optimizer.weight_decay": 0,
        "optimizer.clip_norm": 1,
    }
    return write_deck(folder / "deck.ini", base | keys)


def train_in_torch(module, inputs, targets, loss, rate):
    optimizer = torch.optim.SGD(module.parameters(), lr=rate, momentum=0.5)
    losses = []
    for batch, wanted in zip(inputs.split(BATCH), targets.split(BATCH), strict=True):
        outputs = torch.cat([module(group) for group in batch.split(NORM_GROUP)])
        value = (functional.mse_loss if loss == "mse" else functional.cross_entropy)(outputs, wanted)
        optimizer.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_([tensor for tensor in module.parameters() if tensor.grad is not None], 1)
        optimizer.step()
        losses.append(value.item())
    return losses


def prepare(folder, module, shape, loss, rate):
    with torch.no_grad():
        for tensor in module.parameters():  # Gains that start at 0 would switch whole branches off.
            tensor += 0.1 * torch.randn_like(tensor) * (tensor == tensor.flatten()[0]).all()
        inputs = torch.randn(STEPS * BATCH, *shape)
        outputs = copy.deepcopy(module)(inputs)
    targets = torch.randn_like(outputs) if loss == "mse" else torch.randint(outputs.shape[1], outputs.shape[:1])
    import_module(module, folder, inputs[:2])
    grouped = any("running_mean" in name for name in module.state_dict())
    deck = write_job(folder, inputs, targets, loss, rate, **{"model.norm_group": NORM_GROUP if grouped else None})
    trained = copy.deepcopy(module)
    return Case(deck, module, trained, train_in_torch(trained, inputs, targets, loss, rate), shape)


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("imports")

    @functools.cache
    def case(name):
        torch.manual_seed(0)
        make, *rest = MODELS[name]
        (root / name).mkdir()
        return prepare(root / name, make(), *rest)

    yield case
    shutil.rmtree(root)


@pytest.fixture(autouse=True)
def remove_files(tmp_path):
    yield
    shutil.rmtree(tmp_path)  # Hundreds of megabytes for ResNet-18, which pytest would keep.


def real_tensors(module):
    tensors = {name: value for name, value in module.state_dict().items() if isinstance(value, torch.Tensor)}
    return {name: torch.view_as_real(value) if value.is_complex() else value for name, value in tensors.items()}


def loaded_back(module, run):
    tessera("export", run, run / "export")
    module = copy.deepcopy(module)
    module.load_state_dict(load_file(run / "export/model.safetensors"), strict=True)
    return module


def check_five_steps(case, run, layout):
    ranks, overrides = LAYOUTS[layout]
    tessera("train", case.deck, f"run.directory={run}", *overrides, ranks=ranks)
    assert read_metrics(run)["loss"] == pytest.approx(case.losses, rel=TOLERANCE)
    returned = loaded_back(case.initial, run)
    initial, expected, found = map(real_tensors, (case.initial, case.trained, returned))
    for name in expected:
        assert relative_error(found[name], expected[name]) < TOLERANCE, name
    names = [name for name, _ in case.initial.named_parameters()]
    changes = (torch.cat([(side[name] - initial[name]).flatten() for name in names]) for side in (found, expected))
    # Small steps would hide a wrong gradient among the weights. One ReLU of ResNet-18 that changes sides, as between
    # PyTorch's own fp32 and fp64, moves the steps by 3e-3.
    assert relative_error(*changes) < (1e-2 if isinstance(case.initial, timm.models.ResNet) else 1e-3)
    return returned


def predict(folder, inputs, *arguments):
    files = ["--input", write_samples(folder / "new.h5", inputs=inputs), "--output", folder / "out.h5"]
    tessera("predict", *arguments, *files)
    return read_predictions(folder / "out.h5")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_five_steps_match_pytorch(case_of, tmp_path, name, layout):
    case = case_of(name)
    returned = check_five_steps(case, tmp_path / "run", layout).eval().requires_grad_(False)
    if layout == "one":
        inputs = torch.randn(3, *case.shape)
        found = predict(tmp_path, inputs, case.deck, f"run.directory={tmp_path / 'run'}")
        assert relative_error(found, returned(inputs)) < TOLERANCE


def test_tied_frozen_and_unused_tensors_come_back(tmp_path):
    def forward(m, x):
        return m.Second(m.First(m.First(x * m.Scale + m.passing).tanh()).tanh()) * m.gain

    torch.manual_seed(0)
    linears = {name: nn.Linear(3, 3) for name in ("First", "Second", "spare")}
    module = Formula(forward, **linears, Scale=torch.rand(3), flags=torch.tensor([True, False]), gain=())
    module.register_buffer("passing", torch.rand(3), persistent=False)
    module.Second.weight = module.First.weight
    module.Second.bias.requires_grad = False
    check_five_steps(prepare(tmp_path, module, (3,), "mse", 0.1), tmp_path / "run", "one")


def test_an_fno_predicts_on_another_grid(case_of, tmp_path):
    case, inputs = case_of("fno"), torch.randn(3, 2, 12, 15)
    found = predict(tmp_path, inputs, case.deck, f"run.directory={tmp_path / 'run'}", "--checkpoint", "initial")
    assert relative_error(found, case.initial(inputs).detach()) < TOLERANCE


def test_a_fixed_grid_is_kept_unless_the_deck_frees_it(tmp_path):
    torch.manual_seed(0)
    module = Formula(lambda m, x: m.conv(functional.pad(x, (1, 1))), conv=nn.Conv1d(2, 2, 3))
    case, inputs = prepare(tmp_path, module, (2, 6), "mse", 0.1), torch.randn(3, 2, 9)
    other = write_samples(tmp_path / "other.h5", inputs=inputs, targets=module(inputs).detach())
    command = [
        "evaluate",
        case.deck,
        f"run.directory={tmp_path / 'run'}",
        f"data.train={other}",
        f"data.validation={other}",
    ]
    command += ["--checkpoint", "initial"]
    assert "[2, 6]" in tessera(*command, status=2).stderr
    assert tessera_json(*command, "model.fixed_grid=false")["loss"] < 1e-10


def test_the_published_resnet18_predicts_fine_tunes_and_loads_back(tmp_path):
    try:
        weights = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"timm/resnet18.a1_in1k could not be downloaded: {error}")
    torch.manual_seed(0)
    module = timm.create_model("resnet18.a1_in1k")
    module.load_state_dict(load_file(weights))
    import_module(module, tmp_path, torch.randn(2, 3, 96, 96))

    # The two classes have stripes that run across or down.
    labels = torch.arange(2 * BATCH) % 2
    stripes = torch.sin(torch.arange(96) / 2 + 6 * torch.rand(len(labels), 1, 1, 1)).expand(-1, 3, 96, -1)
    pictures = torch.where(labels.view(-1, 1, 1, 1) > 0, stripes, stripes.mT) + 0.3 * torch.randn_like(stripes)
    deck = write_job(tmp_path, pictures, labels, "cross_entropy", 0.05, **{"run.directory": tmp_path / "run"})
    logits = predict(tmp_path, pictures[:4], deck, "--checkpoint", "initial")
    assert relative_error(logits, module.eval()(pictures[:4]).detach()) < TOLERANCE

    new_head = ["layer.fc.features=2", "model.reinitialize=fc.*", "train.steps=10"]
    tessera("train", deck, *new_head)
    losses = read_metrics(tmp_path / "run")["loss"]
    assert losses[-1] < 0.5 * losses[0]
    tuned = loaded_back(timm.create_model("resnet18", num_classes=2), tmp_path / "run").eval().requires_grad_(False)
    assert 0 < relative_error(tuned.conv1.weight, module.conv1.weight.detach()) < 0.1
    assert tuned.bn1.num_batches_tracked == module.bn1.num_batches_tracked + 10
    assert relative_error(predict(tmp_path, pictures[:4], deck, *new_head), tuned(pictures[:4])) < TOLERANCE
