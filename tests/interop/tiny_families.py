"""A tiny model of each family, with every tensor random and no setting at its default, and five steps of training."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors
import torch
import transformers

from harness import checkpoint_path, read_metrics, read_tensors, relative_error, tessera, write_deck
from tiny_models import SEQUENCE, STEPS, VOCABULARY, Problem, problem_of

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
LONG_SEQUENCE = 150  # Two of DeltaNet's chunks, and part of a third.
GAINS_FROM_ONE = ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")
COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 3,
    "hidden_size": 42,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "intermediate_size": 67,
    "max_position_embeddings": 160,
    "rms_norm_eps": 3e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 37.0},
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 90,  # It is among the inputs of scored positions.
}
# Of five frequencies, this keeps one, blends two and divides two.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 37.0,
    "factor": 4.0,
    "original_max_position_embeddings": 40,
    "beta_fast": 5.0,
    "beta_slow": 0.9,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 37.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.1, 1.4, 1.9],
    "long_factor": [1.6, 2.7, 4.3],
}
# Its configuration takes the heads to be of width / heads.
PHI3 = {"model_type": "phi3", "hidden_size": 48, "head_dim": 8, "rope_parameters": LONGROPE}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
        "rope_parameters": YARN | {"truncate": False, "mscale": 1.3, "mscale_all_dim": 0.6},
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "hidden_act": "relu"},
    "qwen3": {
        "use_sliding_window": True,
        "sliding_window": 4,
        "layer_types": [SLIDING, FULL, SLIDING],
        "attention_bias": True,
        "hidden_act": "gelu_pytorch_tanh",
        "rope_parameters": YARN | {"attention_factor": 1.3},
    },
    "mistral": {"sliding_window": 5, "hidden_act": "gelu"},
    "ministral": {"sliding_window": 6, "layer_types": [FULL, SLIDING, SLIDING], "hidden_act": "gelu_new"},
    "gemma3_text": {
        "sliding_window": 5,
        "layer_types": [SLIDING, FULL, SLIDING],
        "attention_bias": True,
        "hidden_activation": "silu",
        "query_pre_attn_scalar": 7,
        "final_logit_softcapping": 2.5,
        "attn_logit_softcapping": 1.5,  # transformers ignores it.
        "tie_word_embeddings": False,
        "rope_parameters": {
            FULL: {"rope_type": "linear", "rope_theta": 37.0, "factor": 2.5},
            SLIDING: {"rope_type": "default", "rope_theta": 11.0},
        },
    },
    "olmo2": {"attention_bias": True, "hidden_act": "gelu"},
    "olmo3": {
        "sliding_window": 5,
        "layer_types": [SLIDING, FULL, SLIDING],
        "attention_bias": True,
        "hidden_act": "gelu_pytorch_tanh",
        "rope_parameters": {FULL: YARN, SLIDING: {"rope_type": "default", "rope_theta": 11.0}},
    },
    "smollm3": {
        "use_sliding_window": True,
        "sliding_window": 5,
        "no_rope_layers": [1, 0, 1],
        "layer_types": [FULL, SLIDING, SLIDING],
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
        "tie_word_embeddings": False,
    },
    "granite": {
        "attention_multiplier": 0.45,
        "embedding_multiplier": 3.5,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
    },
    # The sequence is longer than the first's original context, and just fills the second's.
    "phi3": PHI3 | {"original_max_position_embeddings": SEQUENCE - 1, "sliding_window": 5, "hidden_act": "gelu"},
    "phi3-short": PHI3 | {"original_max_position_embeddings": SEQUENCE, "tie_word_embeddings": False},
    "qwen3_5_text": {
        "layer_types": [LINEAR, FULL, LINEAR],
        "head_dim": 12,
        "partial_rotary_factor": 0.5,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 7,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "hidden_act": "gelu",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 37.0,
            "partial_rotary_factor": 0.5,
            "mrope_section": [1, 1, 1],
            "mrope_interleaved": True,
        },
    },
}
# transformers' grouped products need widths that 4 divides.
MIXTURE = {
    "hidden_size": 44,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "hidden_act": "gelu",
}
SPARSE_FAMILIES = {
    "qwen3_moe": MIXTURE
    | {"mlp_only_layers": [1], "attention_bias": True, "use_sliding_window": True, "sliding_window": 5},
    "qwen3_moe-normalized": MIXTURE | {"model_type": "qwen3_moe", "decoder_sparse_step": 2, "norm_topk_prob": True},
    "mixtral": {
        "num_local_experts": 4,
        "num_experts_per_tok": 3,
        "intermediate_size": 28,
        "hidden_size": 44,
        "sliding_window": 5,
    },
    # Its norms take the heads to be of width / heads.
    "olmoe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "head_dim": 8,
        "hidden_size": 48,
        "intermediate_size": 12,
        "clip_qkv": 1.1,
        "attention_bias": True,
    },
    "qwen3_5_moe_text": FAMILIES["qwen3_5_text"] | MIXTURE | {"shared_expert_intermediate_size": 18},
}
FAMILIES |= SPARSE_FAMILIES
ADAMW = {
    "optimizer.learning_rate": 3e-3,
    "optimizer.schedule": "constant",
    "optimizer.beta1": 0.7,
    "optimizer.beta2": 0.9,
    "optimizer.epsilon": 1e-4,  # A smaller one turns the rounding of a gradient near 0 into an update.
    "optimizer.weight_decay": 0.07,
}


def settings_of(name: str) -> dict:
    """The keys of config.json. transformers changes the objects that it is given, so these are copies."""
    return copy.deepcopy({"model_type": name} | COMMON | FAMILIES[name])


def randomized(model: torch.nn.Module) -> torch.nn.Module:
    torch.manual_seed(1)
    for name, tensor in model.named_parameters():
        module = type(model.get_submodule(name.rpartition(".")[0])).__name__
        is_gain = "Norm" in module and name.endswith("weight") and module not in GAINS_FROM_ONE
        torch.nn.init.normal_(tensor, mean=1.0 if is_gain else 0.0, std=0.5 if "conv1d" in name else 0.15)
        if name.endswith("A_log"):  # From heads that keep most of their state over a chunk to those that keep none.
            tensor.data += torch.linspace(-6, 0.5, len(tensor))
    return model.eval()


def sequence_for(name: str) -> int:
    return LONG_SEQUENCE if name.startswith("qwen3_5") else SEQUENCE


def family_problem(name: str, folder: Path, **changes: object) -> Problem:
    config = transformers.AutoConfig.for_model(**settings_of(name) | changes)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    return problem_of(model, folder, sequence=sequence_for(name))


def train(problem: Problem, keys: dict | None = None, layout: str | None = None) -> dict[str, np.ndarray]:
    """`layout` names the axis of the mesh that has two ranks."""
    keys = problem.keys | ADAMW | (keys or {}) | ({f"parallel.{layout}": 2} if layout else {})
    tessera("train", write_deck(problem.run.with_suffix(".ini"), keys), ranks=2 if layout else None)
    return read_metrics(keys["run.directory"])


def load(folder: Path, automatic: type = transformers.AutoModelForCausalLM) -> torch.nn.Module:
    model, report = automatic.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    return model


def stored_names(folder: Path) -> set[str]:
    with safetensors.safe_open(Path(folder) / "model.safetensors", "pt") as file:
        return set(file.keys())


def logits_of(model: torch.nn.Module, problem: Problem) -> torch.Tensor:
    with torch.no_grad():
        return model(problem.tokens[problem.batch(1)], use_cache=False).logits


def trained_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those of the text model, by the names that they have in a checkpoint."""
    tensors = {}
    for name, tensor in model.named_parameters():
        for part in ("base_model.model.", ".default", "language_model."):
            name = name.replace(part, "")
        if tensor.requires_grad and name.startswith(("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head")):
            tensors[name] = tensor
    return tensors


@dataclass
class Steps:
    """What PyTorch gives under ADAMW."""

    losses: list[float]
    norms: list[float]
    first_moments: dict[str, torch.Tensor]  # After one step, and so a multiple of the gradients.
    weights: dict[str, torch.Tensor]

    def check(self, run: Path) -> None:
        metrics = read_metrics(run)
        assert metrics["loss"] == pytest.approx(self.losses, rel=1e-4)
        assert metrics["grad_norm"] == pytest.approx(self.norms, rel=1e-4)
        moments = read_tensors(checkpoint_path(run, 1), "optimizer/first_moment")
        weights = read_tensors(checkpoint_path(run, STEPS))
        assert weights.keys() == self.weights.keys()
        for name, expected in self.first_moments.items():
            if expected.norm() < 1e-7:  # The bias of keys without RoPE has no gradient, nor at first has LoRA's A.
                assert np.linalg.norm(moments[name]) < 1e-7, name
            else:
                assert relative_error(moments[name], expected) < 1e-4, f"gradient of {name}"
            assert relative_error(weights[name], self.weights[name]) < 1e-4, name


def take_steps(problem: Problem, backward=None) -> Steps:
    """Trains the problem's model. `backward` stands in for the problem's own."""
    tensors = trained_tensors(problem.model)
    groups = [
        {"params": [p for p in tensors.values() if p.dim() > 1], "weight_decay": ADAMW["optimizer.weight_decay"]},
        {"params": [p for p in tensors.values() if p.dim() == 1], "weight_decay": 0},
    ]
    betas = ADAMW["optimizer.beta1"], ADAMW["optimizer.beta2"]
    optimizer = torch.optim.AdamW(groups, ADAMW["optimizer.learning_rate"], betas, ADAMW["optimizer.epsilon"])
    steps = Steps([], [], {}, {name: tensor.detach() for name, tensor in tensors.items()})
    for step in range(1, STEPS + 1):
        steps.losses.append((backward or problem.backward)(step))
        steps.norms.append(torch.nn.utils.clip_grad_norm_(tensors.values(), 1.0).item())
        optimizer.step()
        if step == 1:
            steps.first_moments = {name: optimizer.state[p]["exp_avg"].clone() for name, p in tensors.items()}
    return steps


def check_lora(problem: Problem, targets: str | list[str], keys: dict, layout: str | None, automatic: type) -> None:
    """Five steps against PEFT's. Both exports then give its logits, and are left beside the run."""
    folder = problem.run.parent
    train(problem, {"lora.rank": 3, "lora.alpha": 7} | keys, layout)
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=targets)
    untrained = logits_of(problem.model, problem)
    problem.model = peft.get_peft_model(problem.model, config).eval()
    # B starts at 0, so the first step only decays A.
    decay = 1 - ADAMW["optimizer.learning_rate"] * ADAMW["optimizer.weight_decay"]
    tensors, first = trained_tensors(problem.model), read_tensors(checkpoint_path(problem.run, 1))
    assert tensors.keys() == first.keys()
    for name, values in first.items():
        if "lora_A" in name:
            tensors[name].data.copy_(torch.from_numpy(values) / decay)
    take_steps(problem).check(problem.run)

    trained = logits_of(problem.model, problem)
    assert relative_error(untrained, trained) > 1e-2, "the adapters must matter"
    tessera("export", problem.run, folder / "adapter", "--adapter")
    tessera("export", problem.run, folder / "merged")
    adapted = peft.PeftModel.from_pretrained(load(folder / "model", automatic), folder / "adapter")
    assert trained_tensors(adapted.requires_grad_(True)).keys() >= tensors.keys()
    for model in (adapted, load(folder / "merged", automatic)):
        assert relative_error(logits_of(model, problem), trained) < 1e-4


def check_adapter_is_read(problem: Problem, adapter: Path) -> None:
    """A run that starts from the folder has the loss of the problem's model."""
    keys = {"model.init_from": adapter, "run.directory": adapter.with_suffix(".run"), "train.steps": 1}
    assert train(problem, keys)["loss"][0] == pytest.approx(problem.backward(1), rel=1e-5)
