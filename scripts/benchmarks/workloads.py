"""What the benchmark trains: the same shapes, batches and optimizer for every contestant."""

import math
import random
from dataclasses import dataclass, replace

LEARNING_RATE = 3e-4
WEIGHT_DECAY = 0.1
CEILING_SIDE = {"cpu": 4096, "cuda": 16384}  # Of the square product whose rate is the ceiling.


@dataclass(frozen=True)
class Transformer:
    """Its heads are of width / heads, unless a subclass says otherwise."""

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
    tie_embeddings: bool = True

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
class ChatTune(Transformer):
    """A fine-tune on chats of log-normal length. A step's time is scaled to one without padding."""

    lora_rank: int = 0  # On every projection of the blocks.

    def chats(self) -> list[tuple[list[int], int]]:
        """Each one's random tokens, and the length of its prompt, which is not scored."""
        generator, chats = random.Random(1), []
        for _ in range(4000):
            length = min(max(round(generator.lognormvariate(math.log(100), 0.8)), 4), self.sequence_length)
            prompt = max(round(length * generator.uniform(0.1, 0.6)), 1)
            chats.append((generator.choices(range(self.vocab_size), k=length), prompt))
        return chats


@dataclass(frozen=True)
class Published(Transformer):
    """A model whose peer is transformers' own."""

    head_width: int = 64

    @property
    def model_type(self) -> str:
        return f"{self.family}_text"

    @property
    def own_keys(self) -> list[tuple[str, str, int]]:
        """Each size that other workloads lack: its name in a deck, its name in config.json, and its value."""
        return [("head_width", "head_dim", self.head_width)]


@dataclass(frozen=True)
class Sparse(Published):
    """A Qwen3 with experts. Its ffn_width is that of a token's active experts together."""

    experts: int = 0
    active_experts: int = 0

    @property
    def model_type(self) -> str:
        return "qwen3_moe"

    @property
    def own_keys(self) -> list[tuple[str, str, int]]:
        return [
            *super().own_keys,
            ("experts", "num_experts", self.experts),
            ("active_experts", "num_experts_per_tok", self.active_experts),
            ("expert_width", "moe_intermediate_size", self.ffn_width // self.active_experts),
            ("normalize_experts", "norm_topk_prob", True),
        ]


@dataclass(frozen=True)
class Hybrid(Published):
    """A Gemma 3 or a Qwen3.5. Only some of its layers have full attention."""

    window: int = 0  # Gemma 3's.
    linear_key_heads: int = 0  # These three are Qwen3.5's.
    linear_value_heads: int = 0
    linear_width: int = 0

    @property
    def own_keys(self) -> list[tuple[str, str, int]]:
        keys = super().own_keys
        if self.family == "gemma3":
            keys += [("window", "sliding_window", self.window)]
            return [*keys, ("query_scalar", "query_pre_attn_scalar", self.head_width)]
        return [
            *keys,
            ("linear_key_heads", "linear_num_key_heads", self.linear_key_heads),
            ("linear_value_heads", "linear_num_value_heads", self.linear_value_heads),
            ("linear_key_width", "linear_key_head_dim", self.linear_width),
            ("linear_value_width", "linear_value_head_dim", self.linear_width),
        ]

    @property
    def operations_per_step(self) -> int:
        """Attention counts for the pairs that it sees, and DeltaNet for three products of a token with its state."""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        projections = 2 * self.width * (queries + keys)
        full = projections + queries * self.sequence_length
        if self.family == "gemma3":
            period = 6
            other = projections + queries * (2 * self.window - self.window**2 // self.sequence_length)
        else:
            period, full = 4, full + self.width * queries  # With its gate.
            other = self.width * self.linear_width * (2 * self.linear_key_heads + 3 * self.linear_value_heads)
            other += self.linear_value_heads * (2 * self.width + 3 * self.linear_width**2)
        mixers = self.layers // period * (full - other) + self.layers * other
        return 6 * self.units_per_step * (mixers + self.width * (3 * self.layers * self.ffn_width + self.vocab_size))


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


@dataclass(frozen=True)
class Imported:
    """A PyTorch module on random samples. Tessera gets it through import_torch.py."""

    family: str  # unet, fno, or the name of one of timm's classifiers.
    input_shape: tuple[int, ...]
    outputs: int  # Classes or channels.
    batch_size: int
    timed_steps: int
    widths: tuple[int, ...] = ()  # The channels of each level of a U-Net, or of an FNO's blocks.
    modes: tuple[int, ...] = ()

    unit = "samples"

    @property
    def microbatch_size(self) -> int:
        return self.batch_size

    @property
    def units_per_step(self) -> int:
        return self.batch_size

    @property
    def classifies(self) -> bool:
        return self.family not in ("unet", "fno")

    @property
    def convolves(self) -> bool:
        """An FNO does not, so PyTorch has neither a channels-last form nor bf16 for its main work."""
        return self.family != "fno"


Workload = Transformer | Fashion | Imported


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

SMALL_GEMMA3 = Hybrid(
    "gemma3", 6, 256, 4, 2, 512, 256, sequence_length=512, batch_size=4, microbatch_size=4, timed_steps=6, window=128
)
SMALL_QWEN3_5 = Hybrid(
    "qwen3_5",
    4,
    256,
    4,
    2,
    768,
    256,
    sequence_length=256,
    batch_size=8,
    microbatch_size=8,
    timed_steps=6,
    linear_key_heads=2,
    linear_value_heads=4,
    linear_width=64,
)
GEMMA3_1B = Hybrid(
    "gemma3",
    26,
    1152,
    4,
    1,
    6912,
    262144,
    sequence_length=2048,
    batch_size=64,
    microbatch_size=4,
    timed_steps=2,
    head_width=256,
    window=512,
)
QWEN3_5_800M = Hybrid(
    "qwen3_5",
    24,
    1024,
    8,
    2,
    3584,
    248320,
    sequence_length=1024,
    batch_size=64,
    microbatch_size=4,
    timed_steps=2,
    head_width=256,
    linear_key_heads=16,
    linear_value_heads=16,
    linear_width=128,
)

SMALL_SPARSE = Sparse(
    "llama",
    4,
    256,
    4,
    2,
    768,
    256,
    sequence_length=256,
    batch_size=32,
    microbatch_size=32,
    timed_steps=3,
    experts=16,
    active_experts=2,
)
# Four blocks of Qwen3-30B-A3B's size, which fit one card with AdamW's state in PyTorch too.
SPARSE_3B = Sparse(
    "llama",
    4,
    2048,
    16,
    4,
    6144,
    32768,
    sequence_length=4096,
    batch_size=32,
    microbatch_size=2,
    timed_steps=3,
    head_width=128,
    experts=128,
    active_experts=8,
)

SMOLLM2 = ChatTune(
    "llama", 30, 576, 9, 3, 1536, 49152, sequence_length=1024, batch_size=2, microbatch_size=2, timed_steps=1
)
LLAMA3 = ChatTune(
    "llama",
    32,
    4096,
    32,
    8,
    14336,
    128256,
    sequence_length=4096,
    batch_size=8,
    microbatch_size=1,
    timed_steps=3,
    tie_embeddings=False,
    lora_rank=16,
)

RESNET = Imported("resnet18", (3, 224, 224), 1000, batch_size=8, timed_steps=2)

WORKLOADS: dict[str, dict[str, Workload]] = {
    "cpu": {
        "gpt2-124m": GPT2,
        "small-llama": SMALL_LLAMA,
        "gemma3": SMALL_GEMMA3,
        "qwen3_5": SMALL_QWEN3_5,
        "sparse": SMALL_SPARSE,
        "fashion": Fashion(),
        "smollm2-chat": SMOLLM2,
        "smollm2-lora": replace(SMOLLM2, lora_rank=16),
        "resnet18": RESNET,
        "unet3d": Imported("unet", (4, 32, 32, 32), 4, batch_size=4, timed_steps=2, widths=(16, 32, 64)),
        "fno": Imported("fno", (3, 64, 64), 3, batch_size=16, timed_steps=3, widths=(32,), modes=(16, 16)),
    },
    "cuda": {
        "gpt2-124m": replace(GPT2, sequence_length=1024, batch_size=512, microbatch_size=64, timed_steps=3),
        "qwen2.5-1.5b": QWEN,
        "gemma3": GEMMA3_1B,
        "qwen3_5": QWEN3_5_800M,
        "sparse": SPARSE_3B,
        "llama3-8b-lora": LLAMA3,
        "resnet18": replace(RESNET, batch_size=256, timed_steps=20),
        "unet3d": Imported("unet", (4, 128, 128, 128), 4, batch_size=2, timed_steps=10, widths=(32, 64, 128, 256)),
        "fno": Imported("fno", (3, 256, 256), 3, batch_size=32, timed_steps=10, widths=(64,), modes=(32, 32)),
    },
}
