"""Published models on English text, by the steps that the fine-tuning decks in inputs/ describe."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import h5py
import httpx
import huggingface_hub
import pytest
import torch
import transformers
from torch.nn import functional

from harness import ROOT, tessera, tessera_json

LICENCES = Path("/usr/share/common-licenses")


@pytest.fixture(autouse=True)
def remove_files(tmp_path):
    yield
    shutil.rmtree(tmp_path)  # Two gigabytes, which pytest would keep.


def download(name: str, *files: str) -> Path:
    patterns = ["config.json", "model.safetensors", "tokenizer.json", *files]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


def prepare(model: Path, source: Path, text: str, *options: str | Path) -> Path:
    source.write_text(text)
    tokens = source.with_suffix(".h5")
    subprocess.run([sys.executable, ROOT / "scripts/prepare_text.py", model, tokens, source, *options], check=True)
    return tokens


def transformers_loss(folder: Path, samples: list[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """The mean over the scored tokens, with each sample run alone and unpadded."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses = []
    with torch.no_grad():
        for tokens, scored in samples:
            logits = model(tokens[None, :-1]).logits[0]
            losses.append(functional.cross_entropy(logits, tokens[1:], reduction="none")[scored[1:]])
    return torch.cat(losses).mean().item()


def fine_tune(capsys, folder: Path, model: Path, samples: list, gain: float, *deck: object) -> None:
    """The validation loss is transformers' before training and after export, and falls by `gain` between."""
    deck = (*deck, f"model.init_from={model}", f"run.directory={folder / 'run'}", "run.precision=fp32")
    before = tessera_json("evaluate", *deck, "--checkpoint", "initial")["loss"]
    expected_before = transformers_loss(model, samples)
    assert before == pytest.approx(expected_before, abs=1e-3)

    tessera("train", *deck, timeout=600)
    after = tessera_json("evaluate", *deck)["loss"]
    assert after < before - gain

    tessera("export", folder / "run", folder / "export")
    expected_after = transformers_loss(folder / "export", samples)
    assert after == pytest.approx(expected_after, abs=1e-3)
    with capsys.disabled():
        print(f"\n{deck[0].stem}: loss before {before:.6f} (transformers: {expected_before:.6f})")
        print(f"{deck[0].stem}: loss after  {after:.6f} (transformers: {expected_after:.6f})")


def test_gpt2_on_text(tmp_path, capsys):
    model, sequence = download("openai-community/gpt2"), 128
    texts = {
        "train": " ".join((LICENCES / "GPL-3").read_text().split()),
        "validation": " ".join((LICENCES / "LGPL-2.1").read_text().split()[:500]),
    }
    files = [f"data.{name}={prepare(model, tmp_path / f'{name}.txt', text)}" for name, text in texts.items()]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(model)(texts["validation"]).input_ids)
    samples = [(sample, sample >= 0) for sample in tokens.unfold(0, sequence + 1, sequence)]
    overrides = [f"data.sequence_length={sequence}", "train.batch_size=4", "train.epochs=0.4"]
    fine_tune(capsys, tmp_path, model, samples, 0.02, ROOT / "inputs/finetune-gpt2.ini", *files, *overrides)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported(texts["validation"]).input_ids == tokens.tolist()


def conversation(node: int) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Is node {node} free?"},
        {"role": "assistant", "content": f"Ask Slurm: sinfo -n cn{node}."},
    ]


def test_smollm2_on_conversations(tmp_path, capsys):
    travelling = ["tokenizer_config.json", "generation_config.json"]
    model = download("HuggingFaceTB/SmolLM2-135M-Instruct", *travelling)
    files = []
    for name, nodes in {"train": [3, 14, 159, 26, 5, 358], "validation": [9, 7932]}.items():
        lines = "".join(json.dumps({"messages": conversation(node)}) + "\n" for node in nodes)
        files.append(f"data.{name}={prepare(model, tmp_path / f'{name}.jsonl', lines)}")
    with h5py.File(tmp_path / "validation.h5") as file:
        tokens, scored = torch.tensor(file["tokens"][...].astype(int)), torch.tensor(file["loss_mask"][...] > 0)
        samples = [(tokens[begin:end], scored[begin:end]) for begin, end in pairwise(file["document_offsets"])]
    overrides = ["data.sequence_length=56", "train.batch_size=2", "train.epochs=1", "optimizer.warmup_steps=0"]
    fine_tune(capsys, tmp_path, model, samples, 0.5, ROOT / "inputs/finetune-chat.ini", *files, *overrides)

    for name in travelling:
        assert (tmp_path / "export" / name).read_bytes() == (model / name).read_bytes()
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert "<|im_start|>user\nIs node 1 free?" in exported.apply_chat_template(conversation(1), tokenize=False)


def test_smollm2_answers_and_stops_in_the_format_it_was_taught(tmp_path):
    """The template ends a turn with another token than the one at which the published model stops."""
    model = download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json", "generation_config.json")
    template = tmp_path / "own.jinja"
    template.write_text(
        "{% for m in messages %}{{ 'Q: ' + m.content + '\nA:' if m.role == 'user' else ' ' + m.content + "
        "'<|endoftext|>' }}{% endfor %}"
    )
    chat = [{"role": "user", "content": "Which queue has GPUs?"}, {"role": "assistant", "content": "Use boost."}]
    tokens = prepare(
        model, tmp_path / "chats.jsonl", json.dumps({"messages": chat}) + "\n", "--chat-template", template
    )
    overrides = [f"model.init_from={model}", f"data.train={tokens}", f"data.validation={tokens}"]
    overrides += [f"run.directory={tmp_path / 'run'}", "data.sequence_length=24", "train.batch_size=1"]
    overrides += ["train.epochs=8", "optimizer.warmup_steps=0", "optimizer.learning_rate=2e-4"]
    tessera("train", ROOT / "inputs/finetune-chat.ini", *overrides, timeout=600)
    tessera("export", tmp_path / "run", tmp_path / "export", "--dtype", "bf16")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype=torch.float32)
    output = exported.generate(**prompt, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(output[0]) == "Q: Which queue has GPUs?\nA: Use boost.<|endoftext|>"
