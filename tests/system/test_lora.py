"""What a LoRA run holds, saves and refuses. tests/interop compares its mathematics with PEFT's."""

import json
import shutil

import h5py
import numpy as np
import pytest

from harness import ROOT, checkpoint_path, read_metrics, read_tensors, tessera, tessera_json
from tiny_runs import assert_same_bits, read_state, tiny_deck

LORA = {"lora.rank": 4, "checkpoint.every_steps": 1, "optimizer.decay_end": 5}


@pytest.fixture
def deck(tmp_path):
    """It starts from the export of another run."""
    first = tiny_deck(tmp_path, **{"run.directory": tmp_path / "first", "train.steps": 1})
    tessera("train", first)
    tessera("export", tmp_path / "first", tmp_path / "base")
    return tiny_deck(tmp_path, **LORA, **{"model.init_from": tmp_path / "base", "model.init_std": None})


def loss_of(deck, *words):
    return tessera_json("evaluate", deck, *words)["loss"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_base_is_saved_once_and_the_run_outlives_init_from(deck, tmp_path, precision):
    tessera("train", deck, f"run.precision={precision}", f"run.directory={tmp_path}/whole")
    tessera("train", deck, f"run.precision={precision}", "train.steps=2")
    (base,) = (tmp_path / "run/checkpoints").glob("base-*.h5")
    written = base.stat().st_mtime_ns
    shutil.rmtree(tmp_path / "base")
    tessera("train", deck, f"run.precision={precision}")
    assert_same_bits(read_state(tmp_path / "run", 5), read_state(tmp_path / "whole", 5))
    assert base.stat().st_mtime_ns == written
    assert all(".lora_" in name for name in read_tensors(checkpoint_path(tmp_path / "run", 5)))
    assert read_tensors(base).keys() == read_tensors(checkpoint_path(tmp_path / "first", 1)).keys()

    tessera("export", tmp_path / "run", tmp_path / "merged")
    merged = loss_of(deck, "--checkpoint", "initial", "lora.rank=0", f"model.init_from={tmp_path}/merged")
    assert merged == pytest.approx(loss_of(deck), rel=1e-5)
    assert merged == pytest.approx(read_metrics(tmp_path / "run")["validation_loss"][-1], rel=5e-3)


def test_a_checkpoint_says_that_it_needs_its_base(deck, tmp_path):
    tessera("train", deck)
    alone = shutil.copy(checkpoint_path(tmp_path / "run", 5), tmp_path)
    with h5py.File(alone) as file:
        assert file.attrs["format_version"] == 2
    base = tessera_json("inspect", checkpoint_path(tmp_path / "run", 5))["base"]
    for words in (["inspect", alone], ["export", alone, tmp_path / "out"], ["evaluate", deck, "--checkpoint", alone]):
        assert f"their frozen base, {base}, is not in the same folder" in tessera(*words, status=2).stderr
    tessera(
        "train", deck, f"checkpoint.restart_from={checkpoint_path(tmp_path / 'run', 4)}", f"run.directory={tmp_path}/b"
    )
    assert (tmp_path / "b/checkpoints" / base).exists()
    assert_same_bits(read_state(tmp_path / "b", 5), read_state(tmp_path / "run", 5))


def test_a_damaged_base_is_reported_and_can_be_written_again(deck, tmp_path):
    tessera("train", deck, "train.steps=2")
    (base,) = (tmp_path / "run/checkpoints").glob("base-*.h5")
    with h5py.File(base, "r+") as file:
        file["parameters/model.norm.weight"][0] += 1
    assert f"{base.name}: " in tessera("inspect", checkpoint_path(tmp_path / "run", 2), status=2).stderr
    assert "a new run of the same deck with train.steps=0" in tessera("train", deck, status=2).stderr
    tessera("train", deck, "train.steps=0", f"run.directory={tmp_path}/again")
    shutil.copy(tmp_path / "again/checkpoints" / base.name, base)
    tessera("train", deck)


def test_an_exported_adapter_names_the_base_that_it_was_trained_on(deck, tmp_path):
    def export(run):
        warnings = tessera("export", tmp_path / run, tmp_path / "adapter", "--adapter").stderr
        return json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"], warnings

    tessera("train", deck, "model.init_from=base", cwd=tmp_path)
    for run, source in [
        ("further", checkpoint_path(tmp_path / "run", 5)),
        ("other", checkpoint_path(tmp_path / "first", 1)),
    ]:
        tessera("train", deck, f"model.init_from={source}", f"run.directory={tmp_path / run}", "train.steps=1")
    assert export("run") == export("further") == (str(tmp_path / "base"), "")
    assert "is a checkpoint; export that too" in export("other")[1]
    tessera("export", tmp_path / "run", tmp_path / "base")
    assert "no longer holds the adapter's base" in export("run")[1]


def test_an_adapter_is_merged_or_trained_further_from_a_folder_or_a_checkpoint(deck, tmp_path):
    tessera(
        "train",
        deck,
        "lora.targets=q_proj,1.mlp.up_proj",
        "lora.alpha=40",
        "lora.dropout=0.25",
        "lora.also_train=model.norm.*",
    )
    tessera("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    trained = read_metrics(tmp_path / "run")["validation_loss"][-1]
    assert abs(trained - loss_of(deck, "--checkpoint", "initial")) > 1e-3
    sources = [f"model.init_from={tmp_path}/adapter", f"model.adapter={tmp_path}/adapter"]
    for source in [*sources, f"model.init_from={checkpoint_path(tmp_path / 'run', 5)}"]:
        for rank in (0, 4):
            assert loss_of(deck, "--checkpoint", "initial", source, f"lora.rank={rank}") == pytest.approx(trained)

    further = [sources[0], f"run.directory={tmp_path}/further"]
    assert "has rank 4 and scale 10, but lora.rank" in tessera("train", deck, *further, "lora.rank=8", status=2).stderr
    assert "which lora.targets leaves out" in tessera("train", deck, *further, "lora.targets=q_proj", status=2).stderr
    for steps in (1, 2):
        tessera("train", deck, *further, f"train.steps={steps}")
    assert read_state(tmp_path / "further", 2).keys() == read_state(tmp_path / "run", 5).keys()
    assert tessera_json("inspect", checkpoint_path(tmp_path / "further", 2))["deck"]["lora.dropout"] == "0.25"
    shutil.move(tmp_path / "base", tmp_path / "moved")
    assert "set model.adapter" in tessera("evaluate", deck, "--checkpoint", "initial", sources[0], status=2).stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("rank_pattern", {"q_proj": 2}),
        ("bias", "all"),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa"),
        ("target_parameters", ["experts"]),
        ("r", "4"),
        ("task_type", "SEQ_CLS"),
        ("target_modules", ["q_proj"]),
        ("exclude_modules", ["v_proj"]),
        ("layers_to_transform", [0]),
        ("layers_to_transform", 0),
    ],
)
def test_an_adapter_setting_that_cannot_be_honoured_is_named(deck, tmp_path, key, value):
    tessera("train", deck, "train.steps=0")
    tessera("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    words = ["--checkpoint", "initial", f"model.adapter={config.parent}"]
    assert f"adapter_config.json: {key} is" in tessera("evaluate", deck, *words, status=2).stderr


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("lora.targets=q_proj,c_attn", "lora.targets: c_attn is no projection in this model's blocks, which have down"),
        ("lora.targets=proj", "lora.targets: proj is no projection"),
        ("lora.targets=lm_head", "name the weight in lora.also_train"),
        ("lora.also_train=embed_tokens", "lora.also_train: embed_tokens matches no parameter"),
        ("lora.also_train=*", "none is left for an adapter"),
        ('lora.targets=["q_proj","v_proj"]', "write the list without brackets"),
        ("lora.r=8", "did you mean lora.rank?"),
        ("model.freeze=*norm*", "model.freeze cannot be used with lora.rank"),
    ],
)
def test_refusals(tmp_path, override, cause):
    assert cause in tessera("train", tiny_deck(tmp_path, **LORA), override, status=2).stderr


def test_an_export_never_mixes_an_adapter_with_a_model(deck, tmp_path):
    tessera("train", deck, "train.steps=1")
    assert "so it has no adapter" in tessera("export", tmp_path / "first", tmp_path / "x", "--adapter", status=2).stderr
    before = (tmp_path / "base/model.safetensors").read_bytes()
    tessera("export", tmp_path / "run", tmp_path / "base", "--adapter", status=2)
    assert (tmp_path / "base/model.safetensors").read_bytes() == before
    for _ in range(2):
        tessera("export", tmp_path / "run", tmp_path / "adapter", "--adapter")
    assert "adapter_config.json" in tessera("export", tmp_path / "run", tmp_path / "adapter", status=2).stderr


def test_adapters_start_as_in_peft_and_drop_out_on_their_own(deck, tmp_path):
    tessera("train", deck, "train.steps=0", "lora.rank=64")
    weights = read_tensors(checkpoint_path(tmp_path / "run", 0))
    down = weights["model.layers.0.mlp.down_proj.lora_A.weight"]
    assert 0.099 < np.abs(down).max() <= 0.1
    assert down.std() == pytest.approx(0.1 / np.sqrt(3), rel=0.03)
    assert not any(values.any() for name, values in weights.items() if "lora_B" in name)


@pytest.mark.parametrize(("model", "ranks"), [("llama3-8b", 1), ("llama3-70b", 4)])
def test_large_models_fit_few_h100s_with_nothing_offloaded(model, ranks):
    words = ["lora.rank=16", "data.sequence_length=4096", "data.packing=packed", "train.batch_size=8", "--ranks", ranks]
    cluster = f"parallel.cluster={ROOT}/inputs/clusters/dgx-h100.ini"
    plan = tessera_json("plan", ROOT / f"inputs/{model}.ini", cluster, "memory.offload_optim_frac=0", *words)
    assert plan["offload_bytes_per_step"] == 0
    assert plan["host_bytes"] < 1 << 24
    assert plan["checkpoint_bytes"] < plan["base_bytes"] / 50
    assert 0.1 < plan["mfu"] < 0.7
