"""Stopping changes nothing, and a restart never continues other mathematics by accident."""

import json
import re
import shutil

import numpy as np
import pytest

from harness import (
    checkpoint_path,
    read_metrics,
    read_summary,
    read_tensors,
    relative_error,
    start,
    tessera,
    write_tokens,
)
from live_jobs import assert_same_run, saved_steps
from tiny_runs import assert_same_bits, read_state, tiny_deck, write_samples

STEPS = 12
SCHEDULE = {"train.steps": STEPS, "train.evaluate_every": 3, "optimizer.warmup_steps": 2, "optimizer.decay_end": STEPS}


@pytest.mark.parametrize(
    ("model", "keys", "ranks"),
    [("gpt2", {}, None), ("llama", {"run.precision": "bf16", "memory.offload_optim_frac": 1}, 2)],
    ids=["plain", "bf16-offloaded"],
)
def test_stopping_after_every_step_gives_the_same_bits(tmp_path, model, keys, ranks):
    deck = tiny_deck(tmp_path, model, **SCHEDULE, **keys, **{"parallel.microbatch_size": 2})
    tessera("train", deck, ranks=ranks)
    chain = tmp_path / "chain"
    for step in range(1, STEPS + 1):  # Each job takes the one step that it always may.
        line = ("train", deck, f"run.directory={chain}", "run.time_limit=0.001s")
        tessera(*line, ranks=ranks, status=0 if step == STEPS else 75)
        assert read_summary(chain)["step"] == step
    assert_same_run(chain, tmp_path / "run", STEPS)


def test_validation_changes_no_weight(tmp_path):
    deck = tiny_deck(tmp_path)
    tessera("train", deck, "data.validation=none")
    tessera("train", deck, f"run.directory={tmp_path}/often", "train.evaluate_every=1")
    assert_same_bits(read_state(tmp_path / "often", 5), read_state(tmp_path / "run", 5))


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_chain_of_other_layouts_follows_the_straight_run(tmp_path, model):
    deck, straight, chain = tiny_deck(tmp_path, model, **SCHEDULE), tmp_path / "run", tmp_path / "chain"
    tessera("train", deck)
    for steps, ranks, layout, says in (
        (2, None, (), ""),
        (4, 4, ("parallel.data=2", "parallel.tensor=2"), "planned anew"),
        (6, 4, ("parallel.data=2", "parallel.tensor=2"), "the checkpoint's plan"),
        (9, 3, ("parallel.pipeline=3",), "planned anew"),
        (12, 2, ("memory.offload_optim_frac=1",), "planned anew"),
    ):
        result = tessera("train", deck, f"run.directory={chain}", f"train.steps={steps}", *layout, ranks=ranks)
        assert says in result.stdout
    assert read_summary(chain)["offload_bytes_per_step"] > 0
    for column in ("loss", "grad_norm"):
        assert read_metrics(chain)[column] == pytest.approx(read_metrics(straight)[column], rel=1e-5)
    found, wanted = read_state(chain, STEPS), read_state(straight, STEPS)
    errors = {name: relative_error(found[name], values) for name, values in wanted.items()}
    assert {name: error for name, error in errors.items() if error >= 1e-4} == {}


def test_steps_after_the_newest_checkpoint_are_logged_once(tmp_path):
    deck = tiny_deck(tmp_path, **{"checkpoint.every_steps": 3})
    run = tmp_path / "run"
    tessera("train", deck)
    before, losses = read_state(run, 5), read_metrics(run)["loss"]
    checkpoint_path(run, 5).unlink()
    tessera("train", deck)
    assert read_metrics(run)["loss"].tolist() == losses.tolist()
    assert_same_bits(read_state(run, 5), before)


def test_a_finished_run_is_left_alone(tmp_path):
    deck = tiny_deck(tmp_path)
    run = tmp_path / "run"
    tessera("train", deck)
    files = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in run.rglob("*") if path.is_file()}
    assert "has finished at step 5" in tessera("train", deck, ranks=2).stdout
    assert {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in run.rglob("*") if path.is_file()} == files

    (run / "summary.json").unlink()
    tessera("train", deck)
    assert (read_summary(run)["status"], read_summary(run)["step"]) == ("finished", 5)


def test_extending_a_run_never_raises_the_rate_again(tmp_path):
    deck = tiny_deck(
        tmp_path, **{"train.steps": 3, "optimizer.min_learning_rate": 0.002, "optimizer.schedule": "linear"}
    )
    tessera("train", deck)
    tessera("train", deck, "train.steps=5")
    expected = [0.002 + 0.008 * 2 / 3, 0.002 + 0.008 / 3, 0.002, 0.002, 0.002]
    assert np.allclose(read_metrics(tmp_path / "run")["learning_rate"], expected, rtol=1e-8)


def test_other_mathematics_needs_allow_change(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.steps": 2})
    tessera("train", deck)
    other_data = write_samples(tmp_path / "other.h5", 31, 9)
    for key, value in {"optimizer.learning_rate": 0.5, "run.seed": 2, "data.train": other_data}.items():
        assert key in tessera("train", deck, f"{key}={value}", status=2).stderr
    assert "model.layers" in tessera("train", deck, "model.layers=2", status=2).stderr
    assert "model.init_from" in tessera("train", deck, f"model.init_from={tmp_path}", status=2).stderr

    changes = ("train.steps=3", "train.batch_size=4", f"data.train={other_data}")
    result = tessera("train", deck, *changes, "run.allow_change=train.batch_size,data.train")
    assert "train.batch_size" in result.stdout
    assert "data.train holds other tokens" in result.stdout
    assert json.loads((tmp_path / "run/plan.json").read_text())["microbatch_size"] == 4


def test_auto_equals_the_step_that_it_stands_for(tmp_path):
    deck = tiny_deck(tmp_path, **{"optimizer.warmup_steps": 2})
    tessera("train", deck)
    assert "decay_end changes from auto to 6" in tessera("train", deck, "optimizer.decay_end=6", status=2).stderr
    tessera("train", deck, "optimizer.decay_start=1", status=2)
    tessera("train", deck, "train.steps=6", "optimizer.decay_start=2", "optimizer.decay_end=5")
    tessera("train", deck, "train.steps=7")


@pytest.mark.parametrize("keys", [{}, {"optimizer.min_learning_rate": 0.002}, {"optimizer.warmup_steps": 4}])
def test_the_whole_deck_after_a_short_trial_has_the_whole_schedule(tmp_path, keys):
    deck = tiny_deck(tmp_path, **{"train.steps": 10, "optimizer.schedule": "linear"}, **keys)
    tessera("train", deck, "train.steps=3")
    assert "decays until step 10, not 3" in tessera("train", deck, "run.time_limit=0.001s", status=75).stdout
    assert tessera("train", deck).stderr == ""
    start, lowest = keys.get("optimizer.warmup_steps", 0), keys.get("optimizer.min_learning_rate", 0)
    expected = [0.01 - (0.01 - lowest) * (step - start) / (10 - start) for step in range(4, 11)]
    assert read_metrics(tmp_path / "run")["learning_rate"][3:] == pytest.approx(expected)


def test_a_schedule_that_the_deck_spells_out_stays_with_a_warning(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.steps": 2, "optimizer.decay_end": 2})
    assert "optimizer." not in tessera("train", deck).stderr
    result = tessera("train", deck, "train.steps=3")
    assert "optimizer.decay_end=3" in result.stderr
    assert "deck    train.steps changes from 2 to 3" in result.stdout
    advice = ("train.steps=5", "optimizer.decay_end=5", "run.allow_change=optimizer.decay_end")
    assert "optimizer." not in tessera("train", deck, *advice).stderr
    assert read_metrics(tmp_path / "run")["learning_rate"][2:4] == pytest.approx([0, 0.000954915])
    warm = (f"run.directory={tmp_path}/warm", "optimizer.warmup_steps=9", "optimizer.decay_end=auto")
    assert "warm-up" in tessera("train", deck, *warm).stderr


def test_other_weights_under_the_name_of_init_from_are_refused(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.steps": 1})
    for seed in (1, 2):
        tessera("train", deck, f"run.directory=run{seed}", f"run.seed={seed}", cwd=tmp_path)
        tessera("export", f"run{seed}", f"folder{seed}", cwd=tmp_path)
        shutil.copy(checkpoint_path(tmp_path / f"run{seed}", 1), tmp_path / f"file{seed}")
    for kind in ("folder", "file"):
        source = tmp_path / f"{kind}1"
        line = ("train", deck, f"model.init_from={source}", f"run.directory={tmp_path}/from-{kind}")
        tessera(*line)
        source.rename(tmp_path / f"{kind}-moved")
        tessera(*line, "train.steps=2")
        (tmp_path / f"{kind}2").rename(source)
        assert "now holds other weights" in tessera(*line, "train.steps=2", status=2).stderr
        tessera(*line, "train.steps=3", "run.allow_change=model.init_from")
        tessera(*line, "train.steps=4")


def test_a_new_optimizer_corrects_its_bias_from_its_own_first_step(tmp_path):
    keys = {"optimizer.schedule": "constant", "optimizer.weight_decay": 0, "checkpoint.keep": 0}
    deck, run = tiny_deck(tmp_path, **keys), tmp_path / "run"
    tessera("train", deck, "optimizer.type=sgd")
    for age in (1, 2):
        tessera("train", deck, f"train.steps={5 + age}", "run.allow_change=optimizer.type")
        state = read_state(run, 5 + age)
        for name, before in read_tensors(checkpoint_path(run, 4 + age)).items():
            mean = state["optimizer/first_moment", name] / (1 - 0.9**age)
            square = state["optimizer/second_moment", name] / (1 - 0.95**age)
            assert relative_error(before - state["parameters", name], 0.01 * mean / (np.sqrt(square) + 1e-5)) < 1e-4


def test_a_killed_job_leaves_no_summary_of_an_earlier_one(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.steps": 1})
    tessera("train", deck)
    with start("train", deck, "train.steps=1e6") as job:
        assert job.stdout is not None
        began = any(line.startswith("step ") for line in job.stdout)
        job.kill()
    assert began
    assert not (tmp_path / "run/summary.json").exists()


def test_a_restart_takes_a_new_tokenizer_and_any_spelling_of_init_from(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.steps": 1})
    for folder, file in (("old", "vocab.json"), ("new", "tokenizer.json")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file).write_text("{}")
    tessera("train", deck, "run.directory=first", "model.tokenizer=old", cwd=tmp_path)
    tessera("export", "first", "ex", cwd=tmp_path)
    tessera("train", deck, "model.init_from=ex", cwd=tmp_path)
    shutil.rmtree(tmp_path / "ex")
    tessera("train", deck, "model.init_from=./ex/", "model.tokenizer=new", "train.steps=2", cwd=tmp_path)
    files = read_tensors(checkpoint_path(tmp_path / "run", 2), "model_files")
    assert sorted(files) == ["config.json", "tokenizer.json"]
    tessera("train", deck, "model.init_from=ex", "model.tokenizer=old", "train.steps=2", cwd=tmp_path)
    assert "vocab.json" in read_tensors(checkpoint_path(tmp_path / "run", 2), "model_files")


def test_an_unset_context_length_is_the_checkpoints(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.steps": 1})
    tessera("train", deck)
    allow = ("train.steps=2", "run.allow_change=data.sequence_length")
    assert "which is 17" in tessera("train", deck, "data.sequence_length=18", *allow, status=2).stderr
    tessera("train", deck, "data.sequence_length=4", *allow)
    assert b'model.context_length="17"' in read_tensors(checkpoint_path(tmp_path / "run", 2), "run")["deck"].tobytes()


def test_one_refusal_names_both_keys_and_data(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.steps": 1})
    tessera("train", deck)
    line = ("train", deck, "run.seed=2", f"data.train={write_samples(tmp_path / 'other.h5', 31, 9)}")
    refusal = tessera(*line, status=2).stderr
    assert "data.train holds other tokens" in refusal
    assert "run.seed changes" in refusal
    tessera(*line, *re.findall(r"(run\.allow_change=\S+)\. ", refusal))


def test_a_run_has_not_finished_until_its_last_validation_has(tmp_path):
    deck, run = tiny_deck(tmp_path), tmp_path / "run"
    bad = write_tokens(tmp_path / "bad.h5", np.where(np.arange(300) == 200, 500, 1))
    for _ in range(2):
        tessera("train", deck, f"data.validation={bad}", status=2)
        assert (read_summary(run)["status"], saved_steps(run)) == ("failed", [5])
    tessera("train", deck)
    tessera("train", deck, f"run.directory={tmp_path}/straight")
    assert_same_run(run, tmp_path / "straight", 5)


def test_a_step_that_becomes_the_last_is_validated(tmp_path):
    keys = {"optimizer.schedule": "constant", "checkpoint.keep_best": True}
    deck, run = tiny_deck(tmp_path, **keys), tmp_path / "run"
    tessera("train", deck, "run.time_limit=0.001s", ranks=2, status=75)
    for directory in (run, tmp_path / "straight"):
        tessera("train", deck, "train.steps=1", f"run.directory={directory}", ranks=2)
    assert_same_run(run, tmp_path / "straight", 1)
    assert "step 1, validation loss" in tessera("inspect", checkpoint_path(run, 1)).stdout


def test_rows_never_vanish_without_a_warning(tmp_path):
    deck, run = tiny_deck(tmp_path, **{"train.steps": 2}), tmp_path / "run"
    assert "metrics.csv" not in tessera("train", deck).stderr
    for aside, start_from in (("old", ()), ("old-2", (f"checkpoint.restart_from={tmp_path}/old/step-00000002.h5",))):
        rows = (run / "metrics.csv").read_text()
        (run / "checkpoints").rename(tmp_path / aside)
        assert f"now in metrics.csv.{aside}" in tessera("train", deck, "train.steps=3", *start_from).stderr
        assert (run / f"metrics.csv.{aside}").read_text() == rows
    assert "metrics.csv" not in tessera("train", deck, "train.steps=4").stderr
    (run / "metrics.csv").unlink()
    assert "and the checkpoint is of step 4" in tessera("train", deck, "train.steps=5").stderr
