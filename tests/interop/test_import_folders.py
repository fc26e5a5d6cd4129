"""What the importer writes: names, tensors, short lists of layers, and the folder itself."""

import subprocess
import sys

import pytest
import timm
import torch
import torchvision
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim
from torch.nn import functional as fn

from harness import ROOT, relative_error
from importer.errors import RefusedError
from networks.layers_file import read_description
from torch_models import Formula, fno, import_module, read_network, save_archive, vit


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def layers_of(folder):
    return {layer.name: layer for layer in read_description(folder / "imported/network.ini").layers}


def types_of(folder):
    return [layer.type for layer in layers_of(folder).values()]


def check_outputs(folder, module, inputs):
    with torch.no_grad():
        assert relative_error(read_network(folder / "imported").eval()(inputs), module.eval()(inputs)) < 1e-5


def script(*arguments, status=0):
    command = [sys.executable, ROOT / "scripts/import_torch.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result


def test_the_script_reports_its_comparison_and_writes_the_folder(tmp_path):
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    result = script(save_archive(module, tmp_path / "model.pt2", torch.randn(4, 3)), tmp_path / "new/folder")
    comparison, summary = result.stdout.splitlines()
    assert result.stderr == ""
    assert all(word in comparison for word in ("outputs", "gradients", "running statistics", "another batch size"))
    assert summary == f"{tmp_path / 'new/folder'}: 2 layers with 24 parameters, from [3] to [4]"
    files = sorted(tmp_path.glob("new/**/*.*"))
    assert [file.name for file in files] == ["model.safetensors", "network.ini"]
    assert files[0].stat().st_mode == files[1].stat().st_mode


def test_the_script_refuses_without_a_traceback(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.pt2")
    result = script(tmp_path / "model.pt2", tmp_path / "imported", status=2)
    assert result.stderr.startswith(f"error: {tmp_path / 'model.pt2'} is not an archive of torch.export.save")
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "imported").exists()


def test_only_an_empty_folder_or_an_earlier_import_is_replaced(tmp_path):
    folder, example = tmp_path / "imported", torch.randn(2, 3)
    folder.mkdir()
    import_module(Formula(lambda m, x: x * torch.arange(3)), tmp_path, example)
    import_module(nn.Linear(3, 2), tmp_path, example)
    written = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert written.keys() == {"network.ini", "model.safetensors"}
    with pytest.raises(RefusedError, match="cannot be mapped"):
        import_module(Formula(lambda m, x: x.erf()), tmp_path, example)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == written
    for name, text in {"notes.txt": "mine", "network.ini": "[model]\n"}.items():
        (folder / name).write_text(text)
        with pytest.raises(RefusedError, match="other than an earlier import"):
            import_module(nn.Linear(3, 2), tmp_path, example)
        assert (folder / name).read_text() == text
        (folder / "notes.txt").unlink(missing_ok=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["imported", "model.pt2"]


def test_the_state_dict_is_kept_exactly(tmp_path):
    def forward(m, x):
        return m.Second(m.First(m.First(x * m.Scale + m.passing)).relu()) * m.gain + m.input(x)

    linears = {name: nn.Linear(3, 3) for name in ("First", "Second", "input", "spare")}
    module = Formula(forward, **linears, Scale=torch.rand(3), steps=torch.tensor([True, False]), gain=())
    module.register_buffer("passing", torch.rand(3), persistent=False)
    module.Second.weight = module.First.weight
    module.Second.bias.requires_grad = False
    import_module(module, tmp_path, torch.randn(2, 3))

    written = load_file(tmp_path / "imported/model.safetensors")
    assert written.keys() == module.state_dict().keys()
    for name, tensor in module.state_dict().items():
        assert written[name].dtype == tensor.dtype
        assert torch.equal(written[name], tensor if tensor.dim() else tensor[None])
    module.load_state_dict(written)
    with safe_open(tmp_path / "imported/unused.safetensors", "pt") as unused:
        assert set(unused.keys()) == {"spare.weight", "spare.bias", "steps"}
        assert unused.metadata()["alias:Second.weight"] == "First.weight"
    assert load_file(tmp_path / "imported/constants.safetensors")["constant"].tolist() == module.passing.tolist()
    layers = layers_of(tmp_path)
    assert layers["first"].keys["tensors"] == layers["first_2"].keys["tensors"] == ["First.weight", "First.bias"]
    assert layers["second"].keys == {"features": 3, "tensors": ["First.weight", "Second.bias"], "frozen": ["bias"]}
    assert layers["scale"].keys == {"shape": [3], "tensors": ["Scale"]}
    assert layers["input_2"].type == "linear"
    check_outputs(tmp_path, module, torch.randn(5, 3))


def test_layers_are_named_after_modules(tmp_path):
    block = torchvision.models.resnet.BasicBlock(2, 2)
    module = Formula(
        lambda m, x: m.fc(m.pool(m.layer1(x)).flatten(1)),
        layer1=nn.Sequential(block),
        pool=nn.AdaptiveAvgPool2d(1),
        fc=nn.Linear(2, 3),
    )
    import_module(module, tmp_path, torch.randn(2, 2, 4, 4))
    inner = [f"layer1.0.{name}" for name in ("conv1", "bn1", "relu", "conv2", "bn2", "add", "relu_2")]
    assert list(layers_of(tmp_path)) == [*inner, "pool", "fc.flatten", "fc"]


def test_attention_reads_the_qkv_layer_directly(tmp_path):
    import_module(vit(depth=1), tmp_path, torch.randn(2, 3, 16, 16))
    layers = layers_of(tmp_path)
    (attention,) = (layer for layer in layers.values() if layer.type == "attention")
    assert attention.inputs == ["blocks.0.attn.qkv"]
    assert layers["blocks.0.attn.proj"].inputs == [attention.name]
    assert list(layers)[-1] == "head"


def test_a_batch_that_is_second_or_merged_costs_no_layers(tmp_path):
    module = Formula(lambda m, x: m.a(x, x, x, need_weights=False)[0], a=nn.MultiheadAttention(8, 2, batch_first=True))
    import_module(module, tmp_path, torch.randn(3, 5, 8))
    assert types_of(tmp_path) == ["linear", "attention", "linear"]


def test_an_fno_keeps_its_grid_throughout(tmp_path):
    import_module(fno((4, 4), n_layers=1), tmp_path, torch.randn(2, 2, 8, 8))
    layers = layers_of(tmp_path)
    assert [layer.inputs for layer in layers.values() if layer.type == "reshape"] == [
        ["fno_blocks.channel_mlp_skips.0.weight"]
    ]
    assert types_of(tmp_path)[:3] == ["coordinates", "concat", "conv1d"]
    tensors = ["fno_blocks.convs.0.weight.tensor", "fno_blocks.convs.0.bias"]
    assert layers["fno_blocks.convs.0"].keys == {"channels": 4, "modes": [4], "odd_shift": True, "tensors": tensors}


def test_a_padding_mode_stays_with_its_convolution(tmp_path):
    import_module(nn.Conv2d(1, 1, 3, padding=(1, 2), padding_mode="circular"), tmp_path, torch.randn(2, 1, 4, 4))
    (layer,) = layers_of(tmp_path).values()
    assert (layer.keys["padding"], layer.keys["padding_mode"]) == ([1, 2], "circular")


def old_drop_path(m, x):
    return x.div(0.75) * (0.75 + torch.rand(x.shape[0], 1, 1, 1)).floor()


@pytest.mark.parametrize(
    ("module", "varying"),
    [
        (nn.Dropout(0.25), (1, 2, 3)),
        (nn.Dropout2d(0.25), (1,)),
        (timm.layers.DropPath(0.25), ()),
        (torchvision.ops.StochasticDepth(0.25, "row"), ()),
        (Formula(old_drop_path), ()),
        (Formula(lambda m, x: x * (torch.rand_like(x[:, :1, :1]) > 0.25).float() / 0.75), (3,)),
        (Formula(lambda m, x: fn.dropout2d(x.transpose(1, 2), 0.25).transpose(1, 2)), (2,)),
    ],
)
def test_masks_vary_as_in_the_module(tmp_path, module, varying):
    import_module(module, tmp_path, torch.randn(2, 3, 4, 5))
    masks = read_network(tmp_path / "imported")(torch.ones(2000, 3, 4, 5))
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert masks.mean() == pytest.approx(1, abs=0.05)
    assert tuple(dim for dim in (1, 2, 3) if masks.diff(dim=dim).any()) == varying


def test_attention_keeps_its_dropout(tmp_path):
    module = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.2, batch_first=True)
    import_module(module, tmp_path, torch.randn(2, 5, 8))
    layers = layers_of(tmp_path)
    assert [layer.keys for layer in layers.values() if layer.type == "dropout"] == [{"rate": 0.2}] * 4
    assert layers["self_attn.dropout"].inputs == ["self_attn.softmax"]
    check_outputs(tmp_path, module, torch.randn(3, 5, 8))


@pytest.mark.parametrize(
    ("function", "fixed"),
    [
        (lambda m, x: x[:, 1:, 1:-1, ::2].roll(1, 3), False),
        (lambda m, x: fn.interpolate(x, scale_factor=2).flatten(2).transpose(1, 2).mean(1), False),
        (lambda m, x: x.amax(1) + x.sum(1), False),
        (lambda m, x: x[..., 2 : x.shape[3] - 2], True),
        (lambda m, x: fn.interpolate(x[..., ::2], size=x.shape[2:]), True),
        (lambda m, x: fn.interpolate(x.mean((2, 3), keepdim=True), size=x.shape[2:]), True),
        (lambda m, x: fn.avg_pool2d(x, x.shape[2:]), True),
        (lambda m, x: fn.pad(x, (0, -x.shape[3] % 5)), True),
        (lambda m, x: x.flatten(2).softmax(-1).view(x.shape), True),
        (lambda m, x: x.sum(3) / x.shape[3], True),
        (lambda m, x: torch.cat([x, torch.arange(8.0).expand(2, 1, 6, 8)], 1), True),
    ],
)
def test_fixed_grid_marks_layers_that_hold_the_examples_sizes(tmp_path, function, fixed):
    printed = import_module(Formula(function), tmp_path, torch.randn(2, 4, 6, 8))
    assert read_description(tmp_path / "imported/network.ini").fixed_grid == fixed
    assert ("fixed to the example's grid" in printed) == fixed
    check_outputs(tmp_path, Formula(function), torch.randn(2, 4, 6, 8) if fixed else torch.randn(3, 4, 9, 7))


def test_dynamic_sizes_are_those_of_the_example(tmp_path):
    def forward(m, x):
        return m.linear(m.conv(x).reshape(x.shape[0] * 2, 2, -1).mean(2)).reshape(x.shape[0], -1)

    module = Formula(forward, conv=nn.Conv2d(1, 4, 3), linear=nn.Linear(2, 3))
    import_module(module, tmp_path, torch.randn(3, 1, 6, 8), dynamic_shapes=[(dict.fromkeys((0, 2, 3), Dim.DYNAMIC),)])
    assert read_description(tmp_path / "imported/network.ini").input_shape == [1, 6, 8]
    check_outputs(tmp_path, module, torch.randn(5, 1, 7, 5))


def test_a_dynamic_size_in_arithmetic_fixes_the_grid(tmp_path):
    module = Formula(lambda m, x: x / x.shape[2])
    import_module(module, tmp_path, torch.randn(3, 1, 6), dynamic_shapes=[({2: Dim.DYNAMIC},)])
    assert read_description(tmp_path / "imported/network.ini").fixed_grid


def test_several_inputs_and_outputs_are_joined(tmp_path):
    module = Formula(
        lambda m, u, t, unused, scale: {"a": m.a(u) * t[:, None], "b": scale * u.sum(1)}, a=nn.Linear(3, 2)
    )
    printed = import_module(module, tmp_path, torch.randn(2, 3), torch.randn(2), None, 2.5)
    assert "the 2 outputs are joined along dim 1" in printed
    joined = torch.randn(5, 4)
    expected = torch.column_stack(list(module(joined[:, :3], joined[:, 3], None, 2.5).values()))
    assert relative_error(read_network(tmp_path / "imported")(joined).detach(), expected.detach()) < 1e-6


def test_batch_norm_in_eval_mode_stays_so(tmp_path):
    module = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    module(3 * torch.randn(8, 3) + 1)
    printed = import_module(module.eval(), tmp_path, torch.randn(2, 3))
    assert "the layer 0 was exported in eval mode, so it has training = false" in printed
    assert "a dropout was exported in eval mode" in printed
    assert [layer.keys for layer in layers_of(tmp_path).values()] == [{"training": False}]
    check_outputs(tmp_path, module, torch.randn(5, 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_are_stored_as_they_are(tmp_path, dtype):
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), Formula(lambda m, x: x.float().tanh().to(x.dtype)))
    import_module(module.to(dtype), tmp_path, torch.randn(4, 3, dtype=dtype))
    assert load_file(tmp_path / "imported/model.safetensors")["0.weight"].dtype == dtype
    check_outputs(tmp_path, module.float(), torch.randn(5, 3))
