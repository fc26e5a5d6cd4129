"""Turns a folder that `tessera export` wrote into an ONNX file (.onnx) or a torch.export archive (.pt2).

Either takes a batch of any size with channels first, in the data's own units, and gives what `tessera predict` gives.
The file appears only if it agrees with the same network in PyTorch. That module is export_torch.load_network(FOLDER).
"""

import argparse
import logging
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from networks.export_folder import Predictor, along_channels, load_network
from preparation.new_file import new_file

__all__ = ["load_network"]

TOLERANCE = 1e-4
TRACED_BATCH, CHECKED_BATCHES = 2, (1, 3)
LARGEST_ONNX_FILE = 2**31 - 1

Runner = Callable[[Tensor], Tensor]


def write_archive(module: Predictor, example: Tensor, path: Path) -> Runner:
    program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    with path.open("w+b") as file:
        torch.export.save(program, file)
        file.seek(0)
        loaded: Runner = torch.export.load(file).module()
    return loaded


def write_onnx(module: Predictor, example: Tensor, path: Path) -> Runner:
    # Who writes only archives need not have it.
    import onnxruntime

    if sum(tensor.nbytes for tensor in module.network.stored().values()) > LARGEST_ONNX_FILE:
        raise ValueError("the weights exceed the 2 GiB of an ONNX file; write a .pt2 archive")
    names: dict[str, Any] = {"input_names": ["inputs"], "output_names": ["predictions"]}
    torch.onnx.export(
        module, (example,), path, dynamic_shapes=({0: "batch"},), external_data=False, verbose=False, **names
    )
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {"inputs": inputs.numpy()})[0])


WRITERS = {".onnx": write_onnx, ".pt2": write_archive}


def likely_inputs(module: Predictor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Random values on the scale of the training data. They lie above the mean if a log or a root needs that."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))
    for values in (noise, noise.abs()):
        inputs = (values if module.input_scale is None else module.input_scale.in_own_units(values)).to(dtype)
        if module(inputs).isfinite().all():
            return inputs
    raise ValueError(f"the network's results for random {dtype} inputs are not finite, so no file can be checked")


def error_of(found: Tensor, expected: Tensor, module: Predictor) -> float:
    """The largest difference beyond the result's own rounding, relative to the largest value before it is scaled."""
    if found.shape != expected.shape:
        return torch.inf
    if module.scalar_targets:
        found, expected = found.unsqueeze(1), expected.unsqueeze(1)
    difference = ((found - expected).abs() - torch.finfo(expected.dtype).eps * expected.abs()).clamp(min=0)
    if (scale := module.target_scale) is not None:
        difference = torch.where(difference == 0, 0, difference / along_channels(scale.deviation, expected))
        expected = scale.normalized(expected)
    return float(difference.max() / expected.abs().max()) if difference.any() else 0


def export(folder: Path, output: Path, grid: list[int] | None = None, dtype: torch.dtype = torch.float32) -> float:
    """Returns the file's relative error."""
    if output.suffix not in WRITERS:
        raise ValueError(f"{output}: must end in {' or '.join(WRITERS)}")
    module = load_network(folder).requires_grad_(False)
    shape = module.network.description.input_shape
    shape = [shape[0], *grid] if grid else shape
    try:
        example, *checked = (likely_inputs(module, [size, *shape], dtype) for size in (TRACED_BATCH, *CHECKED_BATCHES))
    except (RuntimeError, IndexError, TypeError) as error:
        raise ValueError(f"{folder}: the network does not run on samples of shape {shape}: {error}") from None
    expected = [module(inputs) for inputs in checked]
    module.network.for_onnx = output.suffix == ".onnx"
    with new_file(output) as partial:
        run = WRITERS[output.suffix](module, example, partial)
        errors = [error_of(run(inputs), wanted, module) for inputs, wanted in zip(checked, expected, strict=True)]
        if not all(error <= TOLERANCE for error in errors):
            raise ValueError(f"{output}: would differ from the network by {max(errors):.2g}, so it is not written")
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="what `tessera export` wrote")
    parser.add_argument("output", type=Path, help="a new file, whose name ends in .onnx or .pt2")
    parser.add_argument(
        "--grid", type=int, nargs="+", metavar="SIZE", help="the input's grid (default: as in training)"
    )
    parser.add_argument("--float64", action="store_true", help="take and give float64 in place of float32")
    options = parser.parse_args()
    try:
        error = export(
            options.folder, options.output, options.grid, torch.float64 if options.float64 else torch.float32
        )
    except ImportError as missing:
        print(f"error: {missing}; run: pip install onnx onnxscript onnxruntime", file=sys.stderr)
        sys.exit(2)
    except (OSError, ValueError) as fault:
        print(f"error: {fault}", file=sys.stderr)
        sys.exit(2)
    print(f"{options.output}: agrees with the network to " + (f"{error:.1g}" if error else "within rounding"))


if __name__ == "__main__":
    # The exporters' remarks are about their own insides.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
