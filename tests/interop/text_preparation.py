"""Small tokenizers, and scripts/prepare_text.py run in this process."""

import csv
import itertools
import json
import sys
from contextlib import redirect_stderr
from functools import cache
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import h5py
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import prepare_text

LICENCE = Path("/usr/share/common-licenses/GPL-3").read_text()
SPECIAL = ["<s>", "</s>", "<|turn|>", "<|done|>", "<unk>"]
TAGGED = """{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}:
{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|done|>{% endgeneration %}
{%- else %}{{ m.content }}<|done|>{% endif %}{{ '\\n' }}{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:{{ '\\n' }}{% endif %}"""
UNTAGGED = TAGGED.replace("{% generation %}", "").replace("{% endgeneration %}", "")


@cache
def trained_tokenizer(kind="bytes"):
    """Like GPT-2's, or like Llama 2's, which puts a space in front and does not split at words."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([LICENCE], trainer)
    if kind != "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def save_model(folder, template=None, kind="bytes"):
    trained_tokenizer(kind).save_pretrained(folder / "model")
    if template:
        (folder / "model/chat_template.jinja").write_text(template)
    return folder / "model"


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_containers(folder, records):
    """The records as JSON Lines, a compressed JSON array, Parquet, and CSV as a spreadsheet saves it."""
    names = list(dict.fromkeys(name for record in records for name in record))
    rows = [dict.fromkeys(names) | record for record in records]
    (folder / "a.json.zst").write_bytes(pyarrow.compress(json.dumps(records, indent=2).encode(), "zstd", asbytes=True))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    with (folder / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [[json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row.values()] for row in rows]
        csv.writer(file).writerows([[name.title() for name in names], *cells])
    return [write_records(folder / "a.jsonl", *records), folder / "a.json.zst", folder / "a.parquet", folder / "a.csv"]


def chat_of(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def expected_chat(messages, template, **variables):
    result = trained_tokenizer().apply_chat_template(
        messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True, **variables
    )
    assert 0 < sum(result["assistant_masks"]) < len(result["input_ids"])
    return result["input_ids"], result["assistant_masks"]


def output_of(model):
    return model.parent / "out/tokens.h5"


def prepare(model, *arguments):
    """Each document's tokens and, if there is a mask, its mask."""
    output_of(model).unlink(missing_ok=True)
    with patch.object(sys, "argv", ["prepare_text.py", *map(str, [model, output_of(model), *arguments])]):
        prepare_text.main()
    with h5py.File(output_of(model)) as file:
        offsets = file["document_offsets"][...]
        assert (offsets[0], offsets[-1]) == (0, len(file["tokens"]))
        columns = [file[name][...].tolist() for name in ("tokens", "loss_mask") if name in file]
    return [tuple(column[begin:end] for column in columns) for begin, end in itertools.pairwise(offsets)]


def prepare_records(model, *records):
    return prepare(model, write_records(model.parent / "a.jsonl", *records))


def refusal(model, *arguments):
    """The message, which must come with status 2 and no file."""
    with redirect_stderr(StringIO()) as message, pytest.raises(SystemExit, match=r"^2$"):
        prepare(model, *arguments)
    assert list(output_of(model).parent.iterdir()) == []
    return message.getvalue()


def scored_runs(document):
    runs = itertools.groupby(zip(*document, strict=True), key=lambda pair: pair[1])
    return [trained_tokenizer().decode([token for token, _ in run]) for scored, run in runs if scored]


def stored_record(model):
    with h5py.File(output_of(model)) as file:
        return json.loads(file["tokenizer/record"][...].tobytes())
