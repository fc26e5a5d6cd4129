"""LoRA against PEFT: five steps, the exported adapter, and adapters that PEFT has saved."""

import numpy as np
import peft
import pytest
import torch
import transformers

from harness import (
    checkpoint_path,
    read_metrics,
    read_tensors,
    relative_error,
    tessera,
    tessera_json,
    write_deck,
    write_tokens,
)
from tiny_models import BATCH, SEQUENCE, STEPS, make_problem

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings|tied|embedding).*")

SGD = {"optimizer.type": "sgd", "optimizer.learning_rate": 0.1, "optimizer.schedule": "constant"}


def name_in_tessera(name):
    for part in ("base_model.model.", ".default", ".modules_to_save", ".base_layer"):
        name = name.replace(part, "")
    return name


def trained_tensors(model):
    return {name_in_tessera(name): tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def deck_of(problem, keys):
    return write_deck(problem.run.with_suffix(".ini"), problem.keys | SGD | keys)


def loss_on_first_batch(problem, *words):
    """The validation data is the first step's."""
    count = BATCH * SEQUENCE + 1
    file = write_tokens(problem.run.parent / "first.h5", problem.tokens[:count], problem.mask[:count])
    return tessera_json("evaluate", problem.run.with_suffix(".ini"), f"data.validation={file}", *words)["loss"]


@pytest.mark.parametrize(
    ("name", "keys", "config", "layout"),
    [
        ("gpt2-tied", {}, {"target_modules": "all-linear"}, None),
        ("gpt2-untied", {"lora.targets": "c_attn, mlp.c_proj"}, {"target_modules": ["c_attn", "mlp.c_proj"]}, "data"),
        ("llama-tied", {"lora.rslora": True}, {"target_modules": "all-linear", "use_rslora": True}, "tensor"),
        (
            "llama-untied",
            {"lora.targets": "q_proj, v_proj", "lora.also_train": "lm_head.*, *.input_layernorm.*"},
            {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
            "pipeline",
        ),
        (
            "qwen2-tied",
            {"lora.targets": "k_proj, 1.mlp.up_proj"},
            {"target_modules": ["k_proj", "1.mlp.up_proj"]},
            None,
        ),
        ("qwen3-untied", {}, {"target_modules": "all-linear"}, "tensor"),
    ],
)
def test_five_steps_and_the_exports(tmp_path, name, keys, config, layout):
    problem = make_problem(name, tmp_path)
    deck = deck_of(problem, {"lora.rank": 3, "lora.alpha": 7} | keys)
    tessera("train", deck, "train.steps=0", f"run.directory={tmp_path}/start")
    tessera("train", deck, *([f"parallel.{layout}=2"] if layout else []), ranks=2 if layout else None)
    metrics = read_metrics(problem.run)

    problem.model = peft.get_peft_model(problem.model, peft.LoraConfig(r=3, lora_alpha=7, **config)).eval()
    trained, start = trained_tensors(problem.model), read_tensors(checkpoint_path(tmp_path / "start", 0))
    assert trained.keys() == start.keys()
    for tensor, values in start.items():
        trained[tensor].data.copy_(torch.from_numpy(values))
    optimizer = torch.optim.SGD(trained.values(), lr=0.1)
    for step in range(1, STEPS + 1):
        assert metrics["loss"][step - 1] == pytest.approx(problem.backward(step), rel=1e-4)
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0).item()
        assert metrics["grad_norm"][step - 1] == pytest.approx(norm, rel=1e-4)
        optimizer.step()
    for tensor, values in read_tensors(checkpoint_path(problem.run, STEPS)).items():
        assert relative_error(values, trained[tensor].detach()) < 1e-4, tensor

    loss = loss_on_first_batch(problem)
    assert abs(loss - metrics["loss"][0]) > 1e-3 * loss, "the adapters must matter"
    tessera("export", problem.run, tmp_path / "adapter", "--adapter")
    tessera("export", problem.run, tmp_path / "merged")
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        problem.model = model.eval().requires_grad_(True)
        assert problem.backward(1) == pytest.approx(loss, rel=1e-5)


def test_a_tied_embedding_that_is_trained_whole_loads_in_peft(tmp_path):
    problem = make_problem("llama-tied", tmp_path)
    tessera("train", deck_of(problem, {"lora.rank": 2, "lora.also_train": "*embed_tokens*"}))
    tessera("export", problem.run, tmp_path / "adapter", "--adapter")
    problem.model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").eval().requires_grad_(True)
    loss = loss_on_first_batch(problem)
    assert problem.backward(1) == pytest.approx(loss, rel=1e-5)
    assert loss_on_first_batch(
        problem, "--checkpoint", "initial", f"model.adapter={tmp_path}/adapter"
    ) == pytest.approx(loss)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gpt2-tied", {"target_modules": ["c_attn", "c_fc"]}),
        ("llama-untied", {"target_modules": r".*\.[02]\..*(q|down)_proj", "use_rslora": True}),
        ("qwen2-tied", {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
        ("llama-tied", {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_an_adapter_that_peft_saved_is_merged_or_trained_further(tmp_path, name, config):
    problem = make_problem(name, tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    problem.model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **config)).eval()
    for tensor in trained_tensors(problem.model).values():
        torch.nn.init.normal_(tensor, std=0.1)
    problem.model.save_pretrained(tmp_path / "adapter")
    deck = deck_of(problem, {"model.init_from": tmp_path / "adapter", "train.steps": 1})
    loss = problem.backward(1)
    assert loss_on_first_batch(problem, "--checkpoint", "initial") == pytest.approx(loss, rel=1e-5)

    tessera("train", deck, "lora.rank=4")
    metrics = read_metrics(problem.run)
    norm = torch.nn.utils.clip_grad_norm_(trained_tensors(problem.model).values(), 1.0).item()
    assert (metrics["loss"][0], metrics["grad_norm"][0]) == pytest.approx((loss, norm), rel=1e-4)


def test_dropout_touches_only_the_adapters_input_with_a_mask_for_each_module(tmp_path):
    """With one scored token, each column of A's gradient is 0 just where that feature was dropped."""
    problem = make_problem("llama-untied", tmp_path)
    file = write_tokens(tmp_path / "one.h5", problem.tokens[: SEQUENCE + 1], np.arange(SEQUENCE + 1) == 5)
    keys = {"lora.rank": 2, "lora.targets": "2.mlp.gate_proj, 2.mlp.up_proj", "data.train": file, "train.batch_size": 1}
    tessera("train", deck_of(problem, keys | {"train.steps": 2, "optimizer.clip_norm": 0}), "lora.dropout=0.5")
    first, second = (read_tensors(checkpoint_path(problem.run, step)) for step in (1, 2))
    gate, up = (
        (first[name] == second[name]).all(axis=0)
        for name in (f"model.layers.2.mlp.{module}_proj.lora_A.weight" for module in ("gate", "up"))
    )
    assert 10 < gate.sum() < 32
    assert 10 < (gate != up).sum() < 32
    tessera("train", problem.run.with_suffix(".ini"), f"run.directory={tmp_path}/plain")
    assert read_metrics(problem.run)["loss"][0] == pytest.approx(read_metrics(tmp_path / "plain")["loss"][0])
