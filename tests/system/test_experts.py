"""A mixture of experts gives one rank's result however its experts are spread, and whatever the routing.

tests/interop has its mathematics.
"""

import functools
import json
import shutil

import numpy as np
import pytest

from equivalence import TOLERANCE, differences, disagreements, pinned, run_baseline
from harness import checkpoint_path, read_metrics, read_tensors, relative_error, tessera, tessera_json, write_documents
from tiny_runs import random_chats, random_pairs, tiny_deck

EXPERTS = {"model.experts": 12, "model.active_experts": 2, "model.expert_width": 24, "model.balance_weight": 0.3}
SGD = {"optimizer.type": "sgd", "optimizer.beta1": None, "optimizer.epsilon": None, "optimizer.momentum": 0.5}
SHARED = {"model.family": "qwen3_5", "model.layer_types": "full", "model.shared_expert_width": 20}
MODELS = {"mixtral": {}, "shared": SHARED, "lora": {"lora.rank": 3, "lora.alpha": 30}}
OFFLOAD = "memory.shard_param_frac=1 memory.offload_optim_frac=1 memory.offload_param_frac=1"
# Gathered weights, split features, and experts dealt out to data ranks, to some of them, to tensor ranks and to both.
STRATEGIES = [
    (2, "parallel.expert=1 memory.shard_param_frac=1"),
    (2, "parallel.expert=1 parallel.tensor=2 parallel.sequence_parallel=true"),
    (3, "parallel.expert=3"),
    (4, f"parallel.expert=2 {OFFLOAD}"),
    (2, "parallel.expert=2 parallel.tensor=2"),
    (4, "parallel.expert=4 parallel.tensor=2 parallel.sequence_parallel=true memory.recompute=selective"),
]
COMPOSED = [
    (
        4,
        "parallel.expert=2 parallel.pipeline=2 parallel.schedule=zb_h1 "
        "parallel.microbatch_size=1 memory.recompute=full",
    ),
    (4, "parallel.expert=2 parallel.tensor=2 parallel.random_strategies=5"),
    (4, "parallel.expert=2 parallel.sharding=solver"),
]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Packed rows, whose ends are padding."""

    @functools.cache
    def deck(model):
        folder = tmp_path_factory.mktemp(model)
        files = {
            f"data.{name}": write_documents(folder / f"{name}-documents.h5", random_chats(count, 20, count))
            for name, count in [("train", 80), ("validation", 13)]
        }
        keys = {"data.packing": "packed", "data.sequence_length": 24, "train.steps": 3, "optimizer.learning_rate": 0.3}
        return run_baseline(folder, "llama", **(EXPERTS | MODELS[model] | SGD | files | keys))

    return deck


def check_layout(deck, run, ranks, overrides):
    assert disagreements(deck, run, ranks, pinned(f"{overrides} run.scramble={ranks}")) == {}
    found, wanted = read_metrics(run), read_metrics(deck.parent / "run")
    assert found["balance_loss"] == pytest.approx(wanted["balance_loss"], rel=TOLERANCE)
    assert found["expert_load"] == pytest.approx(wanted["expert_load"], rel=1e-7)


@pytest.mark.parametrize(("ranks", "overrides"), STRATEGIES + COMPOSED)
def test_strategy_matches_one_rank(baseline, tmp_path, ranks, overrides):
    check_layout(baseline("mixtral"), tmp_path, ranks, overrides)


@pytest.mark.parametrize(("ranks", "overrides"), [STRATEGIES[1], STRATEGIES[3], *COMPOSED[:2]])
@pytest.mark.parametrize("model", ["shared", "lora"])
def test_a_shared_expert_and_adapters_match_one_rank(baseline, tmp_path, model, ranks, overrides):
    check_layout(baseline(model), tmp_path, ranks, overrides)


@pytest.fixture(scope="module")
def lopsided(baseline, tmp_path_factory):
    """Routers that are 0 and stay so. Every token then takes the first two experts, which lie on one rank."""
    folder = tmp_path_factory.mktemp("lopsided")
    start = shutil.copy(checkpoint_path(baseline("mixtral").parent / "run", 1), folder / "start.h5")
    tessera("export", start, folder / "model")
    file = folder / "model/model.safetensors"
    contents = bytearray(file.read_bytes())
    end = 8 + int.from_bytes(contents[:8], "little")
    for name, entry in json.loads(contents[8:end]).items():
        if name.endswith(".gate.weight"):
            first, last = entry["data_offsets"]
            contents[end + first : end + last] = bytes(last - first)
    file.write_bytes(contents)
    keys = {"model.init_from": folder / "model", "model.freeze": "*.gate.weight", "data.sequence_length": 24}
    return run_baseline(folder, "llama", **(EXPERTS | SGD | keys | {"optimizer.weight_decay": 0, "train.steps": 3}))


def test_experts_without_tokens_stay_as_they_are(lopsided):
    assert set(read_metrics(lopsided.parent / "run")["expert_load"]) == {6}
    before, after = (read_tensors(checkpoint_path(lopsided.parent / "run", step)) for step in (1, 2))
    for name in ("gate_up_proj", "down_proj"):
        moved = (before[f"model.layers.0.mlp.experts.{name}"] != after[f"model.layers.0.mlp.experts.{name}"]).any(
            (1, 2)
        )
        assert moved.tolist() == [True] * 2 + [False] * 10


@pytest.mark.parametrize(("ranks", "overrides"), STRATEGIES)
def test_the_worst_routing_matches_one_rank(lopsided, tmp_path, ranks, overrides):
    check_layout(lopsided, tmp_path, ranks, overrides)


def test_dealt_experts_that_work_in_two_rounds_match_one_rank(tmp_path):
    keys = {
        "model.layers": 1,
        "model.experts": 4,
        "model.expert_width": 2048,
        "train.batch_size": 160,
        "train.steps": 1,
    }
    deck = run_baseline(tmp_path, "llama", **(EXPERTS | SGD | keys | {"data.validation": None, "model.init_std": 0.3}))
    line = pinned("parallel.expert=2 parallel.microbatch_size=80").split()
    assert "sort_choices 1360x2" in tessera("plan", deck, "--ranks", 2, "--program", *line).stdout
    check_layout(deck, tmp_path / "split", 2, "parallel.expert=2 parallel.microbatch_size=80")


def test_restart_onto_another_expert_count(baseline, tmp_path):
    deck, line = baseline("mixtral"), [f"run.directory={tmp_path}/run", *pinned().split()]
    tessera("train", deck, *line, "parallel.expert=4", ranks=4)
    for step in (2, 3):
        checkpoint_path(tmp_path / "run", step).unlink()
    assert "changes from 4 to 3" in tessera("train", deck, *line, "parallel.expert=3", ranks=3).stdout
    assert max(differences(tmp_path / "run", deck.parent / "run").values()) < TOLERANCE


@pytest.mark.parametrize(("ranks", "overrides"), [(1, ""), (2, "parallel.expert=2")])
def test_the_check_passes_in_bf16(baseline, ranks, overrides):
    assert tessera_json("check", baseline("shared"), "run.precision=bf16", *overrides.split(), ranks=ranks)["passed"]


def test_recomputation_saves_memory(baseline):
    line = ["--ranks", 1, "model.layers=8", "train.batch_size=64", "parallel.microbatch_size=64"]
    kept, remade = (
        tessera_json("plan", baseline("mixtral"), *line, f"memory.recompute={way}") for way in ("none", "full")
    )
    assert remade["memory"]["device"]["activations"] < 0.3 * kept["memory"]["device"]["activations"]


def test_fp8_is_close_to_bf16(tmp_path):
    keys = {"model.layers": 2, "model.width": 128, "model.heads": 2, "model.init_std": 0.04, "data.validation": None}
    keys |= {"data.sequence_length": 128, "train.steps": 2, "train.batch_size": 2, "optimizer.learning_rate": 1e-3}
    deck = tiny_deck(tmp_path, "llama", **(EXPERTS | keys))
    for precision in ("bf16", "fp8"):
        tessera(
            "train",
            deck,
            f"run.precision={precision}",
            f"run.directory={tmp_path}/{precision}",
            "parallel.expert=2",
            ranks=2,
        )
    narrow, wide = read_metrics(tmp_path / "fp8"), read_metrics(tmp_path / "bf16")
    assert narrow["loss"] == pytest.approx(wide["loss"], rel=0.01)
    assert (narrow["grad_norm"] != wide["grad_norm"]).all()


@pytest.fixture(scope="module")
def with_muon(tmp_path_factory):
    keys = {
        "optimizer.type": "muon",
        "train.steps": 3,
        "data.sequence_length": 24,
        "optimizer.weight_decay": 0,
        "model.experts": 4,
    }
    return run_baseline(tmp_path_factory.mktemp("muon"), "llama", **(EXPERTS | keys))


def test_muon_orthogonalises_each_experts_matrices(with_muon):
    before, after = (read_tensors(checkpoint_path(with_muon.parent / "run", step)) for step in (1, 2))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    values = np.linalg.svd((after[name] - before[name]).reshape(8, 24, -1), compute_uv=False)
    # The iteration leaves singular values from about 0.7 to 1.2. One matrix for all would leave far smaller ones.
    assert values[:, :12].min() > 0.5 * values.max()


@pytest.mark.parametrize(("ranks", "overrides"), [STRATEGIES[0], STRATEGIES[1], STRATEGIES[3]])
def test_muon_matches_one_rank(with_muon, tmp_path, ranks, overrides):
    tessera("train", with_muon, f"run.directory={tmp_path}", *pinned(overrides).split(), ranks=ranks)
    found, wanted = (read_tensors(checkpoint_path(run, 2)) for run in (tmp_path, with_muon.parent / "run"))
    assert max(relative_error(found[name], wanted[name]) for name in wanted) < 1e-4


def test_dpo_matches_one_rank(tmp_path):
    keys = {"train.objective": "dpo", "train.dpo_beta": 0.5, "train.steps": 2, "optimizer.learning_rate": 0.3}
    for name, count in [("train", 30), ("validation", 9)]:
        keys[f"data.{name}"] = write_documents(tmp_path / f"{name}-pairs.h5", random_pairs(count, 15, count), True)
    deck = run_baseline(tmp_path, "llama", **(EXPERTS | SGD | keys))
    check_layout(deck, tmp_path / "split", 2, "parallel.expert=2")


def test_the_report_shows_the_load_by_layer(baseline):
    run = baseline("mixtral").parent / "run"
    loads = json.loads((run / "summary.json").read_text())["expert_loads"]
    assert len(loads) > 1
    assert 1 < max(loads) <= read_metrics(run)["expert_load"].max()
    tessera("report", run)
    assert "Busiest expert of each layer" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.active_experts=13", "from 1 to model.experts (12)"),
        ("model.family=granite", "model.experts needs family"),
        ("model.mlp_bias=true", "has experts with this model.mlp_bias"),
        ("model.expert_layers=0", "leaves no layer with experts"),
        ("parallel.expert=8", "parallel.expert"),
        ("parallel.expert=3", "parallel.expert"),
    ],
)
def test_bad_keys_are_refused_by_name(baseline, override, message):
    assert message in tessera("plan", baseline("mixtral"), "--ranks", 8, override, status=2).stderr
