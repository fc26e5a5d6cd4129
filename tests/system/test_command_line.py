"""Each command's usage line, and what a wrong command line gets."""

import pytest

from harness import tessera
from tiny_runs import tiny_deck

USAGES = [
    "train DECK [KEY=VALUE...]",
    "evaluate DECK [KEY=VALUE...] [--checkpoint FILE|best|last|initial] [--json]",
    "predict DECK [KEY=VALUE...] [--checkpoint FILE|best|last|initial] --input H5 --output H5",
    "plan DECK [KEY=VALUE...] --ranks N [--ranks-per-node N] [--json] [--explain] [--program] [--save FILE]",
    "profile --output FILE",
    "schedule NAME --stages P --microbatches M [--virtual-stages V] [--json]",
    "export SOURCE DIR [--dtype fp32|bf16]",
    "inspect FILE",
    "report RUN_DIR... [--output FILE]",
    "selftest",
    "keys",
]


@pytest.mark.parametrize("usage", USAGES)
def test_help_starts_with_the_usage(usage):
    assert tessera(usage.split()[0], "--help").stdout.startswith(f"usage: tessera {usage}")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["export", "run"], "DIR is missing"),
        (["export", "run", ""], "DIR is empty"),
        (["predict", "a.ini", "--input", "a.h5", "--output", ""], "--output is missing"),
        (["inspect", "a.h5", "more"], "unexpected argument 'more'"),
        (["report"], "RUN_DIR... is missing"),
        (["plan", "a.ini", "--rank", "2"], "'--rank'"),
    ],
)
def test_a_wrong_command_line_gets_its_cause_and_the_usage(words, cause):
    result = tessera(*words, status=2)
    assert cause in result.stderr
    assert f"usage: tessera {words[0]} " in result.stderr
    assert result.stdout == ""


def test_keywords_ignore_letter_case():
    sizes = ["--stages", 2, "--microbatches", 4]
    assert tessera("schedule", "ZB_V", *sizes).stdout == tessera("schedule", "zb_v", *sizes).stdout
    tessera("selftest", "--device", "CPU", "--sizes", "Awkward", "--only", "zero")


def test_keys_that_this_job_cannot_use_get_a_warning(tmp_path):
    deck = tiny_deck(tmp_path, **{"run.device": None, "train.steps": 1, "run.directory": None})
    deck.write_text(deck.read_text().replace("[run]", "[run]\ndirectory = try #2"))
    words = ["memory.shard_param_frac=0.5", "run.share_gpu=yes", "run.deterministic=no"]
    result = tessera("train", deck, *words, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [word for word in words if word.split("=")[0] + " has no effect" not in result.stderr] == []
    assert "tiny.ini:2: '#2' is read as a comment, so run.directory is 'try'" in result.stderr
    (tmp_path / "try #2").mkdir()
    assert "but try #2 exists" in tessera("train", deck, cwd=tmp_path, status=2).stderr
