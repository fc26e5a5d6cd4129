"""No output replaces a file that is not an earlier output of its kind."""

import json
import shutil

import pytest

from harness import checkpoint_path, read_metrics, read_summary, tessera
from tiny_runs import tiny_deck

FOREIGN = {
    "plan.json": '{"format_version": 1, "goal": "a thesis"}',
    "summary.json": '{"status": "finished", "cause": "mine", "step": 1}',
    "jobs.csv": "job,salary\nwelder,1\n",
    "metrics.csv": "step,loss,grad_norm,learning_rate\n1,2,3,4\n",
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def line(kind, folder, output):
    deck = folder / "tiny.ini"
    return {
        "plan": ("plan", deck, "--ranks", 1, "--save", output),
        "trace": ("plan", deck, "--ranks", 1, "--trace", output),
        "run.trace": ("train", deck, f"run.directory={folder}/traced", "train.steps=1", f"run.trace={output}"),
        "profile": ("profile", "--device", "cpu", "--output", output),
        "report": ("report", folder / "run", "--output", output),
    }[kind]


KINDS = ("plan", "trace", "run.trace", "profile", "report")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run, and an output of each kind under the kind's name."""
    folder = tmp_path_factory.mktemp("outputs")
    tessera("train", tiny_deck(folder, **{"train.steps": 2}))
    for kind in KINDS:
        tessera(*line(kind, folder, folder / kind))
    shutil.rmtree(folder / "traced")
    (folder / "link").symlink_to("train.h5")
    (folder / "torch.json").write_text('{"displayTimeUnit": "ms", "traceEvents": []}')
    (folder / "page.html").write_text("<!DOCTYPE html><p>Mine</p>")
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_another_kind_of_file_is_refused_before_the_work(folder, kind):
    others = [name for name in KINDS if name.removeprefix("run.") != kind.removeprefix("run.")]
    names = ["tiny.ini", "link", "torch.json", "page.html", "run/summary.json", *others]
    before = contents(folder)
    for output in (checkpoint_path(folder / "run", 2), *(folder / name for name in names)):
        result = tessera(*line(kind, folder, output), status=2)
        assert f"{output} holds something other than" in result.stderr
        assert "plan " not in result.stdout
    assert "not a regular file" in tessera(*line(kind, folder, "/dev/null"), status=2).stderr
    assert contents(folder) == before


@pytest.mark.parametrize("kind", KINDS)
def test_its_own_kind_is_replaced_through_a_link_and_no_neighbour_is_touched(folder, tmp_path, kind):
    earlier = (folder / kind).read_text() + "\n\n"
    (tmp_path / "out").write_text(earlier)
    (tmp_path / "link").symlink_to("out")
    for name in ("out.partial", "link.partial"):
        (tmp_path / name).write_text("mine")
    tessera(*line(kind, folder, tmp_path / "link"))
    shutil.rmtree(folder / "traced", ignore_errors=True)
    written = {path.name: path.read_text() for path in tmp_path.iterdir() if not path.is_symlink()}
    assert written["out"] != earlier
    assert written.pop("out")[:20] == earlier[:20]
    assert written == {"out.partial": "mine", "link.partial": "mine"}


def test_an_empty_file_is_replaced_unless_it_takes_the_log(folder, tmp_path):
    output = tmp_path / "out"
    logged = ["sh", "-c", f'exec "$@" >{output}', "sh"]
    assert "own messages" in tessera(*line("plan", folder, output), wrapper=logged, status=2).stderr
    tessera(*line("plan", folder, output))
    assert json.loads(output.read_text())["made_for"]["ranks"] == 1


def test_two_outputs_cannot_share_a_name(folder, tmp_path):
    both = (*line("plan", folder, tmp_path / "out"), "--trace", "./out")
    assert "both name" in tessera(*both, cwd=tmp_path, status=2).stderr
    for name in ("metrics.csv", "summary.json", "STOP", "checkpoints/step-00000001.h5"):
        assert "needs the name" in tessera(*line("run.trace", folder, folder / "traced" / name), status=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_page_of_the_user_s_keeps_the_name_report_html(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    shutil.copy(folder / "page.html", run / "report.html")
    assert "--output" in tessera("report", run, status=2).stderr
    assert (run / "report.html").read_text() == "<!DOCTYPE html><p>Mine</p>"


@pytest.mark.parametrize(("name", "text"), [*FOREIGN.items(), ("metrics.csv", "one line without an end")])
def test_a_new_run_is_refused_a_directory_with_foreign_files_of_its_names(folder, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    result = tessera("train", folder / "tiny.ini", f"run.directory={tmp_path}", status=2)
    assert name in result.stderr
    assert result.stdout == ""
    assert contents(tmp_path) == {tmp_path / name: text.encode()}


def test_a_run_that_continues_sets_foreign_files_aside(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    files = {name: text for name, text in FOREIGN.items() if name != "metrics.csv"} | {"SAVE": "the whales"}
    for name, text in files.items():
        (run / name).write_text(text)
        (run / f"{name}.partial").write_text("mine")
    result = tessera("train", folder / "tiny.ini", f"run.directory={run}", "train.steps=3")
    for name, text in files.items():
        assert f"{name}.old" in result.stderr
        assert ((run / f"{name}.old").read_text(), (run / f"{name}.partial").read_text()) == (text, "mine")
    assert (read_summary(run)["step"], read_metrics(run)["step"].tolist()) == (3, [1, 2, 3])


def test_a_plan_saved_where_a_run_then_starts_is_kept(folder, tmp_path):
    tessera("plan", folder / "tiny.ini", "--ranks", 2, "--save", tmp_path / "plan.json")
    for steps in (1, 2):
        tessera("train", folder / "tiny.ini", f"run.directory={tmp_path}", f"train.steps={steps}")
    ranks = {path.name: json.loads(path.read_text())["made_for"]["ranks"] for path in tmp_path.glob("plan.json*")}
    assert ranks == {"plan.json": 1, "plan.json.old": 2}


def test_the_records_of_a_run_without_checkpoints_are_kept_together(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = contents(run)
    tessera("train", folder / "tiny.ini", f"run.directory={run}")
    assert {path.with_suffix(""): path.read_bytes() for path in run.glob("*.old")} == before
    assert len((run / "jobs.csv").read_text().splitlines()) == 2


def test_tables_that_a_spreadsheet_saved_are_continued(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    rows, jobs = ((run / name).read_text() for name in ("metrics.csv", "jobs.csv"))
    (run / "metrics.csv").write_bytes(b"\xef\xbb\xbf" + rows.replace("\n", "\r").encode())
    edited = b'After step;started;ranks;note\r\n0;"May 1, 2026";1;first\r\nsum;;1\r\n'
    (run / "jobs.csv").write_bytes(edited)
    result = tessera("train", folder / "tiny.ini", f"run.directory={run}", "train.steps=3")
    assert (run / "metrics.csv").read_text().startswith(rows)
    assert (run / "jobs.csv").read_text().startswith(jobs.split("\n")[0] + '\n0,"May 1, 2026",1\n2,')
    assert "jobs.csv.old" in result.stderr
    assert {path.name: path.read_bytes() for path in run.glob("*.old")} == {"jobs.csv.old": edited}
