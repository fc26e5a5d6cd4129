"""Each type of layer as a function of PyTorch's own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from networks.onnx_forms import adaptive_windows, ceil_mode_windows, pooled
from networks.torch_spectral import spectral_conv


@dataclass
class Call:
    """All that one layer needs to give its result."""

    inputs: list[Tensor]
    keys: dict[str, Any]  # Complete, and with a number for `epsilon`.
    tensors: dict[str, Tensor]  # By role.
    batch: int
    training: bool
    norm_group: int | None
    for_onnx: bool

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def weight_and_bias(self) -> tuple[Any, Tensor | None]:
        return self.tensors.get("weight"), self.tensors.get("bias")

    def per_axis(self, key: str) -> list[Any]:
        values: list[Any] = self.keys[key]
        return values * (self.x.ndim - 2) if len(values) == 1 else values

    def for_grid(self, stem: str) -> Callable[..., Tensor]:
        """torch's function for as many axes as follow the input's channels, such as max_pool2d for max_pool."""
        function: Callable[..., Tensor] = getattr(functional, f"{stem}{self.x.ndim - 2}d")
        return function


def padded(x: Tensor, sides: list[int], mode: str, value: float = 0) -> Tensor:
    if mode == "zeros":
        return functional.pad(x, sides, value=value)
    if len(sides) == 2 * (x.ndim - 2) <= 6:
        return functional.pad(x, sides, mode)
    # These modes take only the axes of an image, so each axis in turn becomes the last of three.
    for axis, pair in enumerate(zip(sides[::2], sides[1::2], strict=True), 1):
        if any(pair):
            moved = x.transpose(-axis, -1)
            rows = functional.pad(moved.reshape(x.shape[0], -1, moved.shape[-1]), pair, mode)
            x = rows.reshape(*moved.shape[:-1], -1).transpose(-axis, -1)
    return x


def convolution(call: Call) -> Tensor:
    x, (weight, bias), groups = call.x, call.weight_and_bias, call.keys["groups"]
    if weight.ndim == 3 != x.ndim:
        pointwise = functional.conv1d(x.reshape(*x.shape[:2], -1), weight, bias, groups=groups)
        return pointwise.reshape(*pointwise.shape[:2], *x.shape[2:])
    padding = call.per_axis("padding")
    if call.keys["padding_mode"] != "zeros":
        x = padded(x, [side for side in reversed(padding) for _ in range(2)], call.keys["padding_mode"])
        padding = [0] * len(padding)
    return call.for_grid("conv")(x, weight, bias, call.per_axis("stride"), padding, call.per_axis("dilation"), groups)


def transposed_convolution(call: Call) -> Tensor:
    window = {key: call.per_axis(key) for key in ("stride", "padding", "output_padding", "dilation")}
    return call.for_grid("conv_transpose")(call.x, *call.weight_and_bias, groups=call.keys["groups"], **window)


def ceil_mode_pool_for_onnx(call: Call, largest: bool) -> Tensor:
    dilations = call.per_axis("dilation") if largest else [1] * (call.x.ndim - 2)
    axes = zip(call.x.shape[2:], *map(call.per_axis, ("kernel", "stride", "padding")), dilations, strict=True)
    with_padding = call.keys.get("count_include_pad", False)
    return pooled(call.x, [ceil_mode_windows(with_padding, *axis) for axis in axes], largest)


def adaptive_pool(largest: bool, call: Call) -> Tensor:
    sizes = call.per_axis("size")
    if not call.for_onnx:
        return call.for_grid("adaptive_max_pool" if largest else "adaptive_avg_pool")(call.x, sizes)
    if set(sizes) == {1}:
        return (torch.amax if largest else torch.mean)(call.x, list(range(2, call.x.ndim)), keepdim=True)
    return pooled(call.x, list(map(adaptive_windows, call.x.shape[2:], sizes)), largest)


def max_pool(call: Call) -> Tensor:
    if call.for_onnx and call.keys["ceil_mode"]:
        return ceil_mode_pool_for_onnx(call, largest=True)
    window = map(call.per_axis, ("kernel", "stride", "padding", "dilation"))
    return call.for_grid("max_pool")(call.x, *window, ceil_mode=call.keys["ceil_mode"])


def avg_pool(call: Call) -> Tensor:
    if call.for_onnx and call.keys["ceil_mode"]:
        return ceil_mode_pool_for_onnx(call, largest=False)
    window = map(call.per_axis, ("kernel", "stride", "padding"))
    return call.for_grid("avg_pool")(call.x, *window, call.keys["ceil_mode"], call.keys["count_include_pad"])


def upsample(call: Call) -> Tensor:
    options: dict[str, Any] = {"mode": call.keys["mode"].replace("_", "-")}
    if options["mode"] == "linear":
        options = {"mode": ("", "bi", "tri")[call.x.ndim - 3] + "linear", "align_corners": call.keys["align_corners"]}
    if call.keys["size"] is None:
        options["scale_factor"] = [float(scale) for scale in call.per_axis("scale")]
    else:
        options["size"] = call.per_axis("size")
    result: Tensor = functional.interpolate(call.x, **options)
    return result


def sliced(call: Call) -> Tensor:
    whole = [slice(None)] * (call.keys["dim"] % call.x.ndim)
    return call.x[(*whole, slice(call.keys["start"], call.keys["stop"], call.keys["step"]))]


def reshape(call: Call) -> Tensor:
    return call.x.reshape(call.batch, *(size or call.x.shape[axis] for axis, size in enumerate(call.keys["shape"], 1)))


def reduced(function: Callable[..., Tensor], call: Call) -> Tensor:
    result = function(call.x, call.keys["dims"], call.keys["keepdim"])
    return result if result.ndim > 1 else result.unsqueeze(1)


def combined(function: Callable[[Tensor, Tensor], Tensor], call: Call) -> Tensor:
    """Samples broadcast against samples, so an input with fewer axes gains them after its batch."""
    axes = max(x.ndim for x in call.inputs)
    return functools.reduce(function, [x[(slice(None), *[None] * (axes - x.ndim))] for x in call.inputs])


def clamp(call: Call) -> Tensor:
    bounds = [None if call.keys[key] is None else float(call.keys[key]) for key in ("min", "max")]
    return call.x if bounds == [None, None] else call.x.clamp(bounds[0], bounds[1])


def batch_norm(call: Call) -> Tensor:
    training = call.training and call.keys["training"]
    statistics = call.tensors["running_mean"], call.tensors["running_var"]

    def normalized(run: Tensor) -> Tensor:
        if training:
            call.tensors["num_batches_tracked"].add_(1)
        options = {"training": training, "momentum": call.keys["momentum"], "eps": call.keys["epsilon"]}
        return functional.batch_norm(run, *statistics, *call.weight_and_bias, **options)

    if training and call.norm_group:
        return torch.cat([normalized(run) for run in call.x.split(call.norm_group)])
    return normalized(call.x)


def layer_norm(call: Call) -> Tensor:
    shape = call.x.shape[-call.keys["axes"] :]
    return functional.layer_norm(call.x, shape, *call.weight_and_bias, call.keys["epsilon"])


def rms_norm(call: Call) -> Tensor:
    shape = list(call.x.shape[-call.keys["axes"] :])
    return functional.rms_norm(call.x, shape, call.tensors.get("weight"), call.keys["epsilon"])


def dropout(call: Call) -> Tensor:
    x, axes = call.x, call.keys["mask_axes"]
    if not call.training:
        return x
    if axes == "auto":
        return functional.dropout(x, call.keys["rate"])
    return x * functional.dropout(x.new_ones(*x.shape[: 1 + axes], *[1] * (x.ndim - 1 - axes)), call.keys["rate"])


def attention(call: Call) -> Tensor:
    queries, keys, values = call.x.unflatten(2, (3, call.keys["heads"], -1)).permute(2, 0, 3, 1, 4).unbind()
    scale = None if call.keys["score_scale"] == "auto" else float(call.keys["score_scale"])
    heads = functional.scaled_dot_product_attention(queries, keys, values, is_causal=call.keys["causal"], scale=scale)
    return torch.cat(heads.unbind(1), 2)


def for_each_sample(call: Call) -> Tensor:
    return call.tensors["weight"].reshape(call.keys["shape"]).expand(call.batch, *call.keys["shape"])


def coordinates(call: Call) -> Tensor:
    x, keys = call.x, call.keys
    channels = []
    for axis in range(2, x.ndim) if keys["dim"] == "auto" else [keys["dim"] % x.ndim]:
        size = x.shape[axis]
        shares = torch.arange(size, dtype=x.dtype, device=x.device) / max(size - keys["endpoint"], 1)
        line = (keys["low"] + (keys["high"] - keys["low"]) * shares).reshape(size, *[1] * (x.ndim - 1 - axis))
        channels.append(line.expand(call.batch, 1, *x.shape[2:]))
    return torch.cat(channels, 1)


LAYERS: dict[str, Callable[[Call], Tensor]] = {
    "linear": lambda call: functional.linear(call.x, *call.weight_and_bias),
    **{f"conv{axes}d": convolution for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": transposed_convolution for axes in (1, 2, 3)},
    "spectral_conv": lambda call: spectral_conv(call.x, *call.weight_and_bias, call.keys, call.for_onnx),
    "max_pool": max_pool,
    "avg_pool": avg_pool,
    "adaptive_avg_pool": functools.partial(adaptive_pool, False),
    "adaptive_max_pool": functools.partial(adaptive_pool, True),
    "upsample": upsample,
    "pad": lambda call: padded(call.x, call.keys["sides"], call.keys["padding_mode"], call.keys["value"]),
    "slice": sliced,
    "reshape": reshape,
    "permute": lambda call: call.x.permute(call.keys["order"]),
    "expand": lambda call: call.x.expand(-1, *call.keys["shape"]),
    "flatten": lambda call: call.x.flatten(1),
    "mean": functools.partial(reduced, torch.mean),
    "sum": functools.partial(reduced, torch.sum),
    "add": functools.partial(combined, torch.add),
    "multiply": functools.partial(combined, torch.mul),
    "matmul": functools.partial(combined, torch.matmul),
    "concat": lambda call: torch.cat(call.inputs, call.keys["dim"]),
    "affine": lambda call: call.x * call.keys["factor"] + call.keys["offset"],
    "power": lambda call: call.x.pow(call.keys["exponent"]),
    "clamp": clamp,
    "elu": lambda call: functional.elu(call.x, float(call.keys["alpha"])),
    "softplus": lambda call: functional.softplus(call.x, float(call.keys["beta"])),
    "exp": lambda call: call.x.exp(),
    "log": lambda call: call.x.log(),
    "abs": lambda call: call.x.abs(),
    "sin": lambda call: call.x.sin(),
    "cos": lambda call: call.x.cos(),
    "relu": lambda call: functional.relu(call.x),
    "leaky_relu": lambda call: functional.leaky_relu(call.x, float(call.keys["negative_slope"])),
    "gelu": lambda call: functional.gelu(call.x),
    "gelu_tanh": lambda call: functional.gelu(call.x, approximate="tanh"),
    "silu": lambda call: functional.silu(call.x),
    "tanh": lambda call: call.x.tanh(),
    "sigmoid": lambda call: call.x.sigmoid(),
    "softmax": lambda call: call.x.softmax(call.keys["dim"]),
    "batch_norm": batch_norm,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "group_norm": lambda call: functional.group_norm(
        call.x, call.keys["groups"], *call.weight_and_bias, call.keys["epsilon"]
    ),
    "dropout": dropout,
    "attention": attention,
    "parameter": for_each_sample,
    "constant": for_each_sample,
    "coordinates": coordinates,
}
