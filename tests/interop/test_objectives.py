"""DPO against TRL, and packed rows, the z-loss and model.extend against transformers."""

import copy

import datasets
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from torch.nn import functional

from harness import (
    checkpoint_path,
    read_metrics,
    read_tensors,
    relative_error,
    tessera,
    write_deck,
    write_documents,
)
from tiny_models import BATCH, SEQUENCE, STEPS, VOCABULARY, make_problem

SGD = {"optimizer.type": "sgd", "optimizer.learning_rate": 0.05, "optimizer.schedule": "constant"}


def train(problem, keys, ranks=None):
    tessera("train", write_deck(problem.run.with_suffix(".ini"), problem.keys | SGD | keys), ranks=ranks)
    return read_metrics(problem.run)


def check_step(metrics, step, loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0).item()
    assert metrics["grad_norm"][step] == pytest.approx(norm, rel=1e-4)
    optimizer.step()


def word_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2", bos_token="w1")


@pytest.mark.parametrize(
    ("name", "rank", "ranks"), [("llama-untied", 0, None), ("gpt2-tied", 0, 2), ("qwen3-untied", 3, 2)]
)
def test_dpo_takes_trls_steps(tmp_path, name, rank, ranks):
    problem, random = make_problem(name, tmp_path), np.random.default_rng(3)
    # The replies differ in their words, so that there is something to learn.
    words = {"prompt_ids": (3, VOCABULARY), "chosen_ids": (3, 9), "rejected_ids": (9, 15)}
    examples = [
        {part: random.integers(*own, size=random.integers(1, 8)).tolist() for part, own in words.items()}
        for _ in range(STEPS * BATCH)
    ]
    documents = [
        (pair["prompt_ids"] + pair[reply], [0] * len(pair["prompt_ids"]) + [1] * len(pair[reply]))
        for pair in examples
        for reply in ("chosen_ids", "rejected_ids")
    ]
    keys = {"data.train": write_documents(tmp_path / "pairs.h5", documents, pairs=True), "lora.rank": rank}
    keys |= {"train.objective": "dpo", "train.dpo_beta": 0.3}
    metrics = train(problem, keys, ranks)

    model, reference = problem.model, copy.deepcopy(problem.model)
    if rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
        # B starts at 0, so the first step leaves A as it began.
        for tensor, values in read_tensors(checkpoint_path(problem.run, 1)).items():
            if "lora_A" in tensor:
                own = model.get_parameter("base_model.model." + tensor.replace(".weight", ".default.weight"))
                own.data.copy_(torch.from_numpy(values))
    config = trl.DPOConfig(
        tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none"
    )
    data = datasets.Dataset.from_list([{"prompt": "w3", "chosen": " w4", "rejected": " w5"}])
    trainer = trl.DPOTrainer(
        model, None if rank else reference, args=config, train_dataset=data, processing_class=word_tokenizer()
    )
    optimizer = torch.optim.SGD([tensor for tensor in model.parameters() if tensor.requires_grad], lr=0.05)
    for step in range(STEPS):
        loss = trainer.compute_loss(model.train(), trainer.data_collator(examples[step * BATCH : (step + 1) * BATCH]))
        logged = {key: values[-1] for key, values in trainer._metrics["train"].items()}
        assert metrics["loss"][step] == pytest.approx(loss.item(), rel=1e-4)
        assert metrics["margin"][step] == pytest.approx(logged["rewards/margins"], abs=1e-5)
        assert step == 0 or metrics["accuracy"][step] == pytest.approx(logged["rewards/accuracies"])
        check_step(metrics, step, loss, optimizer)
    assert metrics["loss"][-1] < 0.68


@pytest.mark.parametrize("name", ["gpt2-tied", "llama-tied", "qwen3-untied"])
def test_packed_rows_with_a_z_loss_are_their_documents_run_alone(tmp_path, name):
    problem, random = make_problem(name, tmp_path), np.random.default_rng(4)
    # Their inputs fill three rows but for two positions.
    lengths = [10, 5, 8, 7, 6, 4, 4]
    documents = [(random.integers(VOCABULARY, size=n), np.arange(n) >= n // 2) for n in lengths]
    keys = {"data.train": write_documents(tmp_path / "chats.h5", documents), "data.packing": "packed"}
    metrics = train(problem, keys | {"train.batch_size": 3, "train.z_loss": 0.02})

    optimizer = torch.optim.SGD(problem.model.parameters(), lr=0.05)
    targets = torch.cat([torch.from_numpy(tokens[mask]) for tokens, mask in documents])
    for step in range(STEPS):
        logits = torch.cat(
            [problem.model(torch.from_numpy(tokens[None, :-1])).logits[0, mask[1:]] for tokens, mask in documents]
        )
        loss, z_loss = functional.cross_entropy(logits, targets), 0.02 * logits.logsumexp(1).square().mean()
        assert (metrics["loss"][step], metrics["z_loss"][step]) == pytest.approx((loss.item(), z_loss.item()), rel=1e-4)
        check_step(metrics, step, loss + z_loss, optimizer)


@pytest.mark.parametrize("name", ["llama-untied", "qwen2-tied", "gpt2-tied"])
def test_a_model_is_extended_with_tokens_and_context(tmp_path, name):
    problem, length = make_problem(name, tmp_path), 3 * SEQUENCE
    keys = {
        "model.vocab_size": VOCABULARY + 40,
        "data.sequence_length": length,
        "train.batch_size": 2,
        "train.steps": 0,
    }
    extend = ["vocab_size", "model.context_length"]
    if "gpt2" not in name:
        keys |= {"model.rope_theta": 500, "model.rope_scaling": "linear", "model.rope_factor": 4}
        extend += ["rope_theta", "rope_scaling", "rope_factor"]
    deck = write_deck(tmp_path / "deck.ini", problem.keys | keys)
    assert "model.extend" in tessera("train", deck, status=2).stderr
    train(problem, keys | {"model.extend": extend}, ranks=2)
    tessera("export", problem.run, tmp_path / "longer")

    longer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "longer").eval()
    assert (longer.config.vocab_size, longer.config.max_position_embeddings) == (VOCABULARY + 40, length)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, table)().weight.detach() for model in (problem.model, longer))
        assert torch.equal(new[:VOCABULARY], old)
        assert relative_error(new[VOCABULARY:], old.mean(0).expand(40, -1)) < 1e-5
    if "gpt2" in name:
        old = problem.model.transformer.wpe.weight
        assert torch.equal(longer.transformer.wpe.weight, old.repeat(3, 1)[:length])
    else:
        assert longer.config.rope_parameters == {"rope_type": "linear", "factor": 4, "rope_theta": 500}
    metrics = train(problem, keys | {"model.extend": extend, "train.steps": 1})
    places = torch.arange(2 * length).view(2, length)
    targets = problem.tokens[places + 1].masked_fill(~problem.mask[places + 1], -100)
    loss = functional.cross_entropy(longer(problem.tokens[places]).logits.flatten(0, 1), targets.flatten())
    assert metrics["loss"][0] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("model.extend=width", "model.extend names 'width', which cannot differ"),
        ("model.extend=vocab_size model.vocab_size=50", "model.extend can only add to the model's 101 tokens"),
    ],
)
def test_other_extensions_are_refused(tmp_path, overrides, cause):
    deck = write_deck(tmp_path / "deck.ini", make_problem("llama-tied", tmp_path).keys)
    assert cause in tessera("train", deck, *overrides.split(), status=2).stderr
