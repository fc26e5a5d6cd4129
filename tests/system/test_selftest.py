import re

import pytest

from harness import tessera


def table(output: str) -> dict[str, tuple[int, ...]]:
    """Cases, failures and skips by row."""
    rows = re.findall(r"^(\w+) +(\d+) +(\d+) +(\d+) +\S+$", output, re.MULTILINE)
    return {name: tuple(map(int, counts)) for name, *counts in rows}


def test_one_rank_passes_and_skips_the_exchanges() -> None:
    output = tessera("selftest", "--device", "cpu", "--sizes", "awkward").stdout
    rows = table(output)
    assert {"matmul", "attention_backward", "optimizer_step", "all_reduce"} <= rows.keys()
    assert len(re.findall(r"^in \d+ cases, bf16 products ", output, re.MULTILINE)) == 1
    cases, skipped = sum(row[0] for row in rows.values()), rows["exchange"][0]
    assert output.splitlines()[-1] == f"{cases - skipped} passed, 0 failed, {skipped} skipped"


def test_three_ranks_skip_nothing() -> None:
    output = tessera("selftest", "--device", "cpu", "--sizes", "awkward", ranks=3).stdout
    rows = table(output)
    assert {"matmul", "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "shift_up", "exchange"} <= rows.keys()
    assert output.splitlines()[-1] == f"{sum(row[0] for row in rows.values())} passed, 0 failed"


def test_only_selects_cases_of_full_size() -> None:
    output = tessera("selftest", "--device", "cpu", "--sizes", "full", "--only", "norm 2048x768").stdout
    assert table(output) == {"norm": (2, 0, 0)}


def test_time_prints_rates_that_follow_from_the_sizes() -> None:
    output = tessera("selftest", "--device", "cpu", "--time", "--only", "NT m=1024 n=768 k=768 fp32").stdout
    microseconds, gigabytes, teraflops = map(float, output.split()[-3:])
    assert gigabytes == pytest.approx(4 * 768 * (2 * 1024 + 768 + 1) / microseconds / 1e3, abs=0.1, rel=0.01)
    assert teraflops == pytest.approx(2 * 1024 * 768 * 768 / microseconds / 1e6, abs=0.001, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "tpu"], "must be auto, cpu or cuda"),
        (["--sizes", "awkward,tiny"], "--sizes has 'tiny'"),
        (["--sizes", "awkward,"], "--sizes has ''"),
        (["--time", "--sizes", "full"], "leave out --sizes"),
        (["--device", "cpu", "--only", "nothing"], "no case's name contains 'nothing'"),
    ],
)
def test_bad_options_are_refused(arguments: list[str], message: str) -> None:
    assert message in tessera("selftest", *arguments, status=2).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["--nondeterministic"]])
def test_cuda_passes(options: list[str]) -> None:
    output = tessera("selftest", "--device", "cuda", *options, timeout=600).stdout
    assert table(output)["attention"][1:] == (0, 0)
