"""Writes each fuzzer's first inputs and dictionary. Usage: seeds.py TESSERA FOLDER"""

import json
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
MARK = b"<>"


def ask(*words: str) -> Any:
    return json.loads(subprocess.check_output([sys.argv[1], *words, "--json"], cwd=ROOT))


def compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def decks() -> Iterator[bytes]:
    for file in sorted(ROOT.glob("inputs/**/*.ini")):
        lines = (line.split(b"#")[0].strip() for line in file.read_bytes().splitlines())
        yield b"\n".join(filter(None, lines))
    yield (ROOT / "tests/fuzz/plan.ini").read_bytes() + b"\0data.skip_steps=1-2,5\0run.time_limit=1-2:03:04"


def deck_words() -> Iterator[str]:
    table = ask("keys")
    for key in table["keys"]:
        yield f"\0{key['name'].replace('NAME', 'a')}="
        if key["type"] == "keyword":
            yield from key["values"].replace(" or ", ", ").split(", ")
    for kind in table["layer_types"]:
        yield f"\n[layer.{kind['name']}]\ntype={kind['name']}\n" + "".join(f"{key}=1\n" for key in kind["keys"])
    yield from ["16384", "16777216", "1073741824", "1e9", "GiB", "1h", "\u00a0", "\u201c", "scalar"]


def model_files() -> Iterator[bytes]:
    header = compact(
        {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
            "b": {"dtype": "F16", "shape": [2], "data_offsets": [8, 12]},
            "c": {"dtype": "BF16", "shape": [], "data_offsets": [12, 14]},
        }
    )
    yield header + MARK + bytes(range(14))
    yield struct.pack("<Q", len(header)) + header + bytes(range(14))
    yield compact({"weight_map": {"a": "shard"}})
    yield compact({"model": {"vocab": {"a": 0}, "merges": [["a", "a"]]}, "added_tokens": [{"id": 1, "content": "b"}]})
    yield compact({"eos_token": {"content": "b"}, "chat_template": [{"name": "a", "template": "b"}], "auto_map": []})
    yield compact({"inputs": {"mean": [1], "deviation": [2]}, "scalar_targets": True})
    yield compact({"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_inner": None, "eos_token_id": [1, 2]})
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "rope_theta": 5e5}
    yield compact({"model_type": "llama", "hidden_size": 64, "head_dim": 4, "rope_parameters": rope})
    yield compact({"model_type": "qwen2", "max_window_layers": 1, "rope_scaling": {"type": "linear", "factor": 2}})
    yield compact({"model_type": "qwen3", "layer_types": ["full_attention"], "num_key_value_heads": 8})


def token_files() -> Iterator[bytes]:
    tokens = struct.pack("<8H", *range(8))
    for choice in range(1, 4):
        yield bytes([choice, 0, 1]) + tokens
    for header in ((20240520, 1, 8), (20240801, 7, 4)):
        yield b"\0\0\1" + struct.pack("<3i", *header).ljust(1024, b"\0") + tokens
    index = b"MMIDIDX\0\0" + struct.pack("<QB2Q3i3q3q", 1, 8, 3, 3, 3, 1, 4, 0, 6, 8, 0, 2, 3)
    for packing in range(3):
        yield bytes([0, packing, 1]) + tokens + MARK + index


def plans() -> Iterator[bytes]:
    for layout in (
        "parallel.data=4 memory.offload_optim_frac=1 memory.offload_param_frac=0.5",
        "parallel.tensor=2 parallel.data=2 parallel.random_strategies=1",
        "parallel.pipeline=2 parallel.tensor=2 parallel.schedule=zb_v memory.recompute=full",
        "parallel.pipeline=2 parallel.data=2 parallel.schedule=chimera",
    ):
        plan = ask("plan", "tests/fuzz/plan.ini", *layout.split(), "--ranks", "4")
        # Most of a plan is figures that are never read back.
        plan["ops"] = [{key: op[key] for key in ("name", "type", "strategy")} for op in plan["ops"]]
        plan["stages"] = [{"sections": stage["sections"]} for stage in plan["stages"]]
        plan["alternatives"] = plan["alternatives"][:1]
        yield compact({key: value for key, value in plan.items() if key not in ("memory", "busy_seconds", "state")})


def main() -> None:
    extremes = [str(2**bits - less) for bits in (31, 32, 60, 63) for less in (0, 1)] + ["1e308", "null", "[]"]
    for name, seeds, words in (
        ("deck", decks(), deck_words()),
        ("safetensors", model_files(), extremes),
        ("tokens", token_files(), [MARK.decode()]),
        ("plan", plans(), extremes),
    ):
        corpus = Path(sys.argv[2], "corpus", name)
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
        escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
        corpus.with_suffix(".dict").write_text("".join(f'"{word}"\n' for word in escaped))


if __name__ == "__main__":
    main()
