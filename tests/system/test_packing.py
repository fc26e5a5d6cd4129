"""Packed rows hold whole documents that do not see one another."""

import re

import h5py
import numpy as np
import pytest

from equivalence import OPTIMIZERS
from harness import (
    checkpoint_path,
    read_metrics,
    read_summary,
    read_tensors,
    relative_error,
    tessera,
    tessera_json,
    write_documents,
    write_tokens,
)
from tiny_runs import VOCABULARY, assert_same_bits, random_chats, read_state, tiny_deck

FIRST_MOMENTS = "optimizer/first_moment"


def deck_for(folder, documents, model="llama", **keys):
    file = write_documents(folder / "documents.h5", documents)
    return tiny_deck(folder, model, **({"model.dropout": 0, "data.train": file, "data.validation": file} | keys))


def rows_of(deck, *overrides):
    return tessera_json("evaluate", deck, "--checkpoint", "initial", "data.packing=packed", *overrides)


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_rows_give_the_losses_and_gradients_of_their_documents_alone(tmp_path, model):
    """Every step takes all the documents. Rows are long enough to span attention's tiles."""
    documents = random_chats(30, 150, 1)
    keys = OPTIMIZERS[model] | {"data.sequence_length": 300, "model.context_length": 300, "train.steps": 3}
    deck = deck_for(tmp_path, documents, model, **keys)
    tessera("train", deck, "data.packing=documents", "train.batch_size=30")
    rows = rows_of(deck)["samples"]
    assert rows <= 9
    packed = ["data.packing=packed", f"train.batch_size={rows}", f"run.directory={tmp_path}/packed"]
    tessera("train", deck, *packed, "run.threads=2")

    found, wanted = read_metrics(tmp_path / "packed"), read_metrics(tmp_path / "run")
    for name in ("loss", "grad_norm", "scored_targets", "tokens_seen"):
        assert relative_error(found[name], wanted[name]) < 1e-5, name
    assert found["tokens_seen"][0] == sum(len(tokens) - 1 for tokens, _ in documents)
    found, wanted = (read_tensors(checkpoint_path(tmp_path / run, 3), FIRST_MOMENTS) for run in ("packed", "run"))
    assert max(relative_error(found[name], wanted[name]) for name in wanted) < 1e-4


def test_long_text_is_split_and_a_long_conversation_is_cut(tmp_path):
    random = np.random.default_rng(1)
    text, chat = random.integers(VOCABULARY, size=(2, 60))
    documents = [(text, np.ones(60)), (chat, np.arange(60) >= 5), ([7], [1]), (text[:4], np.ones(4))]
    deck = deck_for(tmp_path, documents)
    found = rows_of(deck)
    assert (found["samples"], found["scored_targets"]) == (5, 59 + 13 + 3)
    assert found["loss"] == pytest.approx(tessera_json("evaluate", deck, "--checkpoint", "initial")["loss"], rel=1e-6)
    assert "1 truncated to data.sequence_length + 1 = 18 tokens" in tessera("train", deck, "data.packing=packed").stdout


def test_the_ranks_agree_on_which_long_conversations_have_no_reply_left(tmp_path):
    prompts = np.resize([0, 30, 5, 30, 30], 20_000)
    deck = deck_for(tmp_path, [(np.arange(35), np.arange(35) >= prompt) for prompt in prompts])
    log = tessera("train", deck, "data.packing=packed", "data.validation=none", "train.steps=1", ranks=2).stdout
    assert "12000 packed rows of 20000 documents; 4000 truncated" in log
    assert "12000 dropped whose prompt fills those" in log
    assert read_metrics(tmp_path / "run")["scored_targets"][0] >= 7 * 13


def test_rows_of_realistic_chats_are_full_whatever_the_ranks_and_the_seed(tmp_path):
    lengths = np.clip(np.random.default_rng(1).lognormal(np.log(100), 0.8, 40_000).astype(int), 2, 1025)
    file = write_tokens(tmp_path / "chats.h5", np.ones(lengths.sum(), np.uint8))
    with h5py.File(file, "a") as opened:
        opened["document_offsets"] = np.cumsum([0, *lengths])
    keys = {"data.train": file, "data.validation": None, "data.sequence_length": 1024, "data.packing": "packed"}
    deck = tiny_deck(tmp_path, **keys, **{"train.steps": 0})
    logs = [
        tessera("train", deck, f"run.directory={tmp_path}/{ranks}", f"run.seed={ranks}", ranks=ranks).stdout
        for ranks in (1, 2)
    ]
    (rows,) = {int(re.search(r"(\d+) packed rows of 40000 documents", log)[1]) for log in logs}
    assert 0.995 < (lengths - 1).sum() / (rows * 1024) <= 1


def test_tiny_documents_are_all_trained_on(tmp_path):
    deck = deck_for(tmp_path, [([5, 6], [1, 1])] * 200, **{"data.sequence_length": 100})
    found = rows_of(deck)
    assert (found["samples"], found["scored_targets"]) == (4, 200)  # A row holds 64 documents at most.


def test_the_log_counts_real_tokens_and_says_what_packing_would_gain(tmp_path):
    deck = deck_for(tmp_path, [(np.arange(5), np.arange(5) > 1)] * 28, **{"data.sequence_length": 16})
    log = tessera("train", deck).stdout
    assert "75% of the samples is padding; with data.packing = packed, an epoch would be about 4.0 times as fast" in log
    assert "padding 75%" in log
    metrics = read_metrics(tmp_path / "run")
    assert metrics["tokens_per_second"] * metrics["step_seconds"] == pytest.approx([28] * 5)
    assert list(metrics["tokens_seen"]) == [28, 56, 84, 112, 140]

    def operations(run):
        summary = read_summary(tmp_path / run)
        return summary["model_flops_per_second"] * summary["step_seconds"]

    log = tessera("train", deck, "data.packing=packed", f"run.directory={tmp_path}/packed").stdout
    assert "0.0% of the samples is padding" in log
    assert operations("packed") == pytest.approx(4 * operations("run"))


def test_the_mfu_is_counted_against_the_peak_that_the_log_names(tmp_path):
    keys = {"model.width": 192, "model.ffn_width": 768, "data.sequence_length": 256, "data.packing": "packed"}
    log = tessera("train", deck_for(tmp_path, random_chats(60, 200, 2), **keys)).stdout
    peak = float(re.search(r"MFU is counted against (\S+) TFLOP/s", log)[1]) * 1e12
    summary = read_summary(tmp_path / "run")
    assert summary["mfu"] == pytest.approx(summary["model_flops_per_second"] / peak, rel=0.01)
    assert re.search(r"tokens/s.*  MFU +\d+%", log)


def test_a_restart_repeats_the_bits(tmp_path):
    deck = deck_for(tmp_path, random_chats(60, 12, 2), **{"data.packing": "packed", "optimizer.decay_end": 5})
    tessera("train", deck)
    for steps in (2, 5):
        tessera("train", deck, f"train.steps={steps}", f"run.directory={tmp_path}/halves")
    assert_same_bits(read_state(tmp_path / "halves", 5), read_state(tmp_path / "run", 5))
    assert list(read_metrics(tmp_path / "halves")["tokens_seen"]) == list(read_metrics(tmp_path / "run")["tokens_seen"])


def test_a_file_without_documents_is_refused(tmp_path):
    error = tessera("train", tiny_deck(tmp_path), "data.packing=packed", status=2).stderr
    assert "train.h5: does not say where its documents start, which data.packing = packed needs" in error
