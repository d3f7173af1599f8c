"""What a user should know about how a step was traced."""

from collections.abc import Iterator
from typing import Any

import torch

from cost_models.call import Call

from ..introspect.user_code import warn
from ..ir.graph import calls_in
from ..step.workload import Workload, own_loss
from .observer import Observer

_LSTSQ = (
    "Before torch 2.14, lstsq's default driver reads uninitialised memory, so its bits vary from "
    "run to run, with or without a plan. Pass driver='gelsd', or upgrade torch."
)


def notes_on(observer: Observer, workload: Workload, output: Any) -> Iterator[str]:
    if workload.loss_fn is None and output is not None and own_loss(output) is None:
        yield (
            "The model returns no loss, so the mean of each float output stands in for it. "
            "Pass loss_fn, so that the plan counts the memory of your own loss."
        )
    if any(map(_reads_stale_memory, calls_in(observer.builder.graph))):
        warn(_LSTSQ)
        yield _LSTSQ
    if observer.value_readers:
        first, *others = (
            f"module {scope}" if scope else "the model itself" for scope in observer.value_readers
        )
        more = f" and {len(others)} more" if others else ""
        yield (
            f"The forward reads the values of tensors in {first}{more}, so another batch may take "
            "another branch. Training stays exact, and you get a warning if that branch needs "
            "more memory."
        )


def _reads_stale_memory(call: Call) -> bool:
    """LAPACK's `gelsy` takes its pivots as an input too, and torch leaves them unfilled."""
    if call.name != "linalg_lstsq" or call.inputs[0].device != "cpu" or torch.__version__ >= "2.14":
        return False
    is_filled = torch.are_deterministic_algorithms_enabled()
    return dict(call.kwargs).get("driver") in (None, "gelsy") and not is_filled
