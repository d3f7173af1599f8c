"""Check that a trace left nothing behind: the same step, run again, must run the same ops."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from cost_models.call import Call

from ..ir.errors import StateLeak


class SeenOp(NamedTuple):
    """One op of a forward."""

    name: str
    line: str
    call: Call | None
    """With its scalars."""
    sources: tuple[int, ...]
    """Checksums of the tensors that it is the first to read, if no op of the step made them."""


def check_same(first: Sequence[SeenOp], second: Sequence[SeenOp]) -> None:
    for one, other in zip_longest(first, second):
        if one == other or repr(one) == repr(other):  # NaN equals nothing.
            continue
        if one is None or other is None or one.name != other.name:
            how = "runs in one of them only"
        else:
            how = "gets other arguments" if one.call != other.call else "reads other values"
        raise leak(f"{(one or other).name} at {(one or other).line} {how}")


def leak(evidence: str) -> StateLeak:
    return StateLeak(
        f"Planning ran the step twice from the same state, and {evidence}. So the step changes "
        "something that planning cannot put back, such as an iterator, a file or an extension's "
        "object, or it reads something that keeps changing, such as a clock or another thread's "
        "data. Do that in the loop, and pass the result to the step as an argument."
    )
