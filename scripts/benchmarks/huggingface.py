"""The chat tunes' peer: transformers with PEFT. It works until it is ended, writing metrics.csv as Tessera does."""

import argparse
import itertools
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY, WORKLOADS, ChatTune

Chat = tuple[list[int], int]
Microbatch = tuple[dict[str, Tensor], int]  # With its real tokens, counted as Tessera counts them.


def labels_of(chat: Chat) -> list[int]:
    tokens, prompt = chat
    return [-100] * prompt + tokens[prompt:]


def padded(rows: list[list[int]], length: int, value: int) -> Tensor:
    return torch.tensor([row + [value] * (length - len(row)) for row in rows])


def real_tokens(chats: list[Chat]) -> int:
    return sum(len(tokens) - 1 for tokens, _ in chats)


def packed_microbatches(shape: ChatTune) -> Iterator[Microbatch]:
    """Best-fit rows, whose documents transformers tells apart by their positions."""
    length = shape.sequence_length
    rows: list[list[Chat]] = []
    rooms: list[int] = []
    for chat in sorted(shape.chats(), key=lambda chat: -len(chat[0])):
        fitting = (row for row, room in enumerate(rooms) if room >= len(chat[0]))
        row = min(fitting, key=rooms.__getitem__, default=len(rows))
        if row == len(rows):
            rows.append([])
            rooms.append(length)
        rows[row].append(chat)
        rooms[row] -= len(chat[0])
    random.Random(1).shuffle(rows)
    for first in range(0, len(rows) - shape.microbatch_size, shape.microbatch_size):
        own = rows[first : first + shape.microbatch_size]
        inputs = {
            "input_ids": padded([[token for tokens, _ in row for token in tokens] for row in own], length, 0),
            "labels": padded([[label for chat in row for label in labels_of(chat)] for row in own], length, -100),
            "position_ids": padded([[at for tokens, _ in row for at in range(len(tokens))] for row in own], length, 0),
        }
        yield inputs, sum(map(real_tokens, own))


def grouped_microbatches(shape: ChatTune) -> Iterator[Microbatch]:
    """Chats of nearly one length, with about as many tokens as packed rows have. Padding at the end needs no mask."""
    groups: list[list[Chat]] = [[]]
    for chat in sorted(shape.chats(), key=lambda chat: len(chat[0])):
        if (len(groups[-1]) + 1) * len(chat[0]) > shape.microbatch_size * shape.sequence_length:
            groups.append([])
        groups[-1].append(chat)
    random.Random(1).shuffle(groups)
    for group in groups:
        length = len(group[-1][0])
        inputs = {
            "input_ids": padded([tokens for tokens, _ in group], length, 0),
            "labels": padded([labels_of(chat) for chat in group], length, -100),
        }
        yield inputs, real_tokens(group)


def build(shape: ChatTune, bf16: bool, compiled: bool, fixed_shapes: bool) -> nn.Module:
    config = transformers.AutoConfig.for_model(
        "llama",
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.ffn_width,
        vocab_size=shape.vocab_size,
        max_position_embeddings=shape.sequence_length,
        tie_word_embeddings=shape.tie_embeddings,
        use_cache=False,
    )
    automatic: Any = transformers.AutoModelForCausalLM
    base = automatic.from_config(config, dtype=torch.bfloat16 if bf16 and shape.lora_rank else torch.float32)
    model: nn.Module = base
    if shape.lora_rank:
        adapters = peft.LoraConfig(r=shape.lora_rank, lora_alpha=2 * shape.lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(base, adapters)
    if compiled:
        # The blocks share one compilation, which keeps it to about a minute at any depth.
        for block in base.model.layers:
            block.compile(dynamic=not fixed_shapes)
        base.loss_function = torch.compile(base.loss_function, dynamic=not fixed_shapes)
    return model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=WORKLOADS)
    parser.add_argument("model")
    parser.add_argument("precision", choices=["fp32", "bf16"])
    parser.add_argument("mode", choices=["packed", "grouped", "packed-compile", "grouped-compile"])
    parser.add_argument("threads", type=int)
    parser.add_argument("metrics", type=Path)
    options = parser.parse_args()
    options.metrics.parent.mkdir()
    torch.set_num_threads(options.threads)
    shape, bf16 = WORKLOADS[options.device][options.model], options.precision == "bf16"
    if not isinstance(shape, ChatTune):
        parser.error(f"{options.model} is not a chat tune")
    packed = options.mode.startswith("packed")
    with torch.device(options.device):
        model = build(shape, bf16, options.mode.endswith("compile"), packed)
        microbatches = itertools.cycle(list((packed_microbatches if packed else grouped_microbatches)(shape)))
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, (0.9, 0.95), weight_decay=WEIGHT_DECAY, fused=True)
    count = shape.batch_size // shape.microbatch_size
    with options.metrics.open("w", buffering=1) as file:
        file.write("step,loss,step_seconds,tokens_per_second\n")
        for number in itertools.count(1):
            began, total, tokens = time.perf_counter(), torch.zeros((), device=options.device), 0
            for inputs, real in itertools.islice(microbatches, count):
                with torch.autocast(options.device, torch.bfloat16, enabled=bf16):
                    loss = model(**inputs).loss / count
                loss.backward()
                total, tokens = total + loss.detach(), tokens + real
            nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            mean = total.item()  # Also waits for the device.
            seconds = time.perf_counter() - began
            file.write(f"{number},{mean},{seconds},{tokens / seconds}\n")


if __name__ == "__main__":
    main()
