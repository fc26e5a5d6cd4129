"""What the benchmark trains: the same shapes, batches and optimizer for every contestant."""

from dataclasses import dataclass, replace

LEARNING_RATE = 3e-4
WEIGHT_DECAY = 0.1
CEILING_SIDE = {"cpu": 4096, "cuda": 16384}  # Of the square product whose rate is the ceiling.


@dataclass(frozen=True)
class Transformer:
    """Every model here has tied embeddings, and heads of width / heads."""

    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int
    vocab_size: int
    sequence_length: int
    batch_size: int
    microbatch_size: int
    timed_steps: int  # In each round, after one step of warm-up.
    qkv_bias: bool = False

    unit = "tokens"

    @property
    def units_per_step(self) -> int:
        return self.batch_size * self.sequence_length

    @property
    def operations_per_step(self) -> int:
        """Six for each token and weight of a product, and the causal half of attention. No recomputation counts."""
        projections = (2 * self.heads + 2 * self.kv_heads) * (self.width // self.heads)
        block = projections + self.ffn_width * (3 if self.family == "llama" else 2) + self.sequence_length
        return 6 * self.units_per_step * self.width * (self.layers * block + self.vocab_size)


@dataclass(frozen=True)
class Fashion:
    """The network of inputs/fashion-mnist.ini, on random pictures."""

    batch_size: int = 100
    microbatch_size: int = 100
    timed_steps: int = 30

    unit = "samples"

    @property
    def units_per_step(self) -> int:
        return self.batch_size

    @property
    def operations_per_step(self) -> int:
        first, later = 28 * 28 * 32 * 9, 14 * 14 * 64 * 32 * 9 + 3136 * 128 + 128 * 10
        return self.batch_size * (4 * first + 6 * later)  # The pictures need no gradient.


Workload = Transformer | Fashion


GPT2 = Transformer(
    "gpt2", 12, 768, 12, 12, 3072, 50257, sequence_length=256, batch_size=4, microbatch_size=4, timed_steps=1
)
SMALL_LLAMA = Transformer(
    "llama", 4, 256, 4, 2, 768, 256, sequence_length=256, batch_size=8, microbatch_size=8, timed_steps=6
)
QWEN = Transformer(
    "llama",
    28,
    1536,
    12,
    2,
    8960,
    151936,
    sequence_length=1024,
    batch_size=512,
    microbatch_size=8,
    timed_steps=1,
    qkv_bias=True,
)

WORKLOADS: dict[str, dict[str, Workload]] = {
    "cpu": {"gpt2-124m": GPT2, "small-llama": SMALL_LLAMA, "fashion": Fashion()},
    "cuda": {
        "gpt2-124m": replace(GPT2, sequence_length=1024, batch_size=512, microbatch_size=64, timed_steps=3),
        "qwen2.5-1.5b": QWEN,
    },
}
