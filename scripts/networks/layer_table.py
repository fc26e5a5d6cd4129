"""The types of layer, with their keys, defaults and tensors. A test holds this table to that of `tessera keys`."""

from collections.abc import Mapping
from typing import Any

REQUIRED = "required"

_NAMED = {"tensors": "auto"}
_TRAINED = _NAMED | {"frozen": None}
_WINDOW = {"channels": REQUIRED, "kernel": REQUIRED, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_CONVOLUTION = _WINDOW | {"padding_mode": "zeros", "bias": True} | _TRAINED
_TRANSPOSED = _WINDOW | {"output_padding": 0, "bias": True} | _TRAINED
_POOL = {"kernel": REQUIRED, "stride": "kernel", "padding": 0, "ceil_mode": False}
_NORM = {"affine": True, "epsilon": "auto"} | _TRAINED
_REDUCTION = {"dims": REQUIRED, "keepdim": False}
_SPECTRAL = {"channels": REQUIRED, "modes": REQUIRED, "lowest_modes": "auto", "odd_shift": False, "complex": True}
_PLAIN = "flatten add multiply matmul exp log abs sin cos gelu gelu_tanh silu tanh sigmoid"

# None stands for the deck's `none`.
DEFAULTS: dict[str, Mapping[str, object]] = {
    "linear": {"features": REQUIRED, "bias": True} | _TRAINED,
    **{f"conv{axes}d": _CONVOLUTION for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": _TRANSPOSED for axes in (1, 2, 3)},
    "spectral_conv": _SPECTRAL | {"bias": True} | _TRAINED,
    "max_pool": _POOL | {"dilation": 1},
    "avg_pool": _POOL | {"count_include_pad": True},
    "adaptive_avg_pool": {"size": REQUIRED},
    "adaptive_max_pool": {"size": REQUIRED},
    "upsample": {"scale": None, "size": None, "mode": "nearest", "align_corners": False},
    "pad": {"sides": REQUIRED, "padding_mode": "zeros", "value": 0},
    "slice": {"dim": REQUIRED, "start": 0, "stop": None, "step": 1},
    "reshape": {"shape": REQUIRED},
    "permute": {"order": REQUIRED},
    "expand": {"shape": REQUIRED},
    "mean": _REDUCTION,
    "sum": _REDUCTION,
    "concat": {"dim": 1},
    "affine": {"factor": 1, "offset": 0},
    "power": {"exponent": REQUIRED},
    "clamp": {"min": None, "max": None},
    "elu": {"alpha": 1},
    "softplus": {"beta": 1},
    "relu": {"inplace": False},
    "leaky_relu": {"negative_slope": 0.01},
    "softmax": {"dim": -1},
    **{name: {} for name in _PLAIN.split()},
    "batch_norm": {"momentum": 0.1, "training": True} | _NORM,
    "layer_norm": {"axes": 1, "bias": True} | _NORM,
    "rms_norm": {"axes": 1} | _NORM,
    "group_norm": {"groups": REQUIRED} | _NORM,
    "dropout": {"rate": 0.5, "mask_axes": "auto"},
    "attention": {"heads": REQUIRED, "causal": False, "score_scale": "auto"},
    "parameter": {"shape": REQUIRED, "value": 0, "deviation": 0} | _TRAINED,
    "constant": {"shape": REQUIRED, "value": 0, "persistent": True} | _NAMED,
    "coordinates": {"dim": "auto", "low": 0, "high": 1, "endpoint": False},
}
WITHOUT_INPUTS = ("parameter", "constant")
NAME_LISTS = ("tensors", "frozen")
PER_AXIS_LISTS = ("kernel", "stride", "padding", "dilation", "output_padding", "size", "scale", "modes", "lowest_modes")
LISTS = (*NAME_LISTS, *PER_AXIS_LISTS, "sides", "shape", "order", "dims")


def complete_keys(layer_type: str, keys: Mapping[str, object]) -> dict[str, Any]:
    """Every key of the type. A key that takes a list has one, unless it is "auto" or None."""
    if layer_type not in DEFAULTS:
        raise ValueError(f"has the unknown type {layer_type}")
    if unknown := sorted(keys.keys() - DEFAULTS[layer_type].keys()):
        raise ValueError(f"({layer_type}) takes no key {unknown[0]}")
    complete = {**DEFAULTS[layer_type], **keys}
    for key, value in complete.items():
        if value is REQUIRED:
            raise ValueError(f"({layer_type}) needs the key {key}")
        if key == "stride" and value in ("auto", "kernel", ["kernel"]):
            value = complete["kernel"]
        if key in LISTS and value not in ("auto", None):
            complete[key] = list(value) if isinstance(value, list | tuple) else [value]
    return complete


def tensor_roles(layer_type: str, keys: Mapping[str, Any]) -> list[str]:
    """The tensors of a layer with these complete keys, in the order of its key `tensors`."""
    if "tensors" not in keys:
        return []
    roles = []
    if keys.get("affine", True):
        roles += ["weight", "bias"] if keys.get("bias", layer_type in ("batch_norm", "group_norm")) else ["weight"]
    if layer_type == "batch_norm":
        roles += ["running_mean", "running_var", *["num_batches_tracked"] * keys["training"]]
    return roles


def stored_names(name: str, layer_type: str, keys: Mapping[str, Any]) -> dict[str, str]:
    """The stored name of each tensor of a layer with these complete keys, by its role."""
    roles = tensor_roles(layer_type, keys)
    if keys.get("tensors", "auto") == "auto":
        return {role: name if layer_type in WITHOUT_INPUTS else f"{name}.{role}" for role in roles}
    names = keys["tensors"] or []
    if len(names) != len(roles):
        raise ValueError(f"({layer_type}) has {len(roles)} tensors, but names {len(names)}")
    return dict(zip(roles, names, strict=True))
