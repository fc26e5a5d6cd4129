"""Tensor and pipeline parallelism and every placement give one rank's result. The models take turns."""

import functools
import itertools
import json

import pytest

from equivalence import TOLERANCE, disagreements, pinned, run_baseline
from harness import read_metrics, relative_error, tessera, tessera_json
from tiny_runs import MODELS, assert_same_bits, read_state, tiny_deck

# Sizes that 2, 3 and 4 ranks can split, except the vocabulary, the batch of 7 and the layers.
SIZES = {"model.layers": 7, "model.heads": 12, "model.ffn_width": 72, "data.sequence_length": 12, "train.steps": 3}
KV_HEADS = {"gpt2": 12, "llama": 6, "qwen": 6}
SCHEDULES = ["fill_drain", "1f1b", "interleaved", "chimera", "zb_h1", "zb_v"]


def fractions(shard, optimizer, parameters):
    return (
        f"memory.shard_param_frac={shard} memory.offload_optim_frac={optimizer} memory.offload_param_frac={parameters}"
    )


PLACEMENTS = {
    "zero2": fractions(0, 0, 0) + " memory.reduce_gradients=microbatch",
    "zero3": fractions(1, 0, 0),
    "optimizer": fractions(1, 1, 0),
    "everything": fractions(1, 1, 1),
    "halves": fractions(0.5, 0.5, 0) + " memory.reduce_gradients=step memory.max_prefetch=1",
    "auto": "memory.device_budget=430KiB",
}


def taking_turns(cases):
    """Adds a model to each (ranks, overrides), and runs every other one with its streams in a random order."""
    return pytest.mark.parametrize(
        ("model", "ranks", "overrides"),
        [
            (model, ranks, overrides + (f" run.scramble={index}" if (index + index // 6) % 2 else ""))
            for index, (model, (ranks, overrides)) in enumerate(zip(itertools.cycle([*MODELS, *MODELS, "gpt2"]), cases))
        ],
    )


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    @functools.cache
    def deck(model):
        return run_baseline(tmp_path_factory.mktemp(model), model, **SIZES, **{"model.kv_heads": KV_HEADS[model]})

    return deck


def read_plan(run):
    return json.loads((run / "plan.json").read_text())


def check_layout(deck, run, ranks, overrides):
    """The run matches one rank's, and its plan is the one that was asked for."""
    assert disagreements(deck, run, ranks, pinned(overrides)) == {}
    keys, plan = dict(word.split("=") for word in overrides.split()), read_plan(run)
    found = {f"parallel.{axis}": size for axis, size in plan["mesh"].items()}
    found |= {"parallel.schedule": plan["schedule"], "memory.recompute": plan["recompute"]}
    assert all(str(value) == keys[key] for key, value in found.items() if key in keys)
    if "parallel.sequence_parallel" in keys:
        assert any(op["strategy"].endswith("s") for op in plan["ops"]) == (keys["parallel.sequence_parallel"] == "true")
    for key, share in [("offload_optim_frac", "offloaded_optimizer"), ("offload_param_frac", "offloaded_weights")]:
        if f"memory.{key}" in keys:
            assert plan["state"][share] == pytest.approx(float(keys[f"memory.{key}"]), abs=0.15)
    if "memory.device_budget" in keys:
        assert plan["device_bytes"] <= 430 << 10
        assert plan["state"]["sharded_weights"] + plan["state"]["offloaded_optimizer"] > 0


@taking_turns(
    [
        (ranks, f"parallel.tensor={tensor} parallel.sequence_parallel={sequence} parallel.microbatch_size=3")
        for sequence in ("true", "false")
        for ranks, tensor in [(2, 2), (3, 3), (4, 2), (6, 3)]
    ]
)
def test_megatron_layout(baseline, tmp_path, model, ranks, overrides):
    check_layout(baseline(model), tmp_path, ranks, overrides)


@taking_turns(
    [
        (
            ranks,
            f"parallel.tensor={tensor} parallel.sequence_parallel={sequence} parallel.tensor_chunks={chunks} {rest}",
        )
        for ranks, tensor, sequence, chunks, rest in [
            (2, 2, "true", 3, "parallel.microbatch_size=1"),
            (3, 3, "true", 2, "parallel.microbatch_size=1 memory.recompute=full"),
            (4, 2, "false", 4, "parallel.microbatch_size=2"),
        ]
    ]
)
def test_collectives_in_chunks(baseline, tmp_path, model, ranks, overrides):
    check_layout(baseline(model), tmp_path, ranks, overrides)
    assert (
        " in chunks"
        in tessera("plan", baseline(model), "--ranks", ranks, "--program", *pinned(overrides).split()).stdout
    )


@taking_turns(
    [
        (data * tensor, f"parallel.data={data} parallel.tensor={tensor} parallel.random_strategies={seed}")
        for seed, (data, tensor) in enumerate([(2, 2)] * 6 + [(1, 2), (2, 1), (1, 3), (3, 1), (2, 3)] * 2)
    ]
)
def test_random_strategies(baseline, tmp_path, model, ranks, overrides):
    check_layout(baseline(model), tmp_path, ranks, overrides)
    assert len({op["strategy"] for op in read_plan(tmp_path)["ops"]}) > 4


@taking_turns(
    [
        (stages, f"parallel.pipeline={stages} parallel.schedule={schedule} parallel.microbatch_size={size}")
        for stages, size in [(2, 2), (3, 1), (4, 1)]
        for schedule in SCHEDULES
        if (schedule, stages) != ("chimera", 3)
    ]
    + [
        (8, f"parallel.pipeline=2 parallel.tensor=2 parallel.schedule={schedule} parallel.microbatch_size=1")
        for schedule in SCHEDULES
    ]
    + [
        (3, "parallel.stage_layers=0,6,1"),
        (3, "parallel.stage_layers=2,5,0 parallel.schedule=zb_h1"),
        (2, "parallel.pipeline=2 parallel.schedule=fill_drain parallel.virtual_stages=3"),
        (8, "parallel.pipeline=2 parallel.tensor=2 parallel.schedule=zb_v parallel.random_strategies=1"),
    ]
)
def test_schedule(baseline, tmp_path, model, ranks, overrides):
    check_layout(baseline(model), tmp_path, ranks, overrides)


@taking_turns(
    [
        (1, "memory.recompute=full"),
        (4, "memory.recompute=full parallel.pipeline=2 parallel.tensor=2 parallel.schedule=zb_h1"),
        (4, "memory.recompute=full parallel.tensor=2 parallel.random_strategies=5"),
        (2, "memory.recompute=full parallel.schedule=chimera"),
        (1, "memory.recompute=selective"),
        (2, "memory.recompute=selective parallel.tensor=2 parallel.sequence_parallel=true"),
        (4, "memory.recompute=selective parallel.pipeline=2 parallel.tensor=2 parallel.schedule=zb_v"),
        (4, "memory.recompute=selective parallel.tensor=2 parallel.random_strategies=6"),
    ]
)
def test_recomputation(baseline, tmp_path, model, ranks, overrides):
    check_layout(baseline(model), tmp_path, ranks, overrides)


@taking_turns(
    [
        (ranks, f"{placement} {layout}")
        for ranks, layout in [
            (1, "parallel.microbatch_size=3"),
            (3, "parallel.microbatch_size=3"),
            (2, "parallel.microbatch_size=2"),
            (3, "parallel.microbatch_size=1"),
            (4, "parallel.microbatch_size=2 parallel.tensor=2"),
        ]
        for placement in PLACEMENTS.values()
    ]
    + [
        (4, f"{placement} parallel.pipeline=2 parallel.schedule={schedule} parallel.microbatch_size=1")
        for schedule in SCHEDULES
        for placement in PLACEMENTS.values()
    ]
    + [(8, f"{PLACEMENTS['everything']} parallel.pipeline=2 parallel.tensor=2 parallel.schedule=chimera")]
)
def test_placement(baseline, tmp_path, model, ranks, overrides):
    check_layout(baseline(model), tmp_path, ranks, overrides)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_evaluate_under_each_schedule(baseline, schedule):
    deck = baseline("qwen")
    found = tessera_json("evaluate", deck, "parallel.pipeline=2", f"parallel.schedule={schedule}", ranks=2)
    assert found["loss"] == pytest.approx(read_metrics(deck.parent / "run")["validation_loss"][-1], rel=TOLERANCE)


@pytest.mark.parametrize("model", MODELS)
def test_initial_weights_have_the_same_bits(tmp_path, model):
    deck = tiny_deck(tmp_path, model, **(SIZES | {"model.kv_heads": KV_HEADS[model], "train.steps": 0}))
    tessera("train", deck)
    layouts = ["parallel.tensor=2 parallel.random_strategies=2", "parallel.tensor=2 parallel.schedule=chimera"]
    for index, layout in enumerate(layouts):
        run = tmp_path / str(index)
        tessera("train", deck, f"run.directory={run}", *pinned(layout).split(), *PLACEMENTS["halves"].split(), ranks=4)
        assert_same_bits(read_state(run, 0), read_state(tmp_path / "run", 0))


@pytest.mark.parametrize(
    "overrides", ["parallel.tensor=2", "parallel.schedule=chimera " + PLACEMENTS["optimizer"], PLACEMENTS["everything"]]
)
def test_bf16_differs_by_rounding_only(tmp_path, overrides):
    deck = tiny_deck(tmp_path, "qwen", **(SIZES | {"model.kv_heads": 6, "run.precision": "bf16"}))
    tessera("train", deck)
    tessera("train", deck, f"run.directory={tmp_path}/split", *pinned(overrides).split(), ranks=4)
    for column in ("loss", "grad_norm"):
        assert relative_error(read_metrics(tmp_path / "split")[column], read_metrics(tmp_path / "run")[column]) < 2**-7


def test_the_plan_lists_each_stage_and_its_shared_parameters(baseline, tmp_path):
    tessera("train", baseline("qwen"), f"run.directory={tmp_path}", "parallel.stage_layers=2,4,1", ranks=3)
    first, middle, last = read_plan(tmp_path)["stages"]
    assert middle["sections"] == [f"block.{layer}" for layer in range(2, 6)]
    assert {name.split(".")[2] for name in middle["parameters"]} == {"2", "3", "4", "5"}
    assert "embedding.rope_table" in middle["buffers"]
    assert first["shared"] == last["shared"] == [{"parameters": ["model.embed_tokens.weight"], "stages": [0, 2]}]
    assert middle["shared"] == []


def test_a_trace_shows_each_rank_and_a_bad_path_is_refused_at_once(baseline, tmp_path):
    line = ["train", baseline("llama"), f"run.directory={tmp_path}/run", "parallel.pipeline=2"]
    for path in (tmp_path, tmp_path / "missing/trace.json"):
        assert "run.trace" in tessera(*line, f"run.trace={path}", ranks=2, status=2).stderr
    assert not (tmp_path / "run/plan.json").exists()
    tessera(*line, f"run.trace={tmp_path}/run/trace.json", ranks=2)
    events = json.loads((tmp_path / "run/trace.json").read_text())["traceEvents"]
    names = {(event["pid"], event["name"].split(",")[0]) for event in events if event["ph"] == "X"}
    assert {(0, "send to peer 1"), (1, "send to peer 0")} <= names
