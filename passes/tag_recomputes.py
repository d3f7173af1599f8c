"""Carry a plan into a graph of `torch.compile`, by tagging nodes for its partitioner.

The compiler decomposes ops, but notes for each piece the module and the op that it came from. That
is enough to give it the name that it has in the plan.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import getitem

import torch
from torch import fx

from .ops import OPS
from .scopes import numbered
from .torch_private import origin_of, recompute_in_backward, schema_of

Drops = Mapping[str, Mapping[str, bool]]
"""By scope and op: whether the plan recomputes its result."""


def tag_recomputes(graph: fx.Graph, drops: Drops, paths: Mapping[int, str], outermost: str) -> None:
    """`outermost` is the scope of the code that was compiled."""
    forward = [node for node in graph.nodes if _is_op(node) and origin_of(node)]
    overwritten = {
        node.args[0] for node in graph.nodes if _is_op(node) and OPS[node.target].written
    }
    overwritten |= {user for node in overwritten for user in node.users if _is_view(user)}
    for node, is_dropped in _verdicts(forward, drops, paths, outermost):
        if is_dropped and _can_run_again(node) and overwritten.isdisjoint(node.all_input_nodes):
            for result in (node, *(user for user in node.users if user.target is getitem)):
                recompute_in_backward(result)


def _verdicts(
    forward: list[fx.Node], drops: Drops, paths: Mapping[int, str], outermost: str
) -> Iterator[tuple[fx.Node, bool]]:
    counts: Counter[tuple[str, str]] = Counter()
    for origin, pieces in groupby(forward, origin_of):
        assert origin is not None
        scope, info = paths.get(origin.module, outermost), OPS[origin.op]
        scope = numbered(scope, origin.call, "@") if origin.module in paths else scope
        known, label = drops.get(scope, {}), info.label
        if label == "dropout" and "dropout" not in known:
            label = "mul"  # The CPU's eager dropout ends with one.
        counts[scope, label] += 1
        # A light op that the plan does not name is a view, or ran in place when it was traced.
        is_dropped = known.get(numbered(label, counts[scope, label], "#"), not info.is_heavy)
        yield from ((piece, is_dropped) for piece in pieces)


def _can_run_again(node: fx.Node) -> bool:
    """No draw is repeated, and masks are held: the compiler can get a second draw wrong."""
    value = node.meta.get("val")
    is_mask = isinstance(value, torch.Tensor) and value.dtype is torch.bool
    if is_mask and any(map(_is_random, node.all_input_nodes)):
        return False
    is_pure = getattr(node.target, "namespace", "") == "prims" or not OPS[node.target].refusal
    return is_pure and not _is_random(node) and not OPS[node.target].written


def _is_op(node: fx.Node) -> bool:
    return hasattr(node.target, "namespace")


def _is_view(node: fx.Node) -> bool:
    return _is_op(node) and OPS[node.target].is_view


def _is_random(node: fx.Node) -> bool:
    if not _is_op(node) or not OPS[node.target].is_random:
        return False
    # Attention counts as random even without dropout.
    names = [argument.name for argument in schema_of(node.target).arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return "dropout_p" not in names or bool(given.get("dropout_p"))
