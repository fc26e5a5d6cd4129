"""run.precision = fp8: its accuracy, its independence of the layout, its scales and its refusals."""

import functools
import re

import h5py
import numpy as np
import pytest

from equivalence import pinned
from harness import (
    ROOT,
    checkpoint_path,
    read_metrics,
    read_tensors,
    relative_error,
    tessera,
    tessera_json,
    write_tokens,
)
from tiny_networks import NETWORKS
from tiny_runs import VOCABULARY, assert_same_bits, read_state, tiny_deck

SIZES = {"model.layers": 2, "model.width": 256, "model.heads": 2, "model.ffn_width": 256, "data.sequence_length": 256}
# With beta1 = 0 and no clipping, the first moment is the step's gradient.
KEYS = SIZES | {
    "run.precision": "fp8",
    "model.init_std": 0.04,
    "model.dropout": 0,
    "train.steps": 1,
    "train.batch_size": 2,
    "optimizer.beta1": 0,
    "optimizer.clip_norm": 0,
    "optimizer.learning_rate": 1e-3,
    "checkpoint.every_steps": 1,
    "checkpoint.keep": 0,
}
MODELS = {
    "gpt2": ("gpt2", {"model.context_length": 256}),
    "llama": ("llama", {}),
    "lora": ("qwen", {"model.kv_heads": 2, "lora.rank": 8, "lora.dropout": 0.1}),
}
SCALINGS = ["block", "tensor"]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    @functools.cache
    def deck(name, scaling):
        model, keys = MODELS[name]
        folder = tmp_path_factory.mktemp(name)
        tokens = write_tokens(folder / "tokens.h5", np.random.default_rng(1).zipf(1.3, 256 * 4 + 1) % VOCABULARY)
        own = {"data.train": tokens, "data.validation": tokens, "run.fp8_scaling": scaling}
        path = tiny_deck(folder, model, **(KEYS | keys | own))
        tessera("train", path, "parallel.microbatch_size=2")
        return path

    return deck


def gradient_errors(run, expected):
    found, wanted = (read_tensors(checkpoint_path(folder, 1), "optimizer/first_moment") for folder in (run, expected))
    return [relative_error(found[name], wanted[name]) for name in wanted if wanted[name].ndim == 2]


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("name", MODELS)
def test_gradients_differ_from_bf16_by_the_rounding(baseline, tmp_path, name, scaling):
    deck = baseline(name, scaling)
    tessera("train", deck, f"run.directory={tmp_path}", "run.precision=bf16")
    # The interop tests compare each tensor's error with that of the recipe in PyTorch.
    assert 0.02 < np.median(gradient_errors(deck.parent / "run", tmp_path)) < 0.2
    for column in ("loss", "validation_loss"):
        assert relative_error(read_metrics(deck.parent / "run")[column], read_metrics(tmp_path)[column]) < 1e-2


# One operand with another bit would move a gradient by far more than the order of an fp32 sum does. These layouts split
# no sum before a rounding, so the equal gradients show that all operands are equal.
@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, "parallel.microbatch_size=1 memory.recompute=selective run.scramble=1"),
        (2, "memory.shard_param_frac=1 memory.offload_optim_frac=1 memory.offload_param_frac=1 memory.recompute=full"),
        (2, "parallel.pipeline=2 parallel.schedule=zb_h1 parallel.microbatch_size=1 run.scramble=2"),
        (2, "parallel.schedule=chimera parallel.microbatch_size=1"),
    ],
)
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("name", MODELS)
def test_operands_have_the_same_bits_in_another_layout(baseline, tmp_path, name, scaling, ranks, overrides):
    deck = baseline(name, scaling)
    tessera("train", deck, f"run.directory={tmp_path}", *pinned(overrides).split(), ranks=ranks)
    assert max(gradient_errors(tmp_path, deck.parent / "run")) < 1e-6


# Here bf16 partial sums differ first, and the next rounding to 8 bits magnifies that.
@pytest.mark.parametrize("overrides", ["parallel.sequence_parallel=true", "parallel.random_strategies=3"])
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("name", MODELS)
def test_tensor_ranks_agree_within_the_rounding(baseline, tmp_path, name, scaling, overrides):
    deck = baseline(name, scaling)
    tessera("train", deck, f"run.directory={tmp_path}", *pinned(f"parallel.tensor=2 {overrides}").split(), ranks=2)
    assert max(gradient_errors(tmp_path, deck.parent / "run")) < 0.12
    assert relative_error(read_metrics(tmp_path)["loss"], read_metrics(deck.parent / "run")["loss"]) < 2e-3


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_restart_gives_the_same_bits(baseline, tmp_path, scaling):
    words = [baseline("llama", scaling), "optimizer.schedule=constant"]
    tessera("train", *words, f"run.directory={tmp_path}/straight", "train.steps=3")
    for steps in (2, 3):
        tessera("train", *words, f"run.directory={tmp_path}/restarted", f"train.steps={steps}")
    assert_same_bits(read_state(tmp_path / "restarted", 3), read_state(tmp_path / "straight", 3))


def stored_maxima(run, step):
    with h5py.File(checkpoint_path(run, step)) as file:
        return np.array(file["run/fp8_maxima"][...].tobytes().split()[1::2], dtype=float)


def test_padding_raises_no_maximum(baseline, tmp_path):
    words = [baseline("llama", "tensor"), "train.batch_size=3", "model.dropout=0.1"]
    for ranks in (1, 2):
        tessera(
            "train",
            *words,
            f"run.directory={tmp_path}/{ranks}",
            *pinned("parallel.microbatch_size=1").split(),
            ranks=ranks,
        )
    assert np.array_equal(stored_maxima(tmp_path / "1", 1), stored_maxima(tmp_path / "2", 1))


def test_a_bf16_miniature_leaves_no_quantizer_unchecked(baseline):
    words = ["check", baseline("llama", "block"), *pinned("parallel.tensor=2").split()]
    narrow, wide = (tessera_json(*words, f"run.precision={precision}", ranks=2) for precision in ("fp8", "bf16"))
    assert narrow["passed"]
    assert narrow["kernels"] >= wide["kernels"] + 5


def test_a_step_that_exceeds_its_scales_is_taken_again(baseline, tmp_path):
    # With one scored target in place of 512, the gradients of step 2 are hundreds of times those of step 1.
    mask = np.arange(256 * 4 + 1) <= 513
    tokens = write_tokens(tmp_path / "tokens.h5", np.random.default_rng(1).integers(VOCABULARY, size=mask.size), mask)
    words = [f"data.train={tokens}", "data.shuffle=false", "train.steps=2"]
    for scaling in SCALINGS:
        run = f"run.directory={tmp_path}/{scaling}"
        log = tessera(
            "train", baseline("llama", scaling), run, *words, *pinned("parallel.pipeline=2").split(), ranks=2
        ).stdout
        assert ("is computed again" in log) == (scaling == "tensor")
    assert max(stored_maxima(tmp_path / "tensor", 2) / stored_maxima(tmp_path / "tensor", 1)) > 50
    found, wanted = (read_metrics(tmp_path / scaling)["grad_norm"][1] for scaling in SCALINGS)
    assert found == pytest.approx(wanted, rel=0.05)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_divergence_is_reported(baseline, tmp_path, scaling):
    words = [f"run.directory={tmp_path}", "optimizer.learning_rate=1e30", "train.steps=9", "data.validation=none"]
    assert "diverged" in tessera("train", baseline("llama", scaling), *words, status=4).stderr


@pytest.mark.parametrize(("ranks", "overrides"), [(1, ""), (2, "parallel.tensor=2")])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_check_passes(baseline, scaling, ranks, overrides):
    assert tessera_json("check", baseline("llama", scaling), *pinned(overrides).split(), ranks=ranks)["passed"]


def test_norms_and_swiglu_write_their_own_8_bit_copies(baseline):
    listing = tessera("plan", baseline("llama", "block"), "--ranks", 1, "--program").stdout
    for kernel in ("rms branch fp8 strips only", "strips swiglu rows columns", "strips swiglu_backward rows columns"):
        assert kernel in listing
    assert "rms residual fp8 strips" in listing
    assert " wide" not in listing


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("data.sequence_length=200", "data.sequence_length is 200"),
        ("model.width=192", "model.width is 192"),
        ("model.ffn_width=300", "model.ffn_width is 300"),
        ("model.heads=8 model.kv_heads=1", "model.kv_heads"),
    ],
)
def test_sizes_that_are_no_whole_blocks_are_refused(baseline, tmp_path, keys, named):
    refusal = tessera("train", baseline("llama", "block"), f"run.directory={tmp_path}", *keys.split(), status=2).stderr
    assert named in refusal
    assert "128" in refusal


def test_a_network_is_refused(tmp_path):
    refusal = tessera("train", NETWORKS["mlp"].deck(tmp_path), "run.precision=fp8", status=2)
    assert "fp8 is for language models" in refusal.stderr


@pytest.mark.parametrize("seed", range(6))
def test_ranks_hold_whole_blocks_under_any_strategy(baseline, seed):
    sizes = ["model.width=384", "model.heads=6", "model.ffn_width=768", "data.sequence_length=384"]
    layout = pinned(f"parallel.tensor={2 + seed % 2} parallel.random_strategies={seed}").split()
    listing = tessera("plan", baseline("llama", "block"), "--ranks", 2 + seed % 2, "--program", *sizes, *layout).stdout
    products = np.array(re.findall(r"fp8_matmul m=(\d+) n=(\d+) k=(\d+)", listing), dtype=int)
    assert len(products) >= 12
    assert not np.any(products % 128)


def test_dpo_refuses_tensor_scales(baseline):
    refusal = tessera("plan", baseline("llama", "tensor"), "--ranks", 1, "train.objective=dpo", status=2)
    assert "run.fp8_scaling must be block" in refusal.stderr


def test_a_plan_warns_where_fp8_is_slow():
    def warnings(cluster, *keys):
        words = [ROOT / "inputs/gpt2-124m.ini", f"parallel.cluster={ROOT}/inputs/clusters/dgx-{cluster}.ini", *keys]
        return tessera("plan", *words, "run.precision=fp8", "model.layers=1", "--ranks", 4).stderr

    assert "fp8" not in warnings("h100", *pinned("parallel.tensor=2").split())
    assert "each tensor-parallel rank repeats" in warnings(
        "h100", *pinned("parallel.tensor=4 parallel.sequence_parallel=false").split()
    )
    assert "no fp8_rate" in warnings("a100", *pinned("").split())
