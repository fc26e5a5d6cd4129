"""Measures what pipelines and offload promise, on CPU ranks: idle time, and the memory that is really resident."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.turns import step_seconds

SCHEDULES = ["fill_drain", "1f1b", "interleaved", "chimera", "zb_h1", "zb_v"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MIB = 1 << 20


class Bench:
    def __init__(self, tessera: Path, folder: Path) -> None:
        self.tessera, self.folder, self.runs = str(tessera), folder, 0
        (folder / "data.txt").write_bytes(random.Random(1).randbytes(MIB))
        self.deck = folder / "deck.ini"
        self.deck.write_text(
            "[run]\ndevice = cpu\nthreads = 1\n[model]\nfamily = llama\nvocab_size = 256\nheads = 4\n"
            f"[data]\ntrain = {folder / 'data.txt'}\n"
        )

    @property
    def run(self) -> Path:
        return self.folder / f"run-{self.runs}"

    def command(self, ranks: int, overrides: str) -> list[str]:
        self.runs += 1
        polite = ["--mca", "mpi_yield_when_idle", "1"] if ranks > len(os.sched_getaffinity(0)) else []
        line = [self.tessera, "train", str(self.deck), f"run.directory={self.run}", *overrides.split()]
        return [*MPIRUN, *polite, "-n", str(ranks), *line]

    @contextmanager
    def training(self, ranks: int, overrides: str) -> Iterator[Callable[[int, str], list[int]]]:
        """Gives a function that waits for a step, and then reads a field of each rank's /proc status, in bytes."""
        with subprocess.Popen(self.command(ranks, f"{overrides} train.steps=1e6"), stdout=subprocess.DEVNULL) as job:

            def memory_at(step: int, field: str) -> list[int]:
                while (done := step_seconds(self.run / "metrics.csv")) is None or len(done) < step:
                    if job.poll() is not None:
                        sys.exit(f"error: tessera ended with status {job.returncode}")
                    time.sleep(0.05)
                children = sorted(map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()))
                texts = [Path(f"/proc/{child}/status").read_text() for child in children]
                return [int(re.findall(rf"{field}:\s*(\d+)", text)[0]) << 10 for text in texts]

            try:
                yield memory_at
            finally:
                job.terminate()

    def plan(self) -> Any:
        return json.loads((self.run / "plan.json").read_text())


def idle_share(trace: Path, ranks: int) -> float:
    """From the first forward pass to the last backward pass, which is the span that the theory describes."""
    events = json.loads(trace.read_text())["traceEvents"]
    calls = [event for event in events if event["ph"] == "X" and "call " in event["args"]["instruction"]]
    span = max(call["ts"] + call["dur"] for call in calls) - min(call["ts"] for call in calls)
    return float(1 - sum(call["dur"] for call in calls) / (ranks * span))


def idle(bench: Bench) -> bool:
    rounds, microbatches = 5, 4
    model = "model.layers=8 model.width=256 data.sequence_length=128 parallel.microbatch_size=4 train.steps=2"
    trace = bench.folder / "trace.json"
    shares: dict[str, list[float]] = {name: [] for name in SCHEDULES}
    for name in SCHEDULES * rounds:
        layout = f"parallel.pipeline=2 parallel.schedule={name} train.batch_size={4 * microbatches} run.trace={trace}"
        layout += " parallel.virtual_stages=2" if name == "interleaved" else ""
        subprocess.run(bench.command(2, f"{model} {layout}"), check=True, capture_output=True)
        shares[name].append(idle_share(trace, 2))
    print(f"Idle time on 2 ranks with {microbatches} microbatches, the median of {rounds} traced steps")
    for name, found in shares.items():
        drawing = [bench.tessera, "schedule", name, "--stages", "2", "--microbatches", str(microbatches), "--json"]
        theory = json.loads(subprocess.check_output(drawing))["bubble"]
        print(f"  {name:12} measured {median(found):6.1%}   theory {theory:6.1%}")
    return True


def stages(bench: Bench) -> bool:
    run = "data.sequence_length=32 train.batch_size=4 parallel.microbatch_size=1 model.layers=8"
    peaks = {}
    for width, ranks in [(16, 1), (16, 4), (768, 1), (768, 4)]:
        keys = f"{run} checkpoint.every_steps=1 model.width={width} parallel.pipeline={ranks} parallel.schedule=1f1b"
        with bench.training(ranks, keys) as memory_at:
            peaks[width, ranks] = [memory_at(step, "VmHWM") for step in (0, 2)]
    shares = []
    print("Peak resident memory beyond a tiny model's, on one rank, and each of 4 stages' share of that")
    for moment, name in enumerate(["at start-up", "after a save"]):
        whole = peaks[768, 1][moment][0] - peaks[16, 1][moment][0]
        own = [(peak - fixed) / whole for peak, fixed in zip(peaks[768, 4][moment], peaks[16, 4][moment], strict=True)]
        print(f"  {name}: {whole / MIB:.0f} MiB; {', '.join(f'{share:.1%}' for share in own)}")
        shares += own
    return max(shares) < 1.1 / 4


def offload(bench: Bench) -> bool:
    budget = 6 * MIB
    model = "model.layers=16 model.width=128 model.ffn_width=384 data.sequence_length=16 train.batch_size=2"
    with bench.training(1, f"{model} parallel.microbatch_size=1 memory.device_budget={budget}") as memory_at:
        resident = {step: memory_at(step, "VmRSS")[0] for step in (10, 100, 510)}
    plan = bench.plan()
    print(
        f"State of {16 * plan['parameters'] / budget:.1f} budgets; the arena takes {plan['device_bytes'] / budget:.1%}"
    )
    for step, size in resident.items():
        print(f"  resident at step {step}: {size / MIB:.2f} MiB")
    return resident[510] < 1.01 * resident[10]


PARTS = {"idle": idle, "stages": stages, "offload": offload}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tessera", type=Path, default=Path(__file__).resolve().parents[2] / "build/bin/tessera")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.tessera, Path(folder))
        if missed := [part for part in options.parts if not PARTS[part](bench)]:
            sys.exit(f"error: memory is past its target in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
