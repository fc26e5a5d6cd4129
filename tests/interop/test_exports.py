"""In transformers, an export tokenizes, renders and stops as its training data did."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import h5py
import pytest
import transformers
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer

from harness import ROOT, tessera, write_deck, write_tokens

TEXT = "Node 1234 isn't free.\n\n  Try cn5678, or WAIT'S 2024 queue."
SPECIAL = ["<|endoftext|>", "<|turn|>", "<|over|>"]
TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role + '\n' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
CHAT = [{"role": "user", "content": "Is it free?"}, {"role": "assistant", "content": "Try later."}]
TOOLS = [{"type": "function", "function": {"name": "sinfo", "description": "Lists nodes", "parameters": {}}}]
SIZES = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 1, "vocab_size": 320}
NEW_MODELS = {
    "gpt2": ["model.family=gpt2"],
    "llama": ["model.family=llama"],
    "qwen2": ["model.family=llama", "model.qkv_bias=true"],
    "qwen3": ["model.family=llama", "model.qk_norm=true"],
}
NEW_SIZES = ["model.layers=1", "model.width=16", "model.heads=1", "model.vocab_size=320"]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_deck(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "scripts")
    keys = {"run.directory": "run", "run.device": "cpu", "run.threads": 1, "data.train": "data.h5"}
    write_deck(Path("deck.ini"), keys | {"data.sequence_length": 48, "train.steps": 1, "train.batch_size": 1})


def write_model(name, model_type="llama", pieces=False, **tokenizer_config):
    folder = Path(name)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, bos_token_id=0, eos_token_id=0)
    config.intermediate_size, config.num_key_value_heads = 16, 1
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = SentencePieceBPETokenizer() if pieces else ByteLevelBPETokenizer()
    special = [*SPECIAL, "<unk>", "<s>", "</s>"] if pieces else SPECIAL
    tokenizer.train_from_iterator([TEXT] * 3, vocab_size=310, special_tokens=special, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    if tokenizer_config:
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return tokenizer


def prepare(model, record, *options):
    """In this process, which has transformers loaded already."""
    Path("data.h5").unlink(missing_ok=True)
    Path("data.jsonl").write_text(json.dumps(record) + "\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["prepare_text.py", model, "data.h5", "data.jsonl", *options])
        runpy.run_path(str(ROOT / "scripts/prepare_text.py"))["main"]()
    with h5py.File("data.h5") as file:
        return file["tokens"][...].tolist()


def load(folder, **options):
    return transformers.AutoTokenizer.from_pretrained(folder, **options)


def train_and_export(*overrides):
    tessera("train", "deck.ini", *overrides)
    tessera("export", "run", "out")
    return load("out")


def rendered(tokenizer, **options):
    return tokenizer.apply_chat_template(CHAT, return_dict=False, **options)


@pytest.mark.parametrize("model_type", NEW_MODELS)
@pytest.mark.parametrize("source", ["plain", "pieces"])
def test_a_new_model_gets_the_tokenizer_of_its_data(model_type, source):
    name = "LlamaTokenizer" if source == "pieces" else "PreTrainedTokenizerFast"
    write_model("source", pieces=source == "pieces", tokenizer_class=name, eos_token="<|over|>")
    prepare("source", {"text": TEXT * 9})
    expected = load("source")
    exported = train_and_export(*NEW_MODELS[model_type], *NEW_SIZES)
    assert exported(TEXT).input_ids == expected(TEXT).input_ids
    assert exported.get_vocab() == expected.get_vocab()
    assert load("out", trust_remote_code=True)(TEXT).input_ids == expected(TEXT).input_ids
    assert transformers.AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id == 2

    shutil.rmtree("run")
    again = train_and_export("model.init_from=out")
    assert again(TEXT).input_ids == expected(TEXT).input_ids


def test_a_tokenizer_that_outgrows_the_embedding_is_pointed_out():
    write_model("source")
    larger = load("source")
    larger.add_tokens([f"<job{number}>" for number in range(330 - len(larger))])
    larger.save_pretrained("larger")
    write_tokens(Path("data.h5"), range(100))
    command = ["train", "deck.ini", "model.init_from=source", "model.tokenizer=larger"]
    assert "set model.vocab_size = 330" in tessera(*command, "model.extend=vocab_size", status=2).stderr
    assert "has 330 tokens, and the model only 320" in tessera(*command, "run.directory=other").stderr
    exported = train_and_export(*command[2:], "model.extend=vocab_size", "model.vocab_size=330")
    assert len(exported) == transformers.AutoConfig.from_pretrained("out").vocab_size == 330


@pytest.mark.parametrize("named_by", ["model_type", "tokenizer_class"])
def test_a_class_that_only_config_json_gave_is_kept(named_by):
    write_model("source", "gpt2" if named_by == "model_type" else "llama").save_model("source")
    Path("source/tokenizer.json").unlink()
    write_tokens(Path("data.h5"), range(100))
    start = ["model.tokenizer=source", *NEW_MODELS["llama"], *NEW_SIZES]
    if named_by == "tokenizer_class":
        config = Path("source/config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "Qwen2Tokenizer"}))
        start = ["model.init_from=source"]
    exported, expected = train_and_export(*start), load("source")
    assert type(exported) is type(expected)
    assert exported(TEXT).input_ids == expected(TEXT).input_ids


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("gpt2", None), ("qwen2", "GPT2Tokenizer"), ("llama", "LlamaTokenizerFast"), ("llama", "PreTrainedTokenizerFast")],
)
def test_data_made_from_the_models_own_folder_changes_no_file(model_type, name):
    config = {"tokenizer_class": name, "eos_token": SPECIAL[0], "chat_template": TURNS} if name else {}
    write_model("source", model_type, pieces=name == "LlamaTokenizerFast", **config)
    prepare("source", {"messages": CHAT} if name else {"text": TEXT * 9})
    train_and_export("model.init_from=source")
    files = {path.name for path in Path("source").iterdir()}
    assert {path.name for path in Path("out").iterdir()} == files
    for file in files - {"config.json", "model.safetensors"}:
        assert Path("out", file).read_bytes() == Path("source", file).read_bytes(), file


@pytest.mark.parametrize("saved_again", [False, True])
def test_named_templates_stay_unless_another_was_trained_with(saved_again):
    named = {"default": TURNS, "tool_use": "Tools. " + TURNS, "with notes é": "Notes. " + TURNS}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    write_model("source", eos_token="<|over|>", chat_template=listed)
    if saved_again:
        load("source").save_pretrained("source")
    prepare("source", {"messages": CHAT})
    assert train_and_export("model.init_from=source").chat_template == named

    Path("own.jinja").write_text("Mine. " + TURNS)
    tokens = prepare("source", {"messages": CHAT}, "--chat-template", "own.jinja")
    exported = train_and_export("model.init_from=source", "train.steps=2", "run.allow_change=data.train")
    assert rendered(exported) == rendered(exported, tools=TOOLS) == tokens
    assert not Path("out/additional_chat_templates").exists()


@pytest.mark.parametrize("recorded", [True, False])
def test_a_base_model_taught_its_siblings_turns_answers_and_stops(recorded):
    write_model("base", eos_token=SPECIAL[0])
    write_model("instruct", eos_token="<|over|>", chat_template=TURNS)
    tokens = prepare("instruct", {"messages": CHAT})
    overrides = ["model.init_from=base", "train.steps=120", "optimizer.learning_rate=0.03"]
    if not recorded:
        with h5py.File("data.h5", "r+") as file:
            del file["tokenizer"]
        overrides.append("model.tokenizer=instruct")
    assert rendered(train_and_export(*overrides)) == tokens
    answer = transformers.pipeline("text-generation", "out")(CHAT[:1], do_sample=False, max_new_tokens=40)
    assert answer[0]["generated_text"] == CHAT
