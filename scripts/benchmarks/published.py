"""transformers' Gemma 3, Qwen3.5 and sparse Qwen3, as models for the contestants in pytorch.py.

On a GPU, transformers takes DeltaNet's kernels from the packages fla and causal_conv1d, if they are installed.
"""

import math
from typing import Any

import transformers
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads import Published


class Head(nn.Module):
    def __init__(self, projection: nn.Module) -> None:
        super().__init__()
        self.projection = projection

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.projection(x).flatten(0, 1), targets.flatten())


class PublishedModel(nn.Module):
    def __init__(self, shape: Published, compiled: bool, looped: bool) -> None:
        """`looped` multiplies by one expert at a time, in place of PyTorch's grouped product."""
        super().__init__()
        config = transformers.AutoConfig.for_model(
            shape.model_type,
            num_hidden_layers=shape.layers,
            hidden_size=shape.width,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            intermediate_size=shape.ffn_width,
            vocab_size=shape.vocab_size,
            max_position_embeddings=shape.sequence_length,
            tie_word_embeddings=shape.tie_embeddings,
            use_cache=False,
            **{key: value for _, key, value in shape.own_keys},
        )
        automatic: Any = transformers.AutoModelForCausalLM
        choices = {"experts_implementation": "eager"} if looped else {}
        model = automatic.from_config(config, attn_implementation="sdpa", **choices).train()
        # Tessera's starting decays. transformers' own are so fast that they give denormals, which slow a CPU.
        for name, tensor in model.named_parameters():
            if name.endswith("A_log"):
                nn.init.uniform_(tensor, 0, math.log(16))
            elif name.endswith("dt_bias"):
                nn.init.uniform_(tensor, math.log(1e-3), math.log(0.1))
        self.body, self.head = model.model, Head(model.lm_head)
        if compiled:
            # The blocks of a kind share one compilation.
            for module in (*self.body.layers, self.body.norm, self.head):
                module.compile(dynamic=False)

    def forward(self, samples: Tensor) -> Tensor:
        loss: Tensor = self.head(self.body(samples[:, :-1]).last_hidden_state, samples[:, 1:])
        return loss
