"""`tessera profile`, and training with a cluster file."""

import json
import os
import re

import pytest

from harness import ROOT, UNPRIVILEGED, tessera, tessera_json
from live_jobs import build_library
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


def link_figure(cluster, section, key):
    number, prefix = re.search(rf"(?ms)^\[{section}\].*?^{key} = (\S+) (\w)B/s", cluster.read_text()).groups()
    return float(number) * {"k": 1e3, "M": 1e6, "G": 1e9}[prefix]


def test_links_are_measured_by_gathers_and_messages_by_pairs(tmp_path):
    """Five ranks leave one alone on its node, and give the two seats groups of different sizes."""
    cluster, library = tmp_path / "cluster.ini", build_library(tmp_path, "fake_nodes")
    env = {"LD_PRELOAD": str(library), "WITHIN_NODE": "8e6", "BETWEEN_NODES": "4e6"}
    result = tessera("profile", "--output", cluster, "--device", "cpu", ranks=5, env=env)
    assert "on 3 node(s)" in cluster.read_text()
    assert unmeasured(cluster) == []
    rates = {"between_nodes": 4e6, "within_node": 8e6}
    if "had to share cores" in result.stderr:  # On a loaded machine, the typical link stands in.
        del rates["within_node"]
    for section, rate in rates.items():
        assert link_figure(cluster, section, "bandwidth") == pytest.approx(rate, rel=0.2)
        assert link_figure(cluster, section, "message_bandwidth") > 2 * rate


def test_threads_that_share_a_core_do_not_pass_for_slow_kernels():
    """Each parallel region then waits for a time slice, which is hundreds of times a short probe's work."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        pytest.skip("OpenMP does not spin on one core")
    env = {"OMP_PLACES": f"{{{cores[0]}}},{{{cores[0]}}}", "OMP_PROC_BIND": "true", "OMP_WAIT_POLICY": "active"}
    line = ["plan", ROOT / "inputs/gpt2-124m.ini", "--ranks", 1, "--json", "run.threads=2", "model.layers=2"]
    result = tessera(*line, "train.batch_size=1", env=env)
    assert "had to share cores" in result.stderr
    # The step has 0.35 TFLOP, which takes 3.5 s at half the typical rate. The stalls would make it a minute.
    assert json.loads(result.stdout)["step_seconds"] < 6


def test_a_long_packed_row_is_slower_when_determinism_blocks_its_attention():
    keys = ["model.layers=2", "data.sequence_length=131072", "train.batch_size=1", "memory.recompute=full"]
    line = ["plan", ROOT / "inputs/llama3-8b.ini", "--ranks", 1, f"parallel.cluster={SHIPPED[-1]}", *keys]
    assert "run.deterministic" not in tessera(*line).stderr
    line.append("data.packing=packed")
    blocked, fused = (tessera_json(*line, f"run.deterministic={on}")["step_seconds"] for on in ("true", "false"))
    assert 2 < blocked / fused < 4
    assert "run.deterministic = false avoids it" in tessera(*line).stderr
    assert "run.deterministic" not in tessera(*line, "data.sequence_length=4096").stderr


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
