"""Carry a plan into a graph of `torch.compile`, by tagging nodes for its partitioner.

The compiler decomposes ops, but notes for each piece the module and the op that it came from. That
is enough to give it the name that it has in the plan. A fusing backend then rounds differently, so
this is only for plans that were made with `exact=False`.
"""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from .introspect.ops import OPS
from .ir.actions import KEEP, Choice, Technique
from .ir.names import module_of, numbered, split_name
from .ir.plan import Decision, PlanData
from .ir.registry import Registry
from .torch_compat.compiler import (
    joint_graphs_passed_to,
    never_a_compiled_frame,
    origin_of,
    recompute_in_backward,
)
from .torch_compat.ops import schema_of

LEFT_TO_THE_COMPILER = (
    "The plan saves no memory inside code that was compiled after it was made, or as a whole, "
    "since that would change the compiler's rounding. So the budget is not guaranteed. Compile "
    "only the model's blocks, and do that before planning. Or plan with exact=False, which tells "
    "the compiler what to recompute."
)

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


class _Variant(TorchFunctionMode):
    """It does nothing, but the compiler reuses a graph only under modes of the same types.

    So blocks that share their code share a graph just if their decisions are equal, and never with
    an unplanned model.
    """

    @never_a_compiled_frame
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


@functools.cache
def _variant_for(digest: int) -> type[_Variant]:
    return type(f"Variant{digest:08x}", (_Variant,), {})


class CompiledPlan:
    def __init__(self, plan: PlanData, registry: Registry) -> None:
        self._plan, self._registry, self._choices = plan, registry, registry.choices_in(plan)
        self._drops = _drops_of(plan, self._choices)
        self._variants: dict[str, type[_Variant]] = {}

    @contextmanager
    def tagging(self, path: str, paths: Mapping[int, str]) -> Iterator[None]:
        def tag(graph: fx.Graph) -> None:
            tag_recomputes(graph, self._drops, paths, path)

        if path not in self._variants:
            self._variants[path] = _variant_for(self._digest(path))
        with joint_graphs_passed_to(tag, len(set(self._variants.values()))), self._variants[path]():
            yield

    def _digest(self, path: str) -> int:
        inside = [
            (scope.removeprefix(path), sorted(ops.items()))
            for scope, ops in self._drops.items()
            if not path or f"{module_of(scope)}.".startswith(f"{path}.")
        ]
        return zlib.crc32(repr(sorted(inside)).encode())

    def describe(self) -> str:
        choices = self._choices.values()
        used: list[Technique] = [*dict.fromkeys(choice.action for choice in choices)]
        for transform in self._registry.transforms:
            if any(d.action != KEEP.word for d in transform.decisions_in(self._plan)):
                used.append(transform)
        lost = [technique.feature for technique in used if technique.feature]
        lost += ["rebuilding a node twice"] if any(choice.stage for choice in choices) else []
        uses = " or ".join(lost)
        return (
            "The plan was made for eager code, and torch.compile is told to recompute what it "
            "recomputes. The compiler schedules its own memory, so the budget is not guaranteed: "
            "check it with planner.measure."
            + (f" Compiled code cannot follow this plan in {uses}." if uses else "")
        )


def call_with(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The frame that is compiled for a whole model. The compiler would skip one of torch's own."""
    return forward(*args, **kwargs)


def _drops_of(plan: PlanData, choices: Mapping[Decision, Choice]) -> Drops:
    """For the compiler, which recomputes all results of an op or none. The first one decides."""
    drops: dict[str, dict[str, bool]] = {}
    replays = {decision.node: choice.action.replays for decision, choice in choices.items()}
    for name, is_replayed in (dict.fromkeys(plan.layout.unneeded, False) | replays).items():
        scope, op, position = split_name(name)
        known = drops.setdefault(scope, {})
        known[op] = known.get(op, False) if position else is_replayed
    return drops
