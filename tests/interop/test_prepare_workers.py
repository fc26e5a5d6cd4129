"""scripts/prepare_text.py on several cores: the same file, the same errors, and no process left behind."""

import gzip
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from harness import ROOT
from preparation import input_batches, workers
from text_preparation import (
    LICENCE,
    TAGGED,
    UNTAGGED,
    chat_of,
    expected_chat,
    output_of,
    prepare,
    refusal,
    save_model,
    write_records,
)


def random_chats(count):
    draw, words = random.Random(1), LICENCE.split()
    sizes = [draw.choice((2, 4)) for _ in range(count)]
    return [chat_of(*(" ".join(draw.choices(words, k=draw.randint(1, 40))) for _ in range(size))) for size in sizes]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(input_batches, "BATCH_BYTES", 2000)


@pytest.mark.usefixtures("small_batches")
def test_any_number_of_workers_writes_the_same_bytes(tmp_path, capsys):
    model, chats = save_model(tmp_path, UNTAGGED), random_chats(90)
    records = [{"messages": chat} for chat in chats]
    path = write_records(tmp_path / "a.jsonl", *records[:50], {"id": 1}, *records[50:], {"id": 2})
    (tmp_path / "b.txt").write_text(4 * LICENCE)
    results = set()
    for count in (1, 2, 5):
        documents = prepare(model, path, tmp_path / "b.txt", "--skip-bad", "--show", 9, "--workers", count)
        results.add((output_of(model).read_bytes(), capsys.readouterr().out))
    assert len(results) == 1
    assert documents[:-1] == [expected_chat(chat, TAGGED) for chat in chats]


@pytest.mark.usefixtures("small_batches")
def test_the_first_fault_is_named_though_reading_is_ahead(tmp_path):
    model, records = save_model(tmp_path, UNTAGGED), [{"messages": chat} for chat in random_chats(20)]
    path = write_records(tmp_path / "a.jsonl", *records, {"id": 1}, *records[:6], {"id": 2})
    (tmp_path / "cut.gz").write_bytes(gzip.compress(LICENCE.encode())[:-99])
    assert "a.jsonl:21: " in refusal(model, path, tmp_path / "cut.gz", "--workers", 4)
    assert "cut.gz: Compressed file ended" in refusal(model, path, tmp_path / "cut.gz", "--workers", 4, "--skip-bad")
    assert multiprocessing.active_children() == []


def test_only_a_few_batches_are_read_ahead():
    source = itertools.count()
    with closing(workers.map_in_order(str, source, 3)) as results:
        assert list(itertools.islice(results, 20)) == [*map(str, range(20))]
    assert next(source) <= 20 + 3 * workers.BATCHES_PER_WORKER


def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    for quota, cores in (("max 100000", 8), ("250000 100000", 3)):
        workers.CPU_QUOTA.write_text(quota)
        assert workers.usable_cores() == cores


def is_running(process):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.mark.parametrize(
    ("target", "ending", "status", "message"),
    [
        ("group", signal.SIGINT, 130, "interrupted; nothing was written\n"),
        ("group", signal.SIGTERM, 143, ""),
        ("worker", signal.SIGKILL, 2, "error: a worker was killed; if memory ran out, give a smaller --workers\n"),
        ("parent", signal.SIGKILL, -9, None),
    ],
)
def test_a_signal_leaves_no_worker_behind(tmp_path, target, ending, status, message):
    model = save_model(tmp_path, UNTAGGED)
    command = [sys.executable, ROOT / "scripts/prepare_text.py", model, output_of(model), "/dev/stdin", "--workers=2"]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    ) as job:
        # A pipe holds little, so the workers have started by the time that it has taken all this.
        lines = (json.dumps({"text": LICENCE}) + "\n") * 40
        job.stdin.write(lines)
        job.stdin.flush()
        children = [*map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split())]
        assert len(children) == 2
        os.kill({"group": -job.pid, "parent": job.pid, "worker": children[0]}[target], ending)
        _, errors = job.communicate(lines, timeout=60)
    assert job.returncode == status
    if message is not None:
        assert errors == message
        assert list(output_of(model).parent.iterdir()) == []
    deadline = time.monotonic() + 10
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
