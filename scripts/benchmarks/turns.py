"""A contestant of the benchmark: a job that trains without end, and is paused while the others take their turns."""

import csv
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median


@dataclass(frozen=True)
class Turn:
    seconds: float  # Of one step.
    memory: int
    unfinished: bool = False  # Time ran out first, so `seconds` is only a lower bound, or 0 where there is none.


Row = dict[str, str]


def measured_seconds(row: Row) -> float:
    return float(row["step_seconds"])


def step_seconds(metrics: Path, seconds_of: Callable[[Row], float] = measured_seconds) -> list[float] | None:
    """The finished steps' times, or None before training has begun."""
    if not metrics.exists():
        return None
    whole_lines = metrics.read_text().split("\n")[:-1]
    return [seconds_of(row) for row in csv.DictReader(whole_lines)]


def query_gpu(fields: str) -> str:
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", f"--id={card}", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


def family(pid: int) -> list[int]:
    """A process and its descendants. mpirun gives each rank a process group of its own."""
    children = []
    with suppress(FileNotFoundError, ProcessLookupError):
        children = [
            int(word) for task in Path(f"/proc/{pid}/task").glob("*/children") for word in task.read_text().split()
        ]
    return [pid, *(member for child in children for member in family(child))]


@dataclass
class Contestant:
    name: str
    command: list[str]
    folder: Path  # The job writes run/metrics.csv here.
    on_gpu: bool = False
    compiles: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    seconds_of: Callable[[Row], float] = measured_seconds
    process: subprocess.Popen[bytes] | None = None

    @property
    def metrics(self) -> Path:
        return self.folder / "run/metrics.csv"

    def start(self) -> subprocess.Popen[bytes]:
        shutil.rmtree(self.metrics.parent, ignore_errors=True)
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(self.command, env=os.environ | self.environment, stdout=log, stderr=log)
        return self.process

    def send(self, number: signal.Signals) -> None:
        for pid in family(self.process.pid) if self.process and self.process.poll() is None else []:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def end(self) -> None:
        self.send(signal.SIGKILL)  # Tessera would otherwise end with a checkpoint, of 18 GB for the largest model.
        if self.process:
            self.process.wait()
        self.process = None

    def check_running(self, process: subprocess.Popen[bytes]) -> None:
        if process.poll() is not None:
            sys.exit(f"{(self.folder / 'log').read_text()}\nerror: {self.name} ended with status {process.returncode}")

    def memory(self, process: subprocess.Popen[bytes]) -> int:
        """All that the card holds, which no contestant gives back; on the CPU, the processes' peak resident sets."""
        if self.on_gpu:
            return int(query_gpu("memory.used")) << 20
        texts = [Path(f"/proc/{pid}/status").read_text() for pid in family(process.pid)]
        return sum(int(peak) << 10 for text in texts for peak in re.findall(r"VmHWM:\s*(\d+)", text))

    def take_turn(self, steps: int, limit: float) -> Turn:
        """Times `steps` steps. The one before them warms up, or holds the pause, and is left out."""
        process = self.process or self.start()
        times, progressed = step_seconds(self.metrics, self.seconds_of), time.monotonic()
        first, deadline = len(times or []) + 1, progressed + limit
        self.send(signal.SIGCONT)
        while len(times or []) < first + steps and time.monotonic() < deadline:
            self.check_running(process)
            time.sleep(0.2)
            if (latest := step_seconds(self.metrics, self.seconds_of)) != times:
                times, progressed = latest, time.monotonic()
                if len(times or []) == first:
                    deadline = progressed + limit
        memory = self.memory(process)
        if self.on_gpu:
            self.end()  # A card has no room for two of them.
        self.send(signal.SIGSTOP)
        if timed := (times or [])[first:]:
            return Turn(median(timed), memory)
        in_a_step = times is not None and (len(times) > 0 or not self.compiles)
        return Turn(time.monotonic() - progressed if in_a_step else 0, memory, unfinished=True)

    def seconds_to_first_step(self) -> float:
        began, process = time.monotonic(), self.start()
        while not step_seconds(self.metrics, self.seconds_of):
            self.check_running(process)
            time.sleep(0.01)
        seconds = time.monotonic() - began
        self.end()
        return seconds
