"""The benchmark's networks that are written in PyTorch. As a command, it imports one and writes its deck and data."""

import argparse
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY, WORKLOADS, Imported

STORED_BATCHES = 4


def double_convolution(inputs: int, outputs: int) -> nn.Module:
    stages = [
        (nn.Conv3d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))
        for channels in (inputs, outputs)
    ]
    return nn.Sequential(*stages[0], *stages[1])


class UNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        rising = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(double_convolution(*pair) for pair in pairwise((inputs, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, stride=2) for coarse, fine in rising)
        self.mix = nn.ModuleList(double_convolution(2 * fine, fine) for _, fine in rising)
        self.head = nn.Conv3d(widths[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for block in self.down:
            levels.append(block(functional.max_pool3d(levels[-1], 2) if levels else x))
        x = levels.pop()
        for up, mix in zip(self.up, self.mix, strict=True):
            x = mix(torch.cat((levels.pop(), up(x)), 1))
        result: Tensor = self.head(x)
        return result


def module_of(shape: Imported) -> nn.Module:
    """Each library is imported only for its own model, so that it counts in no other's memory."""
    inputs, outputs = shape.input_shape[0], shape.outputs
    if shape.family == "unet":
        return UNet(inputs, outputs, shape.widths)
    if shape.family == "fno":
        from neuralop.models import FNO

        operator: nn.Module = FNO(shape.modes, inputs, outputs, hidden_channels=shape.widths[0])
        return operator
    from timm.models import create_model

    return create_model(shape.family, num_classes=outputs)


def random_batch(shape: Imported, samples: int) -> list[Tensor]:
    inputs = torch.randn(samples, *shape.input_shape)
    if shape.classifies:
        return [inputs, torch.randint(shape.outputs, (samples,))]
    return [inputs, torch.randn(samples, shape.outputs, *shape.input_shape[1:])]


class WithLoss(nn.Module):
    def __init__(self, shape: Imported) -> None:
        super().__init__()
        self.network, self.classifies = module_of(shape), shape.classifies

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        outputs = self.network(inputs)
        return functional.cross_entropy(outputs, targets) if self.classifies else functional.mse_loss(outputs, targets)


def build(shape: Imported, samples: int, channels_last: bool) -> tuple[nn.Module, list[Tensor]]:
    """The model, and a batch for it."""
    model, batch = WithLoss(shape), random_batch(shape, samples)
    if channels_last:
        layout = torch.channels_last if len(shape.input_shape) == 3 else torch.channels_last_3d
        model.to(memory_format=layout)  # type: ignore[call-overload]
        batch = [tensor.contiguous(memory_format=layout) if tensor.ndim > 1 else tensor for tensor in batch]
    return model, batch


def write_job(shape: Imported, folder: Path) -> None:
    import h5py

    torch.manual_seed(1)
    folder.mkdir(parents=True, exist_ok=True)
    example = random_batch(shape, 2)[0]
    torch.export.save(torch.export.export(module_of(shape).train(), (example,)), folder / "model.pt2")
    importer = Path(__file__).resolve().parent.parent / "import_torch.py"
    if status := subprocess.run([sys.executable, importer, folder / "model.pt2", folder / "model"]).returncode:
        sys.exit(status)
    with h5py.File(folder / "samples.h5", "w") as file:
        inputs, targets = random_batch(shape, STORED_BATCHES * shape.batch_size)
        file["inputs"], file["targets"] = inputs.numpy(), targets.numpy()
    lines = ["[model]", f'init_from = "{folder / "model"}"', f"loss = {'cross_entropy' if shape.classifies else 'mse'}"]
    lines += ["[data]", f'train = "{folder / "samples.h5"}"']
    lines += ["[train]", "steps = 1e6", f"batch_size = {shape.batch_size}"]
    lines += ["[optimizer]", f"learning_rate = {LEARNING_RATE}", f"weight_decay = {WEIGHT_DECAY}", ""]
    (folder / "deck.ini").write_text("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=WORKLOADS)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="where to write deck.ini and what it needs")
    options = parser.parse_args()
    models = {name: shape for name, shape in WORKLOADS[options.device].items() if isinstance(shape, Imported)}
    if options.model not in models:
        parser.error(f"no imported model {options.model}; there are {', '.join(models)}")
    write_job(models[options.model], options.folder.resolve())


if __name__ == "__main__":
    main()
