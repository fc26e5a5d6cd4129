"""How scripts/prepare_text.py reads files and tokenizers, and what it writes. Chats have their own tests."""

import bz2
import csv
import gzip
import itertools
import json
import lzma
import os
import subprocess
import sys

import h5py
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import transformers
from tokenizers import Tokenizer

import prepare_text
from harness import ROOT
from preparation import json_records, text_tokens
from text_preparation import (
    LICENCE,
    output_of,
    prepare,
    prepare_records,
    refusal,
    save_model,
    stored_record,
    trained_tokenizer,
    write_records,
)

TEXTS = ['Two "lines",\nnaïvely 🙂', "[1] {a}", LICENCE]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}"
CHAT = [{"role": "user", "content": "free"}, {"role": "assistant", "content": "software"}]


def documents_of(*texts):
    return [(trained_tokenizer().encode(text + "</s>"),) for text in texts]


def write_table(path, delimiter):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "Text"), *enumerate(TEXTS), [" "]])


def write_arrow_stream(path):
    table = pyarrow.Table.from_pylist(RECORDS)
    with pyarrow.ipc.new_stream(str(path), table.schema) as stream:
        stream.write(table)


STORED = {
    "c.jl": LINES,
    "c.jsonl.1": LINES.replace(b"\n", b"\r"),
    "c.txt": b"\xef\xbb\xbf\r\n" + LINES.replace(b"\n", b"\r\n"),
    "gzip": gzip.compress(LINES),
    "c.bz2": bz2.compress(LINES),
    "c.xz": lzma.compress(LINES),
    "c.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
    "array": json.dumps(RECORDS).encode(),
    "array.json.gz": gzip.compress(json.dumps(RECORDS, indent=2).encode()),
    "objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
}
WRITTEN = {
    "parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path),
    "feather": lambda path: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(RECORDS), path),
    "arrow": write_arrow_stream,
    "c.csv": lambda path: write_table(path, ";"),
    "c.tsv": lambda path: write_table(path, "\t"),
}


def test_records_are_found_under_any_name_and_in_any_container(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "BLOCK_CHARACTERS", 7)
    for name, content in STORED.items():
        (tmp_path / name).write_bytes(content)
    for name, write in WRITTEN.items():
        write(tmp_path / name)
    paths = [tmp_path / name for name in STORED | WRITTEN]
    assert prepare(save_model(tmp_path), *paths) == documents_of(*TEXTS) * len(paths)


def test_prose_that_starts_with_a_bracket_is_text(tmp_path):
    texts = ["[1, 2] show that", "[link](a.md)\n", "{a, b} is a set", '"So," she said', "a,b\n1,2\n", "PAR1 \0"]
    paths = [tmp_path / f"{number}.csv" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    assert prepare(save_model(tmp_path), *paths) == documents_of(*texts)


def test_parquet_adds_no_keys_to_tool_arguments(tmp_path):
    calls = "{% for c in m.tool_calls %}{{ c | tojson }}{% endfor %}"
    model = save_model(tmp_path, TEMPLATE.replace("{{ eos", calls + "{{ eos"))
    replies = [CHAT[1] | {"tool_calls": [{"name": "f", "arguments": {key: 1}}]} for key in "ab"]
    records = [{"messages": [CHAT[0], reply]} for reply in replies]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert prepare(model, tmp_path / "a.parquet") == prepare_records(model, *records)


def test_rendered_text_gets_no_second_start_or_end(tmp_path):
    texts = ["<s>free</s>", "<s>free", "free</s>", "<s>free</s>\n"]
    model, once = save_model(tmp_path), trained_tokenizer().encode("free</s>")
    line_break = trained_tokenizer().encode("\n", add_special_tokens=False)
    assert prepare_records(model, *({"text": text} for text in texts)) == [(once,)] * 3 + [(once + line_break,)]
    ((tokens, mask),) = prepare_records(model, {"prompt": "<s>free", "completion": "</s>"})
    assert (tokens, mask) == (once, [0] * (len(once) - 1) + [1])


def test_without_a_template_a_completion_follows_its_prompt(tmp_path, monkeypatch):
    model, tokenizer = save_model(tmp_path), trained_tokenizer()
    monkeypatch.setattr(prepare_text, "BUFFERED_TOKENS", 2)  # The mask begins after the text has been written.
    records = [{"text": "free software"}, {"prompt": "This is", "completion": " the license"}]
    (text, text_mask), (tokens, mask) = prepare(model, write_records(tmp_path / "a.jsonl", *records))
    assert text_mask == [1] * len(text)
    assert tokens == tokenizer.encode("This is the license</s>")
    assert tokenizer.decode(list(itertools.compress(tokens, mask))) == " the license</s>"


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_streaming_changes_no_token(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(text_tokens, "PIECE_CHARACTERS", 601)
    monkeypatch.setattr(text_tokens, "BATCH_CHARACTERS", 5000)
    monkeypatch.setattr(prepare_text, "BUFFERED_TOKENS", 3000)
    tokenizer = trained_tokenizer(kind)
    tokenizer.save_pretrained(tmp_path / "model")
    text = LICENCE + "日本語。" * 500 + "\n\n" + "é 🙂 " * 500
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(f'{json.dumps({"body": text})}\n\n{{"body": ""}}'.encode()))
    files = [tmp_path / name for name in ("a.txt", "empty.txt", "b.jsonl.gz")]
    whole = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert prepare(tmp_path / "model", *files, "--text-field", "body") == [(whole,), (whole,)]


def test_a_byte_order_mark_is_not_text(tmp_path):
    model = save_model(tmp_path)
    for encoding in ("utf-8", "utf-8-sig"):
        (tmp_path / f"{encoding}.txt").write_text("Some words", encoding)
    assert prepare(model, tmp_path / "utf-8-sig.txt") == prepare(model, tmp_path / "utf-8.txt")


def test_tokenize_text_writes_flat_tokens_with_nothing_between(tmp_path):
    model, tokenizer = save_model(tmp_path), trained_tokenizer()
    (tmp_path / "a.txt").write_text(3 * LICENCE)
    command = [sys.executable, ROOT / "scripts/tokenize_text.py", model, "a.bin", "a.txt", "a.txt"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert np.fromfile(tmp_path / "a.bin", "<u4").tolist() == 2 * tokenizer.encode(3 * LICENCE)
    command[3:] = ["b.bin", "a.txt", write_records(tmp_path / "c.jl", *RECORDS)]
    assert "c.jl: holds records" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert list(tmp_path.glob("b.bin*")) == []


def test_the_tokenizer_is_that_of_transformers_and_the_file_restores_it(tmp_path):
    model = save_model(tmp_path, "replaced", kind="pieces")
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "<|done|>"}
    config["added_tokens_decoder"] = {"600": {"content": "software", "special": False, "normalized": False}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    (model / "tokenizer.model").write_bytes(b"pieces")
    (tmp_path / "mine.jinja").write_text(TEMPLATE)
    source = transformers.AutoTokenizer.from_pretrained(model)
    expected = source.apply_chat_template(CHAT, chat_template=TEMPLATE)["input_ids"]
    text = source.apply_chat_template(CHAT, chat_template=TEMPLATE, tokenize=False)
    assert expected != Tokenizer.from_file(str(model / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    path = write_records(tmp_path / "a.jsonl", {"messages": CHAT})
    assert prepare(model, path, "--chat-template", tmp_path / "mine.jinja")[0][0] == expected

    record = stored_record(model)
    assert len(record.pop("digest")) == 64
    assert record == {"source": "model", "chat_templates": {"default": TEMPLATE}, "stop_tokens": [source.eos_token_id]}
    (tmp_path / "restored").mkdir()
    with h5py.File(output_of(model)) as file:
        files = {name: dataset[...].tobytes() for name, dataset in file["tokenizer/files"].items()}
    for name, content in files.items():
        assert str(tmp_path).encode() not in content
        (tmp_path / "restored" / name).write_bytes(content)
    assert files["tokenizer.model"] == b"pieces"
    restored = transformers.AutoTokenizer.from_pretrained(tmp_path / "restored")
    assert restored.apply_chat_template(CHAT)["input_ids"] == expected


@pytest.mark.parametrize("family", [None, "llama", "gpt2"])
def test_a_bare_tokenizer_takes_its_end_token_from_the_config(tmp_path, family):
    model = save_model(tmp_path)
    (model / "tokenizer_config.json").unlink()
    if family:
        (model / "config.json").write_text(json.dumps({"model_type": family, "eos_token_id": 1}))
    end = "</s>" if family else ""
    assert prepare_records(model, {"text": "free"}) == [(trained_tokenizer().encode("free" + end),)]
    assert stored_record(model)["chat_templates"] == {}
    (model / "chat_template.jinja").write_text(TEMPLATE)
    ((tokens, _),) = prepare_records(model, {"messages": CHAT})
    assert trained_tokenizer().decode(tokens) == f"<|turn|>user free{end}<|turn|>assistant software{end}"


def test_a_pipe_is_read_without_pytorch_and_the_folders_code_is_not_run(tmp_path):
    model = save_model(tmp_path)
    config = json.loads((model / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": ["own.Own", "own.Own"]}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    (model / "own.py").write_text("raise SystemExit(9)")
    (tmp_path / "torch.py").write_text("raise SystemExit(8)")
    command = [sys.executable, ROOT / "scripts/prepare_text.py", model, tmp_path / "a.h5", "/dev/stdin"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, input=gzip.compress(LINES), check=True)
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["tokens"][...].tolist() == [token for (tokens,) in documents_of(*TEXTS) for token in tokens]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": ', "one JSON object"),
        (b"[1]", "found a list"),
        (b'{"text": "\xff"}', "UTF-8"),
        (b'{"text": "\\ud800"}', "UTF-8"),
        (b'{"text": 5}', "must be a string"),
        (b'{"question": "?"}', 'has "question"'),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, line, message):
    model = save_model(tmp_path)
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b'\n{"text": "too", "label": 0}')
    error = refusal(model, tmp_path / "a.jsonl")
    assert "a.jsonl:3: " in error
    assert message in error
    assert prepare(model, tmp_path / "a.jsonl", "--skip-bad") == documents_of("fine", "too")


BAD_FILES = {
    "latin.txt": (b"fine\n" * 20000 + b"caf\xe9\n", ":20001: is not UTF-8"),
    "wide.txt": ("text".encode("utf-16"), ": is not UTF-8"),
    "cut.txt.gz": (gzip.compress(LICENCE.encode())[:-99], ": Compressed file ended"),
    "empty.txt": (b"", ": there is no text"),
    "tokens.txt": (np.arange(99, dtype="<u2").tobytes(), ": holds binary data"),
    "cut.parquet": (b"PAR1\x15" + bytes(99), ": cannot be read as Parquet"),
    "pointer.parquet": (b"version https://git-lfs.github.com/spec/v1\n", ": is only a Git LFS pointer"),
    "titled": (b"# Our data\n" + LINES, ":1: is not JSON"),
    "python": (b"{'text': 'a'}\n", ":1: is not JSON"),
    "numbers": (b"[1, 2]\n[3, 4]\n", ":1: record 1: is not a record"),
    "unclosed": (b'[\n{"text": "a"},\n', ":3: is not JSON: the array is not closed"),
    "array": (b'[{"text":\n"a"},\n{"text": 5}]', ":3: record 2: the text is not a string"),
    "answers.csv": (b"Question,Answer\nWhy?,So.\n", ": has columns of questions and answers"),
    "ragged.csv": (b"id,text\n1,a\n2,b, c\n", ":3: has the wrong number of cells"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named(tmp_path, name):
    content, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    assert name + message in refusal(save_model(tmp_path), tmp_path / name)


def test_what_is_missing_is_named(tmp_path):
    assert "absent.txt" in refusal(save_model(tmp_path), tmp_path / "absent.txt")
    assert "tokenizer.json does not exist" in refusal(tmp_path / "gpt2", tmp_path / "absent.txt")


def test_a_full_disk_leaves_no_file(tmp_path):
    (tmp_path / "a.txt").write_text(9 * LICENCE)
    command = [sys.executable, ROOT / "scripts/prepare_text.py", save_model(tmp_path), "out/a.h5", "a.txt"]
    result = subprocess.run(["prlimit", "--fsize=200000", *command], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "out/a.h5: cannot be written: File too large" in result.stderr
    assert list((tmp_path / "out").iterdir()) == []
