"""What scripts/prepare_text.py makes of files as Excel, pandas and datasets save them."""

import json

import pyarrow
import pytest

from text_preparation import UNTAGGED, prepare, prepare_records, refusal, save_model

ROWS = [{"prompt": f"Is it {number}?", "completion": "Yes, it is."} for number in range(3)]
WHOLE_TABLES = {
    "columns": {name: {number: row[name] for number, row in enumerate(ROWS)} for name in ROWS[0]},
    "index": dict(enumerate(ROWS)),
    "split": {"columns": list(ROWS[0]), "index": [0, 1, 2], "data": [list(row.values()) for row in ROWS]},
    "table": {"schema": {"fields": []}, "data": ROWS},
}


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path, UNTAGGED)


def test_a_saved_data_set_is_read_without_its_caches(tmp_path, model):
    folder = tmp_path / "set"
    (folder / "train").mkdir(parents=True)
    (folder / "dataset_dict.json").write_text('{"splits": ["train"]}')
    shards = {"data-00000-of-00002.arrow": ROWS[:2], "data-00001-of-00002.arrow": ROWS[2:]}
    (folder / "train/state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in shards]}))
    for name, rows in (shards | {"cache-1.arrow": ROWS}).items():
        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.ipc.new_stream(folder / "train" / name, table.schema) as writer:
            writer.write_table(table)
    assert prepare(model, folder / "train") == prepare_records(model, *ROWS)
    assert f"name the ones to read: {folder / 'train'}" in refusal(model, folder)
    (folder / "train/state.json").write_text("[]")
    assert "name the .arrow files" in refusal(model, folder / "train")
    assert "is a folder; name the files" in refusal(model, model)


@pytest.mark.parametrize("orient", WHOLE_TABLES)
def test_a_whole_table_in_json_is_named(tmp_path, model, orient):
    (tmp_path / "a.json").write_text(json.dumps(WHOLE_TABLES[orient]))
    assert 'orient="records"' in refusal(model, tmp_path / "a.json")


@pytest.mark.parametrize("missing", [1, 3])
def test_a_record_that_is_cut_short_is_named(tmp_path, model, missing):
    line = json.dumps(ROWS[0])[:-missing]
    (tmp_path / "a.jsonl").write_text(f"{line}\r\n{json.dumps(ROWS[1])}\n")
    assert f"cut short: it ends at column {len(line)}," in refusal(model, tmp_path / "a.jsonl")
    (tmp_path / "a.json").write_text(f"[\n{line}")
    assert "a.json:2: is not JSON: the file is cut short" in refusal(model, tmp_path / "a.json")


def test_another_encoding_is_quoted_from_the_file(tmp_path, model):
    (tmp_path / "a.csv").write_text("instruction,output\nCafé?,Yes\n", encoding="cp1252")
    assert """a.csv:2: is not UTF-8: "instruction" has the byte 0xE9 after 'Caf';""" in refusal(
        model, tmp_path / "a.csv"
    )


@pytest.mark.parametrize("delimiter", ";,|\t")
def test_a_line_that_names_the_delimiter_is_read(tmp_path, model, delimiter):
    lines = [f"sep={delimiter}", f"prompt{delimiter}completion", f"a{delimiter}b"]
    (tmp_path / "a.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert prepare(model, tmp_path / "a.csv") == prepare_records(model, {"prompt": "a", "completion": "b"})
    (tmp_path / "a.csv").write_text("\n".join([*lines, "c"]))
    assert "a.csv:4: has the wrong number of cells" in refusal(model, tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "header", "noted"),
    [
        ("a.txt", "instruction\tinput\toutput", True),
        ("a.dat", "sep=|\nQuestion|Answer", True),
        ("a.csv", "title,body", True),
        ("a.txt", "Text", False),
        ("a.txt", "It can be read as sound, text, or both", False),
    ],
)
def test_a_table_that_is_read_as_text_is_noted(tmp_path, capsys, model, name, header, noted):
    text = f"{header}\na\tb\tc\n"
    (tmp_path / name).write_text(text)
    assert prepare(model, tmp_path / name) == prepare_records(model, {"text": text})
    assert (f"{name} is read as one document of plain text" in capsys.readouterr().out) == noted
