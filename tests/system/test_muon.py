"""Muon orthogonalises whole stored matrices, so it gives one rank's result however they are split or placed."""

import functools
import shutil

import numpy as np
import pytest

from equivalence import pinned
from harness import checkpoint_path, read_metrics, read_tensors, relative_error, tessera, tessera_json
from tiny_networks import NETWORKS
from tiny_runs import tiny_deck

STEPS = 3
SIZES = {"model.layers": 5, "model.heads": 12, "model.ffn_width": 72, "data.sequence_length": 12, "train.steps": STEPS}
KEYS = SIZES | {"optimizer.type": "muon", "optimizer.epsilon": 1e-3, "checkpoint.every_steps": 1, "checkpoint.keep": 0}
MODELS = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {"model.kv_heads": 4}),
    "lora": ("qwen", {"model.kv_heads": 6, "lora.rank": 4}),
}
OFFLOAD = "memory.shard_param_frac=1 memory.offload_optim_frac=1 memory.offload_param_frac=1"
LAYOUTS = [
    (1, "memory.offload_optim_frac=0.5 memory.chunk_size=20KiB run.scramble=1"),
    (3, "parallel.microbatch_size=2 memory.chunk_size=20KiB memory.offload_optim_frac=0.5 run.scramble=2"),
    (4, ""),
    (4, "parallel.tensor=2 parallel.sequence_parallel=true memory.chunk_size=40KiB run.scramble=3"),
    (4, "parallel.pipeline=2 parallel.tensor=2 parallel.schedule=zb_v parallel.microbatch_size=2"),
    (4, f"parallel.pipeline=2 parallel.schedule=chimera parallel.microbatch_size=1 {OFFLOAD} run.scramble=4"),
    (4, "parallel.tensor=2 parallel.random_strategies=5 run.scramble=5"),
]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    @functools.cache
    def deck(name):
        model, keys = MODELS[name]
        path = tiny_deck(tmp_path_factory.mktemp(name), model, **(KEYS | keys))
        tessera("train", path)
        return path

    return deck


def updates(run):
    """What the steps after the first did to each weight."""
    first, last = (read_tensors(checkpoint_path(run, step)) for step in (1, STEPS))
    return {name: last[name].astype(np.float64) - first[name] for name in last}


def assert_same_training(run, expected):
    assert relative_error(read_metrics(run)["loss"], read_metrics(expected)["loss"]) < 1e-5
    found, wanted = updates(run), updates(expected)
    assert {name: error for name in wanted if (error := relative_error(found[name], wanted[name])) > 1e-4} == {}


@pytest.mark.parametrize(("ranks", "overrides"), LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_layout_matches_one_rank(baseline, tmp_path, name, ranks, overrides):
    deck = baseline(name)
    tessera("train", deck, f"run.directory={tmp_path}", *pinned(overrides).split(), ranks=ranks)
    assert_same_training(tmp_path, deck.parent / "run")


def test_only_the_matrices_of_the_blocks_have_its_momentum(baseline):
    checkpoint = checkpoint_path(baseline("gpt2").parent / "run", 1)
    weights = read_tensors(checkpoint)
    matrices = {name for name, values in weights.items() if ".h." in name and values.ndim == 2}
    assert set(read_tensors(checkpoint, "optimizer/muon_momentum")) == matrices
    assert set(read_tensors(checkpoint, "optimizer/second_moment")) == set(weights) - matrices


def test_restart_onto_another_layout(baseline, tmp_path):
    deck = baseline("llama")
    shutil.copytree(deck.parent / "run", tmp_path / "run")
    for step in (2, 3):
        checkpoint_path(tmp_path / "run", step).unlink()
    tessera("train", deck, f"run.directory={tmp_path}/run", *pinned("parallel.tensor=2").split(), ranks=4)
    assert_same_training(tmp_path / "run", deck.parent / "run")


def test_another_optimizer_starts_its_moments_afresh(baseline, tmp_path):
    deck = baseline("llama")
    shutil.copytree(deck.parent / "run", tmp_path / "run")
    words = ["optimizer.type=adamw", "run.allow_change=optimizer.type", "train.steps=4"]
    assert "state of another optimizer" in tessera("train", deck, f"run.directory={tmp_path}/run", *words).stderr


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_check_passes(baseline, precision):
    words = pinned("parallel.tensor=2 memory.offload_optim_frac=0.5").split()
    assert tessera_json("check", baseline("llama"), f"run.precision={precision}", *words, ranks=4)["passed"]


def test_data_ranks_share_the_iterations(baseline):
    def calls(ranks):
        words = pinned("memory.chunk_size=80KiB train.batch_size=10").split()
        listing = tessera("plan", baseline("llama"), "--ranks", ranks, "--program", *words).stdout
        return sum("call" in line and "orthogonalise" in line for line in listing.splitlines())

    assert (calls(1), calls(2), calls(5)) == (35, 21, 7)


def test_a_network_is_refused(tmp_path):
    refusal = tessera("train", NETWORKS["mlp"].deck(tmp_path), "optimizer.type=muon", status=2)
    assert "muon is for language models" in refusal.stderr
