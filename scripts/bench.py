"""Times Tessera's training step beside PyTorch's and beside a large matrix product, on the same hardware in one run.

Machines change speed from minute to minute, so the contestants take turns in short rounds, and each result is the
median of the rounds' ratios.
"""

import argparse
import itertools
import math
import os
import platform
import random
import re
import signal
import subprocess
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median

from benchmarks.turns import Contestant, Row, Turn, measured_seconds, query_gpu
from benchmarks.workloads import (
    CEILING_SIDE,
    LEARNING_RATE,
    WEIGHT_DECAY,
    WORKLOADS,
    ChatTune,
    Imported,
    Published,
    Sparse,
    Transformer,
    Workload,
)

SCRIPTS = Path(__file__).resolve().parent
MODES = ["eager", "compile", "ddp", "ddp-compile"]
CONTIGUOUS_MODES = ["contiguous", "contiguous-compile"]  # The others have images with channels last.
CHAT_MODES = ["packed", "grouped", "packed-compile", "grouped-compile"]
PRECISIONS = ["fp32", "bf16", "fp8", "fp8-tensor"]
EXTRAS = ["ceiling", "ranks", "launch", "documents", "offload", "looped", "dense"]
MOST_CHAT_ROUNDS = 3  # Their steps are long.
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# Otherwise glibc returns each large tensor to the kernel, and PyTorch pays for its pages again in every step.
TORCH_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "GLOO_SOCKET_IFNAME": "lo"}

Pairs = list[tuple[Turn, Turn]]  # Round by round: Tessera's turn, and another contestant's.


def write_chats(shape: ChatTune, file: Path) -> None:
    # A node that times only the other language models need not have it.
    import h5py

    chats = shape.chats()
    with h5py.File(file, "w") as out:
        out["tokens"] = [token for tokens, _ in chats for token in tokens]
        out["loss_mask"] = [int(at >= prompt) for tokens, prompt in chats for at in range(len(tokens))]
        out["document_offsets"] = [0, *itertools.accumulate(len(tokens) for tokens, _ in chats)]


def transformer_deck(shape: Transformer, folder: Path) -> list[str]:
    sizes = ["family", "layers", "width", "heads", "kv_heads", "ffn_width", "vocab_size", "tie_embeddings"]
    lines = ["[model]", *(f"{key} = {getattr(shape, key)}" for key in sizes)]
    lines += ["qkv_bias = true"] * shape.qkv_bias
    if isinstance(shape, Published):
        lines += [f"{key} = {value}" for key, _, value in shape.own_keys]
    if isinstance(shape, Sparse):
        lines += ["qk_norm = true"]
    lines += ["[train]", "steps = 1e6", "[data]", f"sequence_length = {shape.sequence_length}"]
    if isinstance(shape, ChatTune):
        write_chats(shape, folder / "tokens")
        lines += ["packing = packed", "[lora]", f"rank = {shape.lora_rank}"]
    else:
        tokens = random.Random(1).choices(range(shape.vocab_size), k=max(2 * shape.units_per_step + 1, 1 << 20))
        (folder / "tokens").write_bytes(array("I", tokens).tobytes())
        lines += ["format = uint32"]
    (folder / "deck.ini").write_text("\n".join(lines))
    return [str(folder / "deck.ini"), f"data.train={folder / 'tokens'}"]


def timing_of(shape: Workload, name: str) -> Callable[[Row], float]:
    """A chat tune's step counts for the time in which it would have trained on `units_per_step` real tokens."""
    if not isinstance(shape, ChatTune):
        return measured_seconds
    if name != "documents":
        return lambda row: shape.units_per_step / float(row["tokens_per_second"])
    # These steps all take equally long, and a few of them would not show how full they are on average.
    filled = mean(len(tokens) - 1 for tokens, _ in shape.chats()) / shape.sequence_length
    return lambda row: measured_seconds(row) / filled


def fashion_deck(folder: Path) -> list[str]:
    # A node that times only the language models need not have these.
    import h5py
    import numpy as np

    generator, data = np.random.default_rng(1), folder / "pictures.h5"
    with h5py.File(data, "w") as file:
        file["inputs"] = generator.integers(256, size=(60000, 1, 28, 28), dtype=np.uint8)
        file["targets"] = generator.integers(10, size=60000, dtype=np.uint8)
    deck = SCRIPTS.parent / "inputs/fashion-mnist.ini"
    return [str(deck), f"data.train={data}", f"data.validation={data}", "train.epochs=1000", "train.evaluate_every=0"]


def imported_deck(device: str, model: str, folder: Path) -> list[str]:
    """An import takes a while, so all of a model's contestants share the one in `folder`."""
    if not (folder / "deck.ini").exists():
        command = [sys.executable, "-m", "benchmarks.imported", device, model, str(folder)]
        if subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}).returncode:
            sys.exit(f"error: {model} could not be imported")
    return [str(folder / "deck.ini")]


def precisions_of(shape: Workload, options: argparse.Namespace) -> list[str]:
    """Those that were asked for and suit the model. An FNO has only fp32, and transformers' models have no fp8."""
    if isinstance(shape, Imported) and not shape.convolves:
        return ["fp32"]
    return [
        name for name in options.precisions if not (name.startswith("fp8") and isinstance(shape, Imported | Published))
    ]


def speed_ratio(pairs: Pairs) -> float:
    return median(theirs.seconds / ours.seconds for ours, theirs in pairs)


def verdict(heats: dict[str, Pairs]) -> str:
    """Tessera's speed over that of PyTorch's fastest mode: exact, a lower bound, or unknown."""
    ratios = [
        (speed_ratio(pairs), any(theirs.unfinished for _, theirs in pairs))
        for rounds in heats.values()
        if (pairs := [(ours, theirs) for ours, theirs in rounds if theirs.seconds and not ours.unfinished])
    ]
    if not ratios:
        return "no ratio"
    ratio, bound = min(ratios)
    return f"{'over ' if bound else ''}{ratio:.2f}x PyTorch"


@dataclass
class Event:
    """One model in one precision."""

    model: str
    precision: str
    options: argparse.Namespace
    imports: Path

    @property
    def shape(self) -> Workload:
        return WORKLOADS[self.options.device][self.model]

    @property
    def is_chat(self) -> bool:
        return isinstance(self.shape, ChatTune)

    @property
    def peers(self) -> list[str]:
        if self.precision.startswith("fp8"):  # Only compiled do PyTorch's conversions to 8 bits cost little.
            return ["grouped-compile"] if self.is_chat else ["compile"]
        if self.model == "unet3d" and self.options.device == "cpu":
            # With channels last, PyTorch 2.11's inductor fails a stride assertion in aten.convolution.
            return [name for name in MODES if not name.endswith("compile")] + CONTIGUOUS_MODES
        if isinstance(self.shape, Imported):
            return MODES + CONTIGUOUS_MODES * self.shape.convolves
        if (self.model, self.precision, self.options.device) == ("qwen3_5", "bf16", "cpu"):
            # The C++ that PyTorch 2.11's inductor writes for it does not compile.
            return ["eager", "ddp", "ceiling"]
        if isinstance(self.shape, Sparse):
            return [*MODES, "looped", "ceiling"]
        return CHAT_MODES if self.is_chat else [*MODES, "ceiling"]

    def tessera_command(self, folder: Path, ranks: int, threads: int) -> list[str]:
        shape = self.shape
        settings = {
            "run.directory": folder / "run",
            "run.device": self.options.device,
            "run.precision": self.precision.removesuffix("-tensor"),
            "run.fp8_scaling": "tensor" if self.precision == "fp8-tensor" else "block",
            "run.threads": threads,
            "run.stall_timeout": 0,
            "checkpoint.background": "false",  # Neither side saves, so neither holds a snapshot.
            "train.batch_size": shape.batch_size,
            "optimizer.learning_rate": LEARNING_RATE,
            "optimizer.weight_decay": WEIGHT_DECAY,
        }
        if ranks == 1:
            settings["parallel.microbatch_size"] = shape.microbatch_size
        if isinstance(shape, Imported):
            deck = imported_deck(self.options.device, self.model, self.imports / self.model)
        else:
            deck = transformer_deck(shape, folder) if isinstance(shape, Transformer) else fashion_deck(folder)
        launcher = [*MPIRUN, "-n", str(ranks)] if ranks > 1 else []
        overrides = [*(f"{key}={value}" for key, value in settings.items()), *self.options.overrides]
        return [*launcher, str(self.options.tessera), "train", *deck, *overrides]

    @contextmanager
    def entered(self, name: str, ranks: int = 1, threads: int = 0) -> Iterator[Contestant]:
        threads = threads or self.options.threads
        with tempfile.TemporaryDirectory() as folder:
            contestant = Contestant(name, [], Path(folder), self.options.device == "cuda", name.endswith("compile"))
            contestant.seconds_of = timing_of(self.shape, name)
            if name in self.peers:
                # transformers has no 8-bit training, so its bf16 stands in.
                precision = self.precision.removesuffix("-tensor").replace("fp8", "bf16" if self.is_chat else "fp8")
                arguments = [self.options.device, self.model, precision, name, threads, contestant.metrics]
                module = "benchmarks.huggingface" if name in CHAT_MODES else "benchmarks.pytorch"
                contestant.command = [sys.executable, "-m", module, *map(str, arguments)]
                contestant.environment = TORCH_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
            else:
                contestant.command = self.tessera_command(Path(folder), ranks, threads)
                contestant.command += ["data.packing=documents"] * (name == "documents")
                contestant.command += ["memory.offload_optim_frac=1"] * (name == "offload")
                contestant.command += ["model.experts=0"] * (name == "dense")
            try:
                yield contestant
            finally:
                contestant.end()

    def describe(self, name: str, turns: list[Turn]) -> str:
        if not (finished := [turn for turn in turns if not turn.unfinished]):
            bound = turns[0].seconds
            return f"{name} over {math.floor(bound)} s a step" if bound else f"{name} no step within the limit"
        seconds, memory = median(turn.seconds for turn in finished), max(turn.memory for turn in finished) / 2**30
        if name == "ceiling":
            return f"ceiling {self.ceiling_operations / seconds / 1e9:,.0f} GFLOP/s"
        return (
            f"{name} {self.shape.units_per_step / seconds:,.0f} {self.shape.unit}/s ({seconds:.3f} s, {memory:.2f} GiB)"
        )

    @property
    def ceiling_operations(self) -> int:
        return 2 * CEILING_SIDE[self.options.device] ** 3

    def heat(self, ours: Contestant, theirs: Contestant) -> Pairs:
        pairs: Pairs = []
        for number in range(min(self.options.rounds, MOST_CHAT_ROUNDS) if self.is_chat else self.options.rounds):
            turns = {}
            for contestant in [ours, theirs][:: -1 if number % 2 else 1]:
                steps = 2 if contestant.name == "ceiling" else self.options.steps or self.shape.timed_steps
                turns[contestant.name] = contestant.take_turn(steps, self.options.limit)
            pairs.append((turns[ours.name], turns[theirs.name]))
            described = (self.describe(contestant.name, [turns[contestant.name]]) for contestant in (ours, theirs))
            print(f"  round {number + 1}: {'; '.join(described)}", flush=True)
            if any(turn.unfinished for turn in turns.values()):  # Once is enough to learn that.
                break
        return pairs

    def against_others(self) -> list[str]:
        heats = {}
        with self.entered("tessera") as tessera:
            for name in [name for name in self.peers if name in self.options.against]:
                with self.entered(name) as other:
                    heats[name] = self.heat(tessera, other)
            own = [ours for pairs in heats.values() for ours, _ in pairs] or [
                tessera.take_turn(self.options.steps or self.shape.timed_steps, self.options.limit)
            ]
        figures = [self.describe("tessera", own)]
        figures += [self.describe(name, [theirs for _, theirs in pairs]) for name, pairs in heats.items()]
        ceiling = [pair for pair in heats.pop("ceiling", []) if not any(turn.unfinished for turn in pair)]
        ratios = [verdict(heats)]
        if ceiling and not isinstance(self.shape, Imported):
            share = speed_ratio(ceiling) * self.shape.operations_per_step / self.ceiling_operations
            ratios.append(f"{share:.0%} of the ceiling")
        if peaks := [pairs[-1][1].memory for pairs in heats.values() if not pairs[-1][1].unfinished]:
            ratios.append(f"{own[-1].memory / min(peaks):.2f} of PyTorch's least memory")
        return [", ".join(ratios), *figures]

    def results(self) -> str:
        print(f"\n{self.model} {self.precision}", flush=True)
        parts = self.against_others()
        if "documents" in self.options.against and self.is_chat:
            with self.entered("tessera") as packed, self.entered("documents") as documents:
                parts.append(f"{speed_ratio(self.heat(packed, documents)):.2f}x data.packing = documents")
        if "dense" in self.options.against and isinstance(self.shape, Sparse):
            with self.entered("tessera") as sparse, self.entered("dense") as dense:
                parts.append(f"{speed_ratio(self.heat(sparse, dense)):.0%} of a dense model of the same active size")
        if "offload" in self.options.against and self.options.device == "cuda":
            with self.entered("offload") as offloaded, self.entered("tessera") as resident:
                parts.append(f"optimizer offloaded {speed_ratio(self.heat(offloaded, resident)):.2f}x resident")
        if "ranks" in self.options.against and not self.is_chat:
            with self.entered("two ranks", 2, threads=1) as two, self.entered("one rank", 1, threads=1) as one:
                parts.append(f"two one-thread ranks {speed_ratio(self.heat(two, one)):.2f}x one")
        if "launch" in self.options.against:
            with self.entered("tessera") as tessera:
                seconds = median(tessera.seconds_to_first_step() for _ in range(self.options.rounds))
            parts.append(f"step 1 ends {seconds:.2f} s after launch")
        return f"{self.model} {self.precision}: {'; '.join(parts)}\n"


def processor_features() -> set[str]:
    return {"avx2", "avx512f", "avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split())


def physical_cores() -> int:
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})


def hardware(options: argparse.Namespace) -> str:
    if options.device == "cuda":
        return query_gpu("name,driver_version")
    name = [*re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()), platform.machine()][0]
    return f"{name} ({', '.join(sorted(processor_features()))}), {options.threads} threads"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for Tessera's deck; put them first")
    parser.add_argument("--tessera", type=Path, default=SCRIPTS.parent / "build/bin/tessera")
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--models", nargs="+", help="; ".join(f"{d}: {', '.join(m)}" for d, m in WORKLOADS.items()))
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=PRECISIONS,
        help="default: fp32 on cpu, and bf16 where it is native; on cuda all but fp32",
    )
    parser.add_argument(
        "--against",
        "--contestants",
        nargs="+",
        choices=["tessera", *MODES, *CONTIGUOUS_MODES, *CHAT_MODES, *EXTRAS],
        help="default: all, but on cuda not ddp, ranks or launch. Each model meets those that suit it",
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, help="timed steps in a turn; the default suits the model")
    parser.add_argument("--limit", type=float, default=180, help="seconds to reach step 1, and again for the rest")
    parser.add_argument("--threads", type=int, default=physical_cores(), help="default: the physical cores")
    parser.add_argument("--summary", type=Path, help="also write the result lines to this file")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    native_bf16 = any("bf16" in feature for feature in processor_features())
    options.models = options.models or list(WORKLOADS[options.device])
    options.precisions = options.precisions or (PRECISIONS[1:] if on_gpu else ["fp32"] + ["bf16"] * native_bf16)
    options.against = options.against or CHAT_MODES + CONTIGUOUS_MODES + (
        ["eager", "compile", "ceiling", "documents", "offload", "dense"] if on_gpu else MODES + EXTRAS
    )
    if unknown := set(options.models) - set(WORKLOADS[options.device]):
        parser.error(
            f"no model {', '.join(unknown)} on {options.device}; there are {', '.join(WORKLOADS[options.device])}"
        )
    if on_gpu and {"ddp", "ddp-compile", "ranks"} & set(options.against):
        parser.error("ddp, ddp-compile and ranks are for the CPU")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.tessera.is_file():
        parser.error(f"{options.tessera} does not exist: run make, or give --tessera")
    return options


def main() -> None:
    options = parse_options()
    for ending in (signal.SIGTERM, signal.SIGHUP):  # Unwinding ends the contestants.
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    print(f"{hardware(options)}; PyTorch {version('torch')}")
    with tempfile.TemporaryDirectory() as imports:
        lines = [
            Event(model, precision, options, Path(imports)).results()
            for model in options.models
            for precision in precisions_of(WORKLOADS[options.device][model], options)
        ]
    print("\n", *lines, sep="", end="")
    if options.summary:
        options.summary.write_text("".join(lines))


if __name__ == "__main__":
    main()
