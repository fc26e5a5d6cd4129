"""A network's HDF5 files as h5py writes them, and the scripts that prepare such files."""

import gzip
import struct
import subprocess
import sys

import h5py
import numpy as np
import pytest

import prepare_heat
from harness import ROOT, checkpoint_path, read_metrics, tessera, tessera_json, write_deck

TYPES = ["?", "i1", "u1", "<i2", ">u2", ">i4", "<u4", ">i8", "<u8", "<f2", ">f2", "<f4", ">f4", "<f8", ">f8", "g"]


def write_samples(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


def network_deck(folder, **keys):
    base = {
        "run.directory": folder / "run",
        "run.device": "cpu",
        "run.threads": 1,
        "model.family": "network",
        "model.loss": "mse",
        "layer.mix.type": "conv2d",
        "layer.mix.channels": 1,
        "layer.mix.kernel": 1,
        "data.train": folder / "train-*.h5",
        "train.steps": 3,
        "train.batch_size": 6,
    }
    return write_deck(folder / "deck.ini", base | keys)


def run_script(name, *arguments):
    return subprocess.run([sys.executable, ROOT / "scripts" / name, *arguments], capture_output=True, text=True)


def test_inspect_finds_the_extremes_of_every_type(tmp_path):
    datasets = {"bool": np.array([False, True]), "subnormal": np.array([-(2.0**-24), 2.0**-15], ">f2")}
    for kind in map(np.dtype, TYPES[1:-1]):
        limits = np.finfo(kind) if kind.kind == "f" else np.iinfo(kind)
        datasets[f"types/{kind.str}"] = np.array([limits.min, limits.max], kind)
    datasets["enum"] = np.array([-3, 300], h5py.enum_dtype({"low": -3, "high": 300}, basetype=">i2"))
    report = tessera_json("inspect", write_samples(tmp_path / "a.h5", **datasets, title="text", step=0.5))
    assert (report["kind"], report["samples"], report["not_read"]) == ("samples", 2, ["/step", "/title"])
    for name, values in datasets.items():
        found = report["datasets"][f"/{name}"]
        assert [found["smallest"], found["largest"]] == values.astype(float).tolist(), name
        assert found["type"] == ("enum" if name == "enum" else values.dtype.name)


def test_inspect_names_what_is_wrong_with_samples(tmp_path):
    inputs = np.zeros((5, 2, 3), np.float16)
    inputs[3, 1, 2] = np.nan
    file = write_samples(tmp_path / "a.h5", inputs=inputs, targets=np.ones(5), waves=np.ones(5, complex))
    assert "a.h5: /inputs[3, 1, 2] is NaN" in tessera("inspect", file, status=2).stderr
    assert "float64 [5], from 1 to 1" in tessera("inspect", file, "--datasets", "targets").stdout
    assert "neither real numbers" in tessera("inspect", file, "--datasets", "targets, waves", status=2).stderr
    write_samples(file, inputs=np.ones(4), targets=np.ones(5))
    assert "/inputs has 4 samples but /targets has 5" in tessera("inspect", file, status=2).stderr


@pytest.mark.parametrize("damage", [b"\x1f", b"\x03abcd", b"\x00a\x20\x05", b"\x00a\xe0"])
def test_a_damaged_lzf_chunk_is_refused(tmp_path, damage):
    with h5py.File(tmp_path / "a.h5", "w") as opened:
        opened.create_dataset("inputs", (50, 50), "f4", chunks=(50, 50), compression="lzf").id.write_direct_chunk(
            (0, 0), damage
        )
    assert "a.h5: /inputs cannot be read" in tessera("inspect", tmp_path / "a.h5", status=2).stderr


def test_a_virtual_dataset_needs_its_sources(tmp_path):
    layout = h5py.VirtualLayout((4, 3), "f4")
    for part in range(2):
        write_samples(tmp_path / f"{part}.h5", x=np.full((2, 3), part + 5.0))
        layout[2 * part : 2 * part + 2] = h5py.VirtualSource(f"{part}.h5", "x", (2, 3))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("inputs", layout)
    assert "from 5 to 6" in tessera("inspect", tmp_path / "all.h5").stdout
    write_samples(tmp_path / "1.h5", y=np.ones((2, 3)))
    assert "1.h5 has no dataset x" in tessera("inspect", tmp_path / "all.h5", status=2).stderr
    (tmp_path / "1.h5").unlink()
    assert "its source 1.h5 does not exist" in tessera("inspect", tmp_path / "all.h5", status=2).stderr


def test_a_virtual_dataset_may_draw_on_its_own_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        layout = h5py.VirtualLayout((4,), "f8")
        layout[:] = h5py.VirtualSource(file.create_dataset("x", data=np.arange(4.0)))
        file.create_virtual_dataset("inputs", layout)
    assert tessera_json("inspect", tmp_path / "a.h5")["datasets"]["/inputs"]["largest"] == 3


def test_the_same_samples_however_stored_give_the_same_run(tmp_path):
    random = np.random.default_rng(1)
    inputs, targets = random.integers(2, size=(len(TYPES), 2, 3, 4)), random.integers(2, size=(len(TYPES), 1, 3, 4))
    write_samples(tmp_path / "whole.h5", inputs=inputs.astype("f4"), targets=targets.astype("f4"))
    for index, kind in enumerate(TYPES):
        with h5py.File(tmp_path / f"train-{index:02}.h5", "w") as file:
            for name, values in {"inputs": inputs, "targets": targets}.items():
                stored = values[index : index + 1].transpose(0, 2, 3, 1).astype(kind)
                file.create_dataset(name, data=stored, compression="gzip" if index % 2 else None)
    deck = network_deck(tmp_path, **{"data.normalize": "both"})
    tessera("train", deck, "data.channel_axis=last")
    tessera("train", deck, f"data.train={tmp_path / 'whole.h5'}", f"run.directory={tmp_path / 'whole'}")
    assert read_metrics(tmp_path / "run")["loss"].tolist() == read_metrics(tmp_path / "whole")["loss"].tolist()


def test_normalisation_is_numpys_on_any_number_of_ranks(tmp_path):
    random = np.random.default_rng(2)
    field, knob = 1e9 + 1e-3 * random.standard_normal((5000, 3, 4)), random.lognormal(size=5000)
    for index, rows in enumerate(np.split(np.arange(5000), [1, 3001])):
        write_samples(tmp_path / f"train-{index}.h5", field=field[rows], knob=knob[rows], targets=field[rows] * 1e-30)
    keys = {"data.inputs": ["field", "knob"], "data.channel_axis": "none", "data.normalize": "both"}
    found = []
    for ranks in (None, 3):
        run = tmp_path / f"run-{ranks}"
        tessera("train", network_deck(tmp_path, **keys), f"run.directory={run}", ranks=ranks)
        found.append(tessera_json("inspect", checkpoint_path(run, 3))["normalization"])
    assert found[0] == found[1]
    for scale, values in zip(found[0]["inputs"] + found[0]["targets"], [field, knob, field * 1e-30], strict=True):
        assert scale["mean"] == pytest.approx(values.mean(), rel=1e-14, abs=0)
        assert scale["deviation"] == pytest.approx((values - values.flat[0]).std(), rel=1e-12, abs=0)


def test_prepare_fashion_mnist(tmp_path):
    images = np.random.default_rng(3).integers(256, size=(3, 28, 28), dtype=np.uint8)
    for prefix, count in {"train": 3, "t10k": 2}.items():
        for name, values in {"images-idx3": images[:count], "labels-idx1": images[:count, 0, 0] % 10}.items():
            header = bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape)
            (tmp_path / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))
    assert run_script("prepare_fashion_mnist.py", tmp_path / "out", "--source", tmp_path).returncode == 0
    with h5py.File(tmp_path / "out/test.h5") as file:
        assert np.array_equal(file["inputs"], images[:2, np.newaxis])
        assert np.array_equal(file["targets"], images[:2, 0, 0] % 10)
    options = ["--source", tmp_path, "--rgb", "--scale=2", "--train=1"]
    assert run_script("prepare_fashion_mnist.py", tmp_path / "rgb", *options).returncode == 0
    for name, count in {"train.h5": 1, "test.h5": 2}.items():
        with h5py.File(tmp_path / "rgb" / name) as file:
            assert np.array_equal(file["inputs"], np.kron(images[:count, np.newaxis], np.ones((3, 2, 2))))
            assert np.array_equal(file["targets"], images[:count, 0, 0] % 10)
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(b"junk")
    result = run_script("prepare_fashion_mnist.py", tmp_path / "out", "--source", tmp_path)
    assert (result.returncode, "train-labels" in result.stderr) == (2, True)


def test_prepare_heat_balances_every_cell(tmp_path):
    size = 12
    assert run_script("prepare_heat.py", tmp_path, "--train=33", "--test=1", f"--size={size}").returncode == 0
    with h5py.File(tmp_path / "train.h5") as file, h5py.File(tmp_path / "test.h5") as test:
        assert not np.array_equal(file["source"][0], test["source"][0])
        conductivity, source = file["conductivity"][32].astype(float), file["source"][32]
        rise = file["temperature"][32].astype(float) - file["ambient"][32]
    for i, j in np.ndindex(size, size):
        lost = prepare_heat.LOSS * rise[i, j]
        for other in [(i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)]:
            inside = min(other) >= 0 and max(other) < size
            resistance = 0.5 / conductivity[i, j] + (0.5 / conductivity[other] if inside else 0)
            lost += (rise[i, j] - (rise[other] if inside else 0)) / resistance * (size / prepare_heat.SIDE) ** 2
        assert lost == pytest.approx(source[i, j], rel=1e-3)
