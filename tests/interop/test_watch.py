"""What TensorBoard's own reader finds in the events of scripts/watch.py."""

import math
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from harness import ROOT, checkpoint_path, read_metrics, tessera
from tiny_runs import tiny_deck

HEADER = "step,loss,validation_loss\n"


def command(run, board, *more, python=()):
    return [sys.executable, *python, ROOT / "scripts/watch.py", run, "--tensorboard", board, *more]


def watch(run, board, status=0, python=()):
    result = subprocess.run(command(run, board, python=python), capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextmanager
def following(run, board):
    process = subprocess.Popen(
        command(run, board, "--follow"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores it.
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def replace_metrics(run, text):
    run.mkdir(exist_ok=True)
    (run / "new").write_text(text)
    (run / "new").replace(run / "metrics.csv")


def reader(board):
    return EventAccumulator(str(board), size_guidance={"tensors": 0})


def shown(accumulator):
    accumulator.Reload()
    curves = {tag: accumulator.Tensors(tag) for tag in accumulator.Tags()["tensors"]}
    return {
        tag: [(point.step, make_ndarray(point.tensor_proto).item()) for point in points]
        for tag, points in curves.items()
        if points
    }


def stored(board):
    """Every point in the files, as a reader that forgets nothing would see them."""
    curves = {}
    for file in sorted(board.iterdir()):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                curves.setdefault(value.tag, []).append((event.step, value.simple_value))
    return curves


def wait_until_shown(accumulator, expected):
    deadline = time.monotonic() + 60
    while shown(accumulator) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert shown(accumulator) == expected


def test_a_real_run_is_right_after_a_restart_from_an_earlier_step(tmp_path):
    run, board = tmp_path / "run", tmp_path / "board"
    deck = tiny_deck(tmp_path, **{"checkpoint.every_steps": 3, "train.steps": 6})
    live = reader(board)
    for steps in (6, 4):
        tessera("train", deck, f"train.steps={steps}", "run.allow_change=train.steps")
        watch(run, board)
        metrics = read_metrics(run)
        expected = {
            name: [(int(step), np.float32(value)) for step, value in zip(metrics["step"], column, strict=True)]
            for name, column in metrics.items()
            if name != "step"
        }
        expected = {name: [point for point in points if not np.isnan(point[1])] for name, points in expected.items()}
        expected = {name: points for name, points in expected.items() if points}
        assert len(expected["loss"]) == steps
        assert shown(live) == shown(reader(board)) == stored(board) == expected
        checkpoint_path(run, steps).unlink()


def test_every_numeric_column_goes_by_its_name_and_only_once(tmp_path):
    run, board = tmp_path / "run", tmp_path / "board"
    text = "loss,step,note,margin,validation_loss_2\n1e-05,1,hello,-0.5,\n-nan,2,,1e300,0.25\n"
    replace_metrics(run, text)
    assert "Wrote 5 point(s)" in watch(run, board).stdout
    files = {file: file.read_bytes() for file in board.iterdir()}
    assert "Wrote 0 point(s)" in watch(run, board).stdout
    assert {file: file.read_bytes() for file in board.iterdir()} == files
    replace_metrics(run, text + "2,3,,,\n")
    assert "Wrote 1 point(s)" in watch(run, board).stdout
    np.testing.assert_equal(
        shown(reader(board)),
        {
            "loss": [(1, float(np.float32(1e-5))), (2, math.nan), (3, 2)],
            "margin": [(1, -0.5), (2, math.inf)],
            "validation_loss_2": [(2, 0.25)],
        },
    )


def test_torn_and_damaged_lines_give_no_points(tmp_path):
    run, board = tmp_path / "run", tmp_path / "board"
    replace_metrics(run, HEADER + "1,4,\n2,3\n\0\0,1,\n4,2,\n5,1,0.")
    assert "damaged lines are left out, such as '2,3'" in watch(run, board).stderr
    assert stored(board) == {"loss": [(1, 4), (4, 2)]}


def test_an_event_that_a_kill_cut_short_is_written_again(tmp_path):
    run, board = tmp_path / "run", tmp_path / "board"
    replace_metrics(run, HEADER + "1,4,\n2,3,\n")
    watch(run, board)
    (file,) = board.iterdir()
    file.write_bytes(file.read_bytes()[:-7])
    watch(run, board)
    assert shown(reader(board)) == {"loss": [(1, 4), (2, 3)]}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_following_ends_quietly(tmp_path, ending):
    replace_metrics(tmp_path / "run", HEADER + "1,4,\n")
    with following(tmp_path / "run", tmp_path / "board") as process:
        assert "Wrote 1 point(s)" in process.stdout.readline()
        assert "another watch.py" in watch(tmp_path / "run", tmp_path / "board", status=2).stderr
        process.send_signal(ending)
        assert process.communicate(timeout=60)[1] == ""
        assert process.returncode == 0


def test_a_run_is_followed_from_before_its_start_and_through_a_restart(tmp_path):
    run, board = tmp_path / "run", tmp_path / "board"
    with following(run, board) as process:
        assert "Waiting for" in process.stdout.readline()
        live = reader(board)
        for rows, expected in (
            ("1,4,\n2,3", {"loss": [(1, 4)]}),
            ("1,4,\n2,3.5,\n", {"loss": [(1, 4), (2, 3.5)]}),
            ("1,4,\n2,3.5,5\n3,2,\n", {"loss": [(1, 4), (2, 3.5), (3, 2)], "validation_loss": [(2, 5)]}),
            ("1,4,\n", {"loss": [(1, 4)]}),
            ("1,4,\n2,1,\n", {"loss": [(1, 4), (2, 1)]}),
            ("1,4,\n2,7,\n", {"loss": [(1, 4), (2, 7)]}),
        ):
            replace_metrics(run, HEADER + rows)
            wait_until_shown(live, expected)
            assert stored(board) == expected
        process.terminate()
        # A validation that fills a cell of the last row is no reason to write everything again.
        assert process.communicate(timeout=60)[0].count("writing the curves again") == 2


def test_bad_input_is_named_and_changes_nothing(tmp_path):
    run, board = tmp_path / "run", tmp_path / "board"
    assert "metrics.csv: does not exist" in watch(run, board, status=2).stderr
    replace_metrics(run, "epoch,score\n1,2\n")
    assert "Tessera's columns" in watch(run, board, status=2).stderr
    assert "Not a directory" in watch(run / "metrics.csv", board, status=2).stderr
    replace_metrics(run, HEADER + "1,4,\n")
    assert "pip install tensorboard" in watch(run, board, status=2, python=["-S", "-E"]).stderr
    assert not board.exists()
    assert "cannot be a folder" in watch(run, run / "metrics.csv", status=2).stderr
    watch(run, board)
    replace_metrics(tmp_path / "other", HEADER + "1,9,\n")
    assert "events of another run" in watch(tmp_path / "other", board, status=2).stderr
    assert stored(board) == {"loss": [(1, 4)]}
