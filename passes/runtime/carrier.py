"""Hand a plan to `torch.compile`, for code that was compiled after it was traced."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import fx
from torch.overrides import TorchFunctionMode

from ..schema import PlanData
from ..scopes import module_of
from ..tag_recomputes import tag_recomputes
from ..torch_private import joint_graphs_passed_to, never_a_compiled_frame
from .policy import drops_of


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


class Carrier:
    def __init__(self, plan: PlanData) -> None:
        self._plan, self._drops = plan, drops_of(plan)
        self._variants: dict[str, type[_Variant]] = {}

    @contextmanager
    def carrying(self, path: str, paths: Mapping[int, str]) -> Iterator[None]:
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
        decisions = self._plan.decisions
        lost = {
            "offloading": any(decision.action == "offload" for decision in decisions),
            "masks as bits": any(decision.as_bits for decision in decisions),
            "a sliced loss": any(decision.slice_rows for decision in decisions),
            "rebuilding a node twice": any(decision.stage for decision in decisions),
        }
        uses = " or ".join(what for what, is_used in lost.items() if is_used)
        return (
            "The plan was made for eager code, and torch.compile is told to recompute what it "
            "recomputes. The compiler schedules its own memory, so the budget is not guaranteed: "
            "check it with planner.measure."
            + (f" Compiled code cannot follow this plan in {uses}." if uses else "")
        )


def call_with(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The frame that is compiled for a whole model. The compiler would skip one of torch's own."""
    return forward(*args, **kwargs)
