"""Add the budget, and what to try, to an out-of-memory error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..ir.units import format_bytes
from ..patches import Patch, attribute_set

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
