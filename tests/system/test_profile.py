"""`tessera profile`, and training with a cluster file."""

import json
import re

import pytest

from harness import ROOT, UNPRIVILEGED, tessera
from tiny_runs import tiny_deck

SHIPPED = sorted((ROOT / "inputs/clusters").glob("*.ini"))


def unmeasured(cluster):
    """The sections whose bandwidth is marked as typical."""
    return re.findall(r"\[(\w+)\]\nbandwidth = .*# typical, not measured", cluster.read_text())


@pytest.mark.parametrize(("ranks", "typical"), [(1, ["within_node", "between_nodes"]), (3, ["between_nodes"])])
def test_train_accepts_a_profile_that_marks_what_it_could_not_measure(tmp_path, ranks, typical):
    cluster = tmp_path / "cluster.ini"
    table = tessera("profile", "--output", cluster, "--device", "cpu", ranks=ranks).stdout
    assert list(tmp_path.iterdir()) == [cluster]
    assert unmeasured(cluster) == typical
    assert ("median of 3 pair(s)" in table) == (ranks == 3)
    tessera("train", tiny_deck(tmp_path), f"parallel.cluster={cluster}", "train.steps=1", ranks=ranks)
    figures = json.loads((tmp_path / "run/plan.json").read_text())["made_for"]["parallel.cluster"]
    assert figures["node.devices"] == ranks
    assert {"device.vector_rate", "device.cache", "device.cache_bandwidth"} <= figures.keys()
    assert re.search(r"(?m)^threads = \d+$", cluster.read_text())
    number, prefix = re.search(r"fp32 products +(\S+) (\w)FLOP/s", table).groups()
    assert figures["device.fp32_rate"] == pytest.approx(float(number) * {"M": 1e6, "G": 1e9, "T": 1e12}[prefix])


def test_an_output_that_cannot_be_written_is_refused_before_measuring(tmp_path):
    (tmp_path / "locked").mkdir(mode=0o555)
    (tmp_path / "kept.ini").touch(mode=0o444)
    causes = {
        tmp_path: "is a directory",
        tmp_path / "absent/cluster.ini": "No such file or directory",
        tmp_path / "locked/cluster.ini": "Permission denied",
        tmp_path / "kept.ini": "Permission denied",
        "": "--output is missing",
    }
    for output, cause in causes.items():
        result = tessera("profile", *(["--output", output] if output else []), status=2, wrapper=UNPRIVILEGED)
        assert cause in result.stderr
        assert result.stdout == ""


def test_a_stored_plan_follows_the_figures_and_not_the_file(tmp_path):
    deck, text = tiny_deck(tmp_path), (ROOT / "inputs/clusters/dgx-h100.ini").read_text().replace("= cuda", "= cpu")

    def train(steps, name, contents):
        (tmp_path / name).write_text(contents)
        return tessera("train", deck, f"parallel.cluster={tmp_path / name}", f"train.steps={steps}").stdout

    train(1, "first.ini", text)
    respelled = text.replace("# estimate", "# guess").replace("3.35 TB/s", "3350 GB/s")
    assert "the checkpoint's plan" in train(2, "moved.ini", respelled)
    assert "planned anew" in train(3, "moved.ini", text.replace("= 450 GB/s", "= 45 GB/s"))
    assert "planned anew" in tessera("train", deck, "train.steps=4").stdout


def test_a_missing_file_and_one_for_another_device_are_refused(tmp_path):
    deck = tiny_deck(tmp_path)
    assert SHIPPED
    for cluster in SHIPPED:
        result = tessera("train", deck, f"parallel.cluster={cluster}", status=2)
        assert f"{cluster}:7: device.kind is cuda, but this job runs on cpu" in result.stderr
    result = tessera("train", deck, f"parallel.cluster={tmp_path / 'absent.ini'}", ranks=2, status=2)
    assert result.stderr.count(f"parallel.cluster: {tmp_path / 'absent.ini'}: cannot be read") == 1
