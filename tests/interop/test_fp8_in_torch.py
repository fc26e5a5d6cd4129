"""fp8 against a statement of its recipe in PyTorch.

A rounding to 8 bits magnifies any earlier difference, so the two cannot agree closely. Each is compared with fp32.
"""

import numpy as np
import peft
import pytest
import torch
import transformers

from harness import checkpoint_path, read_tensors, relative_error, tessera, write_deck, write_tokens

VOCABULARY, SEQUENCE, BATCH, STEPS = 101, 128, 2, 8


def rounded(x, rows, columns):
    """With a power of two as the scale of each block of this size."""
    blocks = x.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = 2 ** (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().clamp(min=-100)
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).view(x.shape)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.factors = x, weight = rounded(x, 1, 128), rounded(weight.bfloat16(), 128, 128)
        return (x @ weight.T).bfloat16()

    @staticmethod
    def backward(context, dy):
        (x, weight), dy = context.factors, rounded(dy, 1, 128)
        return (dy @ weight).bfloat16(), rounded(dy, 128, 1).T @ rounded(x, 128, 1)


def in_fp8(layer):
    return lambda x: Product.apply(x.flatten(0, 1).bfloat16(), layer.weight).unflatten(0, x.shape[:2])


def gradients(model, tokens, narrow):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
        logits = model(tokens[:-1].view(BATCH, SEQUENCE), use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[1:]).backward()
    return {key: p.grad.numpy().copy() for key, p in model.named_parameters() if p.requires_grad and p.dim() == 2}


@pytest.mark.parametrize("scaling", ["block", "tensor"])
@pytest.mark.parametrize("lora", [False, True])
def test_gradients_are_as_close_to_fp32_as_the_recipe_allows(tmp_path, capsys, lora, scaling):
    torch.manual_seed(1)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.04, **sizes)
    )
    model.save_pretrained(tmp_path / "model")
    projections = [layer for layer in model.model.layers.modules() if isinstance(layer, torch.nn.Linear)]
    tokens = torch.randint(VOCABULARY, (STEPS * BATCH * SEQUENCE + 1,))
    keys = {
        "run.directory": tmp_path / "run",
        "run.device": "cpu",
        "run.precision": "fp8",
        "run.fp8_scaling": scaling,
        "model.init_from": tmp_path / "model",
        "data.train": write_tokens(tmp_path / "tokens.h5", tokens),
        "data.sequence_length": SEQUENCE,
        "data.shuffle": False,
        "train.steps": STEPS,
        "train.batch_size": BATCH,
        # The weights stay as they are, and the first moment is the gradient itself.
        "optimizer.learning_rate": 1e-30,
        "optimizer.beta1": 0,
        "optimizer.clip_norm": 0,
        "checkpoint.every_steps": 1,
        "checkpoint.keep": 0,
    }
    tessera("train", write_deck(tmp_path / "deck.ini", keys), *["lora.rank=8", "lora.alpha=8"] * lora)

    def stored(key):
        return key.removeprefix("base_model.model.").replace(".default", "")

    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear"))
        weights = read_tensors(checkpoint_path(tmp_path / "run", 1))
        adapters = {key: torch.tensor(weights[stored(key)]) for key in model.state_dict() if "lora_A" in key}
        model.load_state_dict(adapters, strict=False)

    batches = tokens.unfold(0, BATCH * SEQUENCE + 1, BATCH * SEQUENCE)
    exact = [gradients(model, batch, narrow=False) for batch in batches]
    for layer in projections:
        layer.forward = in_fp8(layer)
    squared_errors = []
    for step, (batch, wanted) in enumerate(zip(batches, exact, strict=True), 1):
        ours = read_tensors(checkpoint_path(tmp_path / "run", step), "optimizer/first_moment")
        theirs = gradients(model, batch, narrow=True)
        # LoRA's first factors have no gradient while its second ones are zero.
        pairs = [(ours[stored(key)], theirs[key], wanted[key]) for key in wanted if wanted[key].any()]
        squared_errors.append([[relative_error(found, pair[2]) ** 2 for found in pair[:2]] for pair in pairs])
    ours, theirs = np.sqrt(np.mean(squared_errors, axis=0)).T

    ratio = np.linalg.norm(ours) / np.linalg.norm(theirs)
    with capsys.disabled():
        print(f"\nfp8 gradient error is {ratio:.2f} of the recipe's; worst {max(ours):.3f} against {max(theirs):.3f}")
    assert 0.95 < ratio < 1.05
    assert max(ours / theirs) < 1.1
