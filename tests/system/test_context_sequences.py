"""Language models give one rank's result when context ranks share each sequence."""

import functools
import json

import pytest

from equivalence import TOLERANCE, differences, disagreements, pinned, run_baseline
from harness import ROOT, checkpoint_path, read_metrics, tessera, tessera_json, write_documents
from tiny_runs import random_chats, random_pairs, tiny_deck

SGD = {"optimizer.type": "sgd", "optimizer.beta1": None, "optimizer.epsilon": None, "optimizer.momentum": 0.5}
LINEAR = {"model.linear_key_heads": 4, "model.linear_value_heads": 4, "model.linear_key_width": 6}
LINEAR |= {"model.linear_value_width": 5, "model.layer_types": ["linear", "full"]}
# With 6 heads, 2 ranks trade them, 3 do after repeating the 2 key heads, and 4 gather the keys. They then deal out
# their queries in stripes, unless there is a window or their runs are of 9 positions.
MODELS = {
    "llama": {},
    "gpt2": {"model.family": "gpt2", "model.kv_heads": None, "model.context_length": 50, "train.z_loss": 0.01},
    "packed": {"data.packing": "packed", "model.qk_norm": True, "lora.rank": 3, "lora.alpha": 30, "lora.dropout": 0.1},
    "windows": {
        "model.family": "gemma3",
        "model.window": 7,
        "model.layer_types": ["sliding", "full"],
        "data.sequence_length": 36,
    },
    "delta": {"model.family": "qwen3_5", "data.packing": "packed"} | LINEAR,
    "experts": {
        "model.experts": 4,
        "model.active_experts": 2,
        "model.balance_weight": 0.3,
        "data.packing": "documents",
    },
    "dpo": {"train.objective": "dpo", "train.dpo_beta": 0.5, "data.sequence_length": 24},
}
OFFLOAD = "memory.shard_param_frac=1 memory.offload_optim_frac=1 memory.offload_param_frac=1"
WITH_OTHER_AXES = [
    (4, f"parallel.context=2 {OFFLOAD} memory.recompute=selective"),
    (4, "parallel.context=2 parallel.tensor=2 parallel.sequence_parallel=true"),
    (
        4,
        "parallel.context=2 parallel.pipeline=2 parallel.schedule=zb_h1 "
        "parallel.microbatch_size=2 memory.recompute=full",
    ),
    (6, "parallel.context=3 parallel.tensor=2 parallel.random_strategies=3"),
]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    @functools.cache
    def deck(model):
        folder = tmp_path_factory.mktemp(model)
        keys = {"data.sequence_length": 48, "train.steps": 3, "optimizer.learning_rate": 0.3} | SGD | MODELS[model]
        for name, count in [("train", 90), ("validation", 23)]:
            documents = random_pairs(count, 24, count) if model == "dpo" else random_chats(count, 40, count)
            keys[f"data.{name}"] = write_documents(folder / f"{name}-documents.h5", documents, model == "dpo")
        return run_baseline(folder, "llama", **keys)

    return deck


def check_layout(deck, run, ranks, overrides):
    assert disagreements(deck, run, ranks, pinned(f"{overrides} run.scramble={ranks}")) == {}
    found, wanted = read_metrics(run), read_metrics(deck.parent / "run")
    for column in ("balance_loss", "expert_load", "z_loss"):
        assert found[column] == pytest.approx(wanted[column], rel=TOLERANCE, nan_ok=True)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("model", MODELS)
def test_context_alone_matches_one_rank(baseline, tmp_path, model, ranks):
    check_layout(baseline(model), tmp_path, ranks, f"parallel.context={ranks}")


@pytest.mark.parametrize(("ranks", "overrides"), WITH_OTHER_AXES)
@pytest.mark.parametrize("model", ["gpt2", "packed", "delta", "dpo"])
def test_context_with_each_other_axis_matches_one_rank(baseline, tmp_path, model, ranks, overrides):
    check_layout(baseline(model), tmp_path, ranks, overrides)


@pytest.mark.parametrize(
    ("model", "ranks", "overrides"),
    [
        ("experts", 4, "parallel.context=2 parallel.expert=2 memory.recompute=full"),
        ("packed", 8, "parallel.context=4 parallel.tensor=2 memory.recompute=full"),
        ("llama", 4, "parallel.context=4 memory.recompute=selective"),
        ("llama", 4, "parallel.context=2 parallel.sharding=solver parallel.tensor=2"),
        ("llama", 5, "parallel.context=5"),  # It does not divide the sequence.
        ("packed", 3, "parallel.tensor=3 model.ffn_width=100 parallel.sharding=solver"),
    ],
)
def test_further_layouts_match_one_rank(baseline, tmp_path, model, ranks, overrides):
    check_layout(baseline(model), tmp_path, ranks, overrides)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_key_heads_are_repeated_for_tensor_ranks_that_outnumber_them(tmp_path, sequence_parallel):
    deck = run_baseline(tmp_path, "qwen", **{"data.sequence_length": 16, "train.steps": 2})
    overrides = pinned(f"parallel.tensor=2 parallel.sequence_parallel={sequence_parallel}")
    assert disagreements(deck, tmp_path / "split", 2, overrides) == {}
    ops = tessera_json("plan", deck, "--ranks", 2, *overrides.split())["ops"]
    assert {op["strategy"] for op in ops if op["type"] == "attention"} == {"_ k"}


def test_restart_onto_another_context(baseline, tmp_path):
    deck, line = baseline("packed"), [f"run.directory={tmp_path}/run", *pinned().split()]
    tessera("train", deck, *line, "parallel.context=4", ranks=4)
    for step in (2, 3):
        checkpoint_path(tmp_path / "run", step).unlink()
    assert "each sample shared by 3 ranks" in tessera("train", deck, *line, "parallel.context=3", ranks=3).stdout
    assert max(differences(tmp_path / "run", deck.parent / "run").values()) < TOLERANCE


def test_a_saved_plan_keeps_its_context(baseline, tmp_path):
    tessera("plan", baseline("llama"), "--ranks", 4, "parallel.context=2", "--save", tmp_path / "plan.json")
    assert (
        tessera_json("plan", baseline("llama"), "--ranks", 4, f"parallel.plan={tmp_path}/plan.json")["mesh"]["context"]
        == 2
    )


@pytest.mark.parametrize(("model", "ranks"), [("packed", 3), ("llama", 4), ("delta", 2)])
def test_the_check_passes_in_bf16(baseline, model, ranks):
    report = tessera_json("check", baseline(model), "run.precision=bf16", f"parallel.context={ranks}", ranks=ranks)
    assert report["passed"]
    assert report["gradient_error"] > 0


def test_fp8_matches_one_rank(tmp_path):
    keys = {"model.layers": 1, "model.width": 128, "model.heads": 2, "model.ffn_width": 128, "run.precision": "fp8"}
    deck = tiny_deck(
        tmp_path, "llama", **(keys | {"data.sequence_length": 256, "train.steps": 1, "data.validation": None})
    )
    tessera("train", deck)
    tessera("train", deck, f"run.directory={tmp_path}/split", "parallel.context=2", ranks=2)
    assert read_metrics(tmp_path / "split")["grad_norm"] == pytest.approx(
        read_metrics(tmp_path / "run")["grad_norm"], rel=1e-3
    )


def test_a_context_that_divides_nothing_is_named(baseline):
    assert "divides no axis" in tessera("plan", baseline("llama"), "--ranks", 5, "parallel.context=5").stderr
    assert (
        "parallel.context = 3"
        in tessera("plan", baseline("llama"), "--ranks", 4, "parallel.context=3", status=2).stderr
    )


@pytest.mark.parametrize(
    ("ranks", "kernel", "collective"), [(2, "attention", "all_to_all"), (4, "offset", "all_gather")]
)
def test_every_op_is_really_split(baseline, ranks, kernel, collective):
    line = ["plan", baseline("packed"), "--ranks", ranks, f"parallel.context={ranks}"]
    assert [op["name"] for op in tessera_json(*line)["ops"] if op["strategy"] == "_ _ _"] == []
    program = tessera(*line, "--program").stdout
    assert kernel in program
    assert f"attention.{collective}" in program


@pytest.mark.parametrize(("positions", "ranks"), [(2**17, 8), (2**20, 64)])
def test_long_contexts_fit_with_fused_attention_and_no_offload(positions, ranks):
    keys = [f"parallel.cluster={ROOT / 'inputs/clusters/dgx-h100.ini'}", f"data.sequence_length={positions}"]
    result = tessera(
        "plan", ROOT / "inputs/llama3-8b.ini", *keys, f"model.context_length={positions}", "--ranks", ranks, "--json"
    )
    assert "attention" not in result.stderr
    plan = json.loads(result.stdout)
    assert plan["mesh"]["context"] * plan["mesh"]["tensor"] <= 32, "more ranks than heads would gather their keys"
    assert plan["mesh"]["context"] > 1
    assert plan["offload_bytes_per_step"] == 0
