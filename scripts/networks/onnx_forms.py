"""Pooling as gathers along one axis after another, for the cases that ONNX lacks or defines otherwise than PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

Window = tuple[list[int], int]  # The places that it covers along one axis, and what their sum is divided by.


def adaptive_windows(size: int, count: int) -> list[Window]:
    spans = [range(size * j // count, -(-size * (j + 1) // count)) for j in range(count)]
    return [(list(span), len(span)) for span in spans]


def ceil_mode_windows(
    with_padding: bool, size: int, kernel: int, stride: int, padding: int, dilation: int
) -> list[Window]:
    reach = dilation * (kernel - 1) + 1
    starts = range(-padding, min(size + padding - reach + stride, size), stride)
    spans = [range(start, min(start + reach, size + padding), dilation) for start in starts]
    inside = [[place for place in span if 0 <= place < size] for span in spans]
    return [(places, len(span if with_padding else places)) for places, span in zip(inside, spans, strict=True)]


def pooled(x: Tensor, windows_by_axis: Sequence[list[Window]], largest: bool) -> Tensor:
    for axis, windows in enumerate(windows_by_axis, 2):
        # A short window repeats its first place, which changes no maximum and gets no share of a mean.
        width = max(len(places) for places, _ in windows)
        table = [place for places, _ in windows for place in places + places[:1] * (width - len(places))]
        gathered = x.index_select(axis, torch.tensor(table)).unflatten(axis, (len(windows), width))
        if largest:
            x = gathered.amax(axis + 1)
        else:
            shares = x.new_tensor([[(j < len(places)) / divisor for j in range(width)] for places, divisor in windows])
            x = (gathered * shares.reshape(*shares.shape, *[1] * (x.ndim - 1 - axis))).sum(axis + 1)
    return x
