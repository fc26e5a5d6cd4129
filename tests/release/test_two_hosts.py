"""A job over TCP between two hosts: network namespaces that only a virtual cable connects. Needs root."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import TESSERA, finish, read_metrics, relative_error, start, tessera
from live_jobs import ENDLESS, has_ended, logged_steps, send, wait_until
from tiny_runs import read_state, tiny_deck

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="making network namespaces needs root")

ADDRESSES = {"first": "10.0.0.1", "second": "10.0.0.2"}

# Runs a command on a host. mpirun takes it for ssh, and calls the host by its address.
ENTER = """#!/bin/sh
case $1 in first | {first}) name=first ;; *) name=second ;; esac
shift
exec ip netns exec {prefix}-$name unshare --uts sh -c "hostname $name && exec \\"\\$@\\"" sh "$@"
"""
REMOTE_SHELL = """#!/bin/sh
host=$1
shift
exec {enter} "$host" sh -c "$*"
"""


def ip(*arguments):
    return subprocess.check_output(["ip", *arguments], text=True)


class Hosts:
    def __init__(self, folder):
        self.folder, self.prefix, self.made = folder, f"tessera-{os.getpid()}", []
        self.enter = self.script("enter", ENTER.format(prefix=self.prefix, **ADDRESSES))
        self.remote_shell = self.script("remote-shell", REMOTE_SHELL.format(enter=self.enter))

    def script(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)
        return str(self.folder / name)

    def make(self):
        for name in ADDRESSES:
            ip("netns", "add", f"{self.prefix}-{name}")
            self.made.append(f"{self.prefix}-{name}")
        ip("-n", self.made[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", self.made[1])
        for namespace, address in zip(self.made, ADDRESSES.values(), strict=True):
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", namespace, "link", "set", link, "up")
            # mpirun outlives its ranks until TCP gives up on the other host: so after 25 s, not a quarter of an hour.
            ip("netns", "exec", namespace, "sh", "-c", "echo 6 >/proc/sys/net/ipv4/tcp_retries2")

    def cut(self):
        ip("-n", self.made[1], "link", "set", "cable", "down")

    def processes(self):
        return [int(pid) for namespace in self.made for pid in ip("netns", "pids", namespace).split()]

    def remove(self):
        send(self.processes(), signal.SIGKILL)
        for namespace in self.made:
            ip("netns", "delete", namespace)

    def throttle(self, rate):
        for namespace in self.made:
            limit = ["tbf", "rate", rate, "burst", "64kb", "latency", "100ms"]
            subprocess.check_call(["tc", "-n", namespace, "qdisc", "add", "dev", "cable", "root", *limit])

    def train(self, deck, ranks_each):
        return self.start("train", deck, ranks_each=ranks_each)

    def start(self, *arguments, ranks_each, transports="tcp,self"):
        hostfile = self.folder / "hostfile"
        hostfile.write_text("".join(f"{address} slots={ranks_each}\n" for address in ADDRESSES.values()))
        # Open MPI 4's names, then Open MPI 5's.
        settings = {
            "OMPI_MCA_plm_rsh_agent": self.remote_shell,
            "OMPI_MCA_orte_default_hostfile": str(hostfile),
            "PRTE_MCA_plm_ssh_agent": self.remote_shell,
            "PRTE_MCA_prte_default_hostfile": str(hostfile),
            "OMPI_MCA_btl": transports,
        }
        return start(*arguments, ranks=2 * ranks_each, env=settings, wrapper=[self.enter, "first"])


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/usr/sbin")
    pair = Hosts(tmp_path)
    try:
        pair.make()
        yield pair
    finally:
        pair.remove()


def test_two_hosts_match_one_rank(tmp_path, hosts):
    deck = tiny_deck(tmp_path)
    finish(hosts.train(deck, ranks_each=2))
    tessera("train", deck, f"run.directory={tmp_path / 'one'}")
    found, expected = read_metrics(tmp_path / "run"), read_metrics(tmp_path / "one")
    for column in ("loss", "grad_norm"):
        np.testing.assert_allclose(found[column], expected[column], rtol=1e-4)
    state, expected_state = read_state(tmp_path / "run", 5), read_state(tmp_path / "one", 5)
    weights = [key for key in expected_state if key[0] == "parameters"]
    assert max(relative_error(state[key], expected_state[key]) for key in weights) < 1e-4
    # Start-up alone sends far less than one step's gradients.
    sent = re.search(r"TX:.*\n\s*(\d+)", ip("-n", hosts.made[1], "-statistics", "link", "show", "cable"))
    assert int(sent[1]) > sum(state[key].nbytes for key in weights)


def test_profile_tells_the_two_link_classes_apart(tmp_path, hosts):
    hosts.throttle("800mbit")
    cluster = tmp_path / "cluster.ini"
    # Open MPI 5 still takes `vader` for shared memory.
    job = hosts.start("profile", "--output", cluster, "--device", "cpu", ranks_each=2, transports="vader,tcp,self")
    result = finish(job)
    print(result.stdout, result.stderr)
    assert len(re.findall(r"\n(within a node|between nodes) .*\n  its messages .*median of 2 pair", result.stdout)) == 2
    assert "is faster" not in result.stderr
    finish(hosts.train(tiny_deck(tmp_path, **{"parallel.cluster": cluster}), ranks_each=2))
    figures = json.loads((tmp_path / "run/plan.json").read_text())["made_for"]["parallel.cluster"]
    assert figures["node.devices"] == 2
    # Two pairs share the cable's 100 MB/s.
    assert 25e6 < figures["between_nodes.bandwidth"] < 110e6
    assert figures["within_node.bandwidth"] > 3 * figures["between_nodes.bandwidth"]


def test_a_cut_link_ends_the_job_on_both_hosts(tmp_path, hosts):
    job = hosts.train(tiny_deck(tmp_path, **ENDLESS, **{"run.stall_timeout": "5s"}), ranks_each=1)
    wait_until(lambda: logged_steps(tmp_path / "run") > 0, job)
    ranks = [process for process in hosts.processes() if Path(f"/proc/{process}/exe").resolve() == TESSERA]
    assert len(ranks) == 2
    hosts.cut()
    wait_until(lambda: all(map(has_ended, ranks)), seconds=5 + 10)
    result = finish(job, 1, timeout=90)
    assert re.search(r"error on rank 0 \(first\): nothing has advanced for 5 s .* at step [1-9]", result.stderr)
