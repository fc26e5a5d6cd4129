"""What the importer refuses, and how it says so."""

import zipfile

import pytest
import torch
import torchvision
from torch import nn
from torch.export import Dim
from torch.nn import functional as fn

from import_torch import import_archive
from importer import walk
from importer.errors import RefusedError
from torch_models import CornerSpectrum, Formula, fno, import_module, save_archive


def refusal(tmp_path, module, *inputs, **options):
    torch.manual_seed(0)
    with pytest.raises(RefusedError) as caught:
        import_module(module, tmp_path, *(inputs or [torch.randn(2, 2, 4, 4)]), **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt2"]
    return str(caught.value)


def test_every_unmapped_op_is_named_with_its_module(tmp_path):
    erf = Formula(lambda m, x: x.erf())
    module = nn.Sequential(erf, nn.Conv2d(2, 2, 1), nn.Sequential(Formula(lambda m, x: x.sort().values.erf())))
    assert refusal(tmp_path, module).splitlines() == [
        "these ops cannot be mapped to layers:",
        "  erf in module 0 (Formula), in module 2.0 (Formula): no layer does this",
        "  sort in module 2.0 (Formula): no layer does this",
    ]


MIXERS = {
    "mean": lambda m, x: x - x.mean(0),
    "sum": lambda m, x: x / x.sum(),
    "softmax": lambda m, x: x.softmax(0),
    "flip": lambda m, x: x.flip(0),
    "select": lambda m, x: x + x[0],
    "add": lambda m, x: x + x.transpose(0, 1),
    "mul": lambda m, x: x * torch.tensor([1.0, 2.0]).view(2, 1, 1, 1),
    "matmul": lambda m, x: x.flatten(1) @ x.flatten(1).T,
    "view": lambda m, x: x[..., :3].reshape(3, -1).softmax(1).view(2, -1),
    "cat": lambda m, x: torch.cat([x, x]).view(2, -1),
    "linear": lambda m, x: fn.linear(x.transpose(0, 3), torch.eye(2).flip(0)).transpose(0, 3),
}


@pytest.mark.parametrize("op", MIXERS)
def test_mixing_samples_is_refused(tmp_path, op):
    assert f"  {op} in the top module: it mixes the samples" in refusal(tmp_path, Formula(MIXERS[op]))


def without_gradient(m, x):
    with torch.no_grad():
        y = x * m.gain
    return y + x * m.gain


def count_calls(m, x):
    m.calls.add_(1)
    return x.relu()


def shared_mask(m, x):
    mask = torch.empty_like(x).bernoulli_(0.5)
    return x * mask + x.sin() * mask


REFUSED = {
    "called only once": lambda: Formula(lambda m, x: m.norm(m.norm(x)), norm=nn.BatchNorm2d(2)),
    "set track_running_stats=True": lambda: nn.BatchNorm2d(2, track_running_stats=False),
    "set track_running_stats=False": lambda: nn.InstanceNorm2d(2, track_running_stats=True),
    "the module updates calls": lambda: Formula(count_calls, calls=torch.zeros(())),
    "a no_grad block": lambda: Formula(without_gradient, gain=(4,)),
    "No layer stops a gradient": lambda: Formula(lambda m, x: (x * m.gain).detach() * m.gain, gain=(4,)),
    "all samples would share its mask": lambda: torchvision.ops.StochasticDepth(0.5, "batch"),
    "used more than once": lambda: Formula(shared_mask),
    "randn_like in the top module": lambda: Formula(lambda m, x: x + torch.randn_like(x)),
    "only as the mask of a dropout": lambda: Formula(lambda m, x: x + torch.rand_like(x)),
    "rounding_mode='floor'": lambda: Formula(lambda m, x: x.div(2, rounding_mode="floor")),
    "its threshold is 1": lambda: nn.Softplus(threshold=1),
    "it gives torch.int64": lambda: Formula(lambda m, x: x.long().float()),
    "indices of a pool's maxima": lambda: nn.MaxPool2d(2, return_indices=True),
    "cond in the top module": lambda: Formula(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
    "no other weight overwrites": lambda: CornerSpectrum(2, (3, 2)),
    "multiplied by weights": lambda: Formula(lambda m, x: torch.fft.irfft2(torch.fft.rfft2(x).conj())),
    "only as one dense tensor": lambda: fno((2, 2), n_layers=1, factorization="tucker", implementation="factorized"),
    "must give the size of the grid": lambda: fno((2, 2), n_layers=1, resolution_scaling_factor=2),
    "its first dim is not the batch": lambda: Formula(lambda m, x: x.transpose(0, 1)),
    "does not depend on the input": lambda: Formula(lambda m, x: m.gain.expand(2, 4), gain=(4,)),
    "outputs have the shapes [2, 2, 4, 4] and [2, 32]": lambda: Formula(lambda m, x: (x.sin(), x.flatten(1))),
    "not finite for random inputs": lambda: Formula(lambda m, x: (-1 - x * x).log()),
}


@pytest.mark.parametrize("words", REFUSED)
def test_the_refusal_gives_the_reason(tmp_path, words):
    assert words in refusal(tmp_path, REFUSED[words]())


def test_inputs_must_be_real_and_fit_together(tmp_path):
    assert "holds torch.int64" in refusal(tmp_path, nn.Embedding(5, 2), torch.ones(2, 3, dtype=torch.int64))
    module = Formula(lambda m, x, y: x * y[..., None])
    assert "inputs have the shapes [2, 3, 4] and [2, 3]" in refusal(
        tmp_path, module, torch.ones(2, 3, 4), torch.ones(2, 3)
    )


def test_a_lone_sample_is_still_a_batch(tmp_path):
    message = refusal(tmp_path, Formula(MIXERS["mean"]), torch.randn(1, 3))
    assert "it mixes the samples" in message
    assert "The example has one sample" in message


def test_a_result_that_depends_on_the_batch_size_is_refused(tmp_path):
    message = refusal(tmp_path, Formula(lambda m, x: x / x.shape[0]), dynamic_shapes=[({0: Dim.DYNAMIC},)])
    assert "depends on the size of the batch" in message


@pytest.mark.parametrize(
    ("op", "wrong"), [("tanh", "outputs"), ("_native_batch_norm_legit_functional", "running statistics")]
)
def test_the_comparison_catches_a_wrong_mapping(tmp_path, monkeypatch, op, wrong):
    """The head starts at zero, which must not hide the fault."""
    module = nn.Sequential(nn.BatchNorm2d(2), nn.Tanh(), nn.Linear(4, 2, bias=False))
    nn.init.zeros_(module[2].weight)
    right = walk.HANDLERS[None][op]

    def with_another_momentum(call, *arguments):
        return right(call, *arguments[:-2], 0.11, arguments[-1])

    monkeypatch.setitem(
        walk.HANDLERS[None], op, walk.HANDLERS[None]["alias"] if op == "tanh" else with_another_momentum
    )
    assert f"the layers differ from the module in their {wrong}" in refusal(tmp_path, module)


def test_a_damaged_archive_is_refused(tmp_path):
    whole = save_archive(nn.Linear(2, 2), tmp_path / "whole.pt2", torch.ones(2, 2))
    (tmp_path / "short.pt2").write_bytes(whole.read_bytes()[:-100])
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(tmp_path / "broken.pt2", "w") as broken:
        for name in source.namelist():
            broken.writestr(name, b"{" if name.endswith("model.json") else source.read(name))
    for name, words in {"short.pt2": "cut short", "broken.pt2": "cannot load"}.items():
        with pytest.raises(RefusedError, match=words):
            import_archive(tmp_path / name, tmp_path / "imported")
