"""Writes a run's metrics.csv as TensorBoard events, with a curve for each numeric column.

It adds only the points that the folder lacks, so it may be run again at any time. It changes nothing of the run's.
"""

import argparse
import fcntl
import hashlib
import heapq
import math
import os
import signal
import sys
import time
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

LARGEST_FP32 = 3.4028234e38


class BadInputError(Exception):
    """Something that the user must change."""


class Curve:
    """Points in ascending steps. They are fp32 as in an event, so that a point that is read back compares equal."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("f")

    def put(self, step: int, value: float) -> None:
        if not abs(value) <= LARGEST_FP32:
            value = math.nan if math.isnan(value) else math.copysign(math.inf, value)
        place = bisect_left(self.steps, step)
        if place < len(self.steps) and self.steps[place] == step:
            self.values[place] = value
        else:
            self.steps.insert(place, step)
            self.values.insert(place, value)

    def begins_with(self, other: "Curve") -> bool:
        count = len(other.steps)
        # As bytes, a NaN equals itself.
        return self.steps[:count] == other.steps and self.values[:count].tobytes() == other.values.tobytes()


Curves = defaultdict[str, Curve]


def cells_of(line: bytes) -> list[str]:
    return [cell.strip('\ufeff" \t') for cell in line.decode(errors="replace").split(",")]


class Metrics:
    """A metrics.csv, to which a job appends, and which it replaces after a validation or a restart."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.curves: Curves = defaultdict(Curve)
        self.columns: list[str] = []
        self.text = b""  # The whole lines that the curves hold.
        self.stamp: tuple[int, int, int] | None = None
        self.warned = False

    def refresh(self) -> bool:
        """Whether there is a header, and the file has changed since the last call."""
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
                if stamp == self.stamp:
                    return False
                text = file.read()
        except FileNotFoundError:
            return False
        except OSError as error:
            raise BadInputError(f"{self.path}: {error.strerror}; name the run.directory of a run") from error
        self.stamp = stamp
        text = text[: text.rfind(b"\n") + 1]  # A line without its end may stop in the middle of a number.
        if not text.startswith(self.text):
            self.text, self.columns, self.curves = b"", [], defaultdict(Curve)
        for line in filter(None, text[len(self.text) :].splitlines()):
            if self.columns:
                self.take_row(cells_of(line))
            else:
                self.take_header(cells_of(line))
        self.text = text
        return bool(self.columns)

    def take_header(self, cells: list[str]) -> None:
        if not {"step", "loss"} <= set(cells):
            raise BadInputError(f"{self.path}: does not begin with Tessera's columns (step,loss,...)")
        self.columns = cells

    def take_row(self, cells: list[str]) -> None:
        row = dict(zip(self.columns, cells, strict=False))
        step = row.pop("step", "")
        if len(cells) != len(self.columns) or not step.isdecimal() or len(step) > 18:
            if not self.warned:
                line = ",".join(cells)[:60]
                print(f"warning: {self.path}: damaged lines are left out, such as {line!r}", file=sys.stderr)
            self.warned = True
            return
        for name, cell in row.items():
            try:
                value = float(cell)
            except ValueError:
                continue
            if name:
                self.curves[name].put(int(step), value)


class Events:
    """A folder of event files that belongs to one run. The files themselves say what has been written."""

    def __init__(self, folder: Path, run: Path) -> None:
        # Imported here, so that --help works without the package.
        try:
            from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise BadInputError(f"{error}; install it with: {sys.executable} -m pip install tensorboard") from error
        self.new_event, self.new_writer = Event, EventFileWriter
        self.folder = folder
        self.suffix = ".tessera-" + hashlib.sha256(os.fsencode(os.path.realpath(run))).hexdigest()[:12]
        self.writer: Any = None
        self.written: Curves = defaultdict(Curve)
        self.claim()
        for file in self.files():
            for event in LegacyEventFileLoader(str(file)).Load():
                for value in event.summary.value:
                    self.written[value.tag].put(event.step, value.simple_value)

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*tfevents*"))

    def claim(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.folder, os.O_RDONLY)  # Held until the process ends.
        except OSError as error:
            raise BadInputError(f"--tensorboard {self.folder}: cannot be a folder: {error.strerror}") from error
        if not os.access(self.folder, os.W_OK):
            raise BadInputError(f"--tensorboard {self.folder}: cannot be written")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BadInputError(f"--tensorboard {self.folder}: another watch.py is writing there") from error
        except OSError:
            pass  # Some cluster file systems have no locks.
        if any(not file.name.endswith(self.suffix) for file in self.files()):
            raise BadInputError(
                f"--tensorboard {self.folder}: holds the events of another run or program, which TensorBoard would "
                f"mix with these; give each run a folder of its own, such as {self.folder / 'NAME'}"
            )

    def add(self, event: Any) -> None:
        if self.writer is None:
            # TensorBoard reads the files in the order of their names, which begin with the second of their making.
            if any(f".{int(time.time())}." in file.name for file in self.files()):
                time.sleep(1)
            self.writer = self.new_writer(str(self.folder), max_queue_size=1000, filename_suffix=self.suffix)
        event.wall_time = time.time()
        self.writer.add_event(event)

    def start_again(self) -> None:
        """Takes back every point. An event file has no way to take back only some that all of TensorBoard obeys."""
        self.close()
        # Not removed: a TensorBoard that is reading a file would never go on to the next.
        for file in reversed(self.files()):
            os.truncate(file, 0)
        self.written.clear()
        # A running TensorBoard forgets its points at this mark, or else when a curve's steps begin again.
        self.add(self.new_event(step=0, session_log={"status": "START"}))

    def missing(self, curves: Curves) -> Iterator[tuple[int, str, float]]:
        tails = []
        for name, curve in curves.items():
            known = len(self.written[name].steps)
            tails.append(zip(curve.steps[known:], repeat(name), curve.values[known:]))
        return heapq.merge(*tails)

    def update(self, curves: Curves) -> int:
        """Makes the folder hold these curves, and returns the number of points that it wrote."""
        if not all(curves[name].begins_with(curve) for name, curve in self.written.items()):
            print("Some rows have changed, as they do after a restart; writing the curves again", flush=True)
            self.start_again()
        elif not self.files():
            self.start_again()
        count = 0
        for step, points in groupby(self.missing(curves), key=lambda point: point[0]):
            event = self.new_event(step=step)
            for _, name, value in points:
                event.summary.value.add(tag=name, simple_value=value)
                self.written[name].put(step, value)
                count += 1
            self.add(event)
        if self.writer is not None:
            self.writer.flush()
        return count

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
        self.writer = None


def follow(metrics: Metrics, events: Events) -> None:
    while True:
        began = time.process_time()
        if metrics.refresh():
            events.update(metrics.curves)
        # A long table is read less often, since this may run on a login node.
        time.sleep(min(1 + 10 * (time.process_time() - began), 30))


def watch(run: Path, folder: Path, following: bool) -> None:
    metrics = Metrics(run / "metrics.csv")
    started = metrics.refresh()
    if not started and not following:
        cause = "has no header yet" if metrics.path.exists() else "does not exist"
        raise BadInputError(f"{metrics.path}: {cause}; name the run.directory of a run, or wait for it with --follow")
    with closing(Events(folder, run)) as events:
        if started:
            print(f"Wrote {events.update(metrics.curves):,} point(s) to {folder}", flush=True)
        if following:
            print(f"{'Following' if started else 'Waiting for'} {metrics.path}; Ctrl-C ends this", flush=True)
            follow(metrics, events)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="the run's directory")
    parser.add_argument("--tensorboard", required=True, metavar="DIR", help="a folder for this run's events alone")
    parser.add_argument("--follow", action="store_true", help="wait for the run, and add its rows until Ctrl-C")
    options = parser.parse_args()
    if not options.tensorboard:
        parser.error("--tensorboard is empty")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        watch(options.run, Path(options.tensorboard), options.follow)
    except KeyboardInterrupt:
        return 0 if options.follow else 130
    except (BadInputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
