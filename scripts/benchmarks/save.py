"""Times a checkpoint's save beside dd writing and syncing as many bytes to the same folder, and a background save.

A disk changes speed from minute to minute, so the three take turns, and each result is the median of the rounds'
ratios. Tessera's time includes reading the file back and checking it: from the server of a network file system, but on
a local disk from the cache. The exit status is 1 if a save takes over twice the time of dd, or if training waits for
over a fifth of a save's time when it is in the background.
"""

import argparse
import csv
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

MOST_RATIO = 2
MOST_WAIT = 0.2
# The third also removes a file.
BACKGROUND_SAVES = 3

# GPT-2 124M: 1.49 GB with AdamW's moments.
DECK = """\
[model]
family = gpt2
layers = 12
width = 768
heads = 12
vocab_size = 50257
context_length = 1024
[data]
train = text.txt
sequence_length = 8
[train]
steps = 1
batch_size = 8
[run]
directory = run
"""


def train(options: argparse.Namespace, folder: Path, *keys: str) -> str:
    """Returns the log."""
    launcher = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", str(options.ranks)]
    command = [*launcher, str(options.tessera.resolve()), "train", "deck.ini", *options.overrides, *keys]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def time_save(options: argparse.Namespace, folder: Path) -> tuple[float, int, float]:
    """Its seconds and bytes, and the seconds of a step."""
    train(options, folder, "train.steps=3")
    summary = json.loads((folder / "run/summary.json").read_text())
    size = next((folder / "run/checkpoints").iterdir()).stat().st_size
    shutil.rmtree(folder / "run")
    return summary["save_seconds"], size, summary["step_seconds"]


def time_background(options: argparse.Namespace, folder: Path, interval: int) -> tuple[float, float]:
    """For each save: the seconds that training waited, and those by which its steps were slower."""
    steps = (BACKGROUND_SAVES + 1) * interval - 1
    log = train(
        options, folder, f"train.steps={steps}", f"checkpoint.every_steps={interval}", "checkpoint.background=true"
    )
    waits = [float(text) for text in re.findall(r"training waited ([\d.]+) s", log)]
    with (folder / "run/metrics.csv").open(newline="") as file:
        seconds = [float(row["step_seconds"]) for row in csv.DictReader(file)]
    shutil.rmtree(folder / "run")
    slower = sum(seconds[interval:]) - median(seconds[:interval]) * (steps - interval)
    return sum(waits) / len(waits), slower / len(waits)


def time_dd(folder: Path, size: int) -> float:
    command = ["dd", "if=/dev/zero", "of=plain", "bs=4M", f"count={size}", "iflag=count_bytes", "conv=fsync"]
    start = time.monotonic()
    subprocess.run([*command, "status=none"], cwd=folder, check=True)
    seconds = time.monotonic() - start
    (folder / "plain").unlink()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for the deck")
    parser.add_argument("--tessera", type=Path, default=Path("build/bin/tessera"))
    parser.add_argument("--folder", type=Path, default=Path(), help="on the file system to be measured")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ratios, waits, losses = [], [], []
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        (folder / "deck.ini").write_text(DECK)
        (folder / "text.txt").write_text("any text will do. " * 20)
        for _ in range(options.rounds):
            saved, size, step = time_save(options, folder)
            plain = time_dd(folder, size)
            # Far enough apart that no save waits for the one before.
            waited, slower = time_background(options, folder, 4 + round(3 * saved / step))
            ratios.append(saved / plain)
            waits.append(waited / saved)
            losses.append((waited + slower) / saved)
            print(f"{size / 1e9:.2f} GB: tessera {saved:.2f} s, dd {plain:.2f} s;", end=" ")
            print(f"in the background, training waits {waited:.2f} s and its steps lose {slower:.2f} s", flush=True)
    print(f"a save takes {median(ratios):.2f}x the time of dd ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"in the background, training waits for {median(waits):.2f} of that ({min(waits):.2f} to {max(waits):.2f})")
    print(f"with the steps that share cores with the writer, it loses {median(losses):.2f}")
    if median(ratios) > MOST_RATIO:
        sys.exit(f"a save is over the limit of {MOST_RATIO}x")
    if median(waits) > MOST_WAIT:
        sys.exit(f"the wait is over the limit of {MOST_WAIT}")


if __name__ == "__main__":
    main()
