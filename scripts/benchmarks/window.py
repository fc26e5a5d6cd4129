"""Measures how the time of attention with a sliding window grows with the sequence.

The lengths take turns, and each result is the median of the rounds' ratios to the shortest length.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

LENGTHS = [2048, 4096, 8192, 16384]
STEPS = 8  # Of these, Tessera samples the breakdown in three.
DECK = f"""
[model]
family = mistral
layers = 2
width = 256
heads = 4
kv_heads = 2
ffn_width = 256
vocab_size = 256
[data]
format = text
[train]
steps = {STEPS}
batch_size = 1
[memory]
recompute = none
"""


def pairs(length: int, window: int) -> int:
    """Of a query and a key that it sees. The first queries see less than a window."""
    return sum(min(position + 1, window or length) for position in range(length))


def attention_seconds(options: argparse.Namespace, length: int) -> float:
    """In a step of one sample, forward and backward and with RoPE, from the job's timing table."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text").write_bytes(random.Random(1).randbytes(STEPS * length + 1))
        (folder / "deck.ini").write_text(DECK)
        keys = [f"run.directory={folder / 'run'}", f"run.device={options.device}", f"data.train={folder / 'text'}"]
        keys += [f"data.sequence_length={length}", f"model.window={options.window}", *options.overrides]
        job = subprocess.run([options.tessera, "train", folder / "deck.ini", *keys], capture_output=True, text=True)
        if job.returncode:
            sys.exit(f"{job.stderr}error: tessera ended with status {job.returncode}")
        summary = json.loads((folder / "run/summary.json").read_text())
    return float(sum(row["mean"] for row in summary["timing"]["rows"] if row["name"] == "attention") / summary["step"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for Tessera's deck; put them first")
    parser.add_argument("--tessera", type=Path, default=Path(__file__).resolve().parents[2] / "build/bin/tessera")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--window", type=int, default=512, help="0 is full attention")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.tessera.is_file():
        parser.error(f"{options.tessera} does not exist: run make, or give --tessera")
    lengths, rounds = sorted(options.lengths), []
    for number in range(options.rounds):
        rounds.append({length: attention_seconds(options, length) for length in lengths[:: -1 if number % 2 else 1]})
    shortest = lengths[0]
    print(f"Attention in a step, with model.window = {options.window}: the median of {options.rounds} round(s)")
    print(f"{'positions':>9}{'ms':>10}{'time ratio':>12}{'pairs ratio':>13}")
    for length in lengths:
        milliseconds = 1e3 * median(own[length] for own in rounds)
        ratio = median(own[length] / own[shortest] for own in rounds)
        expected = pairs(length, options.window) / pairs(shortest, options.window)
        print(f"{length:9}{milliseconds:10.1f}{ratio:12.2f}{expected:13.2f}")


if __name__ == "__main__":
    main()
