"""Modules for the importer, written as their users would, and a way to import one."""

import warnings
from itertools import pairwise

import timm
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from import_torch import import_archive
from networks.layers_file import read_description
from networks.torch_network import TorchNetwork


def save_archive(module, path, *inputs, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.export.save(torch.export.export(module, inputs, **options), path)
    return path


def import_module(module, folder, *inputs, **options):
    """Writes folder/imported, and gives what the script prints."""
    archive = save_archive(module, folder / "model.pt2", *inputs, **options)
    return "\n".join(import_archive(archive, folder / "imported"))


def read_network(folder):
    tensors = {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}
    return TorchNetwork(read_description(folder / "network.ini"), tensors)


class Formula(nn.Module):
    """`function(self, *inputs)` with the given parts. A tuple stands for a random parameter of that shape."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter):
                self.register_buffer(name, part)
            else:
                setattr(self, name, nn.Parameter(0.5 * torch.randn(part)) if isinstance(part, tuple) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def sized(name, dims):
    return getattr(nn, f"{name}{dims}d")


class UNet(nn.Module):
    def __init__(self, dims, norm, padding_mode="zeros", widths=(4, 8, 8), activation=nn.SiLU):
        super().__init__()

        def block(before, after):
            convolve = sized("Conv", dims)(before, after, 3, padding="same", padding_mode=padding_mode, bias=False)
            return nn.Sequential(convolve, norm(after), activation())

        self.down = nn.ModuleList(block(*pair) for pair in pairwise((2, *widths)))
        self.pool = sized("MaxPool", dims)(2)
        self.excite = nn.Sequential(
            sized("AdaptiveAvgPool", dims)(1), sized("Conv", dims)(widths[2], widths[2], 1), nn.Sigmoid()
        )
        linear = nn.Upsample(scale_factor=2, mode=("linear", "bilinear", "trilinear")[dims - 1])
        self.grow = nn.ModuleList([sized("ConvTranspose", dims)(widths[2], widths[1], 2, 2), linear])
        self.up = nn.ModuleList([block(2 * widths[1], widths[0]), block(2 * widths[0], widths[0])])
        self.Out = sized("Conv", dims)(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for level, block in enumerate(self.down):
            x = block(self.pool(x) if level else x)
            skips.append(x)
        x = x * self.excite(skips.pop())
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return self.Out(x)


class CosmoFlow(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        stages = [
            (nn.Conv3d(a, b, 3, padding="same"), nn.LeakyReLU(0.3), nn.MaxPool3d(2)) for a, b in pairwise((4, 4, 8, 8))
        ]
        self.features = nn.Sequential(*(part for stage in stages for part in stage))
        self.dense = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 8)])
        self.drop, self.output = nn.Dropout(dropout), nn.Linear(8, 4)

    def forward(self, x):
        x = self.features(x).permute(0, 2, 3, 4, 1).flatten(1)
        for dense in self.dense:
            x = self.drop(functional.leaky_relu(dense(x), 0.3))
        return 1.2 * torch.tanh(self.output(x))


class CornerSpectrum(nn.Module):
    """A weight for each corner of the spectrum, as in PDEBench."""

    def __init__(self, channels, modes, pairs=False):
        super().__init__()
        self.modes, self.pairs = modes, pairs
        shape = (channels, channels, *modes)
        for corner in range(2 ** (len(modes) - 1)):
            weight = torch.rand(*shape, 2) if pairs else torch.rand(shape, dtype=torch.cfloat)
            setattr(self, f"weights{corner + 1}", nn.Parameter(weight / channels))

    def forward(self, x):
        dims, letters = list(range(2, x.dim())), "xyz"[: len(self.modes)]
        spectrum = torch.fft.rfftn(x, dim=dims)
        result = torch.zeros(spectrum.shape, dtype=torch.cfloat)
        for corner, weight in enumerate(self.parameters()):
            block = (..., *(slice(-m, None) if corner >> n & 1 else slice(m) for n, m in enumerate(self.modes)))
            weight = torch.view_as_complex(weight) if self.pairs else weight
            result[block] = torch.einsum(f"bi{letters},io{letters}->bo{letters}", spectrum[block], weight)
        return torch.fft.irfftn(result, s=x.shape[2:])


class CentredSpectrum(nn.Module):
    """Shifts back with ifftshift and inverts the last dim apart, as neuraloperator does after version 2.0."""

    def __init__(self, channels, rows, columns):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, channels, rows, columns, dtype=torch.cfloat))

    def forward(self, x):
        (height, width), (rows, columns) = x.shape[2:], self.weight.shape[2:]
        spectrum = torch.fft.fftshift(torch.fft.rfftn(x, dim=(-2, -1), norm="forward"), dim=[-2])
        first = height // 2 - rows // 2
        block = (..., slice(first, first + rows), slice(columns))
        result = torch.zeros_like(spectrum)
        result[block] = torch.einsum("bi...,io...->bo...", spectrum[block], self.weight)
        result = torch.fft.ifftn(torch.fft.ifftshift(result, dim=[-2]), s=[height], dim=[-2], norm="forward")
        result[..., 0].imag.zero_()
        if width % 2 == 0:
            result[..., -1].imag.zero_()
        return torch.fft.irfft(result, n=width, norm="forward")


def fno(modes, **options):
    from neuralop.models import FNO

    return FNO(modes, **{"in_channels": 2, "out_channels": 2, "hidden_channels": 4, "n_layers": 2} | options)


def vit(**options):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 4}
    return timm.models.VisionTransformer(**sizes | options)
