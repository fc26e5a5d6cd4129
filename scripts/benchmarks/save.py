"""Times a checkpoint's save beside dd writing and syncing as many bytes to the same folder.

A disk changes speed from minute to minute, so the two take turns, and the result is the median of the rounds' ratios.
Tessera's time includes reading the file back and checking it: from the server of a network file system, but on a local
disk from the cache. The exit status is 1 if the median is over 2.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

MOST_RATIO = 2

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


def time_save(options: argparse.Namespace, folder: Path) -> tuple[float, int]:
    """Seconds and bytes."""
    launcher = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", str(options.ranks)]
    command = [*launcher, str(options.tessera.resolve()), "train", "deck.ini", *options.overrides]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    seconds = json.loads((folder / "run/summary.json").read_text())["save_seconds"]
    size = next((folder / "run/checkpoints").iterdir()).stat().st_size
    shutil.rmtree(folder / "run")
    return seconds, size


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
    ratios = []
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        (folder / "deck.ini").write_text(DECK)
        (folder / "text.txt").write_text("any text will do. " * 20)
        for _ in range(options.rounds):
            saved, size = time_save(options, folder)
            plain = time_dd(folder, size)
            ratios.append(saved / plain)
            print(f"{size / 1e9:.2f} GB: tessera {saved:.2f} s, dd {plain:.2f} s", flush=True)
    print(f"a save takes {median(ratios):.2f}x the time of dd ({min(ratios):.2f} to {max(ratios):.2f})")
    if median(ratios) > MOST_RATIO:
        sys.exit(f"that is over the limit of {MOST_RATIO}x")


if __name__ == "__main__":
    main()
