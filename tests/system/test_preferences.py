"""DPO's reference log-probabilities, and the data that it takes. tests/interop compares its loss with TRL's."""

import shutil

import numpy as np
import pytest

from harness import read_metrics, read_summary, tessera, tessera_json, write_documents
from tiny_runs import SEQUENCE, assert_same_bits, random_chats, random_pairs, read_state, tiny_deck


@pytest.fixture
def deck(tmp_path):
    tessera("train", tiny_deck(tmp_path, **{"run.directory": tmp_path / "first", "train.steps": 1}))
    tessera("export", tmp_path / "first", tmp_path / "base")
    file = write_documents(tmp_path / "pairs.h5", random_pairs(30, SEQUENCE + 1, 1), pairs=True)
    keys = {"train.objective": "dpo", "data.train": file, "data.validation": file, "optimizer.decay_end": 5}
    return tiny_deck(tmp_path, **keys, **{"model.init_from": tmp_path / "base", "model.dropout": 0})


@pytest.mark.parametrize("overrides", ["", "lora.rank=2 run.precision=bf16"])
def test_references_are_computed_once_and_kept(deck, tmp_path, overrides):
    log = tessera("train", deck, *overrides.split(), f"run.directory={tmp_path}/whole").stdout
    metrics = read_metrics(tmp_path / "whole")
    assert (metrics["loss"][0], metrics["margin"][0]) == (pytest.approx(np.log(2)), 0)
    assert list(metrics["scored_targets"]) == [7] * 5
    assert metrics["validation_margin"][-1] > 0
    assert metrics["validation_accuracy"][-1] > 0.7
    assert "margin" in log
    assert "accuracy" in log

    assert "reference log-probabilities of" in tessera("train", deck, *overrides.split(), "train.steps=2").stdout
    shutil.rmtree(tmp_path / "base")
    assert "computing the reference" not in tessera("train", deck, *overrides.split()).stdout
    assert_same_bits(read_state(tmp_path / "run", 5), read_state(tmp_path / "whole", 5))
    assert tessera_json("evaluate", deck, *overrides.split())["loss"] == pytest.approx(metrics["validation_loss"][-1])


def test_pairs_that_come_later_are_referred_to_the_initial_weights(deck, tmp_path):
    other = f"data.validation={write_documents(tmp_path / 'other.h5', random_pairs(9, SEQUENCE, 2), pairs=True)}"
    tessera("train", deck, other, f"run.directory={tmp_path}/whole")
    tessera("train", deck, "train.steps=2")
    assert "reference log-probabilities of 9 pairs" in tessera("train", deck, other).stdout
    assert_same_bits(read_state(tmp_path / "run", 5), read_state(tmp_path / "whole", 5))
    assert read_summary(tmp_path / "run")["validation_loss"] == read_summary(tmp_path / "whole")["validation_loss"]

    unseen = f"data.validation={write_documents(tmp_path / 'third.h5', random_pairs(3, SEQUENCE, 3), pairs=True)}"
    tessera("export", tmp_path / "run", tmp_path / "base")
    for words in (["evaluate"], ["evaluate", "model.init_from=none"], ["train", "run.allow_change=model.init_from"]):
        refusal = tessera(words[0], deck, unseen, *words[1:], "train.steps=6", status=2).stderr
        assert "not give the weights from which the run began" in refusal
    shutil.rmtree(tmp_path / "base")
    assert "DPO needs the run's initial weights" in tessera("evaluate", deck, unseen, status=2).stderr


@pytest.mark.parametrize("later", [False, True])
def test_a_job_that_stops_among_the_references_keeps_those_it_has(deck, tmp_path, later):
    other = f"data.validation={write_documents(tmp_path / 'other.h5', random_pairs(29, SEQUENCE, 2), pairs=True)}"
    tessera("train", deck, other, f"run.directory={tmp_path}/whole")
    (tmp_path / "run").mkdir()
    if later:
        tessera("train", deck, "train.steps=2")
    (tmp_path / "run/STOP").touch()
    tessera("train", deck, other, status=3)
    (tmp_path / "run/STOP").unlink()
    assert f"reference log-probabilities of {8 if later else 38} pairs" in tessera("train", deck, other).stdout
    assert_same_bits(read_state(tmp_path / "run", 5), read_state(tmp_path / "whole", 5))
    assert read_summary(tmp_path / "run")["validation_loss"] == read_summary(tmp_path / "whole")["validation_loss"]


def test_a_pair_whose_prompt_fills_the_sequence_is_dropped(deck, tmp_path):
    long = [(np.arange(40), np.arange(40) >= prompt) for prompt in (30, 30, 5, 5)]
    file = write_documents(tmp_path / "long.h5", long + random_pairs(2, SEQUENCE, 1), pairs=True)
    log = tessera("train", deck, f"data.train={file}").stdout
    assert "3 pairs; 1 truncated to data.sequence_length + 1 = 18 tokens, and 1 dropped" in log


def test_the_objective_must_suit_the_data_and_cannot_change(deck, tmp_path):
    chats = write_documents(tmp_path / "chats.h5", random_chats(8, 12, 1))
    for words, cause in [
        (["train.objective=next_token"], "pairs.h5: holds preference pairs"),
        ([f"data.train={chats}"], "chats.h5: does not hold the preference pairs"),
        (["data.packing=packed"], "data.packing cannot be set with train.objective = dpo"),
        ([f"run.directory={tmp_path}/first", "run.allow_change=train.objective"], "train.objective cannot change"),
    ]:
        assert cause in tessera("train", deck, *words, status=2).stderr
