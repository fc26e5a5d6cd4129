"""Hugging Face folders in the forms in which they are published, whole and damaged."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from harness import read_metrics, tessera, write_deck
from tiny_models import make_problem


def sharded_problem(name, folder, dtype):
    """With weights rounded to `dtype`, in several files, and with config.json as transformers 4 writes it."""
    problem = make_problem(name, folder, steps=1)
    for tensor in problem.model.parameters():
        tensor.data = tensor.data.to(dtype)
    source = problem.keys["model.init_from"] = folder / "sharded"
    problem.model.save_pretrained(source, max_shard_size="30kB")
    problem.model.float()

    config = json.loads((source / "config.json").read_text())
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    if rope := config.pop("rope_parameters", None):
        config["rope_theta"] = rope.pop("rope_theta")
        if rope["rope_type"] == "linear":
            rope["type"] = rope.pop("rope_type")
        config["rope_scaling"] = rope if "factor" in rope else None
    (source / "config.json").write_text(json.dumps(config))
    return problem, write_deck(folder / "deck.ini", problem.keys), sorted(source.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("gpt2-tied", torch.float16),
        ("llama-tied", torch.bfloat16),
        ("llama-untied", torch.float16),
        ("qwen2-tied", torch.float32),
        ("qwen3-untied", torch.bfloat16),
    ],
)
def test_shards_and_an_older_config_give_the_same_loss(tmp_path, name, dtype):
    problem, deck, shards = sharded_problem(name, tmp_path, dtype)
    assert len(shards) > 2
    tessera("train", deck)
    assert read_metrics(problem.run)["loss"][0] == pytest.approx(problem.backward(1), rel=1e-5)


def assert_loads_as_in_transformers(problem, folder):
    """Both the model and its export."""
    untouched = problem.backward(1)
    problem.model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    expected = problem.backward(1)
    assert expected != pytest.approx(untouched, rel=1e-4)
    tessera("train", write_deck(folder / "deck.ini", problem.keys), "optimizer.learning_rate=1e-20", ranks=2)
    assert read_metrics(problem.run)["loss"][0] == pytest.approx(expected, rel=1e-5)
    tessera("export", problem.run, folder / "export")
    problem.model = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    assert problem.backward(1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["gpt2-tied", "qwen2-tied"])
def test_a_tied_head_that_differs_is_untied(tmp_path, name):
    problem, file = make_problem(name, tmp_path, steps=1), tmp_path / "model/model.safetensors"
    head = {"lm_head.weight": problem.model.lm_head.weight.detach().flip(0)}
    safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()) | head, file, {"format": "pt"})
    assert_loads_as_in_transformers(problem, tmp_path)


def test_the_weights_that_the_config_names_are_taken(tmp_path):
    problem, source = make_problem("llama-untied", tmp_path, steps=1), tmp_path / "model"
    tuned = {name: 2 * tensor for name, tensor in safetensors.torch.load_file(source / "model.safetensors").items()}
    safetensors.torch.save_file(tuned, source / "tuned.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"transformers_weights": "tuned.safetensors"}
    (source / "config.json").write_text(json.dumps(config))
    assert_loads_as_in_transformers(problem, tmp_path)


def test_a_damaged_shard_is_named(tmp_path):
    _, deck, shards = sharded_problem("qwen3-untied", tmp_path, torch.bfloat16)
    shard = shards[1]
    sound = shard.read_bytes()
    tensors = safetensors.torch.load(sound)
    name, tensor = tensors.popitem()
    for contents, words in [
        (sound[:-1], "cut short"),
        (b"", "cut short"),
        (safetensors.torch.save(tensors), f"lacks tensor {name}"),
        (safetensors.torch.save(tensors | {name: tensor[1:].clone()}), f"{name} has shape {list(tensor[1:].shape)}"),
    ]:
        shard.write_bytes(contents)
        message = tessera("train", deck, status=2).stderr
        assert str(shard) in message
        assert words in message
