"""Writes the folder: whole or not at all, and over nothing but an earlier import."""

import secrets
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from importer.archive import Archive
from importer.errors import RefusedError
from importer.listing import Network
from networks.layers_file import write_description

MARK = "# Written by import_torch.py.\n"
FILES = {"network.ini", "model.safetensors", "constants.safetensors", "unused.safetensors"}
LARGEST_DECK = 1 << 20


def check_destination(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise RefusedError(f"{folder} exists and is not a folder")
    names, deck = {path.name for path in folder.iterdir()}, folder / "network.ini"
    if names and not (names <= FILES and deck.is_file() and deck.read_bytes().startswith(MARK.encode())):
        raise RefusedError(f"{folder} holds something other than an earlier import; remove it, or name another folder")


def _save(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    try:
        save_file(copies, path, {"format": "pt"} | metadata)
    except (SafetensorError, KeyError, ValueError) as error:
        raise RefusedError(f"{path.name} could not be written: {error}") from None
    shutil.copymode(path.with_name("network.ini"), path)  # safetensors would let only the owner read it.


def _write_files(folder: Path, archive: Archive, network: Network) -> None:
    try:
        deck = (MARK + write_description(network.description)).encode()
    except ValueError as error:
        raise RefusedError(str(error)) from None
    if len(deck) > LARGEST_DECK:
        raise RefusedError(f"the layers take {len(deck):,} bytes to describe, and a deck has at most {LARGEST_DECK:,}")
    (folder / "network.ini").write_bytes(deck)
    state, unused, aliases = {}, {}, {}
    for name, tensor in archive.state.items():
        entry = archive.stored[name]
        state[name] = tensor.to(torch.complex64) if tensor.is_complex() else tensor
        if entry.name not in network.stored:
            unused[name] = state[name]
            continue
        if entry.name != name:
            aliases[f"alias:{name}"] = entry.name
        if tensor.dim() == 0 and tensor.is_floating_point():
            state[name] = tensor.reshape(1)  # A layer's tensor has an axis, and load_state_dict accepts this form.
    _save(state, folder / "model.safetensors", {})
    if network.constants:
        _save(network.constants, folder / "constants.safetensors", {})
    if unused or aliases:
        _save(unused, folder / "unused.safetensors", aliases)


def write_folder(folder: Path, archive: Archive, network: Network) -> None:
    folder = folder.resolve()
    partial, earlier = (folder.with_name(f"{folder.name}.{secrets.token_hex(4)}.{kind}") for kind in ("partial", "old"))
    partial.mkdir(parents=True)
    try:
        _write_files(partial, archive, network)
        check_destination(folder)
        if folder.exists():
            folder.rename(earlier)
        partial.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)
        for leftover in (partial, earlier):
            shutil.rmtree(leftover, ignore_errors=True)
