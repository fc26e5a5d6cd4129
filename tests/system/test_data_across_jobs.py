"""A later job has the data that the run began with, and goes on where the last one stopped."""

import ctypes
import os

import h5py
import numpy as np
import pytest

from harness import checkpoint_path, finish, read_metrics, read_summary, tessera, write_tokens
from live_jobs import ENDLESS, assert_same_run, finish_and_compare, logged_steps, running, saved_steps, wait_until
from tiny_runs import SEQUENCE, VOCABULARY, tiny_deck


def as_first_released(checkpoint, deck_edit=(b"", b"")):
    """Takes out what the first writer of format 1 did not store."""
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.argtypes, xxh3.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_uint64
    with h5py.File(checkpoint, "a") as file:
        for name in {"data_position", "data_hashes", "held_out", "loss_trend"} & set(file["run"]):
            del file[f"run/{name}"], file[f"checksums/run/{name}"]
        deck = file["run/deck"][...].tobytes().replace(*deck_edit)
        file["run/deck"][...] = np.frombuffer(deck, np.uint8)
        file["checksums/run/deck"][0] = xxh3(deck, len(deck))


def random_tokens(count, seed):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count)


@pytest.mark.parametrize(("first", "second", "released"), [(4, 1, False), (2, 6, False), (4, 2, True)])
def test_a_new_batch_size_takes_each_sample_once(tmp_path, first, second, released):
    scored = np.arange(1, 17)  # Sample i is known by its i + 1 scored targets.
    mask = np.concatenate([[0], *(np.arange(SEQUENCE) < count for count in scored)])
    data = write_tokens(tmp_path / "counted.h5", random_tokens(mask.size, 1), mask)
    deck = tiny_deck(tmp_path, **{"data.train": data, "train.steps": None, "train.epochs": 1})
    tessera("train", deck, "train.batch_size=1", f"run.directory={tmp_path}/singly")
    order = read_metrics(tmp_path / "singly")["scored_targets"]
    assert sorted(order) == scored.tolist()

    for _ in range(2):
        tessera("train", deck, f"train.batch_size={first}", "run.time_limit=0.001s", status=75)
    if released:
        as_first_released(checkpoint_path(tmp_path / "run", 2))
    changed = (f"train.batch_size={second}", "run.allow_change=train.batch_size")
    tessera("train", deck, *changed, "run.time_limit=0.001s", status=75, ranks=2)
    tessera("train", deck, *changed)
    metrics = read_metrics(tmp_path / "run")
    batches = np.add.reduceat(order, [0, first, *range(2 * first, 16, second)])
    assert metrics["scored_targets"].tolist() == batches.tolist()
    assert (metrics["learning_rate"] == 0).tolist() == [False] * (batches.size - 1) + [True]


def test_a_new_sequence_length_keeps_the_share_of_the_epoch_that_is_done(tmp_path):
    data = write_tokens(tmp_path / "even.h5", random_tokens(16 * 12 + 1, 1))
    keys = {"data.train": data, "data.sequence_length": 16, "train.steps": None, "train.batch_size": 3}
    deck = tiny_deck(tmp_path, **keys, **{"train.epochs": 1})
    tessera("train", deck, "train.epochs=0.5")
    tessera("train", deck, "data.sequence_length=8", "run.allow_change=data.sequence_length")
    assert read_metrics(tmp_path / "run")["scored_targets"].tolist() == [48] * 2 + [24] * 4


def test_a_change_to_any_of_many_files_is_found(tmp_path):
    files, size = 600, 12000
    tokens = random_tokens(files * size, 2).astype("<u2").reshape(files, size)
    for number, part in enumerate(tokens):
        part.tofile(tmp_path / f"{number:03}.bin")
    keys = {"data.train": tmp_path / "*.bin", "data.format": "uint16", "data.validation": None, "train.steps": 1}
    deck = tiny_deck(tmp_path, **keys)
    tessera("train", deck, ranks=2)
    for number in range(300, 305):  # The fingerprint of the whole reads only some of these.
        file = tmp_path / f"{number}.bin"
        np.ones(size, "<u2").tofile(file)
        assert f"(in {file})" in tessera("train", deck, status=2).stderr
        tokens[number].tofile(file)
    tokens.tofile(tmp_path / "joined")
    tessera("train", deck, f"data.train={tmp_path}/joined", "train.steps=2")


def test_a_change_to_any_source_of_a_virtual_dataset_is_found(tmp_path):
    sources, size = 600, 12000
    layout = h5py.VirtualLayout((sources * size,), "u1")
    with h5py.File(tmp_path / "sources.h5", "w") as file:
        for number in range(sources):
            file[str(number)] = random_tokens(size, number).astype("u1")
            layout[number * size : (number + 1) * size] = h5py.VirtualSource(file[str(number)])
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("tokens", layout)
    deck = tiny_deck(tmp_path, **{"data.train": tmp_path / "all.h5", "train.steps": 1})
    tessera("train", deck)
    with h5py.File(tmp_path / "sources.h5", "a") as file:
        for number in range(300, 305):  # The fingerprint of the whole reads only some of these.
            file[str(number)][...] = 1
    assert "all.h5 and 4 more places" in tessera("train", deck, status=2).stderr


def test_a_small_edit_to_a_large_file_stops_the_job(tmp_path):
    file, run = tmp_path / "large.bin", tmp_path / "run"
    with file.open("wb") as stream:
        stream.truncate(1 << 28)
    deck = tiny_deck(tmp_path, **ENDLESS, **{"data.train": file, "data.format": "uint32", "data.validation": None})
    with running("train", deck) as job, file.open("r+b", buffering=0) as stream:
        wait_until(lambda: logged_steps(run) > 0, job)
        stream.seek(100000)
        stream.write(b"\1")
        assert "large.bin: was rewritten" in finish(job, status=2).stderr
    assert saved_steps(run) == [logged_steps(run)]


@pytest.mark.parametrize("name", ["train.h5", "validation.h5"])
def test_a_file_may_be_touched_during_a_job_but_not_rewritten(tmp_path, name):
    deck, run, file = tiny_deck(tmp_path, **ENDLESS, **{"train.evaluate_every": 2}), tmp_path / "run", tmp_path / name
    original = file.read_bytes()
    with h5py.File(file) as opened:
        tokens = opened["tokens"].id.get_offset()
    with running("train", deck, ranks=2) as job:
        wait_until(lambda: logged_steps(run) > 0, job)
        os.utime(file)
        touched_at = logged_steps(run)
        wait_until(lambda: logged_steps(run) > touched_at + 6, job)
        with file.open("r+b") as stream:
            stream.seek(tokens)
            stream.write(bytes(800))
        result = finish(job, status=2)
    assert f"{file}: was rewritten after the job began" in result.stderr
    assert saved_steps(run) == [read_summary(run)["step"]]
    file.write_bytes(original)
    if name == "train.h5":  # A step whose validation failed has a gap in its row.
        finish_and_compare(deck, run, ranks=2)


def test_a_training_pattern_leaves_out_validation_files(tmp_path):
    (tmp_path / "data").mkdir()
    a, b, c = (write_tokens(tmp_path / f"data/{name}.h5", random_tokens(200, ord(name))) for name in "abc")
    (tmp_path / "link.h5").symlink_to(b)
    keys = {"data.train": tmp_path / "data/*.h5", "data.validation": tmp_path / "link.h5", "optimizer.decay_end": 5}
    deck = tiny_deck(tmp_path, **keys)
    assert f"held out for validation, though data.train matches: {b}" in tessera("train", deck, "train.steps=1").stdout
    for steps in (2, 5):
        tessera("train", deck, f"train.steps={steps}", "data.validation=none")
    assert f"has trained on {c}" in tessera("train", deck, f"data.validation={c}").stderr
    tessera("train", deck, f"data.train={a},{c}", f"run.directory={tmp_path}/named")
    assert read_metrics(tmp_path / "run")["loss"].tolist() == read_metrics(tmp_path / "named")["loss"].tolist()

    both = ("train", deck, f"run.directory={tmp_path}/both")
    assert "600 tokens" in tessera(*both, f"data.train={a},{b},{c}", "train.steps=1").stdout
    as_first_released(checkpoint_path(tmp_path / "both", 1))
    result = tessera(*both)
    assert ("600 tokens" in result.stdout, f"has trained on {b}" in result.stderr) == (True, True)
    nothing_left = (f"data.validation={tmp_path}/data/?.h5", f"run.directory={tmp_path}/none")
    assert "nothing is left to train on" in tessera("train", deck, *nothing_left, status=2).stderr


@pytest.mark.parametrize("text_file", [False, True])
def test_a_run_that_began_with_truncated_text_keeps_its_samples(tmp_path, text_file):
    files = [write_tokens(tmp_path / "chat.h5", random_tokens(200, 1), np.arange(200) > 3)]
    files += [write_tokens(tmp_path / "text.h5", random_tokens(200, 2))] * text_file
    for path in files:
        with h5py.File(path, "a") as file:
            file["document_offsets"] = [0, 10, 100, 150, 200]
    deck = tiny_deck(tmp_path, **{"data.train": files, "data.validation": None, "optimizer.schedule": "constant"})
    tessera("train", deck, "data.packing=documents", f"run.directory={tmp_path}/straight")
    tessera("train", deck, "data.packing=documents", "train.steps=1")
    as_first_released(checkpoint_path(tmp_path / "run", 1), (b'packing="documents"', b'packing="auto"     '))
    for steps in (3, 5):
        advice = tessera("train", deck, f"train.steps={steps}").stderr.split()[-1]
    assert_same_run(tmp_path / "run", tmp_path / "straight", 5)
    assert "samples of text" in tessera("train", deck, "train.steps=6", advice).stdout
    assert "samples of text" in tessera("train", deck, "train.steps=7").stdout
