"""Many small modules, each imported and then compared with the module itself at another batch size."""

import math

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as fn

from harness import relative_error
from torch_models import CentredSpectrum, CornerSpectrum, Formula, UNet, fno, import_module, read_network, vit

IMAGE, TOKENS = (4, 6, 8), (5, 8)


def each(*functions, **parts):
    """One module for many functions of x, or of the module and x, since exporting takes most of a case's time."""

    def apply(module, x):
        results = [function(*(module, x)[-function.__code__.co_argcount :]) for function in functions]
        return torch.cat([result.reshape(x.shape[0], -1) for result in results], 1)

    return Formula(apply, **parts)


def side_by_side(*modules):
    return Formula(lambda m, x: torch.cat([part(x).flatten(1) for part in m.parts], 1), parts=nn.ModuleList(modules))


def overwrite(x):
    y = torch.zeros_like(x)
    y[:, 1:3, :, 2:-1] = x[:, :2, :, 3:].sin()
    y[:, 0] = x[:, 3]
    y[..., ::3] += x[..., :3]
    y[:, :, -1] = 2
    return y


def windows_attend(m, x):
    batch = x.shape[0]
    x = x.reshape(batch, 4, 3, 2, 2, 4).permute(0, 2, 4, 3, 5, 1).reshape(-1, 8, 4)
    q, k, v = m.qkv(x).reshape(-1, 8, 3, 2, 2).permute(2, 0, 3, 1, 4)
    x = fn.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, 3, 2, 2, 4, 4)
    return x.permute(0, 5, 1, 3, 2, 4).reshape(batch, *IMAGE)


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def channel_norm(m, x):
    centred = x - x.mean(1, keepdim=True)
    return m.gain[:, None, None] * centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)


def channels_last_fno(m, x):
    rows, columns = (torch.linspace(0, 1, size) for size in x.shape[2:])
    grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1).expand(x.shape[0], -1, -1, -1)
    x = m.lift(torch.cat([x.permute(0, 2, 3, 1), grid], -1)).permute(0, 3, 1, 2)
    return fn.gelu(m.spectrum(x) + m.skip(x))


def attend(m, x):
    return fn.scaled_dot_product_attention(*(heads(part(x)) for part in (m.q, m.k, m.v)), scale=0.3, is_causal=True)


def used_fno():
    """After a call, neuraloperator keeps its grid as a tensor, which the archive then holds as a constant."""
    module = fno((4, 4))
    module(torch.randn(1, 2, 8, 6))
    return module


def convolutions(dims):
    plain, transposed = getattr(nn, f"Conv{dims}d"), getattr(nn, f"ConvTranspose{dims}d")
    return side_by_side(
        plain(4, 6, (3, 2, 1)[:dims], stride=2, padding=(2, 0, 1)[:dims], dilation=2, groups=2),
        plain(4, 2, 2, padding="same", bias=False),
        plain(4, 2, 2, padding="same", padding_mode="reflect"),
        plain(4, 2, 3, padding="valid"),
        *(plain(4, 2, 3, padding=(1, 2, 0)[:dims], padding_mode=mode) for mode in ("circular", "reflect", "replicate")),
        transposed(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2, dilation=2),
    )


def resamplers(dims):
    def pool(name, *arguments, **options):
        return getattr(nn, f"{name}Pool{dims}d")(*arguments, **options)

    linear = ("linear", "bilinear", "trilinear")[dims - 1]
    return side_by_side(
        pool("Max", 2, stride=1, dilation=2),
        pool("Max", 3, 2, 1, ceil_mode=True),
        pool("Avg", 3, 2, 1, ceil_mode=True, count_include_pad=False),
        pool("Avg", 2),
        pool("AdaptiveAvg", (3, None, 2)[:dims]),
        pool("AdaptiveMax", 2),
        pool("LP", 2, 2),
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(size=7, mode="nearest-exact"),
        nn.Upsample(scale_factor=1.7, mode=linear),
        nn.Upsample(scale_factor=1.7, mode=linear, recompute_scale_factor=True),
        nn.Upsample(size=(4, 9, 3)[:dims], mode=linear, align_corners=True),
    )


ACTIVATIONS = "ReLU ReLU6 GELU SiLU Mish Tanh Sigmoid SELU Hardswish Hardsigmoid Hardtanh LogSigmoid Softsign"
ACTIVATIONS += " Tanhshrink Softshrink PReLU Softmax2d"

# The module, one sample's shape, and another shape if the import must suit other grids.
MODULES = {
    "activations": (
        lambda: side_by_side(
            *(getattr(nn, name)() for name in ACTIVATIONS.split()),
            *(
                nn.GELU("tanh"),
                nn.LeakyReLU(0.2),
                nn.ELU(0.7),
                nn.CELU(0.6),
                nn.Softplus(2),
                nn.Threshold(0.2, -1),
                nn.PReLU(4),
            ),
            *(nn.GLU(1), nn.Softmin(2), nn.LogSoftmax(1)),
        ),
        IMAGE,
        (4, 5, 3),
    ),
    "arithmetic": (
        lambda: each(
            lambda x: (1 - x) / (2 + x.abs()) - 3 / (1 + x * x),
            lambda x: torch.sub(-x, x.cos(), alpha=3) + torch.add(x, 2, alpha=0.5),
            lambda x: (x.square() + 1).rsqrt() + x.exp().sqrt().log1p() + 2**x + x.sinh() * x.tanh().tan(),
            lambda m, x: torch.maximum(x, m.row) - torch.minimum(x, m.row.cos()) + x.clamp(min=m.row, max=m.row + 1),
            lambda m, x: torch.addcmul(x, x, m.row, value=2).clamp(-1, 2) + torch.lerp(x, m.row, 0.3),
            lambda m, x: x * m.scalar.exp() + (x.abs() + 1) ** m.scalar,
            lambda m, x: torch.where(m.table > 0, x, m.row).masked_fill(m.table > 1, 3.0) * m.table,
            lambda m, x: torch.where((x > m.row) & ~(x.relu() <= 0), x.sin(), 0.1 * x) + (x >= 0.5).float() * x.sign(),
            lambda x: x.permute(0, 3, 2, 1) * x.mean((2, 3))[:, None, None] + x.transpose(1, 3),
            row=(8,),
            scalar=(),
            table=torch.randn(6, 1),
        ),
        IMAGE,
    ),
    "reductions": (
        lambda: each(
            lambda x: x.mean((1, 2, 3)),
            lambda x: x.transpose(0, 2).sum(0).transpose(0, 1),
            lambda x: x.var(1) + x.std(1, unbiased=False) + x.amax(1) + x.min(1).values,
            lambda x: torch.mul(*torch.var_mean(x, (2, 3), correction=2, keepdim=True)),
            lambda x: fn.normalize(x, dim=1) + x.norm(p=1, dim=-1, keepdim=True) + x.norm(dim=(2, 3), keepdim=True),
            lambda x: fn.cosine_similarity(x.tril(1), x[:, :1].sin()),
            lambda x: x.logsumexp(2) + x.cumsum(-1)[:, :, 0] + x.flatten(2).softmax(-1)[..., :8],
        ),
        IMAGE,
    ),
    "cuts": (
        lambda: each(
            lambda x: torch.mul(*x.chunk(2, 1)),
            lambda x: torch.cat(x.split([1, 4, 3], -1)[::-1], -1),
            lambda x: torch.stack(x.unbind(1)[::2], -1),
            lambda x: x[:, -1, 1::2, -5:-1] + x.narrow(3, 2, 4)[:, 0, :3],
            lambda x: x.roll((1, -3), (2, 3)) + x.flip(1, 2),
            lambda x: x.flatten(1).flip(1)[:, torch.tensor([[5, 0], [-1, 5]])],
            lambda x: x[:, :, [0, 2], [1, 7]],
            lambda x: x.unfold(2, 3, 2).unfold(3, 3, 3),
            lambda x: fn.unfold(x, (2, 3), padding=1, stride=2),
            lambda x: x.diff(dim=2),
            lambda x: overwrite(x),
        ),
        IMAGE,
    ),
    "views": (
        lambda: each(
            lambda x: fn.pixel_shuffle(x, 2).sin(),
            lambda x: fn.pixel_unshuffle(x, 2),
            lambda x: fn.channel_shuffle(x, 2),
            lambda x: x.transpose(2, 3).reshape(-1, 6, 32).transpose(1, 2).softmax(1),
            lambda x: x.repeat(1, 2, 1, 3) + x.repeat_interleave(2, 1).tile(3),
            lambda x: x[:, :1, None].expand(-1, 3, 2, -1, -1).movedim(0, -1).tanh().movedim(-1, 0),
            lambda x: x.permute(2, 0, 1, 3).flatten(0, 2).softmax(-1).unflatten(0, (6, -1, 4)).transpose(0, 1),
            lambda x: fn.pad(x, (1, -2, 0, 1, 2, 0), value=0.5),
            lambda x: fn.pad(x.transpose(1, 3), (1, 2, 0, 1), "circular"),
        ),
        IMAGE,
    ),
    "products": (
        lambda: each(
            lambda m, x: x @ m.matrix + m.left @ x @ x.mT @ x @ m.matrix,
            lambda m, x: x[:, 0] @ m.matrix @ m.matrix[0],
            lambda m, x: torch.addmm(m.matrix[0], x.flatten(0, 1), m.matrix, beta=2, alpha=3),
            lambda m, x: torch.einsum("bti,ij,bsj->bst", x, m.matrix, x),
            lambda x: torch.einsum("...ti,...tj->...j", x, x.sin()),
            lambda m, x: fn.linear(m.linear(x), m.linear.weight.t(), m.linear.bias.sum().expand(8)),
            lambda m, x: m.linear(m.queries.expand(x.shape[0], -1, -1)) @ x[..., :3].mT,
            lambda m, x: x + m.positions(torch.arange(5).expand(x.shape[0], -1)),
            matrix=(8, 8),
            left=(5, 5),
            queries=(1, 2, 8),
            linear=nn.Linear(8, 3),
            positions=nn.Embedding(7, 8),
        ),
        TOKENS,
    ),
    **{
        f"convolutions{n}d": (lambda n=n: convolutions(n), (4, 6, 5, 4)[: n + 1], (4, 7, 6, 5)[: n + 1])
        for n in (1, 2, 3)
    },
    **{f"resamplers{n}d": (lambda n=n: resamplers(n), (2, 6, 5, 4)[: n + 1]) for n in (1, 2, 3)},
    "other convolutions": (
        lambda: each(
            lambda m, x: m.normed(x),
            lambda m, x: m.standardised(x),
            lambda m, x: torch.convolution(x, m.filters, None, [2, 1], [0, 1], [1, 1], True, [1, 0], 2),
            lambda x: torch.native_layer_norm(x, [8], None, None, 0.1)[0],
            lambda m, x: fn.conv_transpose2d(fn.conv2d(x, m.tied, groups=2), m.tied, None, (2, 1), 1, 1, 2, 2),
            lambda x: fn.conv2d(x, torch.tensor([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]).expand(4, 1, 3, 3), groups=4),
            lambda m, x: fn.conv2d(x, m.stencil, stride=2),
            lambda m, x: m.norm(m.frames(x.reshape(-1, 2, 6, 8))),
            lambda x: (
                fn.max_pool2d(x.reshape(-1, 2, 6, 8), 2) + fn.avg_pool2d(x, 2, divisor_override=3).view(-1, 2, 3, 4)
            ),
            lambda x: fn.interpolate(x, size=(9, 5), mode="bicubic"),
            lambda x: fn.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True),
            normed=nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 6, (2, 3), 2, 1, (1, 2), groups=2)),
            tied=(6, 2, 2, 3),
            standardised=timm.layers.StdConv2d(4, 2, 3),
            filters=(4, 1, 2, 2),
            stencil=torch.randn(2, 4, 2, 2),
            frames=nn.Conv2d(2, 4, 3),
            norm=nn.Sequential(nn.BatchNorm2d(4), nn.GroupNorm(2, 4)),
        ),
        IMAGE,
    ),
    "norms": (
        lambda: side_by_side(
            nn.BatchNorm2d(4, eps=1e-2, momentum=0.3),
            nn.BatchNorm2d(4, affine=False),
            nn.Sequential(nn.Flatten(), nn.BatchNorm1d(192)),
            Formula(lambda m, x: m.norm(x[:, :, :1, :1].expand(-1, -1, 2, 3)), norm=nn.BatchNorm2d(4)),
            nn.GroupNorm(2, 4, eps=1e-3),
            nn.InstanceNorm2d(4),
            nn.InstanceNorm2d(4, affine=True),
            nn.LayerNorm((6, 8), bias=False),
            nn.LayerNorm(8, elementwise_affine=False),
            nn.RMSNorm(8),
            nn.LocalResponseNorm(3, alpha=1),
            timm.layers.LayerNorm2d(4),
            timm.layers.grn.GlobalResponseNorm(4, channels_last=False),
            torchvision.ops.FrozenBatchNorm2d(4),
            Formula(channel_norm, gain=(4,)),
        ),
        IMAGE,
    ),
    "attention": (
        lambda: each(
            attend,
            lambda m, x: fn.scaled_dot_product_attention(
                heads(x), heads(x[:, :3]), heads(m.v(x)[:, 2:]), is_causal=True
            ),
            lambda m, x: fn.scaled_dot_product_attention(x, x, x, m.bias),
            lambda m, x: fn.scaled_dot_product_attention(x, x, x, m.allowed),
            lambda x: fn.scaled_dot_product_attention(heads(x), *[heads(x)[:, :1]] * 2, enable_gqa=True),
            lambda m, x: (x @ x.mT / math.sqrt(8)).masked_fill(~m.allowed, -math.inf).softmax(-1) @ x,
            lambda m, x: m.multi(x, x, x)[0],
            lambda m, x: m.multi(x[:, :2], x, x, attn_mask=~m.allowed[:2])[1],
            **{name: nn.Linear(8, 8) for name in "qkv"},
            bias=(5, 5),
            allowed=torch.ones(5, 5).tril().bool(),
            multi=nn.MultiheadAttention(8, 2, batch_first=True),
        ),
        TOKENS,
    ),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=True), TOKENS),
    "learned queries": (
        lambda: Formula(
            lambda m, x: m.decode(m.queries.expand(x.shape[0], -1, -1), x),
            queries=(1, 3, 8),
            decode=nn.TransformerDecoderLayer(8, 2, 8, 0.0, batch_first=True),
        ),
        TOKENS,
    ),
    "windows": (lambda: Formula(windows_attend, qkv=nn.Linear(4, 12)), IMAGE),
    "vit with registers": (lambda: vit(depth=1, reg_tokens=2, qk_norm=True, init_values=0.1), (3, 16, 16)),
    "torchvision vit": (lambda: torchvision.models.VisionTransformer(8, 4, 1, 2, 8, 16, num_classes=3), (3, 8, 8)),
    "torchvision swin": (
        lambda: torchvision.models.SwinTransformer([2, 2], 4, [2], [2], [2, 2], stochastic_depth_prob=0, num_classes=3),
        (3, 8, 8),
    ),
    "torchvision bottleneck": (lambda: torchvision.models.resnet.Bottleneck(16, 4), (16, 4, 4), (16, 5, 3)),
    "convnext": (lambda: timm.models.ConvNeXt(depths=[1] * 4, dims=[4] * 4, num_classes=3), (3, 32, 32), (3, 64, 96)),
    "unet1d": (lambda: UNet(1, nn.InstanceNorm1d, "reflect"), (2, 16), (2, 24)),
    "fno1d": (lambda: fno((6,), norm="group_norm"), (2, 12), (2, 17)),
    "fno2d": (lambda: fno((4, 5)), (2, 8, 6), (2, 9, 11)),
    "fno2d after a call": (used_fno, (2, 8, 6), (2, 12, 12)),
    "fno2d on a small grid": (lambda: fno((8, 8), n_layers=1), (2, 5, 4), (2, 10, 12)),
    "fno3d on an odd grid": (lambda: fno((3, 4, 2), n_layers=1, norm="instance_norm"), (2, 5, 7, 5), (2, 6, 5, 8)),
    "fno with domain padding": (lambda: fno((4, 4), n_layers=1, domain_padding=0.25), (2, 8, 8)),
    "centred spectrum": (lambda: CentredSpectrum(2, 3, 3), (2, 7, 4), (2, 6, 9)),
    "corners1d": (lambda: CornerSpectrum(2, (3,), pairs=True), (2, 9), (2, 12)),
    "corners3d": (lambda: CornerSpectrum(2, (2, 3, 2)), (2, 4, 7, 5), (2, 9, 6, 6)),
    "channels-last fno": (
        lambda: Formula(
            channels_last_fno, lift=nn.Linear(4, 3), spectrum=CornerSpectrum(3, (2, 2)), skip=nn.Conv2d(3, 3, 1)
        ),
        (2, 6, 5),
        (2, 9, 8),
    ),
}


def check_against_module(module, network, inputs):
    """Outputs, gradients and buffers after one pass in training mode."""
    expected, found = module(inputs), network(inputs)
    assert relative_error(found.detach(), expected.detach()) < 1e-5
    if expected.requires_grad:
        direction = torch.randn_like(expected)
        expected.backward(direction)
        found.backward(direction)
    stored = network.stored()
    gradients = {name: tensor.grad for name, tensor in module.named_parameters() if tensor.grad is not None}
    largest = max((gradient.norm() for gradient in gradients.values()), default=0)
    for name, gradient in gradients.items():
        assert (
            stored[name].grad.reshape(gradient.shape) - gradient
        ).norm() < 1e-4 * gradient.norm() + 1e-6 * largest, name
    for name, buffer in module.named_buffers():
        if name in stored:
            assert relative_error(stored[name], buffer) < 1e-5, name


def check_import(tmp_path, name, batch):
    make, shape, *others = MODULES[name]
    torch.manual_seed(0)
    module = make()
    with torch.no_grad():
        for tensor in module.parameters():
            tensor += 0.05 * torch.randn_like(tensor)
    import_module(module, tmp_path, torch.randn(batch, *shape))
    network = read_network(tmp_path / "imported")
    for sample in (shape, *others):
        check_against_module(module, network, torch.randn(7, *sample))
    return network.description


@pytest.mark.parametrize("name", MODULES)
def test_the_layers_do_what_the_module_does(tmp_path, name):
    description = check_import(tmp_path, name, 2)
    assert not (description.fixed_grid and len(MODULES[name]) > 2)


@pytest.mark.parametrize("name", ["encoder layer", "vit with registers", "windows", "unet1d", "fno1d"])
def test_an_example_of_one_sample_serves(tmp_path, name):
    check_import(tmp_path, name, 1)
