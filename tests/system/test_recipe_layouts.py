"""Packed rows, LoRA, DPO and the z-loss give one rank's result under every kind of plan, and across a restart."""

import functools
import json
import shutil

import pytest

from equivalence import TOLERANCE, differences, disagreements, pinned, run_baseline
from harness import read_metrics, relative_error, tessera, write_documents
from tiny_runs import random_chats, random_pairs

SIZES = {"model.layers": 4, "model.heads": 12, "model.ffn_width": 72, "data.sequence_length": 12, "train.steps": 3}
PACKED = {"data.packing": "packed", "train.z_loss": 0.01}
# A large scale, so that the gradients are clipped.
LORA = {"lora.rank": 3, "lora.alpha": 30}
DPO = {"train.objective": "dpo", "train.dpo_beta": 0.5}
RECIPES = {
    "packed-gpt2": ("gpt2", PACKED),
    "packed-llama": ("llama", PACKED | {"model.kv_heads": 6}),
    "lora-gpt2": ("gpt2", PACKED | LORA | {"lora.also_train": "*.ln_f.*", "optimizer.learning_rate": 0.1}),
    "lora-llama": ("llama", PACKED | LORA | {"model.kv_heads": 6}),
    "lora-qwen": (
        "qwen",
        LORA
        | {"model.kv_heads": 6, "lora.dropout": 0.2, "lora.targets": ["q_proj", "v_proj", "down_proj"]}
        | {"lora.also_train": "*embed_tokens*", "optimizer.learning_rate": 0.1},
    ),
    "dpo-llama": ("llama", DPO | {"model.kv_heads": 6}),
    "dpo-lora": ("gpt2", DPO | LORA | {"optimizer.learning_rate": 0.1}),
}
OFFLOAD = "memory.shard_param_frac=1 memory.offload_optim_frac=1 memory.offload_param_frac=1"
LAYOUTS = [
    (3, "parallel.microbatch_size=2 memory.chunk_size=9KiB run.scramble=1"),
    (2, "parallel.tensor=2 parallel.sequence_parallel=true memory.recompute=full"),
    (4, "parallel.pipeline=2 parallel.tensor=2 parallel.schedule=zb_h1 parallel.microbatch_size=2 run.scramble=2"),
    (4, f"parallel.pipeline=2 parallel.schedule=chimera parallel.microbatch_size=1 {OFFLOAD}"),
    (4, "parallel.tensor=2 parallel.random_strategies=5 run.scramble=3"),
]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    @functools.cache
    def deck(recipe):
        model, keys = RECIPES[recipe]
        folder, pairs = tmp_path_factory.mktemp(recipe), "train.objective" in keys
        make = random_pairs if pairs else random_chats
        files = {
            f"data.{name}": write_documents(folder / f"{name}-documents.h5", make(count, 15, count), pairs)
            for name, count in [("train", 40), ("validation", 13)]
        }
        return run_baseline(folder, model, **(SIZES | files | keys))

    return deck


@pytest.mark.parametrize(("ranks", "overrides"), LAYOUTS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_layout_matches_one_rank(baseline, tmp_path, recipe, ranks, overrides):
    deck = baseline(recipe)
    assert disagreements(deck, tmp_path, ranks, pinned(overrides)) == {}
    found, wanted = read_metrics(tmp_path), read_metrics(deck.parent / "run")
    assert list(found["tokens_seen"]) == list(wanted["tokens_seen"])
    if own := next((name for name in ("margin", "z_loss") if wanted[name][-1] == wanted[name][-1]), None):
        assert relative_error(found[own], wanted[own]) < 1e-4


@pytest.mark.parametrize("recipe", RECIPES)
def test_restart_onto_another_layout(baseline, tmp_path, recipe):
    deck = baseline(recipe)
    shutil.copytree(deck.parent / "run", tmp_path / "run")
    for step in (2, 3):
        (tmp_path / f"run/checkpoints/step-{step:08}.h5").unlink()
    log = tessera("train", deck, f"run.directory={tmp_path}/run", *pinned("parallel.tensor=2").split(), ranks=2).stdout
    assert max(differences(tmp_path / "run", deck.parent / "run").values()) < TOLERANCE
    assert "computing the reference" not in log
    assert "base-" not in log


def test_adapters_add_no_collective_to_a_tensor_parallel_block(baseline):
    def collectives(*overrides):
        layout = pinned("parallel.tensor=2 parallel.sequence_parallel=false parallel.microbatch_size=7").split()
        listing = tessera("plan", baseline("packed-llama"), "--ranks", 2, "--program", *layout, *overrides).stdout
        return sum("all_reduce" in line and "chunk" not in line for line in listing.splitlines())

    # The embedding is frozen, so the first block needs no gradient of its input.
    assert collectives("lora.rank=4") == collectives("model.freeze=*embed_tokens*,*.0.input_layernorm.*") > 8


def test_a_plan_is_not_reused_for_another_recipe(baseline, tmp_path):
    deck = baseline("packed-gpt2")
    tessera("plan", deck, "--ranks", 1, "--save", tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["made_for"]["data.packing"] == "packed"
    words = [f"parallel.plan={tmp_path}/plan.json", f"run.directory={tmp_path}/run", "lora.rank=2"]
    assert "plan.json" in tessera("train", deck, *words, status=2).stderr
