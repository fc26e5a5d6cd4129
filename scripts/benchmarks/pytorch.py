"""The benchmark's PyTorch contestants. Each works until it is ended, writing metrics.csv as Tessera does."""

import argparse
import itertools
import os
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import imported
from benchmarks.workloads import (
    CEILING_SIDE,
    LEARNING_RATE,
    WEIGHT_DECAY,
    WORKLOADS,
    Imported,
    Published,
    Transformer,
    Workload,
)


def norm(shape: Transformer) -> nn.Module:
    return nn.LayerNorm(shape.width) if shape.family == "gpt2" else nn.RMSNorm(shape.width, eps=1e-5)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


class Block(nn.Module):
    def __init__(self, shape: Transformer) -> None:
        super().__init__()
        self.llama = shape.family == "llama"
        self.head_width = shape.width // shape.heads
        self.head_counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.attention_norm, self.ffn_norm = norm(shape), norm(shape)
        self.qkv = nn.Linear(
            shape.width, sum(self.head_counts) * self.head_width, bias=shape.qkv_bias or not self.llama
        )
        self.out = nn.Linear(shape.width, shape.width, bias=not self.llama)
        self.up = nn.Linear(shape.width, shape.ffn_width * (2 if self.llama else 1), bias=not self.llama)
        self.down = nn.Linear(shape.ffn_width, shape.width, bias=not self.llama)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (-1, self.head_width)).split(self.head_counts, dim=2)
        if self.llama:
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        mixed = functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, enable_gqa=self.llama
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        hidden = self.up(self.ffn_norm(x))
        if self.llama:
            gate, value = hidden.chunk(2, dim=-1)
            hidden = functional.silu(gate) * value
        else:
            hidden = functional.gelu(hidden, approximate="tanh")
        output: Tensor = x + self.down(hidden)
        return output


class Head(nn.Module):
    def __init__(self, shape: Transformer) -> None:
        super().__init__()
        self.norm = norm(shape)

    def forward(self, x: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(self.norm(x), table).flatten(0, 1), targets.flatten())


class Model(nn.Module):
    def __init__(self, shape: Transformer) -> None:
        super().__init__()
        padded_vocabulary = -(-shape.vocab_size // 128) * 128
        self.tokens = nn.Embedding(padded_vocabulary, shape.width)
        self.positions = nn.Embedding(shape.sequence_length, shape.width) if shape.family == "gpt2" else None
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = Head(shape)
        half = shape.width // shape.heads // 2
        angles = torch.outer(torch.arange(shape.sequence_length), 1e4 ** (-torch.arange(half) / half))[:, None]
        self.cos, self.sin = angles.cos(), angles.sin()
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, samples: Tensor) -> Tensor:
        x = self.tokens(samples[:, :-1])
        if self.positions is not None:
            x = x + self.positions.weight
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        loss: Tensor = self.head(x, self.tokens.weight, samples[:, 1:])
        return loss


class FashionNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages = [(nn.Conv2d(ins, outs, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()) for ins, outs in [(1, 32), (32, 64)]]
        head = (nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
        self.layers = nn.Sequential(*stages[0], *stages[1], *head)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pictures: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(pictures), labels)


def build(shape: Workload, mode: str, samples: int, fp8: bool) -> tuple[nn.Module, list[Tensor]]:
    """The model, and a batch for it."""
    compiled = mode.endswith("compile")
    if isinstance(shape, Imported):
        module, batch = imported.build(shape, samples, shape.convolves and not mode.startswith("contiguous"))
        if compiled:
            module.compile(dynamic=False)
        return module, batch
    if not isinstance(shape, Transformer):
        network = FashionNetwork()
        if compiled:
            network.compile(dynamic=False, fullgraph=True)
        return network, [torch.randn(samples, 1, 28, 28), torch.randint(10, (samples,))]
    batch = [torch.randint(shape.vocab_size, (samples, shape.sequence_length + 1))]
    if isinstance(shape, Published):
        # A node that times only the other models need not have transformers.
        from benchmarks.published import PublishedModel

        return PublishedModel(shape, compiled, mode == "looped"), batch
    model = Model(shape)
    if fp8:
        # A node that times only the other precisions need not have it.
        from torchao.float8 import convert_to_float8_training

        # Its default recipe has one scale for each tensor, and is its fastest.
        convert_to_float8_training(model.blocks)
    if compiled:
        # The blocks share one compilation, which keeps it to seconds at any depth.
        for module in (*model.blocks, model.head):
            module.compile(dynamic=False, fullgraph=True)
    return model, batch


def renew_targets(shape: Workload, targets: Tensor) -> None:
    """Otherwise the model would learn the batch by heart, and its gradients would become denormal."""
    if isinstance(shape, Transformer):
        targets.random_(shape.vocab_size)
    elif not targets.is_floating_point():  # A field of noise is more than a network can learn.
        targets.random_(shape.outputs if isinstance(shape, Imported) else 10)


def training_step(shape: Workload, device: str, precision: str, mode: str, ranks: int) -> Callable[[], float]:
    with torch.device(device):
        model, batch = build(shape, mode, shape.batch_size // ranks, precision == "fp8")
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    # The fused optimizer takes no complex tensor, so it steps a real view of each.
    views = {p: torch.view_as_real(p.detach()) for p in model.parameters() if p.is_complex()}
    stepped = [views.get(p, p) for p in model.parameters()]
    groups = [
        {"params": [p for p in stepped if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in stepped if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    microbatches = list(zip(*(torch.split(tensor, shape.microbatch_size) for tensor in batch), strict=True))

    def step() -> float:
        renew_targets(shape, batch[-1])
        total = torch.zeros((), device=device)
        for microbatch in microbatches:
            with torch.autocast(device, torch.bfloat16, enabled=precision != "fp32"):
                loss = model(*microbatch) / len(microbatches)
            loss.backward()
            total += loss.detach()
        for parameter, view in views.items():
            assert parameter.grad is not None
            view.grad, parameter.grad = torch.view_as_real(parameter.grad), None
        nn.utils.clip_grad_norm_(stepped, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()  # Also waits for the device.

    return step


def product_step(device: str, bf16: bool) -> Callable[[], float]:
    side = CEILING_SIDE[device]
    a, b, c = torch.randn(3, side, side, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)

    def plain() -> float:
        return torch.mm(a, b, out=c)[0, 0].item()

    if device != "cpu" or bf16:
        return plain
    # That is MKL in fp32, which on some processors is far behind oneDNN.
    left, right = a.to_mkldnn(), b.to_mkldnn()

    def through_onednn() -> float:
        return float(functional.linear(left, right).dim())

    return min([plain, through_onednn], key=lambda product: min(timeit.repeat(product, number=1, repeat=4)))


def record(step: Callable[[], float], metrics: Path) -> None:
    with metrics.open("w", buffering=1) as file:
        file.write("step,loss,step_seconds\n")
        for number in itertools.count(1):
            began = time.perf_counter()
            loss = step()
            file.write(f"{number},{loss},{time.perf_counter() - began}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=WORKLOADS)
    parser.add_argument("model")
    parser.add_argument("precision", choices=["fp32", "bf16", "fp8"])
    parser.add_argument(
        "mode",
        choices=["eager", "compile", "ddp", "ddp-compile", "contiguous", "contiguous-compile", "looped", "ceiling"],
    )
    parser.add_argument("threads", type=int)
    parser.add_argument("metrics", type=Path)
    options = parser.parse_args()
    options.metrics.parent.mkdir()
    ranks = 2 if options.mode.startswith("ddp") else 1
    rank = int(ranks == 2 and os.fork() == 0)
    torch.set_num_threads(max(options.threads // ranks, 1))
    if ranks > 1:
        store = options.metrics.with_name("store").as_uri()
        torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    torch.backends.cudnn.benchmark = True
    shape = WORKLOADS[options.device][options.model]
    if options.mode == "ceiling":
        step = product_step(options.device, options.precision == "bf16")
    else:
        step = training_step(shape, options.device, options.precision, options.mode, ranks)
    record(step, options.metrics if rank == 0 else Path(os.devnull))


if __name__ == "__main__":
    main()
