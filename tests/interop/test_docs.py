"""Runs the commands that the README, docs/ and the decks' comments show, in order, with a folder for each page.

To keep this cheap, `train` is stopped after one step, a job of more than two ranks is planned rather than run, and
downloads and the reader's own files are tiny stand-ins. Other people's programs are not run. The Python of
some pages is run too, between their commands.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise, takewhile
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from harness import ROOT, checkpoint_path, tessera, write_deck

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMAND = r"(?:\S*bin/)?(?:tessera|mpirun|srun|sbatch|make|python3 scripts/\S+|hf download) "
WITH_PYTHON = [ROOT / "docs/guide/surrogates.md", ROOT / "docs/guide/pytorch-models.md"]
SMALLER = {"scripts/prepare_heat.py": ["--train=16", "--test=4"], "scripts/prepare_flow.py": ["--train=1", "--test=1"]}
TEXT = "Which queue has GPUs? Use boost.\n" * 400
CHATS = (json.dumps({"prompt": "Which queue has GPUs?", "completion": "Use boost."}) + "\n") * 600
PAIRS = (json.dumps({"prompt": "Which queue has GPUs?", "chosen": "Use boost.", "rejected": "Use GPUs."}) + "\n") * 20

TRAINING = {"train.steps": 9000, "train.batch_size": 16}
ON_TEXT = TRAINING | {"data.train": "held-out.txt", "data.sequence_length": 16}
ON_TOKENS = ON_TEXT | {"data.train": "data/train.h5"}
LLAMA = ON_TEXT | {"model.family": "llama", "model.layers": 8, "model.width": 32, "model.heads": 4}
LLAMA |= {"model.vocab_size": 256}
NETWORK = TRAINING | {"model.family": "network", "model.loss": "cross_entropy", "data.train": "pictures.h5"}
for layer in ("conv", "stem", "branch"):
    NETWORK |= {f"layer.{layer}.type": "conv2d", f"layer.{layer}.channels": 2, f"layer.{layer}.kernel": 1}
NETWORK |= {"layer.flat.type": "flatten", "layer.head.type": "linear", "layer.head.features": 10}
OWN_DECKS = {"my.ini": LLAMA, "deck.ini": LLAMA, "finetune.ini": ON_TOKENS, "small.ini": NETWORK, "tune.ini": NETWORK}


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    """Each command's words, with the lines of output that follow a `$` prompt."""
    lines = page.read_text().replace("\\\n", " ").splitlines()
    fenced = False
    for number, line in enumerate(lines):
        fenced ^= line.startswith("```")
        if line == "```python" and page in WITH_PYTHON:
            yield ["python3", "-c", "\n".join(takewhile(lambda text: text != "```", lines[number + 1 :]))], []
        elif found := re.match(rf"(\$ {'|' if fenced else ''}|    |#   )({COMMAND}.*)", line):
            following = takewhile(lambda text: not text.startswith(("```", "$ ")), lines[number + 1 :])
            yield shlex.split(found[2], comments=True), list(following) if found[1] == "$ " else []


def write_pictures(path, shape=(1, 28, 28)):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["inputs"] = np.random.default_rng(1).integers(256, size=(100, *shape), dtype=np.uint8)
        file["targets"] = np.arange(100) % 10


def write_model(folder):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], special_tokens=["<|endoftext|>"], show_progress=False)
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 16}
    tokens = {"vocab_size": tokenizer.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model("gpt2" if folder.name == "gpt2" else "llama", **sizes, **tokens)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def own_files(tmp_path_factory):
    """What the pages take the reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    for name in ("README.md", "docs", "include", "inputs", "jobs", "scripts", "src", "tests"):
        (folder / name).symlink_to(ROOT / name)
    for name, keys in OWN_DECKS.items():
        write_deck(folder / name, keys)
    (folder / "my-text").mkdir()
    for name in ("held-out.txt", "my-text/a.txt"):
        (folder / name).write_text(TEXT)
    for name in ("chats.jsonl", "conversations.jsonl", "held-out.jsonl"):
        (folder / name).write_text(CHATS)
    (folder / "preferences.jsonl").write_text(PAIRS)
    write_pictures(folder / "pictures.h5")
    write_model(folder / "models/gpt2")
    write_model(folder / "models/smollm2")
    return folder


def train_one_step(deck, *overrides, ranks=None):
    if not any(word.startswith("run.directory") for word in overrides):  # A page's examples may be alternatives.
        shutil.rmtree(Path("runs", Path(deck).stem), ignore_errors=True)
    return tessera("train", deck, *overrides, "run.time_limit=1s", ranks=ranks, status=75).stdout


def supply_checkpoints(arguments):
    """Makes those of the reader's earlier runs that the arguments name."""
    deck = next((word for word in arguments if word in OWN_DECKS), "my.ini")
    for name in re.findall(r"\w+/\w+/checkpoints/step-\d+\.h5", " ".join(arguments)):
        if not Path(name).exists():
            train_one_step(deck, "run.directory=runs/earlier")
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkpoint_path(Path("runs/earlier"), 1), name)
            shutil.rmtree("runs/earlier")


def run_tessera(arguments, ranks=None):
    arguments = [word.replace("~/.local/share/tessera/", "") for word in arguments]
    command, *rest = arguments
    if "cuda" in rest or any(re.fullmatch(r"\[.*|[A-Z_]+", word) for word in rest):  # Needs a GPU, or is a synopsis.
        assert set(re.findall(r"--[a-z-]+", " ".join(rest))) <= set(tessera(command, "--help").stdout.split())
        return ""
    if command == "train" and "budget" in " ".join(rest):  # Perhaps more than this machine has.
        return tessera("plan", *rest, "parallel.cluster=inputs/clusters/dgx-h100.ini", "--ranks", ranks or 1).stdout
    if command == "train" and ranks and ranks > 2:
        return tessera("plan", *rest, "--ranks", ranks).stdout
    supply_checkpoints(rest)
    if command == "train":
        return train_one_step(*rest, ranks=ranks)
    cheaper = ["--only", "norm"] if command == "selftest" else []
    return tessera(*arguments, *cheaper, ranks=ranks if command == "check" else None).stdout


def run(words):
    match [Path(words[0]).name, *words[1:]]:
        case ["tessera", *arguments]:
            return run_tessera(arguments)
        case ["mpirun" | "srun", *rest]:
            start = [Path(word).name for word in rest].index("tessera")
            return run_tessera(rest[start + 1 :], int(dict(pairwise(rest[:start])).get("-n", 4)))
        case ["sbatch", *rest]:
            script, *arguments = [word for word in rest if not word.startswith("--")]
            assert Path(script).is_file()
            return run_tessera(["train", *arguments])
        case ["make", *rest]:
            rules = "".join(file.read_text() for file in [ROOT / "Makefile", *ROOT.glob("scripts/make/*.mk")])
            assert {word for word in rest if not re.search("=|^-", word)} <= set(re.findall(r"(?m)^([a-z-]+):", rules))
        case ["hf", "download", *_, "--local-dir", folder]:
            assert Path(folder, "config.json").is_file()
        case ["python3", "scripts/prepare_fashion_mnist.py", folder, *options]:  # tests/release has the real pictures.
            side = 28 * int(dict(pairwise(options)).get("--scale", 1))
            for name in ("train.h5", "test.h5"):
                write_pictures(Path(folder, name), (3 if "--rgb" in options else 1, side, side))
        case ["python3", "-c", code]:
            exec(code, {})
        case ["python3", *rest]:
            smaller = SMALLER.get(rest[0], [])
            if "resnet18.pt2" in rest and not Path("resnet18.pt2").exists():
                program = torch.export.export(timm.create_model("resnet18").train(), (torch.randn(2, 3, 56, 56),))
                torch.export.save(program, "resnet18.pt2")
            expanded = [word for pattern in rest for word in (Path().glob(pattern) if "*" in pattern else [pattern])]
            subprocess.run([sys.executable, *expanded, *smaller], check=True)
        case _:
            raise AssertionError(f"no way to run {words}")
    return ""


def outline(line):
    """Figures follow the machine and the time model; the words around them must stay."""
    return re.sub(r"\d[\d.]*", "0", " ".join(line.split()))


@pytest.mark.parametrize(
    "page", [page for page in (*PAGES, *sorted(ROOT.glob("inputs/*.ini"))) if any(examples(page))], ids=name_of
)
def test_the_commands_work(page, own_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(own_files, tmp_path / "reader", symlinks=True))
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **keys: create_model(name, **keys))
    for words, shown in examples(page):
        print("$", shlex.join(words))
        printed = {outline(line) for line in run(words).splitlines()}
        assert [line for line in shown if line.strip() not in ("", "...") and outline(line) not in printed] == []


def test_commands_are_found_in_each_style_and_not_in_prose(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "make sure\n    tessera keys \\\n  --json\n```\nmake test  # all\n$ bin/tessera plan 'a b'\nmesh\n```\n"
        "#   sbatch x\nmake sure\n"
    )
    assert list(examples(page)) == [
        (["tessera", "keys", "--json"], []),
        (["make", "test"], []),
        (["bin/tessera", "plan", "a b"], ["mesh"]),
        (["sbatch", "x"], []),
    ]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [name_of(page) for page in PAGES[1:] if f"({name_of(page)})" not in PAGES[0].read_text()] == []
