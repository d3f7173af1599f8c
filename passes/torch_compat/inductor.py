"""A graph that Inductor has compiled, as it is about to run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from ..patches import Slot, attribute_set, replaced
from . import needs
from .compiler import never_a_compiled_frame

_FEATURE = "torch.compile"


class Graph:
    def __init__(self, compiled: Any) -> None:
        self._compiled, settings = compiled, compiled.fx_kwargs
        self.is_backward = bool(settings.get("is_backward"))
        self.is_inference = bool(settings.get("is_inference"))

    @property
    def source(self) -> str:
        return self._compiled.source_code

    @property
    def call(self) -> Callable[..., Any] | None:
        """The function that was generated for it."""
        runner = getattr(self._compiled, "compiled_fn_runner", None)
        call = runner.call if runner else self._compiled.current_callable
        call = getattr(call, "__func__", call)
        return call if getattr(call, "__name__", "") == "call" else None

    @property
    def namespace(self) -> dict[str, Any]:
        return self.call.__globals__ if self.call else {}

    @property
    def aligned_inputs(self) -> Collection[int]:
        """Those that are copied before the call, unless their address is a multiple of 16."""
        is_left_to_the_call = "copy_if_misaligned(" in self.source
        return () if is_left_to_the_call else self._compiled.inputs_to_check

    @property
    def mutated_inputs(self) -> Collection[int]:
        return self._compiled.mutated_input_idxs

    @property
    def refusal(self) -> str | None:
        """Why its memory cannot be seen."""
        compiled = self._compiled
        is_captured = compiled.fx_kwargs.get("cudagraphs") and "cuda" in compiled.device_types
        if is_captured and not compiled.disabled_cudagraphs_reason:
            return (
                "CUDA graphs keep their tensors in a pool of their own, which no plan can count or "
                'free. Compile with mode="default" or mode="max-autotune-no-cudagraphs".'
            )
        if "empty_strided_cpu" not in self.namespace or "CppWrapperCodeCache" in self.source:
            return (
                "Inductor has generated code whose allocations cannot be seen, so no budget can "
                "be promised. Compile without cpp_wrapper and fx_wrapper."
            )
        return None

    def allocations_dispatched(self) -> AbstractContextManager[None]:
        """Its own functions for that pass by the dispatcher."""
        names = {f"empty_strided_{device}": device for device in ("cpu", "cuda")}
        own = ((name, device) for name, device in names.items() if name in self.namespace)
        return replaced((Slot(self.namespace, n, _empty), partial(_empty, d)) for n, d in own)


def _empty(device: str, shape: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


@contextmanager
def graph_calls_replaced(call: Callable[[Graph, Any, list[Any]], Any]) -> Iterator[None]:
    """`call` gets the graph, a function that runs it as it is, and its inputs."""
    with needs(_FEATURE):
        from torch._inductor.output_code import CompiledFxGraph

        stock = CompiledFxGraph.__call__

    @never_a_compiled_frame
    def replacement(compiled: Any, inputs: Any) -> Any:
        return call(Graph(compiled), partial(stock, compiled), inputs)

    with attribute_set(CompiledFxGraph, "__call__", replacement):
        yield


def saved_results() -> slice | None:
    """Of the forward that is being called. None if something stands between it and autograd."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "forward" and "ctx" in frame.f_code.co_varnames):
        frame = frame.f_back
    try:
        function = frame.f_locals["ctx"]._forward_cls
        metadata, config = function.metadata, torch._dynamo.config
        is_wrapped = function.maybe_subclass_metadata or metadata.is_rng_op_functionalized
        if is_wrapped or metadata.tokens or config.compiled_autograd:
            return None
        # The others may be written to before backward.
        checked = getattr(metadata, "tensors_saved_for_backwards_with_vc_check_slice", None)
        return checked or metadata.tensors_saved_for_backwards_slice
    except (AttributeError, KeyError):
        return None
