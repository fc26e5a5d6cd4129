"""Data meets a model: raw text, and token files that record their tokenizer."""

import hashlib
import json
import shutil

import h5py
import numpy as np
import pytest

from harness import checkpoint_path, tessera, write_deck, write_tokens

LETTERS = ["a", "b", "c", "ab"]
ADDED = ["<end>", "<|reserved_0|>"]
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}


def tokenizer(letters=LETTERS, added=ADDED, config=PLAIN, merges=("a b",), **stages):
    model = {"type": "BPE", "vocab": {letter: number for number, letter in enumerate(letters)}, "merges": merges}
    tokens = [{"id": len(letters) + number, "content": text} for number, text in enumerate(added)]
    whole = {"model": model, "added_tokens": tokens, **stages}
    return {"tokenizer.json": json.dumps(whole), "tokenizer_config.json": json.dumps(config)}


def write_folder(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_recorded(path, files, templates=None, stops=()):
    write_tokens(path, np.arange(40) % 5)
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()
    record = {"source": "maker", "digest": digest, "chat_templates": templates or {}, "stop_tokens": stops}
    with h5py.File(path, "r+") as file:
        for name, text in {"record": json.dumps(record), **{f"files/{key}": files[key] for key in files}}.items():
            file[f"tokenizer/{name}"] = np.frombuffer(text.encode(), np.uint8)


def write_chats(path, template, stops=(4,), **changes):
    write_recorded(path, tokenizer(**changes) | {"chat_template.jinja": template}, {"default": template}, stops)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """`bare` is a trained model of 300 ids, and `model` is the same with a tokenizer."""
    folder = tmp_path_factory.mktemp("tokenizers")
    write_tokens(folder / "data.h5", np.arange(40) % 5)
    (folder / "corpus.txt").write_text("abc cab " * 10)
    model = {"family": "llama", "layers": 1, "width": 8, "heads": 1, "ffn_width": 8, "vocab_size": 300}
    keys = {"run.directory": "run", "run.device": "cpu", "run.threads": 1, "data.train": "data.h5"}
    keys |= {"data.sequence_length": 4, "train.steps": 1, "train.batch_size": 2}
    write_deck(folder / "deck.ini", keys | {f"model.{key}": value for key, value in model.items()})
    tessera("train", "deck.ini", "run.directory=first", cwd=folder)
    tessera("export", "first", "bare", cwd=folder)
    write_folder(shutil.copytree(folder / "bare", folder / "model"), tokenizer())
    return folder


@pytest.fixture(autouse=True)
def folder(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
    return tmp_path / "copy"


def refusal(*words, command="train", ranks=None):
    return tessera(command, "deck.ini", *words, ranks=ranks, status=2).stderr


def exported(folder, *words, ranks=None):
    tessera("train", "deck.ini", *words, ranks=ranks)
    tessera("export", "run", "out")
    files = [path for path in (folder / "out").rglob("*") if path.is_file() and path.suffix != ".safetensors"]
    return {str(path.relative_to(folder / "out")): path.read_text() for path in files}


@pytest.mark.parametrize(
    "words",
    [
        ["model.init_from=model", "data.train=corpus.txt"],
        ["model.init_from=model", "data.train=corpus.txt", "data.format=text"],
        ["model.init_from=model", "data.train=data.h5, corpus.txt"],
        ["model.init_from=model", "data.validation=corpus.txt"],
        ["model.init_from=bare", "data.train=corpus.txt"],
        ["model.init_from=first/checkpoints/step-00000001.h5", "data.train=corpus.txt"],
        ["model.tokenizer=model", "data.train=corpus.txt"],
        ["data.train=wide.h5", "data.validation=corpus.txt"],
        ["data.train=corpus.txt, recorded.h5"],
    ],
    ids=" ".join,
)
def test_raw_text_is_refused_where_ids_are_not_bytes(folder, words):
    write_tokens(folder / "wide.h5", np.arange(260, 300))
    write_recorded(folder / "recorded.h5", tokenizer())
    message = refusal(*words)
    assert "corpus.txt is raw text" in message
    assert "prepare_text.py" in message


def test_raw_text_is_refused_by_every_command():
    tessera("train", "deck.ini", "model.tokenizer=model")
    assert "is raw text" in refusal("data.validation=corpus.txt", command="evaluate", ranks=2)
    initial = ["model.init_from=model", "--checkpoint", "initial"]
    assert "is raw text" in refusal("data.validation=corpus.txt", *initial, command="evaluate")
    assert "is raw text" in refusal("data.train=corpus.txt", "run.allow_change=data.train", "train.steps=2")
    epochs = ["data.train=corpus.txt", "train.steps=none", "train.epochs=1", "run.directory=other"]
    assert "is raw text" in tessera("plan", "deck.ini", "model.init_from=model", *epochs, "--ranks", 1).stderr


@pytest.mark.parametrize(("size", "files"), [(256, "corp*"), (300, "corp*"), (300, "corpus.txt")])
def test_a_byte_level_model_goes_on_with_text_and_only_with_text(folder, size, files):
    text = [f"model.vocab_size={size}", f"data.train={files}"]
    assert exported(folder, *text).keys() == {"config.json"}
    for number, source in enumerate(["out", checkpoint_path(folder / "run", 1)]):
        tessera("train", "deck.ini", *text, f"model.init_from={source}", f"run.directory=next{number}")
    tessera("evaluate", "deck.ini", text[0], "data.validation=corpus.txt")
    write_recorded(folder / "data.h5", tokenizer())
    assert "each byte of raw text is a token" in refusal(text[0], "model.init_from=out", "run.directory=other")


def test_a_tokenizer_of_bytes_may_go_with_text(folder):
    files = tokenizer([f"<0x{byte:02X}>" for byte in range(256)], merges=[])
    write_folder(folder / "bytes", files)
    assert exported(folder, "model.tokenizer=bytes", "data.train=corpus.txt").items() >= files.items()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"letters": ["b", "a", "c", "ab"]}, 'id 0 is "b", not "a"'),
        ({"added": ["<stop>"]}, 'id 4 is "<stop>", not "<end>"'),
        ({"letters": LETTERS[:3], "added": []}, 'id 3 is unused, not "ab"'),
        ({"merges": []}, "cut into them otherwise"),
        ({"normalizer": {"type": "Lowercase"}}, "cut into them otherwise"),
    ],
)
def test_tokens_of_another_tokenizer_are_refused(folder, changes, cause):
    write_recorded(folder / "other.h5", tokenizer(**changes))
    message = refusal("model.init_from=model", "data.train=data.h5, other.h5")
    assert 'other.h5 (tokenized for "maker") does not suit model.init_from = model' in message
    assert cause in message
    write_recorded(folder / "data.h5", tokenizer())
    assert "other.h5 (tokenized for" in refusal("data.validation=other.h5")
    tessera("train", "deck.ini")
    assert cause in refusal("data.validation=other.h5", command="evaluate")


@pytest.mark.parametrize("name", ["vocab.json", "tokenizer.model"])
def test_older_vocabulary_files_are_compared_too(folder, name):
    pieces = "".join(f"\n{chr(len(text) + 4)}\n{chr(len(text))}{text}\x18\x01" for text in LETTERS)
    write_folder(folder / "bare", {name: pieces if "model" in name else json.dumps({"a": 0, "b": 1, "c": 2, "ab": 3})})
    write_recorded(folder / "data.h5", tokenizer(["a", "c", "b", "ab"]))
    assert 'id 1 is "c", not "b"' in refusal("model.init_from=bare")
    write_recorded(folder / "data.h5", tokenizer())
    tessera("train", "deck.ini", "model.init_from=bare")


@pytest.mark.parametrize(
    "changes",
    [
        {"merges": [["a", "b"]], "padding": {"direction": "Left"}, "config": PLAIN | {"padding_side": "left"}},
        {"added": ADDED[:1]},
        {"added": ["<end>", "<|reserved_7|>"]},
    ],
)
def test_harmless_differences_pass_and_leave_the_models_files(folder, changes):
    write_recorded(folder / "data.h5", tokenizer(**changes))
    assert exported(folder, "model.init_from=model").items() >= tokenizer().items()


def test_tokens_that_a_sibling_adds_reach_the_export(folder):
    added = ["<end>", "<turn>", "<over>"]
    write_recorded(folder / "text.h5", tokenizer(), stops=[4])
    write_chats(folder / "data.h5", "{{ eos_token }}", [6], added=added, config=PLAIN | {"eos_token": "<over>"})
    files = exported(folder, "model.init_from=model", "data.train=text.h5, data.h5", ranks=2)
    assert files["tokenizer.json"] == tokenizer(added=added)["tokenizer.json"]
    assert json.loads(files["tokenizer_config.json"])["eos_token"] == "<over>"
    for name in ("config.json", "generation_config.json"):
        assert sorted(json.loads(files[name])["eos_token_id"]) == [4, 6]


def test_model_tokenizer_puts_another_tokenizer_and_its_ids_in_place(folder):
    other = tokenizer(["x", "y"], merges=[])
    write_folder(folder / "other", other)
    write_folder(folder / "model", {"generation_config.json": '{"eos_token_id": 4, "top_k": 3}'})
    write_recorded(folder / "data.h5", other)
    assert "model.tokenizer" in refusal("model.init_from=model")
    files = exported(folder, "model.init_from=model", "model.tokenizer=other")
    assert files.items() >= other.items()
    assert json.loads(files["generation_config.json"]) == {"eos_token_id": 2, "top_k": 3}


def test_one_file_among_many_with_another_template_is_named(folder):
    for number in range(60):
        write_chats(folder / f"part-{number:02}.h5", "turn\r\n" if number % 2 else "turn")
    assert exported(folder, "data.train=part-*", ranks=3)["chat_template.jinja"].strip() == "turn"
    write_chats(folder / "part-41.h5", "other")
    message = refusal("data.train=part-*", "run.directory=next", ranks=3)
    assert "part-41.h5 was rendered with another chat template than part-00.h5" in message


def test_one_template_with_two_end_tokens_is_refused(folder):
    write_chats(folder / "data.h5", "{{ eos_token }}")
    write_chats(folder / "held.h5", "{{ eos_token }}", config=PLAIN | {"eos_token": "c"})
    assert "held.h5 was rendered with another eos_token than data.h5" in refusal("data.validation=held.h5")


def test_no_recorded_name_leads_out_of_the_export(folder):
    files = tokenizer() | {"../tokenization_a.py": "", "additional_chat_templates/../../b.jinja": "", "run.sh": ""}
    write_recorded(folder / "data.h5", files)
    assert exported(folder).keys() == {"config.json", *tokenizer()}
    assert not [*folder.glob("*.py"), *folder.glob("*.jinja")]
    write_recorded(folder / "data.h5", tokenizer(), {"../../b": "turn"})
    assert "cannot be a file's name" in refusal("run.directory=next")


def test_a_damaged_record_is_refused(folder):
    write_recorded(folder / "data.h5", tokenizer(), stops=["<end>"])
    assert "data.h5: /tokenizer/record lacks a sound" in refusal()
    write_recorded(folder / "data.h5", {})
    assert "data.h5: /tokenizer/files holds no tokenizer" in refusal()
