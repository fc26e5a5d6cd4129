"""Tiny transformers models, with awkward sizes, no setting at its default, and data for them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn import functional

from harness import write_tokens

VOCABULARY, SEQUENCE, BATCH, STEPS = 101, 13, 7, 5
MODELS = ["gpt2-tied", "gpt2-untied", "llama-tied", "llama-untied", "qwen2-tied", "qwen3-untied"]
SCALED_ROPE = {
    # Of the five frequencies, this keeps one, blends two and divides two.
    "llama-tied": {
        "rope_type": "llama3",
        "factor": 5.0,
        "low_freq_factor": 0.3,
        "high_freq_factor": 1.2,
        "original_max_position_embeddings": 11,
    },
    "llama-untied": {"rope_type": "linear", "factor": 2.5},
}


def build_model(name: str) -> transformers.PreTrainedModel:
    family, head = name.split("-")
    common = {"vocab_size": VOCABULARY, "tie_word_embeddings": head == "tied", "bos_token_id": 1, "eos_token_id": 2}
    if family == "gpt2":
        # Its dropout rates stay at 0.1, which Tessera must not take over.
        config = transformers.GPT2Config(
            n_layer=3, n_embd=42, n_head=3, n_inner=67, n_positions=SEQUENCE + 4, layer_norm_epsilon=3e-3, **common
        )
    else:
        config = transformers.AutoConfig.for_model(
            family,
            num_hidden_layers=3,
            hidden_size=42,
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=10,
            intermediate_size=67,
            max_position_embeddings=SEQUENCE + 4,
            rms_norm_eps=3e-3,
            rope_parameters={"rope_type": "default", "rope_theta": 37.0} | SCALED_ROPE.get(name, {}),
            **common,
        )
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for tensor_name, tensor in model.named_parameters():
        is_gain = tensor.dim() == 1 and tensor_name.endswith("weight")
        torch.nn.init.normal_(tensor, mean=1.0 if is_gain else 0.0, std=0.15)
    return model


@dataclass
class Problem:
    """A model in memory, with the same model and its data on disk."""

    model: transformers.PreTrainedModel
    tokens: torch.Tensor
    mask: torch.Tensor
    run: Path
    keys: dict[str, object]

    def batch(self, step: int) -> torch.Tensor:
        """The positions of a step's inputs."""
        size = BATCH * self.keys["data.sequence_length"]
        return torch.arange((step - 1) * size, step * size).view(BATCH, -1)

    def backward(self, step: int, autocast: bool = False) -> float:
        """Leaves a step's gradients in the model, and returns its loss."""
        positions = self.batch(step)
        targets = self.tokens[positions + 1].masked_fill(~self.mask[positions + 1], -100)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits = self.model(self.tokens[positions], use_cache=False).logits
        loss = functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())
        self.model.zero_grad()
        loss.backward()
        return loss.item()

    def weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.detach().numpy().copy() for name, tensor in self.model.named_parameters()}

    def gradients(self) -> dict[str, np.ndarray]:
        return {name: tensor.grad.numpy().copy() for name, tensor in self.model.named_parameters()}


def make_problem(name: str, folder: Path, steps: int = STEPS) -> Problem:
    return problem_of(build_model(name), folder, steps)


def problem_of(model: torch.nn.Module, folder: Path, steps: int = STEPS, sequence: int = SEQUENCE) -> Problem:
    model.save_pretrained(folder / "model")
    random = np.random.default_rng(2)
    tokens = random.integers(VOCABULARY, size=steps * BATCH * sequence + 1)
    # Samples range from wholly masked to wholly scored, so that a mean of means would be far off.
    scored_share = random.choice([0.0, 0.2, 0.6, 1.0], size=steps * BATCH).repeat(sequence)
    mask = np.concatenate([[True], random.random(len(scored_share)) < scored_share])
    keys = {
        "run.directory": folder / "run",
        "run.device": "cpu",
        "model.init_from": folder / "model",
        "data.train": write_tokens(folder / "tokens.h5", tokens, mask),
        "data.sequence_length": sequence,
        "data.shuffle": False,
        "train.steps": steps,
        "train.batch_size": BATCH,
        "parallel.microbatch_size": 3,
        "checkpoint.every_steps": 1,
        "checkpoint.keep": 0,
    }
    return Problem(model, torch.from_numpy(tokens), torch.from_numpy(mask), folder / "run", keys)
