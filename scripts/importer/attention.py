"""Scaled dot-product attention: the attention layer where it fits, and otherwise its parts."""

from math import isclose, prod

import torch

from importer.arithmetic import add, affine, known
from importer.dropout import dropout
from importer.layout import HUGE, arranged, flow_of, move, per_sample, reshape, within_samples
from importer.products import matmul
from importer.reductions import softmax
from importer.registry import Call, given, maps
from importer.slices import concat_layers
from importer.values import Draft, Flow, Operand, Run
from importer.views import interleaved


def _fused(flows: list[Flow], causal: bool, scale: float) -> Flow:
    """All dims before the positions count as heads, as those of windows do."""
    flows, _, restore = per_sample(flows)
    *leading, positions, width = flows[0].shape
    rank, heads = flows[0].rank, prod(leading)
    parts = [arranged(flow, [[rank - 2], [*range(rank - 2), rank - 1]]).layer for flow in flows]
    keys = given({"causal": False}, heads=heads, causal=causal)
    keys |= {} if isclose(scale, width**-0.5, rel_tol=1e-12) else {"score_scale": scale}
    layer = Draft("attention", [concat_layers(parts, 2)], (positions, heads * width), keys)
    result = Flow(layer, ((Run(1, positions),), (Run(2, heads * width),)))
    return restore(move(reshape(result, [positions, *leading, width]), 0, -2))


@maps("scaled_dot_product_attention")
def _attend(
    call: Call,
    queries: Operand,
    keys: Operand,
    values: Operand,
    mask: Operand | None,
    rate: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Flow:
    q, k, v = flow_of(queries), flow_of(keys), flow_of(values)
    within_samples(k, [-2, -1])
    within_samples(v, [-2, -1])
    if grouped:
        k, v = (interleaved(flow, q.shape[-3] // flow.shape[-3], -3) for flow in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if mask is None and rate == 0 and scale > 0 and q.shape == k.shape == v.shape:
        within_samples(q, [-2, -1])
        return _fused([q, k, v], causal, scale)
    scores = matmul(affine(q, scale), move(k, -1, -2))
    if causal:
        scores = add(scores, torch.full(scores.shape[-2:], -torch.inf).triu(1))
    if mask is not None and call.inputs[3].dtype != torch.bool:
        scores = add(scores, mask)
    elif isinstance(mask, Flow):
        scores = add(scores, affine(affine(mask, offset=-1), HUGE))
    elif mask is not None:
        scores = add(scores, torch.where(known(mask, "mask"), 0.0, -torch.inf))
    return matmul(dropout(softmax(scores, -1), rate), v)
