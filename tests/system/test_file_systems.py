"""What a parallel file system needs of a job."""

import json
import re
import struct
from collections import Counter

import h5py
import numpy as np
import pytest

from harness import checkpoint_path, tessera, write_tokens
from live_jobs import bad_disk
from tiny_networks import NETWORKS
from tiny_runs import VOCABULARY, tiny_deck


@pytest.mark.parametrize(("inherited", "stripes"), [(1, 2), (2, None), (65535, None)])
def test_on_lustre_a_large_checkpoint_gets_a_stripe_for_each_gibibyte(tmp_path, inherited, stripes):
    # The job ends at a limit on the size of files, which it meets once the folder has its layout.
    deck = tiny_deck(tmp_path, **{"model.vocab_size": 2_000_000, "data.sequence_length": 1, "train.batch_size": 1})
    env = bad_disk(tmp_path, f"LUSTRE_STRIPES={inherited}")
    assert "ulimit -f" in tessera("train", deck, env=env, wrapper=["prlimit", "--fsize=100000000"], status=2).stderr
    layout = tmp_path / "run/lustre.lov"
    found = struct.unpack("<II16xIHH", layout.read_bytes()) if layout.exists() else None
    assert found == (stripes and (0x0BD10BD0, 1, 4 << 20, stripes, 0xFFFF))


def test_on_lustre_the_frozen_base_decides_the_stripes_of_a_lora_run(tmp_path):
    keys = {"model.vocab_size": 12_000_000, "model.tie_embeddings": True, "data.sequence_length": 1, "lora.rank": 2}
    deck = tiny_deck(tmp_path, **keys, **{"train.batch_size": 1})
    tessera(
        "train", deck, env=bad_disk(tmp_path, "LUSTRE_STRIPES=1"), wrapper=["prlimit", "--fsize=100000000"], status=2
    )
    assert struct.unpack("<II16xIHH", (tmp_path / "run/lustre.lov").read_bytes())[3] == 2


def test_the_next_job_expects_the_save_that_the_last_one_measured(tmp_path):
    deck, run = tiny_deck(tmp_path, **{"checkpoint.every_steps": 2}), tmp_path / "run"
    tessera("train", deck, "train.steps=3")
    with h5py.File(checkpoint_path(run, 3)) as file:
        assert 0 < json.loads(file["run/provenance"][...].tobytes())["save_seconds"] < 1
    # A disk that has not been timed gets 4 s, so a first job with this limit saves after one step to find out.
    keys = ["run.time_limit=4.9s", "checkpoint.every_steps=0", "train.steps=6", "optimizer.decay_end=auto"]
    saves = r"saved \S+step-0*(\d+)"
    assert re.findall(saves, tessera("train", deck, *keys, f"run.directory={tmp_path}/first").stdout) == ["1", "6"]
    assert re.findall(saves, tessera("train", deck, *keys).stdout) == ["6"]


def test_ranks_share_out_the_opening_of_data_files(tmp_path):
    network, files = NETWORKS["mlp"], 60
    for number in range(files):
        write_tokens(tmp_path / f"part-{number}.tokens.h5", np.arange(200) % VOCABULARY)
        network.write_samples(tmp_path / f"part-{number}.samples.h5", *network.samples("train"))
    env = bad_disk(tmp_path, 'LOGGED_NAME="part-"')
    for deck, kind in [(tiny_deck(tmp_path), "tokens"), (network.deck(tmp_path), "samples")]:
        opened = []
        for ranks in (1, 4):
            keys = [f"data.train={tmp_path}/part-*.{kind}.h5", "train.steps=0", "data.validation=none"]
            log = tessera("train", deck, *keys, f"run.directory={tmp_path}/{kind}{ranks}", ranks=ranks, env=env).stderr
            opened.append(Counter(re.findall(r"opened \S+part-(\d+)", log)))
        assert len(opened[0]) == files
        assert opened[1].total() < 1.3 * opened[0].total(), kind
