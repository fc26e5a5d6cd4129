"""Stores in a token file which tokenizer made it. docs/reference/data.md has the format."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np

from preparation.model_tokenizer import TokenizersBackend


def tokenizer_files(folder: Path, tokenizer: TokenizersBackend) -> dict[str, bytes]:
    # These say where and how the tokenizer was loaded, and a token file may be passed on.
    for key in list(tokenizer.init_kwargs):
        if key.endswith(("_file", "_path", "_dir")) or key in ("is_local", "local_files_only"):
            del tokenizer.init_kwargs[key]
    with TemporaryDirectory() as saved:
        tokenizer.save_pretrained(saved)
        paths = [path for path in Path(saved).rglob("*") if path.is_file()]
        files = {path.relative_to(saved).as_posix(): path.read_bytes() for path in paths}
    if (folder / "tokenizer.model").is_file():
        files["tokenizer.model"] = (folder / "tokenizer.model").read_bytes()
    return files


def write_tokenizer_record(
    file: h5py.File, folder: Path, tokenizer: TokenizersBackend, templates: Mapping[str, str], stops: Iterable[int]
) -> None:
    digest = hashlib.sha256()
    for name, content in sorted(tokenizer_files(folder, tokenizer).items()):
        file.create_dataset(f"tokenizer/files/{name}", data=np.frombuffer(content, np.uint8), compression="gzip")
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    record = {
        "source": folder.resolve().name,
        "digest": digest.hexdigest(),
        "chat_templates": dict(templates),
        "stop_tokens": sorted(stops),
    }
    file["tokenizer/record"] = np.frombuffer(json.dumps(record).encode(), np.uint8)
