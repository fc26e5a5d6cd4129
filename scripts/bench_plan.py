"""Measures the planner on two cores: its times, its choices, its memory figures, and what planning itself costs.

Machines change speed from minute to minute, so plans that are compared take turns in short runs.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from array import array
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks.layouts import MIB, MPIRUN, SCHEDULES, Bench
from benchmarks.turns import step_seconds

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 0.1
BATCH = 4
RANK_COUNTS = (1, 3, 8, 16, 41, 104, 328, 1024, 2560, 3360, 4093, 4096)
MODELS = {
    "gpt2": "model.family=gpt2 model.layers=4 model.width=192 model.vocab_size=4096 model.dropout=0.1 "
    "data.sequence_length=128",
    "llama": "model.layers=4 model.width=128 model.kv_heads=2 model.ffn_width=384 data.sequence_length=384",
    "wide": "model.layers=2 model.width=640 model.ffn_width=1792 data.sequence_length=16",
    "deep-tight": "model.layers=12 model.width=128 model.ffn_width=384 data.sequence_length=128 "
    "memory.device_budget=24MiB",
    "cnn": "",
}
CNN = """[run]
device = cpu
threads = 1
[model]
family = network
loss = cross_entropy
[data]
train = {data}
[layer.first]
type = conv2d
channels = 32
kernel = 3
padding = 1
[layer.first_relu]
type = relu
[layer.second]
type = conv2d
channels = 64
kernel = 3
padding = 1
[layer.second_relu]
type = relu
[layer.pool]
type = max_pool
kernel = 2
[layer.third]
type = conv2d
channels = 64
kernel = 3
padding = 1
[layer.third_relu]
type = relu
[layer.mean]
type = avg_pool
kernel = 8
[layer.flat]
type = flatten
[layer.classes]
type = linear
features = 10
"""


class PlanBench(Bench):
    def __init__(self, tessera: Path, folder: Path) -> None:
        super().__init__(tessera, folder)
        self.language_deck = self.deck

    def choose(self, model: str) -> int:
        """Makes the model's deck the current one, and gives its batch."""
        self.deck = network_deck(self.folder) if model == "cnn" else self.language_deck
        return 8 * BATCH if model == "cnn" else BATCH

    def timed(self, ranks: int, overrides: str, steps: int) -> float | None:
        """The median step after the first, or None if Tessera refuses the plan."""
        result = subprocess.run(self.command(ranks, f"{overrides} train.steps={steps + 1}"), capture_output=True)
        if result.returncode == 2:
            return None
        if result.returncode != 0:
            sys.exit(
                f"error: training with {overrides} ended with status {result.returncode}:\n{result.stderr.decode()}"
            )
        for checkpoint in self.run.glob("checkpoints/*.h5"):
            checkpoint.unlink()
        return median((step_seconds(self.run / "metrics.csv") or [])[1:])

    def accepted(self, ranks: int, overrides: str, steps: int) -> float:
        return self.timed(ranks, overrides, steps) or sys.exit(f"error: tessera refused {overrides}")

    def profile(self, ranks: int) -> str:
        """Gives the keys that name the new cluster file. The ranks share two cores."""
        file = self.folder / f"cluster-{ranks}.ini"
        line = [*MPIRUN, "-n", str(ranks), self.tessera, "profile", "--device", "cpu", "--output", str(file)]
        subprocess.run(line, check=True, capture_output=True)
        return f"parallel.cluster={file}"

    def layout(self) -> str:
        plan = self.plan()
        mesh = "x".join(str(plan["mesh"][axis]) for axis in ("pipeline", "data", "tensor"))
        schedule = f" {plan['schedule']}" if plan["mesh"]["pipeline"] > 1 else ""
        return f"{mesh}{schedule}, microbatch {plan['microbatch_size']}"


@cache
def network_deck(folder: Path) -> Path:
    import h5py

    samples, side, draw = 64, 64, random.Random(1)
    with h5py.File(folder / "images.h5", "w") as file:
        pixels = array("f", (draw.gauss(0, 1) for _ in range(samples * 3 * side * side)))
        file.create_dataset("inputs", (samples, 3, side, side), "f4", pixels)
        file.create_dataset("targets", data=[draw.randrange(10) for _ in range(samples)])
    (folder / "cnn.ini").write_text(CNN.format(data=folder / "images.h5"))
    return folder / "cnn.ini"


def predict(bench: PlanBench, models: list[str]) -> bool:
    medians = []
    print(f"{'Step, ms':14}{'Ranks':>6}  {'Rates':9}{'Predicted':>10}{'Measured':>10}{'Error':>8}  Plan")
    for ranks in (1, 2):
        errors: dict[str, list[float]] = {"profile": [], "train": []}
        for model in models:
            keys = f"{MODELS[model]} train.batch_size={bench.choose(model)} run.threads={2 // ranks}"
            for source, found in errors.items():
                measured = bench.accepted(ranks, f"{keys} {bench.profile(ranks) if source == 'profile' else ''}", 8)
                predicted = bench.plan()["step_seconds"]
                if bench.plan()["rates"] == "typical":
                    sys.exit(f"error: the run of {model} was too short to measure anything")
                found.append(abs(predicted / measured - 1))
                figures = f"{1e3 * predicted:10.1f}{1e3 * measured:10.1f}{predicted / measured - 1:+8.1%}"
                print(f"  {model:12}{ranks:6}  {source:9}{figures}  {bench.layout()}", flush=True)
        for source, found in errors.items():
            medians.append(median(found))
            print(f"  median error on {ranks} rank(s), at the rates that `{source}` measured: {medians[-1]:.1%}")
    return max(medians) <= TOLERANCE


def pinned_plans(batch: int, tight: bool) -> Iterator[str]:
    """Recomputation only adds work unless memory is short."""
    meshes = [(1, 2, 1, "")]
    meshes += [(1, 1, 2, f"parallel.sharding=megatron parallel.sequence_parallel={on}") for on in ("true", "false")]
    meshes += [(2, 1, 1, f"parallel.schedule={name}") for name in SCHEDULES]
    for pipeline, data, tensor, more in meshes:
        sizes = [
            size for size in (1 << power for power in range(batch.bit_length())) if size * data * pipeline <= batch
        ]
        for size in sizes:
            for recompute in ["none", "full"] if tight else ["none"]:
                mesh = f"parallel.pipeline={pipeline} parallel.data={data} parallel.tensor={tensor}"
                yield f"{mesh} {more} parallel.microbatch_size={size} memory.recompute={recompute}"


def sweep(bench: PlanBench, models: list[str]) -> bool:
    """Every pinned plan runs once. The fastest few then take turns with Tessera's choice."""
    finalists, rounds, ratios = 2, 3, []
    print("Tessera's plan against every pinned one, on 2 ranks")
    cluster = bench.profile(2)
    for model in models:
        batch = bench.choose(model)
        keys = f"{MODELS[model]} train.batch_size={batch} {cluster}"
        first = {pins: bench.timed(2, f"{keys} {pins}", 2) for pins in pinned_plans(batch, "budget" in keys)}
        ranking = sorted((seconds, pins) for pins, seconds in first.items() if seconds)
        times: dict[str, list[float]] = {pins: [] for pins in ["", *(pins for _, pins in ranking[:finalists])]}
        layouts = {}
        for pins in list(times) * rounds:
            times[pins].append(bench.accepted(2, f"{keys} {pins}", 4))
            layouts[pins] = bench.layout()
        ratio, best = max(
            (median(own / other for own, other in zip(times[""], found, strict=True)), pins)
            for pins, found in times.items()
            if pins
        )
        ratios.append(ratio)
        print(
            f"  {model:12} {layouts['']}: {1e3 * median(times['']):.1f} ms, {ratio:.2f} times the best of "
            f"{len(ranking)} ({layouts[best]}; {len(first) - len(ranking)} were refused); "
            f"the worst takes {ranking[-1][0] / ranking[0][0]:.2f} times that",
            flush=True,
        )
    return max(ratios) <= 1 + TOLERANCE


def memory(bench: PlanBench, _models: list[str]) -> bool:
    bench.choose("llama")
    cluster = bench.profile(2)  # Otherwise a tiny run's peak would be that of its measurements.
    model = "model.layers=4 model.width=512 data.sequence_length=256 train.batch_size=8"
    layouts = {
        "data": "parallel.data=2",
        "tensor": "parallel.tensor=2",
        "pipeline": "parallel.pipeline=2",
        "offload": "parallel.data=2 memory.device_budget=64MiB",
    }

    def sizes(keys: str) -> tuple[int, int]:
        with bench.training(2, f"{keys} {cluster}") as memory_at:
            resident = max(memory_at(2, "VmHWM"))
        return bench.plan()["device_bytes"] + bench.plan()["host_bytes"], resident

    errors = []
    tiny = sizes("model.layers=2 model.width=16 data.sequence_length=16 train.batch_size=2 parallel.data=2")
    print(f"Planned and resident memory of the larger of 2 ranks, beyond a tiny run's {tiny[1] / MIB:.0f} MiB")
    for name, keys in layouts.items():
        planned, resident = (size - fixed for size, fixed in zip(sizes(f"{model} {keys}"), tiny, strict=True))
        errors.append(abs(planned / resident - 1))
        print(f"  {name:12}{planned / MIB:8.1f} MiB{resident / MIB:8.1f} MiB{planned / resident - 1:+8.1%}", flush=True)
    return max(errors) <= TOLERANCE


def planning_cost(bench: PlanBench, deck: str, ranks: int, *keys: str) -> tuple[float, int]:
    """The CPU seconds and peak bytes of planning, or of a refusal, for H100s."""
    line = [bench.tessera, "plan", f"inputs/{deck}.ini", "--ranks", str(ranks), "run.device=auto", *keys]
    line.append("parallel.cluster=inputs/clusters/dgx-h100.ini")
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(line, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=errors) as process:
            _, status, usage = os.wait4(process.pid, 0)
        errors.seek(0)
        if status != 0 and "does not fit" not in (message := errors.read()):
            sys.exit(f"error: {' '.join(line)} failed:\n{message}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10


def planning(bench: PlanBench, _models: list[str]) -> bool:
    """A deck that starts from published weights is given the sizes of SmolLM2-135M."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = {"model_type": "llama", "num_hidden_layers": 30, "vocab_size": 49152, "max_position_embeddings": 8192}
    (bench.folder / "config.json").write_text(json.dumps(config | sizes))
    print(f"Planning and verifying for H100s: the most over {', '.join(map(str, RANK_COUNTS))} ranks")
    within = True
    for deck in sorted((ROOT / "inputs").glob("*.ini")):
        if deck.stem == "finetune-resnet":  # Its layers come from an import.
            continue
        keys = [f"model.init_from={bench.folder}"] if "init_from" in deck.read_text() else []
        keys += ["model.family=llama"] if deck.stem == "check" else []
        costs = {ranks: planning_cost(bench, deck.stem, ranks, *keys) for ranks in RANK_COUNTS}
        seconds, slowest = max((cost[0], ranks) for ranks, cost in costs.items())
        peak, largest = max((cost[1], ranks) for ranks, cost in costs.items())
        print(f"  {deck.stem:24}{seconds:6.1f} s on {slowest:<6}{peak / MIB:6.0f} MiB on {largest}", flush=True)
        within &= seconds < 15 and peak < 1024 * MIB
    return within


def growth(bench: PlanBench, _models: list[str]) -> bool:
    def ratio(name: str, small: tuple[float, int], large: tuple[float, int]) -> float:
        times, peaks = large[0] / small[0], large[1] / small[1]
        print(f"  {name:30}{small[0]:6.2f} s x {times:<6.1f}{small[1] / MIB:6.0f} MiB x {peaks:.1f}", flush=True)
        return max(times, peaks)

    def cost(ranks: int, keys: str) -> tuple[float, int]:
        return planning_cost(bench, "llama3-8b", ranks, *keys.split())

    def resident(microbatches: int) -> int:
        keys = "model.layers=2 model.width=16 data.sequence_length=16 parallel.microbatch_size=1"
        with bench.training(1, f"{keys} train.batch_size={microbatches} {cluster}") as memory_at:
            return max(memory_at(2, "VmHWM"))

    print("What planning costs with ten times as many")
    base = cost(128, "train.batch_size=256")
    linear = [
        ratio("layers", base, cost(128, "train.batch_size=256 model.layers=320")),
        ratio("ranks", base, cost(1280, "train.batch_size=2560")),
    ]
    flat = []
    for schedule in SCHEDULES:
        keys = f"parallel.pipeline=4 parallel.schedule={schedule} parallel.microbatch_size=1 data.sequence_length=16"
        costs = [cost(4, f"{keys} train.batch_size={batch}") for batch in (1024, 10240)]
        flat.append(ratio(f"microbatches, {schedule}", *costs))
    bench.choose("llama")
    cluster = bench.profile(1)
    few, many = resident(10), resident(10_000)
    print(f"  a tiny run holds {few / MIB:.0f} MiB with 10 microbatches, and {many / MIB:.0f} MiB with 10,000")
    return max(linear) < 12 and max(*flat, many / few) < 2


PARTS = {"predict": predict, "sweep": sweep, "memory": memory, "planning": planning, "growth": growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="for predict and sweep")
    parser.add_argument("--tessera", type=Path, default=ROOT / "build/bin/tessera")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as folder:
        bench = PlanBench(options.tessera.resolve(), Path(folder))
        if missed := [part for part in options.parts if not PARTS[part](bench, options.models)]:
            sys.exit(f"error: past the target in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
