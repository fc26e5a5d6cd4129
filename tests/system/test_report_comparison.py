"""What `report` makes of several runs."""

import json

import numpy as np
import pytest

from harness import read_metrics, tessera
from report_pages import COLUMNS, MARKUP, Page
from tiny_runs import tiny_deck

DIFFERENCES = "Differences between the decks"


def write_run(run, losses, first=1, tokens=None):
    run.mkdir(parents=True)
    rows = (
        f"{step},{loss},1,0.1,1,8,,{tokens or ''},8,{step * tokens if tokens else ''}\n"
        for step, loss in enumerate(losses, first)
    )
    (run / "metrics.csv").write_text(f"{COLUMNS},tokens_seen\n{''.join(rows)}")
    return run


def names(page):
    return [cells[0] for card, cells in page.rows if card == "Results"][1:]


def test_a_sweep_shows_its_curves_results_and_differences(tmp_path):
    runs = [tmp_path / name for name in ("slow", "fast", "moved")]
    deck = tiny_deck(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    tiny_deck(tmp_path / "elsewhere")
    changes = [], ["optimizer.learning_rate=0.02", "train.steps=3"], [f"data.train={tmp_path}/elsewhere/train.h5"]
    for run, change in zip(runs, changes, strict=True):
        tessera("train", deck, f"run.directory={run}", *change)
    page = Page(*runs, cwd=tmp_path)
    for run, curve in zip(runs, page.curves("Training loss"), strict=True):
        metrics = read_metrics(run)
        np.testing.assert_allclose(curve, np.transpose([metrics["step"], metrics["loss"]]), atol=0.005)
        results = dict(zip(page.row("Results", "Run"), page.row("Results", run.name), strict=True))
        assert results["Status"] == "finished"
        assert results["Step"] == f"{len(curve)} of {len(curve)}"
        assert results["Last loss"] == f"{metrics['loss'][-1]:.3f}"
        assert results["Validation loss"] == f"{metrics['validation_loss'][-1]:.3f}"
    assert [cells for card, cells in page.rows if card == DIFFERENCES] == [
        ["train.h5", "slow fast"],
        ["train.h5 (another path)", "moved"],
        ["5", "slow moved"],
        ["3", "fast"],
        ["0.01", "slow moved"],
        ["0.02", "fast"],
    ]
    assert {"data.train", "train.steps", "optimizer.learning_rate"} <= set(page.texts)
    assert [word for word in (tmp_path.name, "elsewhere") if word in page.source] == []
    assert not any((run / "report.html").exists() for run in runs)


def test_equal_names_are_told_apart_without_saying_where_they_lie(tmp_path):
    runs = [write_run(tmp_path / parent / "run", [2, 1]) for parent in ("first", "second")]
    assert names(Page("first/run/", "./second/run", cwd=tmp_path)) == ["first/run", "second/run"]
    page = Page(*runs, cwd=tmp_path)
    assert names(page) == ["run (1)", "run (2)"]
    assert f"{runs[1]} 'run (2)'" in page.result.stdout
    assert tmp_path.name not in page.source
    (tmp_path / "latest").symlink_to(runs[0])
    page = Page(*runs, "latest", cwd=tmp_path)
    assert len(names(page)) == 2
    assert "latest: this run is named more than once" in page.result.stderr


def test_text_stays_text_and_troubles_are_named(tmp_path):
    odd, failed = write_run(tmp_path / MARKUP, [2, 1]), tmp_path / "failed"
    (odd / "plan.json").write_text("{")
    failed.mkdir()
    (failed / "summary.json").write_text(json.dumps({"status": "failed", "cause": f"/a/b/c.h5: {MARKUP}"}))
    page = Page(odd, failed, cwd=tmp_path)
    assert names(page) == [MARKUP, "failed"]
    assert all(map(page.says, (f"failed: c.h5: {MARKUP}", f"{MARKUP}: plan.json: is not valid", "no checkpoint")))


def test_a_short_run_of_another_kind_stays_visible(tmp_path):
    long = write_run(tmp_path / "long", np.linspace(9, 3, 10_000), tokens=100)
    short = write_run(tmp_path / "short", np.geomspace(1e-2, 1e-5, 100))
    page = Page(long, short, cwd=tmp_path)
    lines = [line["points"].split() for line in page.find("Training loss", "polyline")]
    whole, part = (np.array([pair.split(",") for pair in line], dtype=float) for line in lines)
    assert np.ptp(part[:, 0]) / np.ptp(whole[:, 0]) == pytest.approx(0.5, abs=0.01)
    assert np.ptp(part[:, 1]) > 80
    assert "1.000e-05" in page.row("Results", "short")
    cards = ("Tokens a second", "Samples a second", "Training loss by tokens")
    assert [len(page.find(card, "polyline")) for card in cards] == [1, 2, 0]


def test_batches_of_two_sizes_are_compared_by_tokens(tmp_path):
    small = write_run(tmp_path / "small", [4, 3], tokens=1000)
    branch = write_run(tmp_path / "branch", [2, 1], first=2, tokens=2000)
    points = np.vstack(Page(small, branch, cwd=tmp_path).curves("Training loss by tokens"))
    np.testing.assert_allclose(points, [(1000, 4), (2000, 3), (4000, 2), (6000, 1)], rtol=0.01)


def test_many_runs_have_lines_of_their_own_on_a_small_page(tmp_path):
    runs = [write_run(tmp_path / f"seed-{seed}", np.linspace(5, 1 + seed / 10, 1000)) for seed in range(28)]
    page = Page(*runs, cwd=tmp_path)
    assert len({tuple(group["class"].split()[2:]) for group in page.find("Training loss", "g")}) == 28
    assert names(page)[27] == "28. seed-27"
    assert len(page.source) < 400_000


def test_one_directory_that_is_no_run_refuses_the_page(tmp_path):
    run, output = write_run(tmp_path / "run", [2]), tmp_path / "page.html"
    assert "absent: " in tessera("report", run, tmp_path / "absent", "--output", output, status=2).stderr
    assert f"{tmp_path}: has no metrics.csv" in tessera("report", run, tmp_path, "--output", output, status=2).stderr
    assert not output.exists()


def test_the_lowest_validation_loss_is_given_for_all_if_one_run_overfits(tmp_path):
    for name, losses in {"overfit": (3, 2, 2.5), "steady": (3, 2.5, 2.25)}.items():
        (tmp_path / name).mkdir()
        rows = (f"{step},1,1,0.1,1,8,{loss},,8\n" for step, loss in enumerate(losses, 1))
        (tmp_path / name / "metrics.csv").write_text(f"{COLUMNS}\n{''.join(rows)}")
    page = Page("overfit", "steady", cwd=tmp_path)
    column = page.row("Results", "Run").index("Lowest validation loss")
    assert [page.row("Results", name)[column] for name in names(page)] == ["2.000 at 2", "2.250 at 3"]
