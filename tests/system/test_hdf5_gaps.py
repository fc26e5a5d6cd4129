"""Wherever HDF5 would answer with zeros, Tessera gives the stored values or refuses."""

import fcntl

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

from harness import read_metrics, tessera, tessera_json, write_tokens
from stored_values import predict_inputs, refusal, values_read, write_dataset
from tiny_runs import VOCABULARY, tiny_deck

VALUES = np.arange(1, 37, dtype="f4").reshape(12, 3)
FEW_DESCRIPTORS = ["prlimit", "--nofile=64:64"]


def write_virtual(path, parts, shape=VALUES.shape, name="x", kind="f4", fill=None):
    """Each part is an index into the virtual dataset, and a source."""
    layout = h5py.VirtualLayout(shape, kind)
    for index, source in parts:
        layout[index] = source
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset(name, layout, fillvalue=fill)
    return path


def source(path, values, **attributes):
    return h5py.VirtualSource(write_dataset(path, values, **attributes).name, "x", np.shape(values))


def halves(folder):
    parts = [(np.s_[:6], source(folder / "a.h5", VALUES[:6])), (np.s_[6:], source(folder / "b.h5", VALUES[6:]))]
    return write_virtual(folder / "all.h5", parts)


def unlimited_rows(start, stride, block):
    space = h5s.create_simple((0, 3), (h5s.UNLIMITED, 3))
    space.select_hyperslab((start, 0), (h5s.UNLIMITED, 1), (stride, 1), (block, 3))
    return space


def write_unlimited(path, mappings):
    creation = h5p.create(h5p.DATASET_CREATE)
    for in_virtual, name, in_source in mappings:
        creation.set_virtual(in_virtual, name.encode(), b"x", in_source)
    with h5py.File(path, "w") as file:
        h5d.create(file.id, b"x", h5t.IEEE_F32LE, h5s.create_simple((0, 3), (h5s.UNLIMITED, 3)), creation)
    return path


def test_sources_may_be_strided_nested_overlaid_and_packed(tmp_path):
    wide = source(tmp_path / "wide.h5", np.pad(VALUES[:, :2], ((2, 1), (1, 0))))
    inner = write_virtual(tmp_path / "inner.h5", [(np.s_[k::2], wide[2 + k : 14 : 2, 1:]) for k in (0, 1)], (12, 2))
    packed = source(tmp_path / "100%.h5", (VALUES[:, 2] * 2 - 200).astype("i2"), scale_factor=0.5, add_offset=100.0)
    packed.path = "100%%.h5"
    parts = [
        (np.s_[:, :2], h5py.VirtualSource(inner.name, "x", (12, 2))),
        (np.s_[:5, 2], source(tmp_path / "hidden.h5", np.zeros(5))),
        (np.s_[:, 2], packed),
    ]
    assert np.array_equal(values_read(write_virtual(tmp_path / "all.h5", parts)), VALUES)


def test_packing_that_a_virtual_dataset_repeats_is_applied_once(tmp_path):
    file = write_virtual(tmp_path / "all.h5", [(np.s_[:], source(tmp_path / "a.h5", VALUES, scale_factor=2))])
    with h5py.File(file, "a") as opened:
        opened["x"].attrs["scale_factor"] = 2
    assert np.array_equal(values_read(file), 2 * VALUES)
    with h5py.File(file, "a") as opened:
        opened["x"].attrs["scale_factor"] = 3
    assert "a.h5: x has another scale_factor" in refusal(file)


def test_tokens_may_have_more_sources_than_descriptors(tmp_path):
    tokens = np.random.default_rng(5).integers(1, VOCABULARY, size=900)
    parts = [(np.s_[at : at + 9], source(tmp_path / f"{at}.h5", tokens[at : at + 9])) for at in range(0, 900, 9)]
    files = [write_virtual(tmp_path / "all.h5", parts, (900,), "tokens", "i4"), write_tokens(tmp_path / "t.h5", tokens)]
    deck = tiny_deck(tmp_path, **{"data.validation": None, "train.steps": 2})
    for file in files:
        tessera("train", deck, f"data.train={file}", f"run.directory={file}.run", wrapper=FEW_DESCRIPTORS)
    assert (
        read_metrics(tmp_path / "all.h5.run")["loss"].tolist() == read_metrics(tmp_path / "t.h5.run")["loss"].tolist()
    )


def test_locked_sources_and_links_are_read(tmp_path):
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["x"] = h5py.ExternalLink("b.h5", "x")
    virtual = halves(tmp_path)
    with (tmp_path / "b.h5").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert np.array_equal(values_read(virtual), VALUES)
        assert np.array_equal(values_read(tmp_path / "link.h5"), VALUES[6:])


def test_sources_are_looked_for_under_the_prefix(tmp_path):
    file, prefix = halves(tmp_path), {"HDF5_VDS_PREFIX": "/nowhere:${ORIGIN}/moved"}
    (tmp_path / "moved").mkdir()
    moved = (tmp_path / "b.h5").rename(tmp_path / "moved/b.h5")
    assert np.array_equal(values_read(file, env=prefix), VALUES)
    moved.write_bytes(moved.read_bytes()[:-1])
    assert "b.h5: cannot be read as HDF5" in refusal(file, env=prefix)
    moved.unlink()
    assert "its source b.h5 does not exist" in refusal(file, env=prefix)


@pytest.mark.parametrize("index", [np.s_[...], np.s_[2:]])
def test_a_source_may_grow_but_not_shrink(tmp_path, index):
    mapped = h5py.VirtualSource("a.h5", "x", (8, 3))
    file = write_virtual(
        tmp_path / "all.h5", [(np.s_[:], mapped if index is ... else mapped[index])], VALUES[:8][index].shape
    )
    write_dataset(tmp_path / "a.h5", VALUES)
    assert np.array_equal(values_read(file), VALUES[:8][index])
    (tmp_path / "a.h5").unlink()
    write_dataset(tmp_path / "a.h5", VALUES[:7])
    assert "its source a.h5: x has shape [7, 3]" in refusal(file)


def test_faults_behind_a_nested_virtual_dataset_are_found(tmp_path):
    outer = write_virtual(tmp_path / "outer.h5", [(np.s_[:], h5py.VirtualSource(halves(tmp_path), "x", (12, 3)))])
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("x", (6, 3), "f4", chunks=(2, 3))[:4] = 1
    assert "b.h5: x has a chunk at [4, 0] that was never written" in refusal(outer)
    (tmp_path / "b.h5").unlink()
    assert "its source b.h5 does not exist" in refusal(outer)
    write_virtual(tmp_path / "b.h5", [(np.s_[:], h5py.VirtualSource("outer.h5", "x", (12, 3))[6:])], (6, 3))
    assert "its own source" in refusal(outer)


def test_a_fill_value_pads_a_sample_but_does_not_stand_for_one(tmp_path):
    part = source(tmp_path / "a.h5", VALUES)
    padded = write_virtual(tmp_path / "padded.h5", [(np.s_[:, :2], part[:, :2])], fill=7)
    assert np.array_equal(values_read(padded), np.where([1, 1, 0], VALUES, 7))
    assert "only 24 of its 36" in refusal(write_virtual(tmp_path / "narrow.h5", [(np.s_[:, :2], part[:, :2])]))
    assert "covers its row 1" in refusal(write_virtual(tmp_path / "odd.h5", [(np.s_[::2], part[::2])], fill=7))
    twice = write_virtual(tmp_path / "twice.h5", [(np.s_[:, :2], part[:, :2])] * 2)
    assert "/x[0, 2] is missing (no source" in refusal(twice)


def test_a_numbered_series_must_have_no_gap(tmp_path):
    for number in range(4):
        write_dataset(tmp_path / f"part-{number}.h5", VALUES[3 * number :][:3])
    file = write_unlimited(tmp_path / "all.h5", [(unlimited_rows(0, 3, 3), "part-%b.h5", h5s.create_simple((3, 3)))])
    assert np.array_equal(values_read(file), VALUES)
    (tmp_path / "part-2.h5").unlink()
    assert "its source part-2.h5 does not exist" in refusal(file)
    (tmp_path / "part-0.h5").unlink()
    assert "its source part-0.h5 does not exist" in refusal(file)


def test_unlimited_sources_end_where_their_data_does(tmp_path):
    values = np.arange(3 * 299, dtype="f4").reshape(-1, 3)
    for number in range(75):
        write_dataset(tmp_path / f"{number}.h5", values[np.arange(299) // 2 % 75 == number])
    mappings = [(unlimited_rows(2 * number, 150, 2), f"{number}.h5", unlimited_rows(0, 1, 1)) for number in range(75)]
    file = write_unlimited(tmp_path / "all.h5", mappings)
    assert np.array_equal(values_read(file, wrapper=FEW_DESCRIPTORS), values)
    (tmp_path / "1.h5").unlink()
    write_dataset(tmp_path / "1.h5", values[:3])
    assert "covers its row 153" in refusal(file)


@pytest.mark.parametrize("version", ["earliest", "v110"])
@pytest.mark.parametrize(
    ("options", "meant"), [({}, 0), ({"fillvalue": 0}, 1), ({"fillvalue": 1, "fill_time": "never"}, 0)]
)
def test_an_unwritten_chunk_needs_a_fill_value(tmp_path, version, options, meant):
    with h5py.File(tmp_path / "a.h5", "w", libver=(version, "v110")) as file:
        dataset = file.create_dataset("x", (100, 3), "f4", chunks=(1, 2), maxshape=(None, 3), **options)
        dataset[:, :2] = dataset[:41] = dataset[42:] = 5
    if meant:
        assert np.argwhere(values_read(tmp_path / "a.h5") != 5).tolist() == [[41, 2]]
        assert tessera_json("inspect", tmp_path / "a.h5")["datasets"]["/x"]["missing_chunks"] == 1
    else:
        assert "a.h5: x has a chunk at [41, 2] that was never written" in predict_inputs(tmp_path / "a.h5", 2)


def test_the_fill_value_that_netcdf_sets_is_not_meant(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.attrs["_NCProperties"] = "version=2"
        file.create_dataset("x", (4, 3), "u1", chunks=(1, 3), fillvalue=255)[:3] = 1
    assert "chunk at [3, 0] that was never written" in refusal(tmp_path / "a.nc")


def test_chunks_beyond_those_counted_at_the_start_are_checked_when_read(tmp_path):
    size = 5_000_000
    with h5py.File(tmp_path / "a.h5", "w") as file:
        tokens = file.create_dataset("tokens", (size,), "u1", chunks=(1,))
        tokens[:3] = tokens[size // 16 - 1 :: size // 16] = 1
    assert "chunk at [3] that was never written" in refusal(tmp_path / "a.h5")


def test_an_external_raw_file_must_be_whole(tmp_path):
    raw, prefix = tmp_path / "x.raw", {"HDF5_EXTFILE_PREFIX": "${ORIGIN}"}
    raw.write_bytes(b"head" + VALUES.tobytes())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", VALUES.shape, "f4", external=[("x.raw", 4, h5py.h5f.UNLIMITED)])
    assert np.array_equal(values_read(tmp_path / "a.h5", env=prefix), VALUES)
    raw.write_bytes(raw.read_bytes()[:-4])
    assert "x.raw, which has 144 bytes and needs 148" in refusal(tmp_path / "a.h5", cwd=tmp_path)
