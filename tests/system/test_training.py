"""What `train` and `evaluate` report, and what they refuse."""

import json

import numpy as np
import pytest

from harness import ROOT, UNPRIVILEGED, checkpoint_path, read_metrics, read_summary, tessera, tessera_json, write_tokens
from tiny_networks import write_classifier_folder
from tiny_runs import SEQUENCE, VOCABULARY, assert_same_bits, read_state, tiny_deck


def test_a_model_learns_a_pattern_and_reports_it(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog. " * 40)
    keys = {
        "data.train": text,
        "data.validation": text,
        "model.vocab_size": 256,
        "train.steps": None,
        "train.epochs": 4,
        "parallel.data": 2,
    }
    result = tessera("train", tiny_deck(tmp_path, **keys), ranks=2)

    metrics, summary = read_metrics(tmp_path / "run"), read_summary(tmp_path / "run")
    plan = json.loads((tmp_path / "run/plan.json").read_text())
    assert metrics["step"].tolist() == list(range(1, 61))  # 105 samples, 7 a step.
    assert metrics["loss"][0] > 5
    assert metrics["validation_loss"][-1] < 0.5
    assert np.isnan(metrics["validation_loss"][:-1]).all()
    assert (summary["status"], summary["step"]) == ("finished", 60)
    assert summary["step_seconds"] == pytest.approx(np.median(metrics["step_seconds"]))
    assert summary["device_bytes"] == plan["device_bytes"] > 10 * plan["parameters"]
    assert plan["mesh"] == {"pipeline": 1, "data": 2, "tensor": 1, "context": 1, "expert": 1}
    assert result.stdout.count("step 60/60  loss") == 1


def test_evaluate_repeats_the_validation_loss_on_any_rank_count(tmp_path):
    deck = tiny_deck(tmp_path)
    assert "holds no checkpoint" in tessera("evaluate", deck, status=2).stderr
    initial = tessera_json("evaluate", deck, "--checkpoint", "initial")
    tessera("train", deck)
    logged = read_metrics(tmp_path / "run")["validation_loss"][-1]
    assert initial["step"] == 0
    assert initial["loss"] != pytest.approx(logged, rel=1e-3)
    for ranks, overrides in ((None, ()), (3, ("train.batch_size=4", "model.dropout=0"))):
        result = tessera_json("evaluate", deck, *overrides, ranks=ranks)
        assert (result["step"], result["samples"]) == (5, 13)
        assert result["loss"] == pytest.approx(logged, rel=1e-6)


def test_a_run_directory_stands_for_its_newest_checkpoint(tmp_path):
    deck, run = tiny_deck(tmp_path), tmp_path / "run"
    tessera("train", deck)
    named = tessera_json("evaluate", deck, f"run.directory={tmp_path}/other", "--checkpoint", run, ranks=2)
    assert named["step"] == 5
    assert named["loss"] == pytest.approx(read_metrics(run)["validation_loss"][-1], rel=1e-6)
    assert "name a run directory" in tessera("evaluate", deck, "--checkpoint", tmp_path, ranks=2, status=2).stderr
    assert "checkpoints/step-*.h5" in tessera("inspect", run, status=2).stderr


def test_a_step_without_scored_targets_changes_nothing(tmp_path):
    masked = write_tokens(tmp_path / "masked.h5", np.ones(200, dtype=int), np.arange(200) > 150)
    keys = {"data.train": masked, "train.steps": 0, "optimizer.weight_decay": 0, "optimizer.warmup_steps": 1}
    deck = tiny_deck(tmp_path, **keys, **{"data.shuffle": False})
    tessera("train", deck)
    assert "no scored target" in tessera("train", deck, "train.steps=1").stderr
    metrics = read_metrics(tmp_path / "run")
    assert (metrics["loss"][0], metrics["grad_norm"][0]) == (0, 0)
    assert metrics["learning_rate"][0] > 0
    assert_same_bits(read_state(tmp_path / "run", 1), read_state(tmp_path / "run", 0))


def test_divergence_gives_status_4_and_never_reaches_a_checkpoint(tmp_path):
    keys = {
        "optimizer.learning_rate": 1e6,
        "optimizer.weight_decay": 1e3,
        "checkpoint.every_steps": 1,
        "train.steps": 9,
    }
    result = tessera("train", tiny_deck(tmp_path, **keys), ranks=2, status=4)
    summary = read_summary(tmp_path / "run")
    assert summary["status"] == "diverged"
    assert result.stderr.count(f"step {summary['step'] + 1} diverged") == 1
    assert not checkpoint_path(tmp_path / "run", summary["step"] + 1).exists()
    assert all(np.isfinite(values).all() for values in read_state(tmp_path / "run", summary["step"]).values())


def test_a_bad_token_on_one_rank_ends_the_job_with_one_message(tmp_path):
    tokens = np.ones(20 * SEQUENCE + 1, dtype=np.uint16)
    tokens[13 * SEQUENCE + 5] = VOCABULARY  # Step 2, last rank.
    tokens.tofile(tmp_path / "tokens.bin")
    keys = {"data.train": tmp_path / "tokens.bin", "data.format": "uint16", "data.shuffle": False}
    result = tessera("train", tiny_deck(tmp_path, **keys, **{"data.validation": None}), ranks=3, status=2)
    assert result.stderr.count("tokens.bin") == 1
    assert str(13 * SEQUENCE + 5) in result.stderr
    assert read_metrics(tmp_path / "run")["step"].tolist() == [1]
    assert checkpoint_path(tmp_path / "run", 1).exists()
    assert "failed after step 1" in result.stdout


def test_a_bad_validation_token_costs_no_training(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.evaluate_every": 2})
    tessera("train", deck, f"run.directory={tmp_path}/straight", ranks=2)
    bad = write_tokens(tmp_path / "bad.h5", [1] * 30 + [VOCABULARY] * 30)
    assert "bad.h5" in tessera("train", deck, f"data.validation={bad}", ranks=2, status=2).stderr
    assert read_metrics(tmp_path / "run")["step"].tolist() == [1, 2]
    assert checkpoint_path(tmp_path / "run", 2).exists()
    tessera("train", deck, ranks=2)
    assert_same_bits(read_state(tmp_path / "run", 5), read_state(tmp_path / "straight", 5))


@pytest.mark.parametrize(("validation", "message"), [("validation.h5", "validation loss"), ("none", "/parameters/")])
def test_an_update_that_overflows_replaces_no_checkpoint(tmp_path, validation, message):
    keys = {"train.steps": 1, "optimizer.schedule": "constant", "optimizer.weight_decay": 100, "checkpoint.keep": 1}
    deck = tiny_deck(tmp_path, **keys)
    tessera("train", deck)
    change = ("train.steps=2", "optimizer.learning_rate=3e38", "run.allow_change=optimizer.learning_rate")
    result = tessera("train", deck, *change, f"data.validation={validation}", ranks=2, cwd=tmp_path, status=4)
    assert result.stderr.count(message) == 1
    assert read_summary(tmp_path / "run")["status"] == "diverged"
    assert list((tmp_path / "run/checkpoints").iterdir()) == [checkpoint_path(tmp_path / "run", 1)]


@pytest.mark.parametrize("folder", ["run", "run/checkpoints"])
def test_a_read_only_folder_is_refused_before_step_1(tmp_path, folder):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / folder).chmod(0o555)
    result = tessera("train", tiny_deck(tmp_path), status=2, wrapper=UNPRIVILEGED)
    assert "Permission denied" in result.stderr
    assert [path.name for path in (tmp_path / "run").rglob("*")] == ["checkpoints"]


def test_a_lost_result_gives_status_1(tmp_path):
    deck = tiny_deck(tmp_path)
    full = ["sh", "-c", 'exec "$@" >/dev/full', "sh"]
    tessera("train", deck, wrapper=full)
    for command in (["evaluate", deck, "--json"], ["inspect", checkpoint_path(tmp_path / "run", 5)]):
        assert "standard output" in tessera(*command, status=1, wrapper=full).stderr
    assert read_summary(tmp_path / "run")["status"] == "finished"


def test_a_huge_model_is_refused_by_its_smallest_microbatch(tmp_path):
    sizes = {"layers": 126, "width": 16384, "heads": 128, "ffn_width": 53248, "vocab_size": 128256}
    keys = {f"model.{key}": size for key, size in sizes.items()} | {"data.sequence_length": 64}
    mesh = [f"parallel.{axis}=1" for axis in ("pipeline", "data", "tensor")]  # So that no other ranks are tried.
    result = tessera("train", tiny_deck(tmp_path, **keys), "train.batch_size=16384", *mesh, status=2)
    assert "does not fit. With 1 sample(s)" in result.stderr


def test_the_demo_trains_from_the_repository_root(tmp_path):
    tessera("train", "inputs/demo.ini", f"run.directory={tmp_path}", "train.steps=8", "run.threads=1", cwd=ROOT)
    first, *_, last = read_metrics(tmp_path)[
        "loss"
    ]  # How far it falls depends on the text, which is this repository's.
    assert first == pytest.approx(np.log(256), rel=0.05)
    assert 0 < last < first


@pytest.mark.parametrize("deck", sorted((ROOT / "inputs").glob("*.ini")), ids=lambda deck: deck.name)
def test_every_example_deck_is_accepted(tmp_path, deck):
    """Each gets as far as its data, which is opened once the deck and the architecture have passed."""
    for name, family in {"gpt2": "gpt2", "smollm2": "llama"}.items():
        (tmp_path / "models" / name).mkdir(parents=True)
        (tmp_path / "models" / name / "config.json").write_text(json.dumps({"model_type": family}))
    write_classifier_folder(tmp_path / "models/resnet18")
    family = ["model.family=llama"] if deck.name == "check.ini" else []
    result = tessera("train", deck, *family, "data.train=absent.bin", cwd=tmp_path, status=2)
    assert "absent.bin" in result.stderr
    assert "warning" not in result.stderr


def test_the_microbatch_shrinks_to_fit_the_budget(tmp_path):
    deck = tiny_deck(tmp_path, **{"train.steps": 1, "train.batch_size": 64})
    tessera("train", deck)
    budget = read_summary(tmp_path / "run")["device_bytes"] // 2
    tessera("train", deck, f"run.directory={tmp_path}/small", f"memory.device_budget={budget}")
    assert read_summary(tmp_path / "small")["device_bytes"] <= budget
    assert read_metrics(tmp_path / "small")["loss"] == pytest.approx(read_metrics(tmp_path / "run")["loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.lerning_rate=1", "optimizer.learning_rate"),
        ("model.dropout=0.99999999", "rounds to 1"),
        ("parallel.data=3", "the job has 2 rank(s)"),
        ("memory.device_budget=100KiB", "does not fit"),
        ("memory.device_budget=900TiB", "a rank has only"),
        ("model.width=49152 model.layers=90", "does not fit"),
        ("run.directory=/dev/null/run", "/dev/null/run"),
    ],
)
def test_refusals_are_printed_once_and_write_nothing(tmp_path, overrides, message):
    result = tessera("train", tiny_deck(tmp_path), *overrides.split(), ranks=2, status=2)
    assert result.stderr.count("error:") == 1
    assert message in result.stderr
    assert not (tmp_path / "run").exists()
