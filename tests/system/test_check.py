"""`tessera check` and run.check pass sound jobs under every kind of layout, and name planted faults."""

import json
import re
import socket
import subprocess

import pytest

from harness import MPIRUN, ROOT, TESSERA, read_metrics, read_summary, relative_error, tessera, tessera_json
from live_jobs import assert_same_run, build_library
from tiny_networks import NETWORKS
from tiny_runs import read_state, tiny_deck

# Large enough to be shrunk, and for 2, 3 and 4 ranks to split.
SIZES = {
    "model.layers": 9,
    "model.width": 192,
    "model.heads": 24,
    "model.kv_heads": None,
    "model.ffn_width": 384,
    "model.vocab_size": 1001,
    "model.context_length": None,
    "data.sequence_length": 48,
    "train.batch_size": 36,
}
ALONE = "parallel.tensor=1 parallel.pipeline=1"
SHARDED = "memory.shard_param_frac=1 memory.chunk_size=256KiB"
PIPELINE = "parallel.pipeline=2 parallel.tensor=1 parallel.microbatch_size=1 parallel.schedule="
LANGUAGE_MODELS = [
    ("gpt2", 1, ""),
    ("llama", 1, "run.precision=bf16 model.kv_heads=6 model.qk_norm=true memory.recompute=selective"),
    ("llama", 3, f"{ALONE} optimizer.type=sgd"),
    ("gpt2", 2, f"{ALONE} {SHARDED} run.precision=bf16 data.packing=packed train.z_loss=0.01"),
    ("qwen", 2, f"{ALONE} {SHARDED} memory.offload_optim_frac=0.6 memory.offload_param_frac=0.3"),
    ("llama", 2, f"{ALONE} memory.device_budget=30MB"),
    ("gpt2", 4, "parallel.tensor=4 parallel.sequence_parallel=true memory.recompute=full"),
    ("llama", 3, "parallel.tensor=3 parallel.sequence_parallel=false run.precision=bf16"),
    ("qwen", 4, "parallel.tensor=2 parallel.data=2 parallel.sharding=solver"),
    ("gpt2", 4, "parallel.tensor=2 parallel.data=2 parallel.random_strategies=3"),
    ("llama", 8, "parallel.tensor=2 parallel.data=2 parallel.pipeline=2 lora.rank=16 lora.dropout=0.1"),
    ("llama", 2, "parallel.tensor=2 train.objective=dpo model.freeze=model.layers.7.*"),
    ("llama", 1, "train.objective=dpo train.dpo_beta=5"),
    *[
        (model, 2, PIPELINE + schedule)
        for model, schedule in zip(
            ["gpt2", "llama"] * 3, ["fill_drain", "1f1b", "interleaved", "chimera", "zb_h1", "zb_v"], strict=True
        )
    ],
]


def assert_passed(report, overrides):
    assert report["passed"], report
    assert (report["failure"], report["avoided_paths"]) == (None, [])
    # In fp32 the check's own margin is far from used.
    loss, gradient = (5e-3, 5e-2) if "bf16" in overrides else (2e-6, 2e-5)
    assert 0 <= report["loss_error"] < loss
    assert 0 < report["gradient_error"] < gradient
    assert report["kernels"] > 10
    assert report["sampled_kernels"] > 1


@pytest.mark.parametrize(("model", "ranks", "overrides"), LANGUAGE_MODELS)
def test_a_language_model_passes(tmp_path, model, ranks, overrides):
    report = tessera_json("check", tiny_deck(tmp_path, model, **SIZES), *overrides.split(), ranks=ranks)
    assert_passed(report, overrides)
    assert (report["collectives"] > 0) == (ranks > 1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "ranks", "overrides"),
    [
        ("mlp", 2, "parallel.tensor=2"),
        ("resnet", 3, "parallel.pipeline=3 memory.recompute=full"),
        ("unet", 4, "parallel.tensor=2 parallel.data=2 parallel.random_strategies=1"),
        ("segmenter", 2, "parallel.data=2 run.precision=bf16"),
    ],
)
def test_a_network_passes(tmp_path, name, ranks, overrides):
    assert_passed(tessera_json("check", NETWORKS[name].deck(tmp_path), *overrides.split(), ranks=ranks), overrides)


def test_a_gradient_that_cancels_is_no_fault(tmp_path):
    layers = ["linear\nfeatures = 2", "layer_norm", "linear\nfeatures = 1"]
    head = "[model]\nfamily = network\nloss = mse\n[data]\ninput_shape = 4\ntarget_shape = 1\n[train]\nbatch_size = 4\n"
    deck = tmp_path / "two.ini"
    deck.write_text(head + "".join(f"[layer.l{number}]\ntype = {layer}\n" for number, layer in enumerate(layers)))
    assert tessera_json("check", deck)["passed"]


def test_a_shipped_deck_passes_without_its_data(tmp_path):
    keys = ["run.device=cpu", "run.precision=fp32", "data.sequence_length=64", "model.layers=2", "train.batch_size=1"]
    result = tessera("check", ROOT / "inputs/gpt2-124m.ini", *keys, cwd=tmp_path)
    assert re.search(r"^check   passed in .* gradients within \d", result.stdout, re.MULTILINE)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def fault(tmp_path_factory):
    library = str(build_library(tmp_path_factory.mktemp("faults"), "planted_faults", "-ldnnl"))
    return lambda name, **more: {"LD_PRELOAD": library, "FAULT": name, **more}


def failure(deck, *overrides, ranks, env):
    result = tessera("check", deck, *overrides, "--json", ranks=ranks, env=env, status=1)
    report = json.loads(result.stdout)
    assert not report["passed"]
    assert f"error: the check failed: {report['failure']}" in result.stderr
    return report


def test_a_lost_reduction_is_named(tmp_path, fault):
    report = failure(tiny_deck(tmp_path), "parallel.data=2", ranks=2, env=fault("lost reduction"))
    assert re.match(r"the collective reduce_scatter .* on the communicator 'data' is wrong", report["failure"])
    assert report["gradient_error"] > 0.1


def test_a_flipped_bit_in_a_message_is_named_with_its_receiver(tmp_path, fault):
    env = fault("flipped bit", FAULTY_RANK="0")
    report = failure(tiny_deck(tmp_path), "parallel.pipeline=2", ranks=2, env=env)
    assert re.match(r"the collective exchange .* links' is wrong", report["failure"])
    assert f"on rank 1 ({socket.gethostname()}), CPU" in report["failure"]


def test_one_bad_rank_is_named_and_gets_no_fallback(tmp_path, fault):
    env = fault("library", FAULTY_RANK="2")
    report = failure(NETWORKS["resnet"].deck(tmp_path), "parallel.data=3", ranks=3, env=env)
    assert re.match(r"the kernel pooling.* is wrong: .* on rank 2 .* right on other ranks", report["failure"])
    assert report["avoided_paths"] == []


def test_wrong_kernels_on_one_rank_of_three():
    command = [*MPIRUN, "-n", "3", TESSERA.with_name("unit-tests"), "[check]"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.stdout.count("All tests passed") == 3, result.stdout + result.stderr


def test_a_failed_check_ends_training_before_its_first_step(tmp_path, fault):
    deck = tiny_deck(tmp_path, **{"run.check": True, "parallel.data": 2})
    tessera("train", deck, ranks=2, env=fault("lost reduction"), status=1)
    summary = read_summary(tmp_path / "run")
    assert (summary["status"], summary["step"]) == ("failed", 0)
    assert "reduce_scatter" in summary["cause"]


def test_a_faulty_fast_path_gives_way_to_the_plain_one_for_the_whole_run(tmp_path, fault):
    deck, run = NETWORKS["resnet"].deck(tmp_path, **{"parallel.data": 2}), tmp_path / "run"
    tessera("train", deck, f"run.directory={tmp_path}/sound", ranks=2)
    first = tessera("train", deck, "run.check=true", "train.steps=2", ranks=2, env=fault("library"))
    assert "The job does without oneDNN's poolings" in first.stderr
    assert json.loads((run / "plan.json").read_text())["avoided_paths"] == ["oneDNN's poolings"]
    second = tessera("train", deck, ranks=2, env=fault("library"))
    assert "check   " not in second.stdout
    assert "kernels do without oneDNN's poolings" in second.stdout
    assert relative_error(read_metrics(run)["loss"], read_metrics(tmp_path / "sound")["loss"]) < 1e-6
    sound = read_state(tmp_path / "sound", 5)
    assert max(relative_error(values, sound[name]) for name, values in read_state(run, 5).items()) < 1e-4
    # A new plan, and a check at a time when the library happens to be right, still avoid it.
    tessera("train", deck, "parallel.data=1", "train.steps=6", "run.check=true")
    assert json.loads((run / "plan.json").read_text())["avoided_paths"] == ["oneDNN's poolings"]
    # Without the check, that fault does spoil the run.
    tessera("train", deck, f"run.directory={tmp_path}/unchecked", ranks=2, env=fault("library"))
    assert relative_error(read_metrics(tmp_path / "unchecked")["loss"], read_metrics(run)["loss"][:5]) > 1e-3


def test_a_check_changes_no_bit_of_the_run_and_is_not_the_default_on_a_cpu(tmp_path):
    deck = tiny_deck(tmp_path, **{"parallel.pipeline": 2, "parallel.schedule": "1f1b", "parallel.microbatch_size": 2})
    assert "check   passed" in tessera("train", deck, "run.check=true", ranks=2).stdout
    assert "check   " not in tessera("train", deck, f"run.directory={tmp_path}/plain", ranks=2).stdout
    assert_same_run(tmp_path / "run", tmp_path / "plain", 5)
