"""`tessera plan`, saved plans, and the plans that the solver makes."""

import json
import math

import pytest

from equivalence import OPTIMIZERS, disagreements, run_baseline
from harness import ROOT, read_summary, tessera, tessera_json, write_deck
from tiny_networks import NETWORKS, write_classifier_folder
from tiny_runs import assert_same_bits, read_state, tiny_deck

H100 = f"parallel.cluster={ROOT}/inputs/clusters/dgx-h100.ini"
GPT2 = ROOT / "inputs/gpt2-124m.ini"
MIB = 1 << 20


def read_plan(run):
    return json.loads((run / "plan.json").read_text())


@pytest.mark.parametrize("deck", sorted((ROOT / "inputs").glob("*.ini")), ids=lambda deck: deck.stem)
def test_every_shipped_deck_is_planned_without_its_files(tmp_path, deck):
    words = []
    if deck.stem == "finetune-resnet":
        words.append(f"model.init_from={write_classifier_folder(tmp_path)}")
    elif "init_from" in deck.read_text():
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
        config = {"model_type": "llama", "num_hidden_layers": 4, "vocab_size": 49152, "max_position_embeddings": 8192}
        (tmp_path / "config.json").write_text(json.dumps(config | sizes))
        words.append(f"model.init_from={tmp_path}")
    if deck.stem == "check":
        words.append("model.family=llama")
    ranks = {"llama3-70b": 1024, "llama3-8b": 64}.get(deck.stem, 8)
    plan = json.loads(
        tessera("plan", deck, H100, "run.device=auto", *words, "--ranks", ranks, "--json", cwd=tmp_path).stdout
    )
    assert math.prod(plan["mesh"][axis] for axis in ("pipeline", "data", "context", "tensor")) == ranks
    assert 0 < plan["device_bytes"] == sum(plan["memory"]["device"].values()) < 72 << 30
    assert plan["step_seconds"] >= plan["busy_seconds"]["compute"] > 0
    assert {path.name for path in tmp_path.iterdir()} <= {"config.json", "network.ini"}


def test_a_step_on_a_gpu_launches_little_but_products_and_attention():
    kernels = tessera_json("plan", GPT2, H100, "parallel.microbatch_size=64", "--ranks", 1)["kernels"]
    blocks, tokens = 8 * 12, 64 * 1024
    assert kernels["fused_matmul"]["launches"] == 4 * blocks
    assert kernels["matmul"]["launches"] == 8 * blocks + 3 * kernels["cross_entropy"]["launches"]
    # A norm reads the stream in fp32, and writes bf16 and two statistics.
    assert kernels["norm"]["bytes"] == 8 * 25 * (tokens * (768 * 6 + 8) + 768 * 8)
    assert not {"add", "convert", "activate", "activate_backward"} & kernels.keys()


def test_the_report_gives_totals_runners_up_and_ops(tmp_path):
    line = ["plan", GPT2, H100, "train.steps=1000", "checkpoint.every_steps=100", "checkpoint.keep=3", "--ranks", 16]
    text = tessera(*line, "--explain", "--save", tmp_path / "plan.json", "--trace", tmp_path / "trace.json").stdout
    plan = read_plan(tmp_path)
    assert plan == tessera_json(*line)
    # Ten saves, at the typical 1 GB/s from each of two nodes.
    assert plan["save_seconds"] == pytest.approx(10 * 12 * 124439808 / 2e9)
    assert plan["total_seconds"] == pytest.approx(1000 * plan["step_seconds"] + plan["save_seconds"])
    assert plan["node_hours"] == pytest.approx(2 * plan["total_seconds"] / 3600)
    assert (plan["checkpoint_bytes"], plan["peak_disk_bytes"]) == (12 * 124439808, 4 * 12 * 124439808)
    assert len(plan["alternatives"]) >= 5
    for words in ("node-hours", "activations", plan["alternatives"][-1]["reason"], "block.11.ffn.gelu"):
        assert words in text
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert max(span["ts"] + span["dur"] for span in spans) == pytest.approx(1e6 * plan["step_seconds"], rel=1e-3)
    assert tessera_json(*line, "--ranks-per-node", 4)["nodes"] == 4


@pytest.mark.parametrize(
    ("layer", "forward", "temp"),
    [({"type": "relu"}, 2, 0), ({"type": "relu", "inplace": True}, 1, 0), ({"type": "softmax"}, 2, 1)],
)
def test_relu_and_softmax_report_the_published_figures(tmp_path, layer, forward, temp):
    keys = {"model.family": "network", "model.loss": "mse", "train.batch_size": 4, "parallel.microbatch_size": 4}
    keys |= {"data.input_shape": [16, 64, 64], "data.target_shape": [16, 64, 64]}
    keys |= {f"layer.act.{key}": value for key, value in layer.items()} | {"layer.norm.type": "layer_norm"}
    ops = tessera_json("plan", write_deck(tmp_path / "deck.ini", keys), H100, "--ranks", 1)["ops"]
    (op,) = [op for op in ops if op["name"] == "act"]
    assert op["compute"] == {"fwd": 262144, "bwd": 262144, "total": 524288}
    assert op["memory"] == {
        part: {"activation": tensors * MIB, "parameter": 0, "temp": temps * MIB, "buffer": 0}
        for part, tensors, temps in [("fwd", forward, 0), ("bwd", 1, temp), ("total", forward + 1, temp)]
    }
    assert op["saved"] == [{"name": "act", "shape": [4, 16, 64, 64], "bytes": MIB}]


@pytest.mark.parametrize(
    ("model", "ranks", "overrides"),
    [
        ("gpt2", 2, "parallel.data=2 run.scramble=1"),
        ("llama", 4, "parallel.data=2 parallel.tensor=2"),
        ("qwen", 4, "parallel.data=4 run.scramble=2"),
        ("qwen", 4, "parallel.pipeline=2 memory.device_budget=3MiB"),
        ("mlp", 4, "parallel.tensor=4"),
        ("resnet", 4, "parallel.tensor=4"),
        ("unet", 4, "parallel.data=2 parallel.tensor=2"),
    ],
)
def test_the_solver_s_plans_give_one_rank_s_result(tmp_path, model, ranks, overrides):
    if model in NETWORKS:
        deck = NETWORKS[model].deck(tmp_path, **{"checkpoint.every_steps": 1, "checkpoint.keep": 0})
        tessera("train", deck)
    else:
        deck = run_baseline(
            tmp_path, model, **{"train.steps": 3, "model.vocab_size": 4001}
        )  # Worth splitting on any axis.
    assert disagreements(deck, tmp_path / "solved", ranks, overrides) == {}
    assert read_plan(tmp_path / "solved")["sharding"] == "solver"


@pytest.mark.parametrize(
    ("ranks", "overrides"), [(1, ""), (2, ""), (3, "memory.device_budget=300KiB"), (2, "memory.offload_optim_frac=1")]
)
def test_training_takes_the_predicted_plan_and_bytes(tmp_path, ranks, overrides):
    deck = tiny_deck(tmp_path, **{"train.steps": 1})
    result = tessera("plan", deck, *overrides.split(), "--ranks", ranks, "--json")
    assert "on the local host" in result.stderr
    predicted = json.loads(result.stdout)
    assert "predicted" in tessera("train", deck, *overrides.split(), ranks=ranks).stdout
    used, summary = read_plan(tmp_path / "run"), read_summary(tmp_path / "run")
    for field in ("mesh", "schedule", "microbatch_size", "recomputed", "stages", "device_bytes", "host_bytes"):
        assert predicted[field] == used[field]
    assert (summary["device_bytes"], summary["host_bytes"]) == (predicted["device_bytes"], predicted["host_bytes"])
    assert summary["predicted_step_seconds"] == used["step_seconds"]
    size = next((tmp_path / "run/checkpoints").glob("*.h5")).stat().st_size
    assert predicted["checkpoint_bytes"] < size < predicted["checkpoint_bytes"] + MIB


def test_ranks_that_measure_and_search_again_give_one_rank_s_result(tmp_path):
    keys = {"train.steps": 3, "train.batch_size": 1500, "checkpoint.every_steps": 1, "checkpoint.keep": 0}
    deck = tiny_deck(tmp_path, **keys, **OPTIMIZERS["llama"])
    tessera("train", deck)
    assert disagreements(deck, tmp_path / "measured", 2, "") == {}
    plan = read_plan(tmp_path / "measured")
    assert (plan["rates"], bool(plan["alternatives"])) == ("measured", True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    deck = tiny_deck(folder, **{"train.steps": 2})
    pins = ["parallel.pipeline=2", "parallel.schedule=zb_v", "memory.recompute=full", "parallel.microbatch_size=2"]
    tessera("plan", deck, *pins, "--ranks", 2, "--save", folder / "plan.json")
    return deck, pins, folder / "plan.json"


def test_a_saved_plan_gives_the_bits_of_the_run_that_it_describes(saved, tmp_path):
    deck, pins, plan = saved
    tessera("train", deck, *pins, ranks=2)
    tessera("train", deck, f"parallel.plan={plan}", f"run.directory={tmp_path}", ranks=2)
    assert_same_bits(read_state(tmp_path, 2), read_state(deck.parent / "run", 2))
    assert read_plan(tmp_path)["stages"] == read_plan(plan.parent)["stages"]
    tessera("evaluate", deck, f"parallel.plan={plan}")  # On one rank, for which it was not made.
    longer = tessera_json("plan", deck, f"parallel.plan={plan}", "train.batch_size=21", "--ranks", 2)
    assert (longer["schedule"], longer["microbatch_size"], longer["microbatches"]) == ("zb_v", 2, 11)
    assert longer["alternatives"] == []


@pytest.mark.parametrize(
    "overruled",
    [
        "parallel.sharding=solver parallel.sequence_parallel=true",
        "parallel.sharding=solver parallel.sequence_parallel=false",
        "parallel.random_strategies=1 parallel.sharding=megatron parallel.sequence_parallel=true",
    ],
)
def test_a_key_that_is_overruled_does_not_refuse_its_own_plan(tmp_path, overruled):
    line = ["plan", tiny_deck(tmp_path), "parallel.tensor=2", *overruled.split(), "--ranks", 2]
    assert "parallel.sequence_parallel has no effect" in tessera(*line, "--save", tmp_path / "plan.json").stderr
    assert tessera_json(*line, f"parallel.plan={tmp_path}/plan.json")["stages"] == read_plan(tmp_path)["stages"]


def test_a_restart_needs_no_plan_file_and_epochs_give_a_total_time(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.steps": None, "train.epochs": 1, "parallel.plan": tmp_path / "plan.json"})
    tessera("plan", deck, "parallel.plan=none", "--ranks", 1, "--save", tmp_path / "plan.json")
    tessera("train", deck)
    assert read_plan(tmp_path)["steps"] == read_plan(tmp_path / "run")["steps"] == 5
    (tmp_path / "plan.json").unlink()
    assert "the checkpoint's plan" in tessera("train", deck, "train.epochs=2").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--ranks 4", "made for 2 rank(s), and this job has 4"),
        ("model.layers=4 --ranks 2", "another model, with model.layers"),
        ("model.dropout=0 --ranks 2", "another model"),
        ("parallel.schedule=1f1b --ranks 2", "contradicts parallel.schedule"),
        ("memory.device_budget=100KiB --ranks 2", "may use 100 KiB"),
    ],
)
def test_a_saved_plan_is_refused_where_it_does_not_apply(saved, words, cause):
    deck, _, plan = saved
    message = tessera("plan", deck, f"parallel.plan={plan}", *words.split(), status=2).stderr
    assert cause in message
    assert str(plan) in message


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"format_version": 1', '"format_version": 2'),
        ('"microbatch_size": 2', '"microbatch_size": -2'),
        ('"schedule": "zb_v"', '"schedule": "1f1b"'),
        ('"policy": "static"', '"policy": 7'),
        ('"strategy":"_ _"', '"strategy":"b _"'),
        ('"stages": [', '"phases": ['),
        ('"recompute": "full"', '"recompute": "none"'),
        ('"block.1"', '"block.9"'),
        ("\n ]\n}\n", ""),
    ],
)
def test_a_damaged_plan_is_refused_by_name(saved, tmp_path, old, new):
    deck, _, plan = saved
    assert old in plan.read_text()
    (tmp_path / "damaged.json").write_text(plan.read_text().replace(old, new))
    assert (
        "damaged.json" in tessera("plan", deck, f"parallel.plan={tmp_path}/damaged.json", "--ranks", 2, status=2).stderr
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "--ranks is missing"),
        ("--ranks 0", "--ranks is '0'"),
        ("--ranks 2000000", "the most is"),
        (f"{H100} --ranks 16 --ranks-per-node 16", "nodes have 8 devices"),
        ("run.device=cuda --ranks 8", "parallel.cluster"),
        (f"{H100} run.device=cpu --ranks 8", "device.kind is cuda"),
        (f"{H100} parallel.plan=missing.json --ranks 8", "missing.json"),
        (f"{H100} model.layers=48 model.width=6144 model.heads=48 --ranks 1", "It fits on 2 ranks"),
    ],
)
def test_bad_requests_are_refused(words, cause):
    assert cause in tessera("plan", GPT2, *words.split(), status=2).stderr


def test_the_log_says_whether_the_tensor_ranks_split_any_layer(tmp_path):
    deck = NETWORKS["resnet"].deck(tmp_path, **{"train.steps": 1, "parallel.tensor": 2})
    plan = tessera_json("plan", deck, "parallel.sharding=megatron", "--ranks", 2)
    for strategy, line in [(None, "layers split over 2 ranks"), ("_ _", "no layer split over the 2 tensor ranks")]:
        ops = [op | {"strategy": strategy or op["strategy"]} for op in plan["ops"]]
        (tmp_path / "given.json").write_text(json.dumps(plan | {"ops": ops}))
        run = f"run.directory={tmp_path / str(bool(strategy))}"
        assert line in tessera("train", deck, run, f"parallel.plan={tmp_path / 'given.json'}", ranks=2).stdout


def test_a_short_job_on_one_node_takes_plain_data_parallelism():
    keys = ["data.sequence_length=4096", "train.batch_size=128", "--ranks", 8]
    plan = tessera_json("plan", ROOT / "inputs/llama3-8b.ini", H100, *keys)
    assert (plan["mesh"]["data"], plan["state"]["offloaded_optimizer"]) == (8, 0)


@pytest.mark.parametrize(
    ("layers", "width", "heads", "batch", "size", "pipeline", "virtual"),
    [(48, 6144, 64, 4, 4, 1, 1), (96, 12288, 96, 64, 1, 8, 3), (105, 20480, 128, 280, 1, 35, 3)],
)
def test_megatron_s_layouts_fit_an_a100(layers, width, heads, batch, size, pipeline, virtual):
    """GPT 22B, 175B and 530B with sequence parallelism, whose activations take 34 s b h / t bytes a layer there."""
    model = {"layers": layers, "width": width, "heads": heads, "vocab_size": 51200, "dropout": 0.1}
    layout = {"tensor": 8, "pipeline": pipeline, "microbatch_size": size, "virtual_stages": virtual}
    layout |= {
        "sequence_parallel": "true",
        "sharding": "megatron",
        "schedule": "interleaved" if virtual > 1 else "1f1b",
    }
    keys = [f"model.{key}={value}" for key, value in model.items()]
    keys += [f"parallel.{key}={value}" for key, value in layout.items()]
    keys += [
        "data.sequence_length=2048",
        f"train.batch_size={batch}",
        "memory.recompute=none",
        "memory.shard_param_frac=0",
    ]
    plan = tessera_json("plan", GPT2, H100.replace("h100", "a100"), *keys, "--ranks", 8 * pipeline)
    in_flight = layers * (1 + (pipeline - 1) / (pipeline * virtual))
    assert plan["memory"]["device"]["activations"] == pytest.approx(in_flight * 34 * 2048 * size * width / 8, rel=0.1)
    assert plan["device_bytes"] < 64 << 30


def test_chunks_shorten_the_step_and_stay_in_a_saved_plan(tmp_path):
    line = ["plan", ROOT / "inputs/llama3-8b.ini", H100, "model.layers=2", "train.batch_size=2", "--ranks", 8]
    line += ["parallel.tensor=8", "parallel.sharding=megatron"]
    chunked = tessera_json(*line, "parallel.tensor_chunks=4", "--save", tmp_path / "plan.json")
    assert chunked["step_seconds"] < tessera_json(*line)["step_seconds"]
    assert tessera_json(*line, f"parallel.plan={tmp_path}/plan.json")["step_seconds"] == chunked["step_seconds"]
    assert "tensor_chunks" not in tessera(*line, "parallel.tensor_chunks=4").stderr
    assert "tensor_chunks has no effect" in tessera(*line, "parallel.tensor_chunks=3").stderr
