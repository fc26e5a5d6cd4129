"""What is particular to mixtures of experts: the balance loss, the loads, and the experts' names on disk."""

import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from torch.nn import functional

from harness import checkpoint_path, tessera, write_deck, write_documents
from tiny_families import SPARSE_FAMILIES, family_problem, take_steps, train
from tiny_models import VOCABULARY

WEIGHT = 0.7


def record_routers(model):
    """Returns the list to which each router adds its logits."""
    logits = []
    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda own, inputs, _: logits.append(functional.linear(inputs[0], own.weight)))
    return logits


def balance_of(logits, active):
    """Of one sample in one layer: the loss, and how many tokens chose each expert."""
    probabilities = logits.flatten(0, -2).softmax(-1)
    best = probabilities.topk(active + 1)
    assert (best.values[:, -2] - best.values[:, -1]).min() > 1e-6, "rounding must not decide a choice"
    counts = torch.bincount(best.indices[:, :-1].flatten(), minlength=probabilities.shape[1])
    return len(counts) * (counts / len(probabilities) * probabilities.mean(0)).sum(), counts


def check_against_definition(problem, metrics, samples_of):
    """`samples_of(step)` gives each sample's inputs, and its targets with -100 for those that are not scored."""
    # In fp32, PyTorch's own rounding can move a later gradient norm by more than the tolerance.
    problem.model.double().set_experts_implementation("eager")
    recorded, balances, loads = record_routers(problem.model), [], []

    def backward(step):
        logits, targets, terms, counts = [], [], [], 0
        for inputs, wanted in samples_of(step):
            recorded.clear()
            logits.append(problem.model(inputs[None], use_cache=False).logits[0])
            targets.append(wanted)
            layers = [balance_of(own, problem.model.config.num_experts_per_tok) for own in recorded]
            terms += [term for term, _ in layers]
            counts += torch.stack([own for _, own in layers])
        loss, balance = functional.cross_entropy(torch.cat(logits), torch.cat(targets)), torch.stack(terms).mean()
        problem.model.zero_grad()
        (loss + WEIGHT * balance).backward()
        balances.append(balance.item())
        loads.append((counts.amax(1) / counts.float().mean(1)).max().item())
        return loss.item()

    take_steps(problem, backward).check(problem.run)
    assert metrics["balance_loss"] == pytest.approx(balances, rel=1e-5)
    assert metrics["expert_load"] == pytest.approx(loads, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "layout"), list(zip(SPARSE_FAMILIES, [None, "pipeline", "expert", "tensor", "data"], strict=True))
)
def test_the_balance_loss_is_the_mean_over_samples_and_layers(tmp_path, name, layout):
    problem = family_problem(name, tmp_path, output_router_logits=True, router_aux_loss_coef=WEIGHT)
    problem.model.config.output_router_logits = False
    metrics = train(problem, {"parallel.microbatch_size": 2}, layout)

    def samples_of(step):
        places = problem.batch(step)
        targets = problem.tokens[places + 1].masked_fill(~problem.mask[places + 1], -100)
        return zip(problem.tokens[places], targets, strict=True)

    check_against_definition(problem, metrics, samples_of)


def test_padding_is_left_out_of_the_balance_loss(tmp_path):
    problem, random = family_problem("olmoe", tmp_path), np.random.default_rng(4)
    documents = [(random.integers(VOCABULARY, size=n), np.arange(n) >= 2) for n in (11, 4, 7)]
    keys = {"data.train": write_documents(tmp_path / "chats.h5", documents), "data.packing": "documents"}
    metrics = train(problem, keys | {"train.batch_size": 3, "model.balance_weight": WEIGHT}, "expert")
    samples = [(torch.from_numpy(ids[:-1]), torch.from_numpy(np.where(mask, ids, -100)[1:])) for ids, mask in documents]
    check_against_definition(problem, metrics, lambda _: samples)


@pytest.mark.parametrize(("weights", "wanted"), [(True, 0), (False, 0.01)])
def test_only_a_new_model_is_balanced_unasked(tmp_path, weights, wanted):
    problem = family_problem("mixtral", tmp_path)
    if not weights:
        (tmp_path / "model/model.safetensors").unlink()
    unasked = train(problem, {"train.steps": 1})
    for weight in (0, 0.01):
        asked = train(
            problem, {"train.steps": 1, "model.balance_weight": weight, "run.directory": tmp_path / f"{weight}"}
        )
        assert (asked["grad_norm"] == unasked["grad_norm"]).all() == (weight == wanted)


EXPERT = "model.layers.0.block_sparse_moe.experts."


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"1.w3.weight": None}, "lacks a matrix of expert 1"),
        ({"3.w2.weight": None}, "has shape [3, 44, 28]"),
        ({"2.w1.weight": torch.zeros(5, 42)}, "experts.2.w1.weight has shape [5, 42]"),
        ({"2.gate_proj.weight": torch.zeros(28, 44)}, "stored a second time"),
        ({"2.w1.bias": torch.zeros(26)}, "is not part of the model"),
    ],
)
def test_damaged_experts_are_refused_by_name(tmp_path, changes, message):
    problem, file = family_problem("mixtral", tmp_path), tmp_path / "model/model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes()) | {EXPERT + name: value for name, value in changes.items()}
    safetensors.torch.save_file({name: value for name, value in tensors.items() if value is not None}, file)
    assert message in tessera("train", write_deck(tmp_path / "deck.ini", problem.keys), status=2).stderr


def test_the_published_spelling_of_the_expert_count(tmp_path):
    problem, file = family_problem("qwen3_moe", tmp_path), tmp_path / "model/config.json"
    config = {key: value for key, value in json.loads(file.read_text()).items() if key != "num_local_experts"}
    file.write_text(json.dumps(config | {"num_experts": 6}))
    assert train(problem, {"train.steps": 1})["loss"][0] == pytest.approx(problem.backward(1), rel=1e-5)


def test_the_balance_weight_follows_the_model_through_adapters_and_exports(tmp_path):
    problem = family_problem("qwen3_moe", tmp_path, output_router_logits=True, router_aux_loss_coef=WEIGHT)
    train(problem, {"lora.rank": 3, "train.steps": 1})
    tessera("export", problem.run, tmp_path / "adapter", "--adapter")
    tessera("export", problem.run, tmp_path / "merged")
    for source in (tmp_path / "adapter", tmp_path / "merged", checkpoint_path(problem.run, 1)):
        keys = {"model.init_from": source, "train.steps": 1}
        unasked = train(problem, keys | {"run.directory": tmp_path / f"{source.name}-unasked"})
        asked = train(
            problem, keys | {"run.directory": tmp_path / f"{source.name}-asked", "model.balance_weight": WEIGHT}
        )
        assert unasked["grad_norm"] == asked["grad_norm"]

    problem.model.config.output_router_logits = False
    adapted = peft.PeftModel.from_pretrained(problem.model, tmp_path / "adapter")
    assert not [name for name, _ in adapted.named_parameters() if ".experts." in name and "lora_" in name]
