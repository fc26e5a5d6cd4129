"""The attributes by which netCDF packs values and marks them as missing."""

import json

import h5py
import numpy as np
import pytest

from harness import checkpoint_path, tessera, tessera_json, write_deck
from stored_values import predict_inputs, refusal, values_read, write_dataset

COUNTS = np.array([[-32000, -1, 0], [1, 77, 32000]], "i2")


def as_netcdf(path):
    with h5py.File(path, "a") as file:
        file.attrs["_NCProperties"] = np.bytes_("version=2")
    return path


def extremes(path):
    found = tessera_json("inspect", path)["datasets"]["/x"]
    return [found["smallest"], found["largest"]]


def test_each_file_is_unpacked_by_its_own_attributes(tmp_path):
    small = np.array([[-128, -2, 127]], "i1")
    files = [
        (COUNTS, {"scale_factor": [0.001], "add_offset": [270.0]}, COUNTS * 0.001 + 270),
        (COUNTS.astype(">i4"), {"scale_factor": np.float32(-0.5), "add_offset": 20000}, COUNTS * -0.5 + 20000),
        (COUNTS, {"add_offset": "4e4"}, COUNTS + 4e4),
        (small, {"_Unsigned": np.bytes_("true"), "scale_factor": 2, "_FillValue": np.int8(-1)}, [[256, 508, 254]]),
        (small.view("u1"), {"_Unsigned": "false", "add_offset": 200}, [[72, 198, 327]]),
        (np.ones((1, 3)), {}, [[1, 1, 1]]),
    ]
    for index, (stored, attributes, _) in enumerate(files):
        write_dataset(tmp_path / f"{index}.nc", stored, **attributes)
    assert np.array_equal(values_read(tmp_path / "*.nc"), np.vstack([meant for *_, meant in files]).astype("f4"))
    assert "int16 [2, 3], unpacked from 238 to 302" in tessera("inspect", tmp_path / "0.nc").stdout


@pytest.mark.parametrize(
    ("kind", "marked", "attributes", "cause"),
    [
        ("f4", -9999, {"_FillValue": np.float32([-9999])}, "_FillValue"),
        ("f4", 1e20, {"missing_value": [-1, 1e20]}, "missing_value"),
        ("f2", -99.9, {"missing_value": "-99.9f"}, "missing_value"),
        ("i1", -1, {"_FillValue": np.int8(-1), "_Unsigned": "true"}, "_FillValue"),
        ("i2", -32767, {"_FillValue": np.int16(-32767), "scale_factor": 0.5}, "_FillValue"),
        ("i2", -32767, {"missing_value": np.int16(9)}, "default fill"),
        ("u4", 2**32 - 1, {}, "default fill"),
        ("i8", 2 - 2**63, {}, "default fill"),
        ("f8", 9.969209968386869e36, {}, "default fill"),
        ("f4", 0.5, {"valid_min": 1}, "valid_min"),
        ("u1", 7, {"valid_max": np.uint8(6)}, "valid_max"),
        ("i2", 7, {"valid_range": np.int16([1, 6]), "scale_factor": 0.5}, "valid_range"),
        ("i2", 7, {"valid_range": np.float32([0.5, 3]), "scale_factor": 0.5}, "valid_range"),
    ],
)
def test_a_missing_value_is_counted_and_left_out_of_the_range(tmp_path, kind, marked, attributes, cause):
    file = write_dataset(tmp_path / "a.nc", np.array([[1, 2, 3], [4, marked, 6]], kind), **attributes)
    found, scale = tessera_json("inspect", as_netcdf(file))["datasets"]["/x"], attributes.get("scale_factor", 1)
    assert found["missing_values"] == 1
    assert extremes(file) == pytest.approx([scale, 6 * scale])
    # These weights come with no mean to put in its place.
    errors = predict_inputs(file, 2)
    assert "x[1, 1] is missing" in errors
    assert cause in errors


@pytest.mark.parametrize(
    ("values", "attributes", "netcdf"),
    [
        (np.uint8([0, 255]), {}, True),
        (np.int8([-127, 3]), {}, True),
        (np.uint16([0, 65535]), {}, False),
        (np.int16([-32767, 3]), {"_FillValue": np.int16(-32768)}, True),
        (np.float32([-0.1, 0.1]), {"valid_range": [-0.1, 0.1], "_FillValue": np.nan, "missing_value": "none"}, True),
    ],
)
def test_what_only_looks_missing_is_a_value(tmp_path, values, attributes, netcdf):
    file = write_dataset(tmp_path / "a.nc", values, **attributes)
    assert extremes(as_netcdf(file) if netcdf else file) == values.tolist()


def test_a_dimension_without_a_variable_is_no_fault(tmp_path):
    with h5py.File(write_dataset(tmp_path / "a.nc", COUNTS), "a") as file:
        file.create_dataset("level", (3,), ">f4").make_scale("This is a netCDF dimension but not a netCDF variable.  3")
    assert tessera_json("inspect", tmp_path / "a.nc")["not_read"] == ["/level"]


@pytest.mark.parametrize("attributes", [{"scale_factor": [1, 2]}, {"add_offset": np.nan}, {"_Unsigned": "maybe"}])
def test_an_attribute_without_a_meaning_is_refused(tmp_path, attributes):
    assert f"attribute {next(iter(attributes))}" in refusal(write_dataset(tmp_path / "a.nc", COUNTS, **attributes))


def test_a_missing_token_is_refused_but_a_mask_may_be_filled_with_zeros(tmp_path):
    file = write_dataset(tmp_path / "a.nc", np.int32([1, 2, 3]), "tokens")
    write_dataset(file, np.int8([1, 0, 1]), "loss_mask", _FillValue=np.int8(0))
    assert tessera_json("inspect", as_netcdf(file))["scored"] == 2
    with h5py.File(file, "a") as opened:
        opened["tokens"].attrs["_FillValue"] = np.int32(2)
    assert "/tokens: the entry at offset 1 is missing" in refusal(file)


def test_training_measures_unpacked_values_and_an_export_says_so(tmp_path):
    write_dataset(tmp_path / "a.nc", COUNTS, scale_factor=0.001, add_offset=270.0)
    write_dataset(tmp_path / "b.nc", COUNTS, scale_factor=0.002, add_offset=280.0)
    keys = {"run.directory": tmp_path / "run", "run.device": "cpu", "model.family": "network", "model.loss": "mse"}
    keys |= {"layer.out.type": "linear", "layer.out.features": 3, "train.steps": 1, "train.batch_size": 2}
    keys |= {"data.train": tmp_path / "*.nc", "data.inputs": "x", "data.targets": "x", "data.normalize": "both"}
    deck = write_deck(tmp_path / "deck.ini", keys)
    tessera("train", deck)
    kelvin = np.vstack([COUNTS * 0.001 + 270, COUNTS * 0.002 + 280])
    scales = tessera_json("inspect", checkpoint_path(tmp_path / "run", 1))["normalization"]["targets"]
    assert [scale["mean"] for scale in scales] == pytest.approx(kelvin.mean(0))
    assert [scale["deviation"] for scale in scales] == pytest.approx(kelvin.std(0))

    tessera("export", tmp_path / "run", tmp_path / "export")
    line = ["evaluate", deck, f"data.validation={tmp_path}/a.nc"]
    exported = [*line, f"model.init_from={tmp_path}/export", "--checkpoint", "initial"]
    assert tessera_json(*exported)["rmse"] == tessera_json(*line)["rmse"]
    record = tmp_path / "export/normalization.json"
    record.write_text(json.dumps({side: json.loads(record.read_text())[side] for side in ("inputs", "targets")}))
    assert "a.nc: x is packed" in tessera(*exported, status=2).stderr

    holed = write_dataset(tmp_path / "c.nc", COUNTS, _FillValue=np.int16(77))
    tessera("train", deck, f"run.directory={tmp_path}/other")
    scales = tessera_json("inspect", checkpoint_path(tmp_path / "other", 1))["normalization"]["inputs"]
    kelvin = np.vstack([kelvin, np.where(COUNTS == 77, np.nan, COUNTS)])
    assert [scale["mean"] for scale in scales] == pytest.approx(np.nanmean(kelvin, 0))
    assert "c.nc: x[1, 1] is missing" in predict_inputs(holed, 2)
