"""Say when a step leaks, or runs out of memory."""

import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..introspect.tensors import find_tensors
from ..introspect.user_code import Warner
from ..ir.plan import PlanData
from ..ir.units import format_bytes
from ..patches import Patch, attribute_set
from ..torch_compat.autograd import backward_keeps_graph
from ..torch_compat.modes import Unobserved
from ..torch_compat.tensors import version_of

# A loop holds one earlier step's graph, and may run a few forwards for each backward.
_MOST_EARLIER_STEPS = 3
_MOST_UNFREED = 16


class _Graph:
    """Lives as long as one forward's autograd graph, which holds it as a hook."""

    def __init__(self, step: int) -> None:
        self.step, self.is_freed, self.was_used = step, False, False

    def __call__(self, gradients: Any) -> None:
        self.was_used, self.is_freed = True, not backward_keeps_graph()


class LeakWatch:
    def __init__(self, plan: PlanData) -> None:
        self._graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self._probes: list[weakref.ref[nn.Parameter]] | None = None
        self._step, self._versions = 0, 0
        self._last: weakref.ref[_Graph] | None = None
        self._expects_gradients, self._warner = plan.assumptions.grad_accumulation, Warner()
        self._spare = plan.budget_bytes - (plan.predicted_peak_bytes or plan.budget_bytes)

    @property
    def awaits_backward(self) -> bool:
        last = self._last() if self._last else None
        return last is not None and not last.was_used

    def before_forward(self, model: nn.Module) -> None:
        with Unobserved():
            probes = self._some_parameters(model)
            has_gradients = any(probe.grad is not None for probe in probes)
            versions = sum(map(version_of, probes))
        last = self._last() if self._last else None
        # A step has ended if the weights have moved, or the last gradients have been cleared.
        self._step += versions != self._versions or bool(
            last and last.was_used and not has_gradients
        )
        self._versions = versions
        if has_gradients and not self._expects_gradients:
            trained = (p for p in model.parameters() if p.requires_grad)
            self._expects_gradients = sum(p.numel() * p.itemsize for p in trained) <= self._spare
        if has_gradients and not self._expects_gradients:
            self._warner.warn(
                "gradients",
                "Gradients are resident during this forward, and the plan assumed none, so the "
                "step may exceed the budget. Call zero_grad() before the forward, or plan with "
                "grad_accumulation=True.",
            )

    def after_forward(self, output: Any) -> None:
        if self._warner.has_warned_of("graphs"):
            return
        graph = _Graph(self._step)
        with Unobserved():
            for tensor in find_tensors(output):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(graph)
        self._graphs.add(graph)
        self._last = weakref.ref(graph)
        earlier = {other.step for other in self._graphs} - {self._step}
        unfreed = sum(not other.is_freed for other in self._graphs)
        if len(earlier) > _MOST_EARLIER_STEPS or unfreed > _MOST_UNFREED:
            self._warner.warn(
                "graphs",
                f"The autograd graphs of {len(self._graphs)} forwards are still alive, so memory "
                "will grow whatever the plan. The loop probably keeps a loss or an output, even "
                "through .cpu(), or passes retain_graph=True. Keep tensor.detach() or loss.item() "
                "instead, and evaluate under torch.no_grad().",
            )

    def _some_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        probes = [probe for reference in self._probes or () if (probe := reference()) is not None]
        if not probes:
            trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
            probes = trainable[:: 1 + len(trainable) // 8]
            self._probes = list(map(weakref.ref, probes))
        return probes


_BUDGETS: list[int] = []
_noting = Patch(lambda: attribute_set(torch.OutOfMemoryError, "__init__", _with_note))


@contextmanager
def explaining_out_of_memory(budget_bytes: int) -> Iterator[None]:
    """Add a note to such errors.

    Most come from backward or the optimizer, where no frame of ours is on the stack. The error's
    constructor is the one place that sees them all, and it costs a step nothing.
    """
    _BUDGETS.append(budget_bytes)
    try:
        with _noting:
            yield
    finally:
        _BUDGETS.remove(budget_bytes)


def _with_note(error: BaseException, *args: Any) -> None:
    RuntimeError.__init__(error, *args)
    if not _BUDGETS:
        return
    found = re.search(r"([0-9.]+ \w+) is reserved by PyTorch but unallocated", str(error))
    unusable = f" {found[1]} was reserved but unusable." if found else ""
    error.add_note(
        f"This step runs under a memory plan with a budget of "
        f"{format_bytes(_BUDGETS[-1])}.{unusable} Plan again with the largest batch "
        "and budget='auto', which counts what else is on the card, or with a lower budget. If "
        "much is reserved but unusable, set PYTORCH_ALLOC_CONF=expandable_segments:True."
    )
