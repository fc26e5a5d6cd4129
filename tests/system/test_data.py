"""Token files as h5py and NumPy write them."""

import struct

import h5py
import numpy as np
import pytest

from harness import read_metrics, tessera, tessera_json, write_tokens
from tiny_runs import SEQUENCE, VOCABULARY, tiny_deck


def write_llmc(path, tokens, magic=20240520, version=1, kind="<u2"):
    path.write_bytes(struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0") + tokens.astype(kind).tobytes())
    return path


def write_megatron(prefix, tokens, lengths):
    tokens.astype("<i4").tofile(prefix.with_suffix(".bin"))
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(lengths), len(lengths) + 1)
    offsets = 4 * (np.cumsum(lengths) - lengths)
    arrays = [np.array(lengths, "<i4"), offsets.astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")]
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    return prefix


def test_the_same_tokens_in_every_format_give_the_same_run(tmp_path):
    tokens = np.random.default_rng(3).integers(VOCABULARY, size=900)
    for name, kind in {"text": "u1", "uint16": "<u2", "uint32": "<u4"}.items():
        tokens.astype(kind).tofile(tmp_path / name)
    with h5py.File(tmp_path / "hdf5", "w") as file:
        file.create_dataset("tokens", data=tokens.astype(">i2"), chunks=(100,), compression="gzip")
    write_llmc(tmp_path / "llmc", tokens)
    write_megatron(tmp_path / "megatron", tokens, [100, 1, 799])
    write_llmc(tmp_path / "part-1.bin", tokens[:301], 20240801, 7, "<u4")
    write_megatron(tmp_path / "part-2", tokens[301:600], [299])
    write_tokens(tmp_path / "part-3.h5", tokens[600:])

    deck = tiny_deck(tmp_path, **{"data.validation": None, "train.steps": 2})
    losses = set()
    for name in ("text", "uint16", "uint32", "hdf5", "llmc", "megatron", "auto"):
        run, files = tmp_path / f"{name}-run", tmp_path / ("part-*" if name == "auto" else name)
        tessera("train", deck, f"data.train={files}", f"data.format={name}", f"run.directory={run}")
        losses.add(tuple(read_metrics(run)["loss"]))
    assert len(losses) == 1


def test_documents_give_the_loss_that_each_has_alone(tmp_path):
    random = np.random.default_rng(4)
    lengths = [5, SEQUENCE + 1, 40, 9]
    offsets = np.cumsum([0, *lengths])
    tokens, mask = random.integers(VOCABULARY, size=offsets[-1]), random.random(offsets[-1]) < 0.7
    with h5py.File(write_tokens(tmp_path / "chat.h5", tokens, mask), "a") as file:
        file["document_offsets"] = offsets
    deck = tiny_deck(tmp_path, **{"data.train": tmp_path / "chat.h5", "train.steps": 1})

    def loss(file, *keys):
        return tessera_json("evaluate", deck, f"data.validation={file}", *keys, "--checkpoint", "initial")["loss"]

    alone, scored = [], []
    for start, length in zip(offsets, np.minimum(lengths, SEQUENCE + 1), strict=False):
        file = write_tokens(tmp_path / "one.h5", tokens[start:][:length], mask[start:][:length])
        alone.append(loss(file, f"data.sequence_length={length - 1}"))
        scored.append(mask[start + 1 : start + length].sum())
    assert loss(tmp_path / "chat.h5") == pytest.approx(np.average(alone, weights=scored), rel=1e-6)
    said = tessera("train", deck).stdout
    assert "4 documents; 1 truncated to data.sequence_length + 1 = 18 tokens, which leaves out 22 tokens" in said
    assert "stream" in tessera("train", deck, "data.packing=stream", status=2).stderr


def test_text_beside_conversations_is_scored_whole(tmp_path):
    random = np.random.default_rng(5)
    chat, text = [0, 0, 0, 1, 1], [1] * 60
    masks = [chat, text, text, chat]
    tokens = random.integers(VOCABULARY, size=130)
    with h5py.File(write_tokens(tmp_path / "mixed.h5", tokens, np.concatenate(masks)), "a") as file:
        file["document_offsets"] = np.cumsum([0, *map(len, masks)])
    with h5py.File(write_tokens(tmp_path / "book.h5", random.integers(VOCABULARY, size=500)), "a") as file:
        file["document_offsets"] = [0, 300, 500]
    plain = write_tokens(tmp_path / "plain.h5", random.integers(VOCABULARY, size=100))
    files = [tmp_path / "book.h5", tmp_path / "mixed.h5", plain]
    deck = tiny_deck(tmp_path, **{"data.train": files, "train.steps": None, "train.epochs": 1, "train.batch_size": 2})
    assert "44 samples of text and 2 documents; 0 truncated" in tessera("train", deck, ranks=2).stdout
    assert read_metrics(tmp_path / "run")["scored_targets"].sum() == 499 + (2 + 59 + 59 + 2) + 99


@pytest.mark.parametrize("key", ["data.train", "data.validation"])
def test_data_in_which_nothing_is_scored_is_refused(tmp_path, key):
    late_reply = np.arange(60) % 30 > SEQUENCE
    with h5py.File(write_tokens(tmp_path / "chat.h5", np.ones(60, int), late_reply), "a") as file:
        file["document_offsets"] = [0, 30, 60]
    for file in (tmp_path / "chat.h5", write_tokens(tmp_path / "hidden.h5", np.ones(60, int), np.zeros(60))):
        refusal = tessera("train", tiny_deck(tmp_path), f"{key}={file}", status=2).stderr
        assert f"{key}: no target of {file} is scored" in refusal


def test_uint32_tokens_are_not_read_as_uint16(tmp_path):
    np.arange(400, dtype="<u2").tofile(tmp_path / "a.bin")
    np.arange(400, dtype="<u4").tofile(tmp_path / "b.bin")
    keys = (f"data.train={tmp_path}/*.bin", "data.format=uint16", "data.validation=none")
    assert "b.bin: every second token" in tessera("train", tiny_deck(tmp_path), *keys, status=2).stderr


def test_inspect_reads_other_programs_files_to_their_ends(tmp_path):
    tokens = np.arange(3, 303)
    expected = {"kind": "tokens", "tokens": 300, "smallest_token": 3, "largest_token": 302, "scored": 300}
    assert tessera_json("inspect", write_llmc(tmp_path / "a.bin", tokens)) == expected | {"format": "llmc"}
    prefix = write_megatron(tmp_path / "b", tokens, [1] * 200 + [100])
    documents = {"format": "megatron", "documents": 201, "shortest_document": 1, "longest_document": 100}
    assert tessera_json("inspect", prefix) == expected | documents
    with prefix.with_suffix(".idx").open("r+b") as index:
        index.seek(34 + 4 * 100)
        index.write(b"\2")
    assert "b.idx: is damaged: sequence 100" in tessera("inspect", prefix, status=2).stderr


def test_unwritten_tokens_are_refused_but_a_mask_may_rely_on_its_fill_value(tmp_path):
    deck = tiny_deck(tmp_path, **{"data.validation": None, "train.steps": 1})
    with h5py.File(tmp_path / "part.h5", "w") as file:
        tokens = file.create_dataset("tokens", (4000,), "u2", chunks=(20,))
        tokens[:1020] = tokens[1040:] = 5
        file.create_dataset("loss_mask", (4000,), "u1", chunks=(20,))[:3] = 1
    errors = tessera("train", deck, f"data.train={tmp_path}/part.h5", status=2).stderr
    assert "part.h5: /tokens has a chunk at [1020] that was never written" in errors
    with h5py.File(tmp_path / "part.h5", "a") as file:
        file["tokens"][1020:1040] = 5
    assert tessera_json("inspect", tmp_path / "part.h5")["scored"] == 3


def test_tokens_that_may_be_a_mistake_train_with_a_warning(tmp_path):
    deck = tiny_deck(tmp_path, **{"data.validation": None, "train.steps": 1})
    write_megatron(tmp_path / "pair", np.arange(300) % 7, [300])
    keys = [f"data.train={tmp_path}/pair.bin", "data.format=text", f"run.directory={tmp_path}/text"]
    assert "pair.bin: its Megatron index gives 4 bytes a token" in tessera("train", deck, *keys).stderr


def test_a_filter_that_hdf5_lacks_is_named(tmp_path):
    with h5py.File(tmp_path / "tokens.h5", "w") as file:
        tokens = file.create_dataset("tokens", (50,), "i4", chunks=(50,), compression=32123, allow_unknown_filter=True)
        tokens.id.write_direct_chunk((0,), b"unknown")
    message = tessera("inspect", tmp_path / "tokens.h5", status=2).stderr
    assert "filter 32123" in message
    assert "gzip" in message
