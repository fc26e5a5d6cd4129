"""Measures context parallelism on CPU ranks, with one long sequence and one large field."""

import argparse
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import h5py
import numpy as np

from benchmarks.layouts import MIB, Bench
from benchmarks.turns import step_seconds

SEQUENCE = "model.layers=4 model.width=256 train.batch_size=1 data.sequence_length={}"
UNET_WIDTHS = (16, 32, 64)


def unet_layers() -> list[str]:
    lines = []

    def add(name: str, kind: str, *keys: str) -> None:
        lines.extend([f"[layer.{name}]", f"type = {kind}", *keys])

    def block(name: str, width: int) -> None:
        for half in (f"{name}a", f"{name}b"):
            add(f"{half}.conv", "conv2d", f"channels = {width}", "kernel = 3", "padding = 1")
            add(f"{half}.norm", "group_norm", "groups = 4")
            add(half, "silu")

    for level, width in enumerate(UNET_WIDTHS):
        if level > 0:
            add(f"pool{level}", "max_pool", "kernel = 2")
        block(f"down{level}", width)
    for level, width in reversed(list(enumerate(UNET_WIDTHS[:-1]))):
        add(f"wide{level}", "upsample", "scale = 2")
        add(f"join{level}", "concat", f"inputs = wide{level}, down{level}b")
        block(f"up{level}", width)
    add("out", "conv2d", "channels = 1", "kernel = 1")
    return lines


def field_keys(bench: Bench, side: int) -> str:
    """Makes the bench's deck a U-Net's."""
    file = bench.folder / f"field-{side}.h5"
    with h5py.File(file, "w") as out:
        out["inputs"], out["targets"] = np.random.default_rng(1).normal(size=(2, 2, 1, side, side)).astype("f4")
    head = ["[run]", "device = cpu", "threads = 1", "[model]", "family = network", "loss = mse"]
    bench.deck.write_text("\n".join([*head, *unet_layers()]))
    return f"data.train={file} train.batch_size=1"


def split(ranks: int) -> str:
    return f"parallel.context={ranks} memory.recompute=none checkpoint.background=false"


def memory_share(bench: Bench, tiny: str, large: str) -> str:
    peaks = {}
    for keys in (tiny, large):
        for ranks in (1, 4):
            with bench.training(ranks, f"{keys} {split(ranks)}") as memory_at:
                peaks[keys, ranks] = max(memory_at(2, "VmHWM"))
    whole, part = (peaks[large, ranks] - peaks[tiny, ranks] for ranks in (1, 4))
    return f"each of 4 ranks takes {part / whole:.2f} of one rank's {whole / MIB:.0f} MiB"


def speedup(bench: Bench, keys: str, rounds: int) -> str:
    def seconds(ranks: int) -> float:
        subprocess.run(bench.command(ranks, f"{keys} {split(ranks)} train.steps=4"), check=True, capture_output=True)
        return median((step_seconds(bench.run / "metrics.csv") or [])[1:])

    ratios = sorted(seconds(1) / seconds(2) for _ in range(rounds))
    return f"2 one-thread ranks run at {median(ratios):.2f}x one ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tessera", type=Path, default=Path(__file__).resolve().parents[2] / "build/bin/tessera")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.tessera, Path(folder))
        cases: list[tuple[str, Callable[[int], str], int]] = [
            ("sequence", SEQUENCE.format, 4096),
            ("field", lambda side: field_keys(bench, side), 768),
        ]
        for name, keys_for, size in cases:
            tiny, large = keys_for(32), keys_for(size)
            print(
                f"A {name} of {size}: {memory_share(bench, tiny, large)}; {speedup(bench, large, options.rounds)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
