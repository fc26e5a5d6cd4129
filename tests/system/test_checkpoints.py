"""Checkpoints on real ranks, as other tools see them, and the inspect and export commands."""

import ctypes
import json
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

from harness import (
    MPIRUN,
    ROOT,
    TESSERA,
    UNPRIVILEGED,
    checkpoint_path,
    read_metrics,
    read_tensors,
    relative_error,
    tessera,
    tessera_json,
    write_deck,
    write_tokens,
)

EMBEDDING = "transformer.wte.weight"
GROUPS = ["parameters", "optimizer/first_moment", "optimizer/second_moment"]
VOCABULARY, WIDTH = 70001, 16  # The embedding is more than one block.


@pytest.fixture(scope="module")
def original(tmp_path_factory) -> Path:
    """A folder with a deck, and its run of three steps on three ranks. Tests that change it take a copy."""
    folder = tmp_path_factory.mktemp("checkpoints")
    write_tokens(folder / "tokens.h5", np.random.default_rng(1).integers(VOCABULARY, size=200))
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/tokenizer.model").write_bytes(bytes(range(256)))
    (folder / "tokenizer/config.json").write_text('{"eos_token_id": 9}')
    model = {"family": "gpt2", "layers": 1, "width": WIDTH, "heads": 2, "vocab_size": VOCABULARY}
    keys = {
        "run.directory": "run",
        "run.device": "cpu",
        **{f"model.{key}": value for key, value in model.items()},
        "model.tokenizer": "tokenizer",
        "data.train": "tokens.h5",
        "data.sequence_length": 4,
        "train.steps": 3,
        "train.batch_size": 3,
        "optimizer.learning_rate": 0.01,
        "optimizer.schedule": "constant",
        "optimizer.epsilon": 1e-5,
        "checkpoint.every_steps": 1,
    }
    tessera("train", write_deck(folder / "deck.ini", keys), ranks=3, cwd=folder)
    shutil.rmtree(folder / "tokenizer")
    return folder


@pytest.fixture
def folder(original, tmp_path) -> Path:
    return shutil.copytree(original, tmp_path / "copy")


def newest(folder: Path) -> Path:
    return checkpoint_path(folder / "run", 3)


def damage(checkpoint: Path) -> None:
    with h5py.File(checkpoint, "r+") as file:
        file["parameters"][EMBEDDING][-1, -1] += 1


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """BF16 comes back as its bits."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    assert header.pop("__metadata__")["format"] == "pt"
    types = {"F32": "<f4", "BF16": "<u2"}
    return {
        name: np.frombuffer(raw[start:][slice(*entry["data_offsets"])], types[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
    }


@pytest.mark.parametrize("ranks", [2, 5])
def test_uneven_shards_and_failing_ranks(ranks):
    command = [*MPIRUN, "-n", str(ranks), TESSERA.parent / "unit-tests", "[checkpoint][ranks]"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("All tests passed") == ranks


def test_a_save_that_finds_no_room():
    command = [TESSERA.parent / "unit-tests", "[no-room]"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "in 1 test case" in result.stdout


def test_the_file_is_as_documented(original):
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.argtypes, xxh3.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_uint64
    assert sorted(path.name for path in newest(original).parent.iterdir()) == ["step-00000002.h5", "step-00000003.h5"]
    with h5py.File(newest(original)) as file:
        assert dict(file.attrs) == {"format_version": 1, "step": 3, "decay_end": 3, "block_bytes": 4 << 20}
        assert file["parameters"][EMBEDDING].shape == (VOCABULARY, WIDTH)
        assert "lm_head.weight" not in file["parameters"]
        assert all(list(file[group]) == list(file["parameters"]) for group in GROUPS)
        assert f'model.width="{WIDTH}"' in file["run/deck"][...].tobytes().decode().splitlines()
        assert len(file["checksums/parameters"][EMBEDDING]) == 2
        paths = ["/"]
        file.visit(paths.append)
        for path in paths:
            assert h5py.h5g.get_objinfo(file[path].id).mtime == 0, path
            if isinstance(file[path], h5py.Dataset) and not path.startswith("checksums"):
                assert file[path].dtype == (np.float32 if path.startswith(tuple(GROUPS)) else np.uint8)
                assert file[path].chunks is None
                raw = file[path][...].tobytes()
                blocks = [raw[start : start + (4 << 20)] for start in range(0, len(raw), 4 << 20)]
                assert file["checksums"][path][...].tolist() == [xxh3(block, len(block)) for block in blocks], path


def test_saved_on_three_ranks_and_continued_on_two(original, folder):
    newest(folder).unlink()
    tessera("train", "deck.ini", ranks=2, cwd=folder)
    for group in GROUPS:
        continued = read_tensors(newest(folder), group)
        for name, straight in read_tensors(newest(original), group).items():
            assert straight.any()
            assert relative_error(continued[name], straight) < 1e-4, f"{group}/{name}"


def test_another_optimizer_starts_without_moments(folder):
    change = ["optimizer.type=sgd", "optimizer.momentum=0.9", "run.allow_change=optimizer.type,optimizer.momentum"]
    result = tessera("train", "deck.ini", "train.steps=4", *change, ranks=2, cwd=folder)
    assert result.stderr.count("moments start at zero") == 1
    after = checkpoint_path(folder / "run", 4)
    momentum = np.concatenate([values.ravel() for values in read_tensors(after, GROUPS[1]).values()])
    clipped_norm = min(read_metrics(folder / "run")["grad_norm"][-1], 1)
    assert np.linalg.norm(momentum.astype(np.float64)) == pytest.approx(clipped_norm, rel=1e-5)


def test_a_damaged_newest_checkpoint_is_skipped_loudly(original, folder):
    damage(newest(folder))
    damaged = newest(folder).read_bytes()
    result = tessera("train", "deck.ini", ranks=3, cwd=folder)
    assert result.stderr.count(f"step-00000003.h5: /parameters/{EMBEDDING} is damaged") == 1
    assert newest(folder).with_suffix(".h5.damaged").read_bytes() == damaged
    for group in GROUPS:
        np.testing.assert_equal(read_tensors(newest(folder), group), read_tensors(newest(original), group))


def test_a_run_with_no_sound_checkpoint_does_not_start_afresh(folder):
    damage(newest(folder))
    checkpoint_path(folder / "run", 2).write_bytes(b"")
    assert tessera("train", "deck.ini", ranks=2, cwd=folder, status=2).stderr.count("no checkpoint here is sound") == 1
    assert read_metrics(folder / "run")["step"].tolist() == [1, 2, 3]


def test_a_checkpoint_that_cannot_be_opened_is_not_skipped(folder):
    newest(folder).chmod(0)
    for command in (["train", "deck.ini"], ["export", "run", "out"]):
        result = tessera(*command, cwd=folder, status=2, wrapper=UNPRIVILEGED)
        assert "step-00000003.h5: cannot be read: Permission denied" in result.stderr
        assert "damaged" not in result.stderr
    assert read_metrics(folder / "run")["step"].tolist() == [1, 2, 3]


def test_a_newer_format_is_refused_and_not_skipped(folder):
    with h5py.File(newest(folder), "r+") as file:
        file.attrs["format_version"] = 3
    for command in (["train", "deck.ini"], ["inspect", newest(folder)], ["export", "run", "out"]):
        assert "has format_version 3" in tessera(*command, cwd=folder, status=2).stderr


def test_the_first_format_opens_and_continues(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{number} squared is {number**2}. " for number in range(20)))
    run = tmp_path / "run"
    checkpoint_path(run, 3).parent.mkdir(parents=True)
    shutil.copy(ROOT / "tests/data/version-1.h5", checkpoint_path(run, 3))
    assert "best so far       step 3" in tessera("inspect", checkpoint_path(run, 3)).stdout
    tessera("train", ROOT / "tests/data/version-1.ini", "run.directory=run", "run.device=cpu", cwd=tmp_path)
    metrics = read_metrics(run)
    assert metrics["step"].tolist() == [4, 5, 6]
    # What the job that saved the checkpoint went on to compute.
    assert metrics["loss"] == pytest.approx([4.01918631, 3.73525997, 3.77703485], rel=1e-5)


def test_inspect_describes_a_checkpoint(original):
    tensors = read_tensors(newest(original))
    report = tessera_json("inspect", newest(original))
    assert (report["kind"], report["format_version"], report["step"]) == ("checkpoint", 1, 3)
    assert report["tensors"] == {name: list(values.shape) for name, values in tensors.items()}
    assert report["parameters"] == sum(values.size for values in tensors.values())
    assert report["optimizer_state"] == ["first_moment", "second_moment"]
    assert report["plan"] == json.loads((original / "run/plan.json").read_text())
    assert "step 3; every checksum holds" in tessera("inspect", newest(original)).stdout


def test_inspect_names_damage_and_passes_over_additions(folder):
    with h5py.File(newest(folder), "r+") as file:
        file["notes"] = [1, 2, 3]
    tessera("inspect", newest(folder))
    with h5py.File(newest(folder), "r+") as file:
        file[GROUPS[2]][EMBEDDING][-1, 0] = 5
    assert (
        f"second_moment/{EMBEDDING} is damaged: the checksum of block 1"
        in tessera("inspect", newest(folder), status=2).stderr
    )
    with h5py.File(newest(folder), "r+") as file:
        del file["parameters"][EMBEDDING]
    assert f"/parameters/{EMBEDDING} is damaged" in tessera("inspect", newest(folder), status=2).stderr
    newest(folder).write_bytes(newest(folder).read_bytes()[:-1])
    assert "truncated" in tessera("inspect", newest(folder), status=2).stderr
    newest(folder).write_bytes(b"?" + newest(folder).read_bytes()[1:])
    assert "signature is damaged" in tessera("inspect", newest(folder), status=2).stderr
    assert "nothing.h5" in tessera("inspect", folder / "nothing.h5", status=2).stderr


def test_inspect_describes_token_files(tmp_path):
    report = tessera_json("inspect", write_tokens(tmp_path / "tokens.h5", [7, 3, 900, 4], [1, 0, 1, 1]))
    assert report == {
        "kind": "tokens",
        "format": "hdf5",
        "tokens": 4,
        "smallest_token": 3,
        "largest_token": 900,
        "scored": 3,
    }
    raw = tmp_path / "tokens.bin"
    np.array([1, 65535, 2], "<u2").tofile(raw)
    assert "1 to 65535" in tessera("inspect", raw, "--format", "uint16").stdout
    assert "--format" in tessera("inspect", raw, status=2).stderr
    assert "whole number" in tessera("inspect", raw, "--format", "uint32", status=2).stderr
    assert "one of auto, text" in tessera("inspect", raw, "--format", "npy", status=2).stderr


def test_export_holds_the_weights_and_the_tokenizer(original, tmp_path):
    weights = read_tensors(newest(original))
    tessera("export", original / "run", tmp_path, ranks=2)
    np.testing.assert_equal(read_safetensors(tmp_path / "model.safetensors"), weights)
    assert (tmp_path / "tokenizer.model").read_bytes() == bytes(range(256))
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["n_embd"], config["eos_token_id"], config["bos_token_id"], config["resid_pdrop"]) == (
        WIDTH,
        9,
        None,
        0,
    )

    tessera("export", newest(original), tmp_path, "--dtype", "bf16")
    for name, bits in read_safetensors(tmp_path / "model.safetensors").items():
        fraction, exponent = np.frexp(weights[name])
        nearest = np.ldexp(np.rint(fraction * 256) / 256, exponent)
        np.testing.assert_equal((bits.astype(np.uint32) << 16).view(np.float32), nearest)


@pytest.mark.parametrize("source", ["export", "run/checkpoints/step-00000003.h5"])
def test_init_from_on_three_ranks_takes_the_weights_only(folder, source):
    tessera("export", "run", "export", cwd=folder)
    overrides = [f"model.init_from={source}", "model.tokenizer=none", "run.directory=next"]
    # The only step of a cosine schedule has a learning rate of 0.
    tessera("train", "deck.ini", *overrides, "train.steps=1", "optimizer.schedule=cosine", ranks=3, cwd=folder)
    start = checkpoint_path(folder / "next", 1)
    np.testing.assert_equal(read_tensors(start), read_tensors(newest(folder)))
    # Moments that began at 0 hold just one gradient: (1 - beta1) g and (1 - beta2) g^2.
    first, second = (read_tensors(start, group)[EMBEDDING] for group in GROUPS[1:])
    assert relative_error((first / 0.1) ** 2, second / 0.05) < 1e-5
    assert read_tensors(start, "model_files")["tokenizer.model"].tobytes() == bytes(range(256))


def test_export_refuses_what_it_cannot_do(folder):
    def refusal(*arguments: object) -> str:
        return tessera("export", *arguments, cwd=folder, status=2, wrapper=UNPRIVILEGED).stderr

    (folder / "locked").mkdir(mode=0o555)
    assert "Permission denied" in refusal("run", "locked")
    assert "fp32 or bf16" in refusal("run", "out", "--dtype", "fp16")
    assert "name a run directory" in refusal("run/checkpoints", "out")
    assert "not a Tessera checkpoint" in refusal("tokens.h5", "out")
    assert "cannot create" in refusal("run", "deck.ini")
    (folder / "theirs").mkdir()
    (folder / "theirs/config.json").write_text("{}")
    assert "not from a Tessera export" in refusal("run", "theirs")
    assert [(path.name, path.read_text()) for path in (folder / "theirs").iterdir()] == [("config.json", "{}")]
    damage(newest(folder))
    assert "is damaged" in refusal(newest(folder), "out")
    assert "such as run/checkpoints/step-00000002.h5" in refusal("run", "out")
