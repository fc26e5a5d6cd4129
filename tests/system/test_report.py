"""What `report` makes of a run directory."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest

from harness import checkpoint_path, read_metrics, read_summary, tessera, write_deck
from report_pages import COLUMNS, MARKUP, Page
from tiny_runs import tiny_deck


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A pipeline's run of two jobs."""
    folder = tmp_path_factory.mktemp("chain")
    deck = tiny_deck(folder, **{"parallel.pipeline": 2, "parallel.schedule": "1f1b", "parallel.microbatch_size": 2})
    tessera("train", deck, "train.steps=3", ranks=2)
    tessera("train", deck, "train.steps=8", ranks=2)
    return folder / "run"


def copy_of(chain, run):
    return shutil.copytree(chain, run, ignore=shutil.ignore_patterns("checkpoints", "report.html"))


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def test_a_chain_of_jobs_is_drawn(chain):
    page, metrics = Page(chain), read_metrics(chain)
    for card, column in (
        ("Loss", "loss"),
        ("Gradient norm", "grad_norm"),
        ("Throughput", "tokens_per_second"),
        ("Learning rate", "learning_rate"),
    ):
        x, y = page.points(card).T
        assert np.corrcoef(x, metrics["step"])[0, 1] > 0.9999
        assert np.corrcoef(y, metrics[column])[0, 1] < -0.999
        restarts = [path["d"] for path in page.find(card, "path") if path["class"] == "restart"]
        assert [path.split()[0] for path in restarts] == [f"M{x[2]:.1f}"]
    assert len(page.find("Loss", "polyline")) == 2
    assert not page.says("Accuracy")
    assert "8 of 8" in page.texts
    assert page.says("2 pipeline \N{MULTIPLICATION SIGN} 1 data")
    assert page.says("activations")
    assert page.says("all on the device")
    assert "model.loss" not in page.texts
    assert page.result.stderr == ""
    assert page.says(f"{read_summary(chain)['timing']['total']['maximum']:.3f}")
    assert len([cell for cell in page.find("Pipeline", "rect") if cell["class"] != "idle"]) == 2 * 4 * 2


def test_text_stays_text(chain, tmp_path):
    run = copy_of(chain, tmp_path / f"name {MARKUP}")
    edit(run / "summary.json", lambda summary: summary.update(status="diverged", cause=f"cause {MARKUP}"))
    edit(run / "plan.json", lambda plan: plan.update(model={f"key {MARKUP}": f"value {MARKUP}"}, schedule=MARKUP))
    page = Page(run)
    assert {f"{kind} {MARKUP}" for kind in ("name", "cause", "key", "value")} | {"diverged"} <= set(page.texts)
    assert page.says("cannot be drawn")


@pytest.mark.parametrize(
    ("cause", "shown"),
    [
        ("/scratch/p1/My Data/v1.2 final/a.h5: cannot be read", "a.h5: cannot be read"),
        ("rank 1 (carol-laptop): /gpfs/x/a.h5 holds 3 GB/s", "rank 1 (user-laptop): a.h5 holds 3 GB/s"),
        ("run.trace '/data/bob's runs/t' needs checkpoints/step", "run.trace 't' needs checkpoints/step"),
        ("/a/b/run: moved from /c/d/e to ../../bob/f, ~bob/g.h5", "run: moved from e to f, g.h5"),
        ("/home/bob: is a directory", "~: is a directory"),
        ("runs/carol/x and /nfs/u1234, of carols", "runs/user/x and user, of carols"),
        ("deck.ini:3: data.train=/a/b/*.h5,/a/c/d.h5 at file:///a/b/c", "deck.ini:3: data.train=*.h5,d.h5 at file:c"),
    ],
)
def test_the_page_says_neither_where_the_run_lies_nor_whose_it_is(chain, tmp_path, monkeypatch, cause, shown):
    monkeypatch.setenv("USER", "carol")
    monkeypatch.setenv("HOME", "/nfs/u1234")
    run = copy_of(chain, tmp_path / "carol_run")
    edit(run / "summary.json", lambda summary: summary.update(status="failed", cause=cause))
    edit(run / "plan.json", lambda plan: plan["model"].update(source=f"{tmp_path}/gpt2"))
    assert {shown, "user_run", "gpt2"} <= set(Page(run).texts)
    (run / "plan.json").write_text(f'{{"source": "{tmp_path}/gpt2')
    (run / "metrics.csv").write_text(f"{COLUMNS}\nx\n")
    page = Page(run)
    assert page.says("plan.json: is not valid JSON")
    assert [word for word in (tmp_path.name, tmp_path.parent.name, "carol_run") if word in page.source] == []


def test_a_name_that_is_not_utf8_leaves_the_page_valid(chain, tmp_path):
    run = copy_of(chain, tmp_path / os.fsdecode(b"caf\xe9"))
    (tmp_path / "link").symlink_to(run)
    assert "caf\N{REPLACEMENT CHARACTER}" in Page(tmp_path / "link").texts


def test_one_stage_is_no_pipeline(chain, tmp_path):
    run = copy_of(chain, tmp_path / "run")
    edit(run / "plan.json", lambda plan: plan["mesh"].update(pipeline=1))
    page = Page(run)
    assert page.says("no pipeline")
    assert "Schedule" not in page.texts


def test_neither_a_zero_nor_many_restarts_hide_a_curve(tmp_path):
    norms = [0, 1, 10, 100, 1000] + [1] * 35
    rows = (f"{step},2,{norm},0.1,1,8,,,8\n" for step, norm in enumerate(norms, 1))
    (tmp_path / "metrics.csv").write_text(f"{COLUMNS}\n{''.join(rows)}")
    (tmp_path / "jobs.csv").write_text("".join(f"{step},job {step},1\n" for step in range(40)))
    page = Page(tmp_path)
    heights = page.points("Gradient norm")[:, 1]
    assert np.diff(heights[:5]) == pytest.approx(-np.ptp(heights) / 4, abs=0.2)
    assert "0 1 10 100 1k" in " ".join(" ".join(page.texts).split())
    ends = [float(path["d"].split("V")[1]) for path in page.find("Gradient norm", "path") if path["class"] == "restart"]
    assert len(ends) == 39
    assert max(ends) <= heights.min()
    assert page.texts.index("job 39") < page.texts.index("job 0")


def test_deep_json_is_left_out(tmp_path):
    (tmp_path / "metrics.csv").write_text(f"{COLUMNS}\n")
    (tmp_path / "summary.json").write_text('{"status": ' + "[" * 100_000 + "]" * 100_000 + "}")
    assert "nested more than" in Page(tmp_path).result.stderr


@pytest.mark.parametrize(
    ("name", "damage", "fault"),
    [
        ("summary.json", lambda text: text[:20], "leaves it out"),
        ("metrics.csv", lambda text: "\0" * len(text), "1 line(s) are damaged"),
        ("metrics.csv", lambda text: text.replace("\n1,", "\n9999,"), "1 line(s) are damaged"),
        ("metrics.csv", lambda text: text.replace("\n2,", "\n\n2,,"), "1 line(s) are damaged"),
    ],
)
def test_damage_is_named_on_the_page_and_at_the_terminal(chain, tmp_path, name, damage, fault):
    run = copy_of(chain, tmp_path / "run")
    (run / name).write_text(damage((run / name).read_text()))
    page = Page(run)
    assert name in page.result.stderr
    assert fault in page.result.stderr
    assert page.says(fault)
    assert not page.says("under way")


def test_an_earlier_version_lacks_only_what_it_did_not_record(chain, tmp_path):
    run = copy_of(chain, tmp_path / "run")
    (run / "jobs.csv").unlink()
    lines = (run / "metrics.csv").read_text().splitlines()
    (run / "metrics.csv").write_text("".join(",".join(line.split(",")[:9]) + "\n" for line in lines))
    new = ("memory", "model", "sharding", "virtual_stages", "steps", "step_seconds", "rates", "alternatives")
    edit(run / "plan.json", lambda plan: [plan.pop(field) for field in new])
    edit(run / "summary.json", lambda summary: summary.pop("timing"))
    page = Page(run)
    assert len(page.points("Loss")) == 8
    assert page.find("Pipeline", "rect")
    assert all(map(page.says, ("finished", "did not record memory", "no timing table", "restarts are not marked")))


def test_a_long_run_under_way_stays_small_and_keeps_its_spike(tmp_path):
    rows = (f"{step},{9 if step == 123_457 else 2},1,0.1,1,8,,,8,0.5,\n" for step in range(1, 300_001))
    torn = "300001,2,1,0.1,1,8,nan,,8,0.5,inf\n300002,7"
    (tmp_path / "metrics.csv").write_text(f"{COLUMNS},accuracy,validation_accuracy\n{''.join(rows)}{torn}")
    (tmp_path / "plan.json").write_text('{"mesh": ')
    page = Page(tmp_path)
    assert len(page.source) < 100_000
    assert "plan.json" in page.result.stderr
    assert all(map(page.says, ("300001", "under way", "Accuracy", "samples a second")))
    line, band = page.points("Loss"), page.points("Loss", "polygon")
    x, y = band[band[:, 1].argmin()]
    assert y < line[:, 1].min() - 100
    assert (x - line[0, 0]) / np.ptp(line[:, 0]) == pytest.approx(123_457 / 300_000, abs=0.01)


def test_a_job_that_failed_as_it_started_has_a_report(tmp_path):
    (tmp_path / "summary.json").write_text('{"status": "failed", "cause": "no memory", "step": null}')
    assert {"failed", "no memory", "No step has been recorded."} <= set(Page(tmp_path).texts)


def test_what_is_no_run_is_refused(tmp_path):
    assert "absent" in tessera("report", tmp_path / "absent", status=2).stderr
    assert "has no metrics.csv" in tessera("report", tmp_path, status=2).stderr
    (tmp_path / "metrics.csv").write_text("epoch,score\n1,2\n")
    assert "Tessera's columns" in tessera("report", tmp_path, status=2).stderr
    assert not (tmp_path / "report.html").exists()


def test_the_deck_is_shown_without_its_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("USER", "carol")
    folder = tmp_path / "v1.2 my secret: data"
    folder.mkdir()
    deck = tiny_deck(folder, **{"train.steps": 1})
    shutil.copy(folder / "train.h5", folder / "carol, <b>.h5")
    tessera("train", deck, f'data.train="{folder}/carol, <b>.h5",{folder}/train.h5')
    page = Page(folder / "run")
    expected = {"train": "user, <b>.h5, train.h5", "directory": "run", "learning_rate": "0.01", "inputs": "/inputs"}
    assert {key: page.row("Deck", key)[1] for key in expected} == expected
    assert "init_from" not in page.texts
    assert [word for word in (tmp_path.name, "secret", "carol") if word in page.source] == []


def test_a_damaged_checkpoint_gives_way_to_an_older_one(chain, tmp_path):
    run = shutil.copytree(chain, tmp_path / "run")
    assert Page(run).row("Deck", "steps") == ["steps", "8"]
    newest = checkpoint_path(run, 8)
    newest.write_bytes(newest.read_bytes().replace(b'train.steps="8"', b'train.steps="9"'))
    page = Page(run)
    assert page.row("Deck", "steps") == ["steps", "3"]
    assert page.says("step-00000008.h5")
    assert f"{newest}: /run/deck is damaged" in page.result.stderr
    checkpoint_path(run, 3).write_text("")
    page = Page(run)
    assert page.says("none that can be read")
    assert len(page.points("Loss")) == 8
    assert tmp_path.name not in page.source


@pytest.mark.parametrize("spelling", [str, lambda text: text.replace(",", ";").replace(".", ",")])
def test_further_columns_are_drawn_by_their_names(tmp_path, spelling):
    further = "validation_loss_2,z_loss,validation_margin,validation_loss_1,margin,tokens_seen"
    rows = ["1,2e-3,1,0.1,1,8,,,8,,0.5,,,-1.5,1000", "2,1.2e-5,1,0.1,1,8,1.23456e-5,,8,3.5,0.25,0.75,1.125,2.5,2000"]
    (tmp_path / "metrics.csv").write_text(spelling("\n".join([f"{COLUMNS},{further}", *rows, ""])))
    summary = {"status": "finished", "loss": None, "validation_loss": None, "best_step": 2, "mfu": 0.4123}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    page = Page(tmp_path)
    for card, expected in {
        "Margin": [(1, -1.5), (2, 2.5), (2, 0.75)],
        "Z-loss": [(1, 0.5), (2, 0.25)],
        "Validation loss of each entry": [(2, 1.125), (2, 3.5)],
    }.items():
        np.testing.assert_allclose(np.vstack(page.curves(card)), expected, atol=0.01)
    tiles = {"Last loss": "1.200e-05", "Validation loss": "1.235e-05", "Best step": "2", "MFU": "41.2%"}
    assert {name: page.texts[page.texts.index(name) + 1] for name in tiles} == tiles
    assert page.says("Tokens seen")
    assert page.says("logarithmic scale")


def test_layers_keep_their_order_and_small_ticks_one_notation(tmp_path):
    with h5py.File(tmp_path / "samples.h5", "w") as file:
        file["inputs"] = file["targets"] = np.eye(4, dtype=np.float32)
    keys = {"model.family": "network", "model.loss": "mse", "data.train": "samples.h5", "optimizer.learning_rate": 2e-4}
    for layer in ("wide", "head"):
        keys |= {f"layer.{layer}.type": "linear", f"layer.{layer}.features": 4}
    keys |= {"train.steps": 1, "train.batch_size": 2, "run.device": "cpu", "optimizer.schedule": "constant"}
    tessera("train", write_deck(tmp_path / "net.ini", keys), cwd=tmp_path)
    page = Page(tmp_path / "runs/net")
    assert [text for text in page.texts if text.startswith("[layer")] == ["[layer.wide]", "[layer.head]"]
    assert [text for _, text in page.labels["Learning rate"]][:4] == ["0", "5e-05", "1e-04", "1.5e-04"]
