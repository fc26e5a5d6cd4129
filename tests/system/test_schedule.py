"""`tessera schedule`, and the example on its page."""

import pytest

from harness import ROOT, tessera, tessera_json

COUNTS = ("--stages", 4, "--microbatches", 8)


@pytest.mark.parametrize(
    ("arguments", "makespan", "peaks"),
    [
        (["1f1b"], 33, [4, 3, 2, 1]),
        (["fill_drain", "--virtual-stages", 3], 27, [8, 8, 8, 8]),
        (["interleaved"], 28.5, [5.5, 4.5, 3.5, 2.5]),
        (["chimera"], 30, [3, 4, 4, 3]),
        (["zb_v"], 25.5, [4, 4, 4, 4]),
    ],
)
def test_figures_are_in_units_of_a_rank(arguments: list[object], makespan: float, peaks: list[float]) -> None:
    figures = tessera_json("schedule", *arguments, *COUNTS)
    assert (figures["makespan"], figures["peak_activations"]) == (makespan, peaks)
    assert figures["bubble"] == pytest.approx(1 - 24 / makespan)


def test_the_page_shows_the_real_chart() -> None:
    page = (ROOT / "docs/guide/parallelism.md").read_text()
    command, output = page.split("$ tessera ")[1].split("```")[0].split("\n", 1)
    assert tessera(*command.split()).stdout == output


def test_long_charts_wrap_and_huge_ones_are_left_out() -> None:
    text = tessera("schedule", "zb_v", "--stages", 4, "--microbatches", 12).stdout
    assert max(map(len, text.splitlines())) <= 120
    assert text.split().count("W11") == 8
    text = tessera("schedule", "1f1b", "--stages", 64, "--microbatches", 1024).stdout
    assert "The chart is left out" in text
    assert "3261" in text


def test_help_names_the_schedules() -> None:
    assert "fill_drain, 1f1b, interleaved, chimera, zb_h1, zb_v" in tessera("schedule", "--help").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gpipe --stages 2 --microbatches 2", "must be one of fill_drain"),
        ("1f1b --stages 2", "--microbatches is missing"),
        ("1f1b --stages 0 --microbatches 2", "--stages is '0'"),
        ("1f1b --stages 2 --microbatches 2.5", "--microbatches is '2.5'"),
        ("1f1b --stages 2 --microbatches 99999999999", "out of range"),
        ("1f1b --stages 2 --microbatches 999999999", "at most 2097152 microbatches"),
        ("1f1b --stages 2 --microbatches 2 --virtual-stages 2", "choose interleaved"),
        ("chimera --stages 3 --microbatches 4", "use 2 or 4 ranks"),
    ],
)
def test_bad_requests_are_refused(line: str, message: str) -> None:
    result = tessera("schedule", *line.split(), "--json", status=2)
    assert message in result.stderr
    assert result.stdout == ""
