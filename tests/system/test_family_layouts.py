"""The families beyond GPT-2 and Llama give one rank's result under every kind of plan, and start from a configuration.

tests/interop has their mathematics.
"""

import functools
import json
import shutil

import numpy as np
import pytest

from equivalence import TOLERANCE, differences, disagreements, pinned, run_baseline
from harness import checkpoint_path, read_metrics, read_tensors, tessera, tessera_json, write_documents
from tiny_runs import VOCABULARY, random_chats, random_pairs, tiny_deck

WINDOW = {"model.window": 5, "model.layer_types": ["sliding", "full"]}
LINEAR = {"model.linear_key_heads": 2, "model.linear_value_heads": 4, "model.linear_key_width": 6}
LINEAR |= {"model.linear_value_width": 5, "model.layer_types": ["linear", "full"]}
FAMILIES = {
    "gemma3": WINDOW | {"model.logit_cap": 2, "model.attention_bias": True},
    "olmo3": WINDOW,
    "granite": {"model.mlp_bias": True, "model.residual_multiplier": 0.6, "model.logit_divisor": 0.8},
    "phi3": {"model.window": 7, "model.rope_fraction": 0.5, "lora.rank": 3, "lora.alpha": 30},
    "qwen3_5": LINEAR,
}
SGD = {"optimizer.type": "sgd", "optimizer.beta1": None, "optimizer.epsilon": None, "optimizer.momentum": 0.5}
OFFLOAD = "memory.shard_param_frac=1 memory.offload_optim_frac=1 memory.offload_param_frac=1"
LAYOUTS = [
    (2, "parallel.tensor=2 parallel.sequence_parallel=true memory.recompute=selective"),
    (4, f"parallel.pipeline=2 parallel.schedule=zb_h1 parallel.microbatch_size=2 memory.recompute=full {OFFLOAD}"),
    (4, "parallel.tensor=2 parallel.random_strategies=5"),
]


def family_keys(family):
    return {"model.family": family, "model.layers": 4, "model.ffn_width": 72} | FAMILIES[family]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Packed rows of two chunks, the second of them short."""

    @functools.cache
    def deck(family):
        folder = tmp_path_factory.mktemp(family)
        files = {
            f"data.{name}": write_documents(folder / f"{name}-documents.h5", random_chats(count, 60, count))
            for name, count in [("train", 60), ("validation", 13)]
        }
        keys = {"data.packing": "packed", "data.sequence_length": 72, "train.steps": 3, "optimizer.learning_rate": 0.3}
        return run_baseline(folder, "llama", **(family_keys(family) | SGD | files | keys))

    return deck


@pytest.mark.parametrize(("ranks", "overrides"), LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_layout_matches_one_rank(baseline, tmp_path, family, ranks, overrides):
    assert disagreements(baseline(family), tmp_path, ranks, pinned(f"{overrides} run.scramble={ranks}")) == {}


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_restart_onto_another_layout(baseline, tmp_path, family):
    deck = baseline(family)
    shutil.copytree(deck.parent / "run", tmp_path / "run")
    for step in (2, 3):
        checkpoint_path(tmp_path / "run", step).unlink()
    tessera("train", deck, f"run.directory={tmp_path}/run", "parallel.tensor=2", "parallel.sharding=solver", ranks=2)
    assert max(differences(tmp_path / "run", deck.parent / "run").values()) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_the_check_passes_in_bf16(baseline, family):
    assert tessera_json("check", baseline(family), "run.precision=bf16")["passed"]


@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_is_close_to_bf16(tmp_path, family):
    keys = {"model.layers": 2, "model.width": 128, "model.heads": 2, "model.ffn_width": 128, "model.init_std": 0.04}
    keys |= {"data.sequence_length": 128, "train.steps": 2, "train.batch_size": 2, "optimizer.learning_rate": 1e-3}
    keys |= {"model.linear_key_width": 32, "model.linear_value_width": 32} if family == "qwen3_5" else {}
    deck = tiny_deck(tmp_path, "llama", **(family_keys(family) | keys | {"data.validation": None}))
    for precision in ("bf16", "fp8"):
        tessera("train", deck, f"run.precision={precision}", f"run.directory={tmp_path}/{precision}")
    narrow, wide = read_metrics(tmp_path / "fp8"), read_metrics(tmp_path / "bf16")
    assert narrow["loss"] == pytest.approx(wide["loss"], rel=0.01)
    assert narrow["grad_norm"] == pytest.approx(wide["grad_norm"], rel=0.1)
    assert (narrow["grad_norm"] != wide["grad_norm"]).all()


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_dpo_with_muon_matches_one_rank(tmp_path, family):
    keys = {"train.objective": "dpo", "train.dpo_beta": 0.5, "train.steps": 2, "optimizer.type": "muon"}
    for name, count in [("train", 30), ("validation", 9)]:
        keys[f"data.{name}"] = write_documents(tmp_path / f"{name}-pairs.h5", random_pairs(count, 15, count), True)
    deck = run_baseline(tmp_path, "llama", **(family_keys(family) | keys))
    tessera("train", deck, f"run.directory={tmp_path}/split", *pinned("parallel.tensor=2").split(), ranks=2)
    found, wanted = read_metrics(tmp_path / "split"), read_metrics(tmp_path / "run")
    assert wanted["loss"][0] != wanted["loss"][1]
    assert found["validation_loss"][-1] == pytest.approx(wanted["validation_loss"][-1], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "override", "message"),
    [
        ("gemma3", "model.layer_types=sliding,linear", "a layer of gemma3 is full or sliding"),
        ("qwen3_5", "model.linear_key_heads=3", "must divide model.linear_value_heads"),
        ("qwen3_5", "model.rope_fraction=0.4", "3 of a head's 8 features"),
        ("phi3", "model.rope_scaling=yarn", "only longrope"),
        ("granite", "model.rope_scaling=yarn model.rope_factor=2", "model.rope_original_context is missing"),
        ("olmo3", "model.family=llama", "use family mistral"),
    ],
)
def test_bad_keys_are_refused_by_name(baseline, family, override, message):
    assert message in tessera("plan", baseline(family), "--ranks", 1, *override.split(), status=2).stderr


def test_a_key_of_another_family_has_no_effect(baseline):
    assert (
        "model.window has no effect on granite"
        in tessera("plan", baseline("granite"), "--ranks", 1, "model.window=4").stderr
    )


@pytest.fixture
def from_config(tmp_path):
    config = {"model_type": "olmo2", "num_hidden_layers": 1, "hidden_size": 48, "num_attention_heads": 6}
    config |= {"intermediate_size": 100, "vocab_size": VOCABULARY, "initializer_range": 0.3}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    keys = dict.fromkeys(["model.family", "model.layers", "model.kv_heads", "model.init_std"])
    keys |= {"model.init_from": tmp_path / "model", "optimizer.learning_rate": 1e-4, "optimizer.schedule": "constant"}
    return tiny_deck(tmp_path, "llama", **keys)


def test_a_configuration_alone_trains_from_scratch_and_may_then_go(from_config, tmp_path):
    assert "starts from random ones" in tessera("train", from_config, "train.steps=1").stderr
    head = read_tensors(checkpoint_path(tmp_path / "run", 1))["lm_head.weight"]
    assert np.std(head) == pytest.approx(0.3, rel=0.05)
    shutil.rmtree(tmp_path / "model")
    tessera("train", from_config, "train.steps=2")
    assert len(read_metrics(tmp_path / "run")["loss"]) == 2


@pytest.mark.parametrize(
    "trace", ["pytorch_model.bin", "model-00001-of-00002.safetensors", ".cache/huggingface/download/a.incomplete"]
)
def test_a_folder_whose_weights_went_astray_is_not_trained_from_scratch(from_config, tmp_path, trace):
    (tmp_path / "model" / trace).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "model" / trace).touch()
    assert "has neither model.safetensors" in tessera("train", from_config, status=2).stderr
